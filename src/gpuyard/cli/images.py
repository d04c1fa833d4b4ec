"""`images`: the catalogue, and carrying images to a site with no internet."""

import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from gpuyard.cli.common import Command, Options, die_by_signal, format_option, print_json, say
from gpuyard.images import catalogue, references, selection
from gpuyard.images.references import Reference
from gpuyard.inputs.settings import Settings
from gpuyard.model.errors import InvalidInput, quote
from gpuyard.model.text import printable
from gpuyard.model.workloads import KUBERNETES

if TYPE_CHECKING:
    from gpuyard.images.skopeo import End
    from gpuyard.images.transfers import Transfer

Flags = dict[str, Any]
Decorator = Callable[[Command], Command]


def _together(*decorators: Decorator[Any]) -> Decorator[Any]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _checked(check: Callable[[str, str], str]) -> Callable[..., str | None]:
    return lambda _, option, value: None if value is None else check(value, option.opts[0])


def _check_platform(text: str, option: str) -> str:
    if not re.fullmatch(r"[a-z]+(/[a-z0-9]+){1,2}", text):
        cause = f"{option}: {quote(text)} is not a platform"
        raise InvalidInput(cause, "Write it as in: linux/arm64")
    return text


_name_filters = _together(
    click.option("--repository", multiple=True, metavar="PATTERN", help="Only this repository."),
    click.option(
        "--platform", metavar="OS/ARCH", callback=_checked(_check_platform), help="Only this one."
    ),
)
_catalogue_filters = _together(
    *(
        click.option(f"--{field.replace('_', '-')}", multiple=True, metavar="PATTERN", help=text)
        for field, text in zip(
            selection.FIELDS,
            (f"As in: {x}" for x in ("cuda", "'12.*'", "910b", "vllm", "'0.20.*'")),
            strict=True,
        )
    ),
    _name_filters,
    click.option("--here", is_flag=True, help="Only the builds that this host's cards would get."),
    click.option("--deprecated", is_flag=True, help="Deprecated builds too."),
)
_chosen_images = _together(
    click.argument("names", nargs=-1, metavar="[IMAGE...]"),
    click.option("--all", "everything", is_flag=True, help="The whole catalogue."),
    _catalogue_filters,
)
_transfer_options = _together(
    click.option("--max-workers", type=click.IntRange(1, 64), default=2, help="Images at once."),
    click.option("--max-retries", type=click.IntRange(0, 100), default=3, help="For each image."),
    click.option("--dry-run", is_flag=True, help="Print what would be moved, and where."),
)


def _registry_options(side: str) -> Decorator[Any]:
    return _together(
        click.option(
            f"--{side}",
            metavar="REGISTRY",
            callback=_checked(references.check_registry),
            help="In place of each image's own registry.",
        ),
        click.option(
            f"--{side}-namespace",
            metavar="NAME",
            callback=_checked(references.check_namespace),
            help="In place of each image's own namespace.",
        ),
        click.option(
            f"--{side}-username",
            metavar="USER",
            help=f"The password is asked for, or read from GPUYARD_{side.upper()}_PASSWORD.",
        ),
        click.option(f"--{side}-insecure", is_flag=True, help="Allow HTTP, and any certificate."),
    )


class _Side:
    """What the options and the settings say of a source or a destination."""

    def __init__(self, side: str, flags: Flags, settings: Settings, default: str | None) -> None:
        self._side, self._flags, self._settings, self._default = side, flags, settings, default
        self._password = os.environ.get(f"GPUYARD_{side.upper()}_PASSWORD")
        self._login_host = ""
        if default:
            references.check_registry(default, "the setting registry")

    def name(self, name: Reference) -> Reference:
        flags, side = self._flags, self._side
        moved = name.moved(flags[side], flags[f"{side}_namespace"], self._default)
        return moved if side == "source" else replace(moved, digest="")

    def end(self, name: Reference) -> "End":
        from gpuyard.images.skopeo import Login, in_registry

        name, settings, login = self.name(name), self._settings, None
        own_host = (settings.registry or references.DOCKER_HUB).partition("/")[0]
        if user := self._flags[f"{self._side}_username"]:
            login = Login(user, self._password_for(name.host))
        elif settings.registry_user and name.host == own_host:
            login = Login(settings.registry_user, settings.registry_password or "")
        return in_registry(name, login, is_insecure=self._flags[f"{self._side}_insecure"])

    def _password_for(self, host: str) -> str:
        option = f"--{self._side}-username"
        if self._login_host not in ("", host):
            cause = f"{option} is for one registry, but {self._login_host} and {host} are named"
            raise InvalidInput(cause, "Give each a command of its own, or use `docker login`.")
        self._login_host = host
        if not (self._password or self._flags["dry_run"]):
            if not sys.stdin.isatty():
                remedy = f"Put it in GPUYARD_{self._side.upper()}_PASSWORD."
                raise InvalidInput(f"{option} needs a password", remedy)
            self._password = click.prompt(f"Password for {host}", hide_input=True, err=True)
        return self._password or ""


def _builds(options: Options, flags: Flags, platform: str | None) -> list[catalogue.Build]:
    cards = None
    if flags["here"]:
        from gpuyard.hardware.detection import read_host

        cards = read_host(options.settings(), links=False, slow_readings=False).devices
        platform = platform or catalogue.own_platform()
    filters = selection.Filters(
        patterns={field: flags[field] for field in selection.FIELDS},
        repositories=flags["repository"],
        platform=platform,
        deprecated=flags["deprecated"],
        cards=cards,
    )
    return selection.select(filters)


