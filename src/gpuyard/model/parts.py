"""The parts of a container: mounts, inline files, device nodes, ports, limits and checks."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import force_setattr

from gpuyard.model import checks
from gpuyard.model.errors import InvalidField, quote
from gpuyard.model.units import parse_bytes

# Where gpuyard puts its own files in a container.
OWN_FOLDER = "/.gpuyard"
ULIMITS = (
    *("as", "core", "cpu", "data", "fsize", "memlock", "msgqueue"),
    *("nice", "nofile", "nproc", "rss", "rtprio", "sigpending", "stack"),
)
_PORTS = r"([0-9]{1,5})(?:-([0-9]{1,5}))?"
_PUBLISHED = rf"(?:(?:(\[[^\]]+\]|[0-9]+\.[0-9.]+):)?(?:{_PORTS})?:)?{_PORTS}(?:/(tcp|udp|sctp))?"
_MOST_PORTS_IN_A_RANGE = 1024


def container_path(value: object, field: str) -> str:
    parts = [part for part in checks.as_text(value, field).split("/") if part not in ("", ".")]
    path = "/" + "/".join(parts)
    if not str(value).startswith("/") or not parts or ".." in parts:
        raise InvalidField(
            field, f"{quote(value)} is no place to mount", "Write a full path: /data."
        )
    if f"{path}/".startswith(f"{OWN_FOLDER}/"):
        raise InvalidField(field, f"{OWN_FOLDER} is gpuyard's own", "Choose another path.")
    return path


class Mount(Struct, frozen=True, kw_only=True):
    """A scratch `volume`, a `host_path`, a `tmpfs`, or an `engine_volume`, which is kept."""

    path: str
    volume: str | None = None
    host_path: str | None = None
    engine_volume: str | None = None
    subpath: str | None = None
    read_only: bool = False
    relabel: bool = False
    create: bool = False
    tmpfs: bool = False
    size: str | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "path", container_path(self.path, "path"))
        for field in ("read_only", "relabel", "create", "tmpfs"):
            checks.check_flag(getattr(self, field), field)
        sources = [f for f in ("volume", "host_path", "engine_volume", "tmpfs") if getattr(self, f)]
        if len(sources) != 1:
            raise InvalidField(
                sources[-1] if sources else "volume",
                "a mount needs exactly one source",
                "Give one of volume, host_path, engine_volume and tmpfs.",
            )
        if self.host_path:
            force_setattr(self, "host_path", checks.as_text(self.host_path, "host_path"))
        elif not self.tmpfs:
            checks.check_name(self.volume or self.engine_volume, sources[0])
        if self.create and not self.host_path:
            raise InvalidField("create", "is for a host_path", "Leave it out.")
        if self.size is not None:
            parse_bytes(checks.as_text(self.size, "size"), "size")
            if not self.tmpfs:
                raise InvalidField("size", "is for a tmpfs", "Leave it out.")
        if self.tmpfs and self.subpath:
            raise InvalidField("subpath", "a tmpfs starts empty", "Leave it out.")
        if self.subpath is not None:
            text = checks.as_text(self.subpath, "subpath")
            parts = [part for part in text.split("/") if part not in ("", ".")]
            if text.startswith("/") or ".." in parts:
                raise InvalidField("subpath", f"{quote(text)} leaves its source", "Write a/b.")
            force_setattr(self, "subpath", "/".join(parts) or None)


class File(Struct, frozen=True, kw_only=True):
    """A read-only file with the given text. `mode` is octal, as chmod takes it."""

    path: str
    content: str
    mode: str = "644"

    def __post_init__(self) -> None:
        force_setattr(self, "path", container_path(self.path, "path"))
        checks.check_text(self.content, "content")
        if not isinstance(self.mode, str) or not re.fullmatch(r"(0o?)?[0-7]{3}", self.mode):
            raise InvalidField(
                "mode", f"{quote(self.mode)} is not a mode", "Write text like '755'."
            )


class DeviceNode(Struct, frozen=True, kw_only=True):
    """A host's device node, or a folder of them, and its place in a container."""

    host_path: str
    path: str
    permissions: str


def parse_device_node(text: str, field: str) -> DeviceNode:
    """Parse Docker's notation: `HOST_PATH[:PATH][:PERMISSIONS]`."""
    match = re.fullmatch(r"(/[^:]*)(?::(/[^:]*))?(?::([rwm]{1,3}))?", text)
    if not match:
        raise InvalidField(field, f"{quote(text)} is no device node", "Write /dev/fuse.")
    return DeviceNode(
        host_path=container_path(match[1], field),
        path=container_path(match[2] or match[1], field),
        permissions=match[3] or "rwm",
    )


def parse_security_option(text: str, field: str) -> tuple[str, str]:
    """Return the name and value of one of Docker's, which may have `:` in place of `=`."""
    match = re.fullmatch(
        r"(seccomp|apparmor|label)[=:](.+)|(no-new-privileges)(?:[=:](true|false))?", text, re.S
    )
    if not match:
        remedy = "Use seccomp=, apparmor=, label= or no-new-privileges."
        raise InvalidField(field, f"{quote(text)} is not supported", remedy)
    return match[1] or match[3], match[2] or match[4] or "true"


