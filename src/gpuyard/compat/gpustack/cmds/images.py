"""The image verbs, which choose their images and hand them to `gpuyard images`."""

import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from typing import Any, ClassVar

from gpuyard.compat.gpustack import settings
from gpuyard.compat.gpustack.cmds.printing import as_json
from gpuyard.compat.gpustack.errors import translating_errors
from gpuyard.compat.gpustack.records import Record
from gpuyard.images import archives, catalogue, references, selection

_PREFIXED = "backend_version", "service_version"
_FILTERS = (*selection.FIELDS, *(f"{field}_prefix" for field in _PREFIXED))
_SHORT = {"source": "src", "destination": "dest", "username": "user", "password": "passwd"}


@dataclass
class PlatformedImage(Record):
    name: str
    platforms: list[str] | None = None
    deprecated: bool = False


_appended: list[PlatformedImage] = []


def append_images(*images: PlatformedImage | str) -> None:
    """Add a caller's own images, which the verbs then treat as the catalogue's."""
    _appended.extend(PlatformedImage(x) if isinstance(x, str) else x for x in images)


def _is_wanted(name: str, filters: dict[str, Any]) -> bool:
    own = references.parse(name).repository.rpartition("/")[2]
    is_left_out = own in (filters.get("no_repository") or ())
    return filters.get("repository") in (None, own) and not is_left_out


def list_images(**kwargs: Any) -> list[PlatformedImage]:
    """Return the images that pass the filters of `list-images`."""
    patterns = {field: [kwargs[field]] for field in selection.FIELDS if kwargs.get(field)}
    for field in _PREFIXED:
        if prefix := kwargs.get(f"{field}_prefix"):
            patterns.setdefault(field, [f"{prefix}*"])
    found: dict[str, PlatformedImage] = {}
    with translating_errors():
        filters = selection.Filters(
            patterns={**patterns}, deprecated=bool(kwargs.get("deprecated"))
        )
        for build in selection.select(filters):
            image = found.setdefault(
                build.image, PlatformedImage(build.image, [], build.deprecated)
            )
            image.platforms = [*(image.platforms or ()), build.platform]
        for image in _appended:
            found.setdefault(image.name, image)
        return [
            image
            for image in found.values()
            if _is_wanted(image.name, kwargs)
            and (not image.platforms or kwargs.get("platform") in (None, *image.platforms))
        ]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class _ImagesCommand:
    verb: ClassVar[str]
    # Options that `gpuyard images` has under the same name.
    passed: ClassVar[tuple[str, ...]] = ()
    # Those that it connects to. That tool verified no certificate, which here takes a flag.
    registries: ClassVar[tuple[str, ...]] = ()

    def __init__(self, args: Namespace) -> None:
        self._args = args

    @classmethod
    def register(cls, parser: Any) -> None:
        """Add the verb to `parser`, which is what `ArgumentParser.add_subparsers` gave."""
        own = parser.add_parser(f"{cls.verb}-images", help=cls.__doc__)
        own.set_defaults(func=cls)
        if cls.verb != "load":
            for name in _FILTERS:
                own.add_argument(_flag(name))
            own.add_argument("--deprecated", action="store_true")
        own.add_argument("--repository")
        own.add_argument("--no-repository", nargs="*", action="extend")
        own.add_argument("--platform")
        for name in cls.passed:
            short = "_".join(_SHORT.get(word, word) for word in name.split("_"))
            own.add_argument(*dict.fromkeys(map(_flag, (name, short))))
        for side in cls.registries:
            own.add_argument(
                f"--{side}-insecure", action="store_true", help="Allow HTTP, and any certificate"
            )
        cls._add_options(own)

    @staticmethod
    def _add_options(parser: ArgumentParser) -> None:
        pass

    def _names(self, platform: str | None) -> list[str]:
        return [each.name for each in list_images(**vars(self._args) | {"platform": platform})]

    def _hand_over(self, before: list[str], chosen: list[str]) -> None:
        if not chosen:
            print("No matching images found.")
            return
        words, env = [], os.environ | settings.engine_variables()
        for name in ("platform", *self.passed):
            is_login = name.endswith(("username", "password"))
            value = getattr(self._args, name) or (is_login and os.environ.get(name.upper()))
            if value and name.endswith("password"):
                env[f"GPUYARD_{name.upper()}"] = value
            elif value:
                words.append(f"{_flag(name)}={value}")
        for name in (f"{side}_insecure" for side in self.registries):
            words += [_flag(name)] * getattr(self._args, name, False)
        program = sys.executable, "-m", "gpuyard", "images", self.verb
        if status := subprocess.call([*program, *words, *before, "--", *chosen], env=env):
            raise SystemExit(status)


def _side(side: str, *parts: str) -> tuple[str, ...]:
    return side, *(f"{side}_{part}" for part in parts or ("namespace", "username", "password"))


_TRANSFER = "max_workers", "max_retries"


class ListImagesSubCommand(_ImagesCommand):
    """List the runner images"""

    verb = "list"

    @staticmethod
    def _add_options(parser: ArgumentParser) -> None:
        parser.add_argument("--format", choices=["text", "json"], default="text")

    def run(self) -> None:
        images = list_images(**vars(self._args))
        names = "\n".join(each.name for each in images) or "No matching images found."
        print(as_json(images) if self._args.format == "json" else names)


class SaveImagesSubCommand(_ImagesCommand):
    """Save images into a folder"""

    verb, passed = "save", (*_TRANSFER, *_side("source"), "archive_format")
    registries = ("source",)

    @staticmethod
    def _add_options(parser: ArgumentParser) -> None:
        parser.add_argument("output", nargs="?", default=".")

    def run(self) -> None:
        names = self._names(self._args.platform or catalogue.own_platform())
        self._hand_over([os.path.abspath(self._args.output)], names)


class CopyImagesSubCommand(_ImagesCommand):
    """Copy images to another registry"""

    verb, passed = "copy", (*_TRANSFER, *_side("source"), *_side("destination"))
    registries = "source", "destination"

    def run(self) -> None:
        self._hand_over([], self._names(self._args.platform))


class LoadImagesSubCommand(_ImagesCommand):
    """Load a folder's images into an engine"""

    verb, passed = "load", (*_TRANSFER, *_side("destination", "namespace"))

    @staticmethod
    def _add_options(parser: ArgumentParser) -> None:
        parser.add_argument("--archive-format", choices=["oci", "docker"], help="Is recognised")
        parser.add_argument("--storage", choices=["docker", "podman"], default="docker")
        parser.add_argument("input", nargs="?", default=".")

    def run(self) -> None:
        with translating_errors():
            paths = [
                path
                for path in archives.paths_in(self._args.input)
                if any(_is_wanted(str(x.name), vars(self._args)) for x in archives.contents(path))
            ]
        self._hand_over(["--on", self._args.storage], paths)
