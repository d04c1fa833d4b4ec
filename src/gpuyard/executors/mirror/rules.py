"""What a workload does not inherit. Each rule gives the reason, or nothing."""

import base64
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from glob import escape, glob

from gpuyard.access.edits import RESERVED_VARIABLES
from gpuyard.clients.engine.discovery import docker_folder
from gpuyard.executors.mirror.paths import (
    OwnMount,
    Paths,
    is_within,
    kernel_mounts,
    mount_under,
    moved,
)
from gpuyard.hardware.vendors import vendors_of
from gpuyard.inputs.settings import SHARED_FOLDER, SYSTEM_FILE, Settings
from gpuyard.model.errors import InvalidField
from gpuyard.model.names import SELF
from gpuyard.model.parts import OWN_FOLDER
from gpuyard.model.workloads import Workload
from gpuyard.system.sysfs import read_text

TOKEN_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"
_DEVICE_VARIABLES = ("*VISIBLE*", "NVIDIA_MIG_*", "NVIDIA_IMEX_*", "CUDA_DEVICE_*", "CUDA_MPS_*")
_OWN_VARIABLES = (
    *("GPUYARD_*", "GPUSTACK_*", "DOCKER_*", "CONTAINER_*", "CONTAINERS_*", "KUBERNETES_*"),
    *("KUBECONFIG", "REGISTRY_AUTH_FILE", "XDG_*", "LD_PRELOAD", "LD_AUDIT", "LD_LIBRARY_PATH"),
    *("PATH", "HOME", "HOSTNAME", "TERM", "container", "container_uuid"),
)
_OWN_PLACES = (
    *(OWN_FOLDER, "/etc/ld.so.preload", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"),
    *("/run/secrets", "/var/run/secrets", "/proc", "/sys"),
    # NVIDIA's runtime reads the names of mounts in these as a request for devices.
    *("/run/nvidia-container-devices", "/var/run/nvidia-container-devices"),
)
_ENGINES = ("docker.sock", "docker", "podman", "containerd", "crio", "k3s", "user")
# Of the host. A mount may neither hold one nor lie in one.
_HOST_PLACES = {
    **{f"{run}/{x}": "an engine's socket" for run in ("/run", "/var/run") for x in _ENGINES},
    **dict.fromkeys(("/etc/cdi", "/run/cdi", "/var/run/cdi"), "the engine's CDI specs"),
    **dict.fromkeys(("/var/lib/kubelet", "/etc/kubernetes"), "the kubelet's credentials"),
    SHARED_FOLDER: "the state folder",
    "/dev": "the host's devices",
    "/proc": "the host's processes",
    "/sys": "the host's devices",
}
# Volumes lie in these, so only a mount that holds one whole is withheld.
_ENGINE_STORES = ("/var/lib/docker/volumes", "/var/lib/containers/storage", "/var/lib/containerd")
# Ways to a card that are no vendor's own.
_COMMON_NODES = ("/dev/dri/", "/dev/accel", "/dev/vfio/", "/dev/dxg", "/dev/mem", "/dev/nvidia")
_COMMON_DRIVERS = ("drm", "accel", "vfio")
_WEB_TOKEN = r"eyJ[\w-]+\.(eyJ[\w-]+)\."


def check_name(workload: Workload) -> None:
    if workload.name == SELF:
        raise InvalidField("name", f"{SELF} is gpuyard's own container", "Choose another.")


def has_account_token(text: str) -> bool:
    claims = (x + "==" for x in re.findall(_WEB_TOKEN, text, re.ASCII) if len(x) % 4 != 1)
    return any(b"system:serviceaccount:" in base64.urlsafe_b64decode(each) for each in claims)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_listed(path: str, patterns: Iterable[str]) -> bool:
    """Return whether a pattern names the path. A folder stands for all that is in it."""
    return any(_matches(f"{path}/", [f"{each.rstrip('/')}/*"]) for each in patterns)


def _overlap(first: str, second: str) -> bool:
    return is_within(first, second) or is_within(second, first)


def _stat(path: str) -> os.stat_result | None:
    with suppress(OSError):
        return os.stat(path)
    return None


class Rules:
    def __init__(self, settings: Settings, paths: Paths, socket_path: str | None = None) -> None:
        self._settings, self._paths, self._kernel = settings, paths, kernel_mounts()
        env, config = os.environ, os.environ.get("XDG_CONFIG_HOME") or "~/.config"
        logins = (
            *(env.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep),
            *(f"{docker_folder(env)}/config.json", env.get("REGISTRY_AUTH_FILE")),
            *(env.get("GPUYARD_CONFIG"), SYSTEM_FILE, f"{config}/gpuyard/config.toml"),
        )
        files = (os.path.expanduser(each) for each in logins if each)
        self._guarded = {path: "gpuyard's own logins" for path in files if os.path.exists(path)}
        self._guarded[settings.state_root()] = "the state folder"
        if socket_path:
            self._guarded[socket_path] = "the engine's socket"

    def variable(self, name: str, value: str) -> str:
        settings = self._settings
        if _matches(name, settings.mirror_ignore_env):
            return "it is in mirror_ignore_env"
        if not _matches(name, settings.mirror_env):
            return "it is not in mirror_env"
        chosen_by = (
            (row.selector_variable, row.mask_variable, row.injection.runtime_variable)
            for row in vendors_of(self._settings.vendors).values()
        )
        is_vendors = name in RESERVED_VARIABLES or any(name in each for each in chosen_by)
        if _matches(name, _OWN_VARIABLES):
            return "it is about gpuyard's own container"
        if is_vendors or _matches(name, _DEVICE_VARIABLES):
            return "it chooses devices"
        return "it holds a service account's token" if has_account_token(value) else ""

    def mount(self, mount: OwnMount) -> str:
        if _is_listed(mount.path, self._settings.mirror_ignore_mounts):
            return "it is in mirror_ignore_mounts"
        if what := next(self._exposed_by(mount), None):
            return f"it would expose {what}"
        is_own = any(is_within(mount.path, each) for each in _OWN_PLACES)
        return "it is about gpuyard's own container" if is_own else ""

    def _exposed_by(self, mount: OwnMount) -> Iterator[str]:
        for path, what in self._guarded.items():
            if self._shares_files(mount, path):
                yield what
        source = mount.host_path and os.path.normpath(f"/{mount.host_path.lstrip('/')}")
        if source and not is_within(source, "/dev/shm"):
            yield from (what for path, what in _HOST_PLACES.items() if _overlap(source, path))
            yield from ("an engine's store" for x in _ENGINE_STORES if is_within(x, source))
        if found := _stat(mount.path):
            if not (stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode)):
                yield "a socket or a device"
            is_file = stat.S_ISREG(found.st_mode)
            token = mount.path if is_file else f"{mount.path}/token"
            if is_token_file(token):
                yield "a service account's token"

    def _shares_files(self, mount: OwnMount, path: str) -> bool:
        other = self._paths.outside(path)
        if other is None:
            return False
        if mount.host_path and other.host_path and _overlap(mount.host_path, other.host_path):
            return True
        # By the kernel's names too, since the host's may lead through symbolic links.
        return _overlap(self._identity(mount.path), self._identity(path))

    def _identity(self, path: str) -> str:
        real = os.path.realpath(path)
        mount = mount_under(real, self._kernel)
        return mount.device + moved(real, mount.path, mount.root).rstrip("/") if mount else real

    def device(self, path: str, host_path: str) -> str:
        if _is_listed(path, self._settings.mirror_ignore_devices):
            return "it is in mirror_ignore_devices"
        return "accelerators come only by a grant" if self._is_card(path, host_path) else ""

    def _is_card(self, path: str, host_path: str) -> bool:
        prefixes: set[str] = {*_COMMON_NODES}
        for row in vendors_of(self._settings.vendors).values():
            own = row.injection
            named = (own.node or "", *own.shared_nodes, *own.optional_own_nodes)
            stems = (re.split(r"[{*]", each)[0] for each in (*row.node_prefixes, *named))
            prefixes.update(filter(None, stems))
        for name in map(os.path.normpath, (path, host_path)):
            if any(name.startswith(each) or is_within(each, name) for each in prefixes):
                return True
        found = _stat(path)
        if found is None or not stat.S_ISCHR(found.st_mode):
            return False
        # Under another name, its number gives it away.
        roots = {"", (self._settings.sysroot or "").rstrip("/")}
        cards = (_stat(x) for root in roots for p in prefixes for x in glob(f"{escape(root + p)}*"))
        if any(each and each.st_rdev == found.st_rdev for each in cards):
            return True
        listed = (read_text("/proc/devices") or "").partition("Block devices")[0]
        drivers = re.findall(rf"(?m)^ *{os.major(found.st_rdev)} (\S+)", listed)
        names = {each.removeprefix("/dev/") for each in prefixes} - {"mem"}
        return any(each.startswith((*names, *_COMMON_DRIVERS)) for each in drivers)


def is_token_file(path: str) -> bool:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, errors="replace") as file:
                return has_account_token(file.read(1 << 16))
    return False
