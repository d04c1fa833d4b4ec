"""Settings: a flag, then a `GPUYARD_*` variable, then a TOML file. Read once, then passed in."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict

from gpuyard.model import checks
from gpuyard.model.errors import InvalidField, InvalidInput
from gpuyard.model.units import parse_bytes, parse_duration
from gpuyard.model.vendor_terms import VendorTerms

SYSTEM_FILE = "/etc/gpuyard/config.toml"
SHARED_FOLDER = "/var/lib/gpuyard"
PathArgument = str | os.PathLike[str]
DeviceVariables = Literal["numbers", "uuids", "hip"]


class ShareTerms(Struct, frozen=True, kw_only=True):
    """The settings that are stored with a workload, since its helpers may have other ones."""

    # None leaves it to the limiter's estimate.
    context_bytes: int | None = None
    stops_when_over: bool = False
    check_seconds: float = 5
    device_variables: DeviceVariables = "numbers"


class Settings(Struct, frozen=True, kw_only=True):
    home: str | None = None
    sysroot: str | None = None
    simulate: str | None = None
    driver_timeout_seconds: float = 10
    grace_seconds: float = 10
    on_end: str | None = None
    policy: Literal["binpack", "spread"] = "binpack"
    filters: tuple[str, ...] = ()
    scores: tuple[str, ...] = ("numa",)
    bind: str = "affinity"
    # None is "default" on this host, and in a cluster its context's.
    namespace: str | None = None
    engine: Literal["auto", "docker", "podman", "kubernetes"] = "auto"
    context: str | None = None
    cluster_devices: Literal["auto", "shares", "plugin", "dra", "variables"] = "auto"
    service_type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    device_access: Literal["auto", "cdi", "runtime", "own"] = "auto"
    device_variables: DeviceVariables = "numbers"
    cdi_folders: tuple[str, ...] = ()
    registry: str | None = None
    registry_user: str | None = None
    registry_password: str | None = None
    runner_images: bool = True
    check_images: bool = True
    bind_address: str | None = None
    log_size: str = "1Gi"
    keep_ended: int | None = None
    keep_ended_for: str | None = None
    strict_compute: bool = False
    context_memory: str = "auto"
    memory_oversubscription: float = 1
    over_share: Literal["report", "stop"] = "report"
    share_check_seconds: float = 5
    # The cards in MIG mode on which partitions may be made: ids, indexes, PCI addresses or "all".
    partition_devices: tuple[str, ...] = ()
    # Inside a container or a pod, whose workloads start beside it and take after it.
    mirror: bool = False
    mirror_name: str | None = None
    mirror_env: tuple[str, ...] = ("*",)
    mirror_ignore_env: tuple[str, ...] = ()
    mirror_ignore_mounts: tuple[str, ...] = ()
    mirror_ignore_devices: tuple[str, ...] = ()
    mirror_host_paths: tuple[str, ...] = ()
    vendors: dict[str, VendorTerms] = {}

    def __post_init__(self) -> None:
        for field in ("driver_timeout_seconds", "grace_seconds"):
            checks.check_seconds(getattr(self, field), field)
        if self.namespace is not None:
            checks.check_name(self.namespace, "namespace")
        parse_bytes(self.log_size, "log_size")
        if self.keep_ended is not None:
            checks.check_integer(self.keep_ended, "keep_ended", 0, 1_000_000_000)
        if self.keep_ended_for is not None:
            parse_duration(self.keep_ended_for, "keep_ended_for")
        checks.check_seconds(self.share_check_seconds, "share_check_seconds", 0.1)
        self.share_terms()
        if not 1 <= self.memory_oversubscription <= 100:
            problem = f"{self.memory_oversubscription} is not possible"
            raise InvalidField("memory_oversubscription", problem, "Use a factor from 1 to 100.")
        if self.bind_address is not None:
            checks.ip_address(self.bind_address, "bind_address")
        for field in ("mirror_ignore_mounts", "mirror_ignore_devices", "mirror_host_paths"):
            for path in (each for each in getattr(self, field) if not each.startswith(("/", "*"))):
                raise InvalidField(field, f"{path!r} is not a full path", "Write /data.")

    def state_root(self) -> str:
        if self.home or os.path.isdir(SHARED_FOLDER):
            return self.home or SHARED_FOLDER
        return private_folder()

    def share_terms(self) -> ShareTerms:
        context, words = self.context_memory, {"auto": None, "0": 0}
        return ShareTerms(
            context_bytes=words[context]
            if context in words
            else parse_bytes(context, "context_memory"),
            stops_when_over=self.over_share == "stop",
            check_seconds=self.share_check_seconds,
            device_variables=self.device_variables,
        )


def private_folder() -> str:
    """Return the state folder of a user who has neither named one nor run `setup`."""
    # Per host, since a home folder is often mounted on several.
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.abspath(f"{state}/gpuyard/{os.uname().nodename}")


def load_settings(config: PathArgument | None = None, **flags: PathArgument | None) -> Settings:
    """Read the settings. `flags` are the path-like ones of a command line or a constructor."""
    values: dict[str, Any] = {}
    for path in _files(config):
        values |= _from_file(path)
    for field in Settings.__struct_fields__:
        if text := os.environ.get(f"GPUYARD_{field.upper()}"):
            values[field] = _from_variable(field, text)
    for field, flag in flags.items():
        if flag is not None:
            values[field] = os.fspath(flag) if isinstance(flag, os.PathLike) else flag
            checks.check_text(values[field], field)
            if not values[field]:
                raise InvalidField(field, "is empty", "Give it a value, or leave it out.")
    for field in ("home", "sysroot"):
        if values.get(field):
            values[field] = os.path.abspath(os.path.expanduser(values[field]))
    if values.get("sysroot") and not os.path.isdir(values["sysroot"]):
        cause = f"the sysroot {values['sysroot']} is not a folder"
        raise InvalidInput(cause, "Check GPUYARD_SYSROOT and config.toml.")
    return Settings(**values)


def _files(config: PathArgument | None) -> list[str]:
    if named := config or os.environ.get("GPUYARD_CONFIG"):
        return [os.fspath(named)]
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return [path for path in (SYSTEM_FILE, f"{folder}/gpuyard/config.toml") if os.path.exists(path)]


def _from_variable(field: str, text: str) -> object:
    if field in ("home", "sysroot", "simulate"):
        return text  # The usual case, which should not pay for importing the schema reader.
    from gpuyard.inputs import schema
    from gpuyard.inputs.nodes import Node

    if field == "vendors":
        from gpuyard.inputs import yaml_reader

        root = Node({field: yaml_reader.parse(text, "GPUYARD_VENDORS")})
        with schema.locating(root, "GPUYARD_VENDORS"):
            return schema.build(Settings, root).vendors
    is_list = isinstance(getattr(Settings(), field), tuple)
    value = [Node(word) for word in text.replace(",", " ").split()] if is_list else text
    try:
        return getattr(schema.build(Settings, Node({field: Node(value)})), field)
    except InvalidField as error:
        raise InvalidInput(f"GPUYARD_{field.upper()}: {error.problem}", error.remedy) from None


def _from_file(path: str) -> Mapping[str, object]:
    from gpuyard.inputs import schema, toml_reader
    from gpuyard.inputs.text import read_file

    root = toml_reader.parse(read_file(path), path, example='policy = "spread"')
    given = root.value if isinstance(root.value, dict) else {}
    with schema.locating(root, path):
        for field in sorted(given.keys() & {"max_passes", "max_pass_seconds"}):
            raise InvalidField(field, "is gone, since the queue backfills", "Delete that line.")
        values = asdict(schema.build(Settings, root))
    return {field: value for field, value in values.items() if field in given}
