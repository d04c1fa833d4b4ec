"""One program of a workload."""

import re
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import force_setattr

from gpuyard.model import checks
from gpuyard.model.errors import InvalidField, quote
from gpuyard.model.parts import (
    Check,
    File,
    Mount,
    parse_device_node,
    parse_millicores,
    parse_ports,
    parse_security_option,
    parse_ulimit,
)
from gpuyard.model.requests import Gpus
from gpuyard.model.units import parse_bytes

RESTART_POLICIES = ("no", "on-failure", "always", "unless-stopped")
PULL_POLICIES = ("missing", "always", "never")
_REGISTRY = r"[\w\[][\w.\]:-]*"
_IMAGE = rf"({_REGISTRY}/)?[a-z0-9][a-z0-9._-]*(/[a-z0-9][a-z0-9._-]*)*(:\w[\w.-]*)?(@\w+:\w+)?"
# What Kubernetes takes in a container's limits, besides cpu and memory.
CLUSTER_RESOURCE = (
    r"ephemeral-storage|hugepages-[0-9]+[KMG]i"
    r"|[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?/[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
)
_QUANTITY = r"[0-9]{1,19}(\.[0-9]{1,9})?([KMGTPE]i|[mkMGTPE])?"
_ACCOUNT = r"\w[\w.-]{0,63}"


class Progress(Struct, frozen=True):
    """How far an image has been pulled."""

    image: str
    done_bytes: int = 0
    # Grows as the engine learns of further layers.
    total_bytes: int = 0
    finished: bool = False


OnProgress = Callable[[Progress], None]


class ImageChoice(Struct, frozen=True, kw_only=True):
    """The image that a container runs in place of the one asked for, and any doubts about it."""

    container: str
    asked: str
    image: str
    reason: str = ""
    warnings: tuple[str, ...] = ()


def is_image_name(text: str) -> bool:
    return bool(re.fullmatch(_IMAGE, text, re.ASCII))


def parse_restart(text: object) -> tuple[str, int]:
    """Return the policy, and for `on-failure:N` the most restarts. 0 is no limit."""
    if isinstance(text, str) and (match := re.fullmatch(r"on-failure:([1-9][0-9]{0,5})", text)):
        return "on-failure", int(match[1])
    checks.check_choice(text, "restart", RESTART_POLICIES)
    # `stop` is final for both, so the two mean the same.
    return "always" if text == "unless-stopped" else str(text), 0


def normalize_accounts(owner: Struct) -> None:
    """Check and normalise `user`, `group` and `extra_groups`, which take names or numbers."""
    for field in ("user", "group"):
        if (value := getattr(owner, field)) is not None:
            force_setattr(owner, field, _account(value, field))
    groups = checks.as_tuple(getattr(owner, "extra_groups"), "extra_groups")  # noqa: B009
    force_setattr(owner, "extra_groups", tuple(_account(each, "extra_groups") for each in groups))


def _account(value: object, field: str) -> str:
    if not re.fullmatch(_ACCOUNT, text := checks.as_text(value, field, numbers=True), re.ASCII):
        raise InvalidField(field, f"{quote(value)} is not a name or a number", "Write 1000.")
    return text