def _names(options: Options, flags: Flags, platform: str | None) -> list[Reference]:
    names = list(flags["names"])
    if any(flags[each] for each in (*selection.FIELDS, "repository", "here", "everything")):
        if not (builds := _builds(options, flags, platform)):
            raise InvalidInput("no image of the catalogue matches", "See `gpuyard images list`.")
        names += [each.image for each in builds]
    if not names:
        raise InvalidInput("no image is chosen", "Name some, or give a filter, --here or --all.")
    return list(dict.fromkeys(map(references.parse, names)))


class _Signalled(BaseException):
    pass


def _carry_out(planned: Sequence["Transfer"], flags: Flags) -> None:
    from gpuyard.images import transfers

    sources: dict[str, str] = {}
    for each in planned:
        if each.result in sources:
            cause = f"{sources[each.result]} and {each.title} would both become {each.result}"
            raise InvalidInput(cause, "Leave one out.")
        sources[each.result] = each.title
    if flags["dry_run"]:
        for each in planned:
            click.echo(printable(f"{each.title} {each.result}"))
        return

    def unwind(number: int, frame: object) -> None:
        raise _Signalled(number)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, unwind)
    try:
        transfers.run(
            planned,
            workers=flags["max_workers"],
            retries=flags["max_retries"],
            tell=say,
            on_done=lambda transfer: click.echo(printable(transfer.result)),
        )
    except _Signalled as signalled:
        die_by_signal(signalled.args[0])


@click.group()
def images() -> None:
    """List runner images, and carry any image to a site with no internet."""


@images.command("list")
@_catalogue_filters
@format_option
@click.pass_obj
def list_images(options: Options, /, output_format: str, **flags: Any) -> None:
    """The runner images of the gpustack-runner catalogue."""
    builds = _builds(options, flags, flags["platform"])
    if output_format == "json":
        return print_json(builds)
    from gpuyard.cli.tables import print_table

    platforms: dict[str, list[str]] = {}
    for each in builds:
        platforms.setdefault(each.image, []).append(
            each.platform + " (deprecated)" * each.deprecated
        )
    rows = ((image, ", ".join(sorted(each))) for image, each in platforms.items())
    return print_table(("IMAGE", "PLATFORMS"), rows)


@images.command()
@click.argument("folder", type=click.Path(file_okay=False))
@_chosen_images
@_registry_options("source")
@click.option("--archive-format", type=click.Choice(["oci", "docker"]), default="oci")
@click.option("--force", is_flag=True, help="Save again what the folder has already.")
@_transfer_options
@click.pass_obj
def save(options: Options, /, folder: str, archive_format: str, force: bool, **flags: Any) -> None:
    """Save images from a registry into FOLDER, a file each, and print the paths."""
    from gpuyard.images import transfers

    settings, platform = options.settings(), flags["platform"] or catalogue.own_platform()
    source = _Side("source", flags, settings, settings.registry)
    planned = [
        transfers.save(name, source.end(name), folder, platform, archive_format, force=force)
        for name in _names(options, flags, platform)
    ]
    _carry_out(planned, flags)


@images.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True), metavar="PATH...")
@_name_filters
@click.option("--on", type=click.Choice(["docker", "podman"]), help="Default: whichever answers.")
@click.option("--push", is_flag=True, help="Into the destination registry, and not an engine.")
@_registry_options("destination")
@_transfer_options
@click.pass_obj
def load(
    options: Options, /, paths: Sequence[str], on: str | None, push: bool, **flags: Any
) -> None:
    """Load archives, or folders of them, into an engine or a registry, and print the names."""
    from gpuyard.clients.engine.discovery import find_engine
    from gpuyard.images import archives, transfers

    settings, platform = options.settings(), flags["platform"] or catalogue.own_platform()
    if push and on:
        raise InvalidInput("--push loads into a registry, and --on into an engine", "Keep one.")
    files = dict.fromkeys(file for path in paths for file in archives.paths_in(path))
    stored = []
    for each in (each for file in files for each in archives.contents(file)):
        if not transfers.is_for(each.platform, platform):
            say(f"{each.path} is passed over: it is for {each.platform}, not {platform}")
        elif selection.in_repositories(each.name, flags["repository"]):
            stored.append(each)
    if not stored:
        raise InvalidInput(
            "no archive there matches", "Check the path, --platform and --repository."
        )
    side = _destination(flags, settings, is_needed=push)
    wanted = on or ("auto" if settings.engine == KUBERNETES else settings.engine)
    engine = "" if push or flags["dry_run"] else find_engine(wanted, os.environ).address
    planned = [
        transfers.load(each, side.name(each.name), side.end(each.name) if push else engine)
        for each in stored
    ]
    _carry_out(planned, flags)


def _destination(flags: Flags, settings: Settings, *, is_needed: bool) -> _Side:
    if is_needed:
        if not (registry := flags["destination"] or settings.registry):
            raise InvalidInput("no registry is named", "Give --destination, or set `registry`.")
        flags = flags | {"destination": registry}
    return _Side("destination", flags, settings, settings.registry)


@images.command()
@_chosen_images
@_registry_options("source")
@_registry_options("destination")
@_transfer_options
@click.pass_obj
def copy(options: Options, /, **flags: Any) -> None:
    """Copy images from one registry to another, and print the new names."""
    from gpuyard.images import transfers

    settings, platform = options.settings(), flags["platform"]
    source = _Side("source", flags, settings, None)
    destination = _destination(flags, settings, is_needed=True)
    planned = [
        transfers.copy(name, source.end(name), destination.end(name), platform)
        for name in _names(options, flags, platform)
    ]
    _carry_out(planned, flags)