class Port(Struct, frozen=True, kw_only=True):
    """A published port. Until it runs, no `host_port` means any free one."""

    address: str
    host_port: int | None
    container_port: int
    protocol: str

    def __str__(self) -> str:
        address = f"[{self.address}]" if ":" in self.address else self.address
        return f"{address}:{self.host_port}->{self.container_port}/{self.protocol}"


def parse_ports(text: str, field: str) -> list[Port]:
    """Parse Docker's notation: `[[ADDRESS:][HOST]:]CONTAINER[/PROTOCOL]`, with ranges."""
    refusal = InvalidField(
        field,
        f"{quote(text)} is not a port mapping",
        "Write 8000:8000 or 127.0.0.1:8000:8000/tcp, with ports from 1 to 65535.",
    )
    match = re.fullmatch(_PUBLISHED, text.strip().lower())
    if not match:
        raise refusal
    inner = range(int(match[4]), int(match[5] or match[4]) + 1)
    outer = range(int(match[2]), int(match[3] or match[2]) + 1) if match[2] else inner
    if not 0 < len(inner) == len(outer) <= _MOST_PORTS_IN_A_RANGE:
        raise refusal
    if not all(0 < number <= 65535 for number in (*inner, *outer)):
        raise refusal
    address = checks.ip_address(match[1].strip("[]"), field) if match[1] else ""
    return [
        Port(
            address=address,
            host_port=host_port if match[2] else None,
            container_port=port,
            protocol=match[6] or "tcp",
        )
        for host_port, port in zip(outer, inner, strict=True)
    ]


def parse_ulimit(name: str, text: str) -> tuple[int, int]:
    """Parse the soft and hard limit from `N` or `SOFT:HARD`. Unlimited is -1."""
    checks.check_choice(name, f"ulimits.{name}", ULIMITS)
    if match := re.fullmatch(r"(-1|\d{1,18})(?::(-1|\d{1,18}))?", text.replace("unlimited", "-1")):
        soft, hard = int(match[1]), int(match[2] or match[1])
        if hard == -1 or 0 <= soft <= hard:
            return soft, hard
    raise InvalidField(
        f"ulimits.{name}", f"{quote(text)} is not a limit", "Write 1024, 1024:4096 or unlimited."
    )


def parse_millicores(text: str) -> int:
    if match := re.fullmatch(r"(\d{1,6})m|(\d{0,4})(?:\.(\d{1,3}))?", text.strip(), re.ASCII):
        millicores = int(match[1] or (match[2] or "") + (match[3] or "").ljust(3, "0"))
        if millicores >= 10:
            return millicores
    raise InvalidField("cpus", f"{quote(text)} is not a number of CPUs", "Write 2, 0.5 or 500m.")


class Check(Struct, frozen=True, kw_only=True):
    """A health check: `exec` (a command), or `tcp`, `http` or `https` (a container's port)."""

    exec: Sequence[str] = ()
    tcp: int | None = None
    http: int | None = None
    https: int | None = None
    host: str | None = None
    path: str = "/"
    headers: Mapping[str, str] = {}
    delay_seconds: float = 0
    interval_seconds: float = 10
    timeout_seconds: float = 5
    retries: int = 3

    def __post_init__(self) -> None:
        force_setattr(self, "exec", checks.as_words(self.exec, "exec"))
        kinds = [k for k in ("exec", "tcp", "http", "https") if getattr(self, k) not in (None, ())]
        if len(kinds) != 1:
            raise InvalidField(
                kinds[-1] if kinds else "http",
                "a check needs exactly one kind",
                "Give one of exec, tcp, http and https.",
            )
        if not self.exec:
            checks.check_integer(getattr(self, kinds[0]), kinds[0], 1, 65535)
        if self.host not in (None, "localhost"):
            checks.ip_address(self.host, "host")
        force_setattr(
            self, "headers", checks.as_mapping(self.headers, "headers", r"[\w!#$%&*+.-]+")
        )
        if not all(value.isascii() and value.isprintable() for value in self.headers.values()):
            raise InvalidField("headers", "a value is not one line of ASCII", "Encode it.")
        if not re.fullmatch(r"/[!-~]*", checks.as_text(self.path, "path")):
            raise InvalidField("path", f"{quote(self.path)} is no URL path", "Write /health.")
        if (self.headers or self.path != "/") and not (self.http or self.https):
            raise InvalidField(kinds[0], "takes no path or headers", "Use http or https.")
        checks.check_seconds(self.delay_seconds, "delay_seconds")
        for field in ("interval_seconds", "timeout_seconds"):
            checks.check_seconds(getattr(self, field), field, least=0.1)
        checks.check_integer(self.retries, "retries", 1, 1_000_000)