class Container(Struct, frozen=True, kw_only=True):
    """One program of a workload. Without `gpus` it sees no device."""

    name: str = "main"
    image: str | None = None
    command: Sequence[str] = ()
    args: Sequence[str] = ()
    script: str | None = None
    working_dir: str | None = None
    env: Mapping[str, str] = {}
    pass_env: Sequence[str] = ()
    gpus: Gpus | None = None
    pull: str = "missing"
    files: Sequence[File] = ()
    mounts: Sequence[Mount] = ()
    ports: Sequence[str] = ()
    cpus: str | None = None
    memory: str | None = None
    ulimits: Mapping[str, str] = {}
    user: str | None = None
    group: str | None = None
    extra_groups: Sequence[str] = ()
    read_only_root: bool = False
    cap_add: Sequence[str] = ()
    cap_drop: Sequence[str] = ()
    privileged: bool = False
    readiness: Check | None = None
    liveness: Check | None = None
    restart: str | None = None
    sidecar: bool = False
    cluster_resources: Mapping[str, str] = {}
    device_nodes: Sequence[str] = ()
    security_options: Sequence[str] = ()
    init: bool = False

    def __post_init__(self) -> None:
        checks.check_name(self.name)
        for field in ("command", "args", "ports", "pass_env", "cap_add", "cap_drop"):
            force_setattr(self, field, checks.as_words(getattr(self, field), field))
        for field in ("image", "script", "working_dir", "cpus", "memory"):
            if (value := getattr(self, field)) is not None:
                force_setattr(self, field, checks.as_text(value, field, numbers=field == "cpus"))
        for field in ("read_only_root", "privileged", "sidecar", "init"):
            checks.check_flag(getattr(self, field), field)
        for field, kind in (("gpus", Gpus), ("readiness", Check), ("liveness", Check)):
            if (value := getattr(self, field)) is not None:
                checks.check_kind(value, field, kind)
        force_setattr(self, "env", checks.as_mapping(self.env, "env", r"[^=]+"))
        normalize_accounts(self)
        self._check_program()
        self._check_paths()
        self._check_limits()
        self._check_access()
        self._check_cluster_resources()

    def _check_program(self) -> None:
        if self.image is not None and not is_image_name(self.image):
            raise InvalidField(
                "image", f"{quote(self.image)} is not an image", "Write name:tag, in lower case."
            )
        if self.script and self.command:
            raise InvalidField("script", "is given beside a command", "Keep one of them.")
        if not (self.command[0] if self.command else self.image or self.script):
            raise InvalidField("command", "is missing", "Say what to run: [python, train.py].")
        checks.check_choice(self.pull, "pull", PULL_POLICIES)
        if self.restart is not None:
            parse_restart(self.restart)

    def _check_paths(self) -> None:
        seen = set()
        for field, kind in (("mounts", Mount), ("files", File)):
            force_setattr(self, field, checks.as_tuple(getattr(self, field), field))
            for at, part in enumerate(getattr(self, field)):
                checks.check_kind(part, f"{field}[{at}]", kind)
                if part.path in seen:
                    raise InvalidField(f"{field}[{at}].path", f"{quote(part.path)} is used twice")
                seen.add(part.path)

    def _check_limits(self) -> None:
        for at, text in enumerate(self.ports):
            parse_ports(text, f"ports[{at}]")
        if self.cpus is not None:
            parse_millicores(self.cpus)
        if self.memory is not None:
            parse_bytes(self.memory, "memory")
        force_setattr(self, "ulimits", checks.as_mapping(self.ulimits, "ulimits", numbers=True))
        for name, text in self.ulimits.items():
            parse_ulimit(name, text)
        for field in ("cap_add", "cap_drop"):
            for name in getattr(self, field):
                if not re.fullmatch(r"[A-Za-z_]+", name):
                    raise InvalidField(field, f"{quote(name)} is no capability", "Write IPC_LOCK.")

    def _check_access(self) -> None:
        parsers = {"device_nodes": parse_device_node, "security_options": parse_security_option}
        for field, parse in parsers.items():
            force_setattr(self, field, checks.as_words(getattr(self, field), field))
            for at, text in enumerate(getattr(self, field)):
                parse(text, f"{field}[{at}]")

    def _check_cluster_resources(self) -> None:
        given = checks.as_mapping(self.cluster_resources, "cluster_resources", numbers=True)
        force_setattr(self, "cluster_resources", given)
        for name, amount in given.items():
            field = f"cluster_resources.{name}"
            if not re.fullmatch(CLUSTER_RESOURCE, name):
                remedy = "Write DOMAIN/NAME, hugepages-SIZE or ephemeral-storage."
                raise InvalidField(field, "is no resource of a cluster", remedy)
            if not re.fullmatch(_QUANTITY, amount):
                raise InvalidField(field, f"{quote(amount)} is not a quantity", "Write 1, or 2Gi.")

    def script_text(self) -> str:
        """Return the script without a byte order mark or Windows line ends."""
        return (self.script or "").removeprefix("\ufeff").replace("\r\n", "\n")

    def program(self, script_path: str) -> tuple[str, ...]:
        """Return the command, or the script's interpreter and where the script will be."""
        if not self.script:
            return tuple(self.command)
        first_line = self.script_text().partition("\n")[0]
        interpreter = first_line[2:].strip().split(None, 1) if first_line.startswith("#!") else []
        return (*(interpreter or ["/bin/sh"]), script_path)
