"""A container's share on disk: the limiter, its limits, and what its processes count in."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.access.limits import DeviceLimit, Limits
from gpuyard.hardware.vendors import VENDORS, Limiter
from gpuyard.model.parts import OWN_FOLDER
from gpuyard.system.sysfs import list_names

NATIVE_FOLDER = f"{os.path.dirname(os.path.dirname(__file__))}/_native"
# As in native/limiter/core/usage.h.
USAGE_HEAD_BYTES, SLOT_BYTES, MOST_PROCESSES = 2048, 32, 1024
# As in native/limiter/cuda/gate.h.
_GATE_BYTES = 8192
# The loader splits its variables at these, and expands what follows a dollar.
LOADER_SEPARATORS = " :$"
NO_LIMITER = "gpuyard has no limiter for these devices"
_PRELOAD_VARIABLE, _PRELOAD_FILE = "LD_PRELOAD", "/etc/ld.so.preload"
_LIMITERS = [vendor.limiter for vendor in VENDORS.values() if vendor.limiter]


class Share(Struct, frozen=True, kw_only=True):
    """`folder` is its owner's alone. `neighbours` has a folder per device, which all can read."""

    folder: str
    neighbours: str
    limits: Limits
    # The ids of the workload's other bookings, as a pod has one for each DRA claim.
    other_entry_ids: tuple[str, ...] = ()

    @property
    def limiters(self) -> list[Limiter]:
        vendors = dict.fromkeys(device.vendor for device in self.limits.devices)
        return [limiter for name in vendors if (limiter := VENDORS[name].limiter)]

    def host_obstacle(self, separators: str) -> str:
        """Say why this host cannot give the limiter to any program, or return nothing."""
        if not self.limiters:
            return NO_LIMITER
        if not all(os.access(f"{NATIVE_FOLDER}/{each.library}", os.R_OK) for each in self.limiters):
            return "this installation of gpuyard has no readable limiter"
        if set(separators) & set(self.folder):
            return f"the state folder's path has one of {separators!r}, which would split it"
        owner_folder = os.path.dirname(os.path.dirname(self.folder))
        with suppress(OSError):
            if os.statvfs(owner_folder).f_flag & os.ST_NOEXEC:
                return "the state folder is on a file system mounted noexec"
        return ""

    def variables(self, *, in_container: bool) -> dict[str, str]:
        """Libraries to add to the loader's variables. In a container a file does the preloading."""
        root = OWN_FOLDER if in_container else self.folder
        return {
            each.variable: f"{root}/limits/{each.library}"
            for each in self.limiters
            if not (in_container and each.variable == _PRELOAD_VARIABLE)
        }

    def mounts(self) -> tuple[dict[str, str], dict[str, str]]:
        """The read-only ones, and the writable ones, which are files so that nothing can be added.

        The limits come in their folder, since a mounted file would miss its replacement.
        """
        read_only = {
            f"{OWN_FOLDER}/limits": f"{self.folder}/limits",
            f"{OWN_FOLDER}/neighbours": self.neighbours,
        }
        if _PRELOAD_VARIABLE in self.variables(in_container=False):
            read_only[_PRELOAD_FILE] = f"{self.folder}/preload"
        files = [f"{kind}/{d.name}" for kind in ("usage", "activity") for d in self.limits.devices]
        return read_only, {
            f"{OWN_FOLDER}/{name}": f"{self.folder}/{name}" for name in [*files, "gate"]
        }

    def create(self, *, in_container: bool) -> None:
        """The library is copied, so that an upgrade never changes it under a running workload."""
        for name in ("limits", "usage", "activity"):
            os.makedirs(f"{self.folder}/{name}", exist_ok=True)
        os.chmod(f"{self.folder}/limits", 0o755)
        for limiter in self.limiters:
            with open(f"{NATIVE_FOLDER}/{limiter.library}", "rb") as library:
                _write(f"{self.folder}/limits/{limiter.library}", library.read(), 0o555)
            if limiter.variable == _PRELOAD_VARIABLE:
                line = f"{OWN_FOLDER}/limits/{limiter.library}\n"
                _write(f"{self.folder}/preload", line.encode(), 0o444)
        mode = _counting_mode(in_container)
        for device in self.limits.devices:
            zeroes = bytes(USAGE_HEAD_BYTES + SLOT_BYTES * MOST_PROCESSES)
            _write(f"{self.folder}/usage/{device.name}", zeroes, mode)
            _write(f"{self.folder}/activity/{device.name}", b"", mode)
        with suppress(FileExistsError):
            os.symlink(self.neighbours, f"{self.folder}/neighbours")
        self.publish()

    def join_gate(self, siblings: Iterable[str], *, in_container: bool) -> None:
        """Link to the gate in one of the workload's other share folders, or make the first."""
        path = f"{self.folder}/gate"
        if os.path.exists(path):
            return
        os.makedirs(self.folder, exist_ok=True)
        for folder in siblings:
            with suppress(FileNotFoundError):
                os.link(f"{folder}/gate", path)
                return
        _write(path, bytes(_GATE_BYTES), _counting_mode(in_container))

    def publish(self) -> None:
        """Write the limits, and tell the neighbours in the name of a link to its activity."""
        _write(f"{self.folder}/limits/limits", self.limits.encode(), 0o444)
        for device in self.limits.devices:
            path = f"{self.neighbours}/{device.name}/{self._claim(device)}"
            with suppress(FileExistsError):
                os.link(f"{self.folder}/activity/{device.name}", path)
            claims = claims_by_holder(self.neighbours, device.name)
            for old in set(claims.get(self.limits.holder, ())) - {path}:
                os.unlink(old)

    def _claim(self, device: DeviceLimit) -> str:
        limits = self.limits
        strict = limits.strict and device.compute_percent > 0
        return f"{device.compute_percent}_{strict:d}_{limits.priority}_{limits.holder}"

    def with_figures(self, figures: Mapping[str, tuple[int, int]]) -> "Share":
        """Memory and compute, by the device's name."""
        devices = tuple(
            replace(each, memory_bytes=figures[each.name][0], compute_percent=figures[each.name][1])
            if each.name in figures
            else each
            for each in self.limits.devices
        )
        return replace(self, limits=replace(self.limits, devices=devices))


def holder_of(claim: str) -> str:
    return claim.split("_", 3)[-1]


def claims_by_holder(neighbours: str, device_name: str) -> dict[str, list[str]]:
    folder = f"{neighbours}/{device_name}"
    claims: dict[str, list[str]] = {}
    for name in list_names(folder):
        claims.setdefault(holder_of(name), []).append(f"{folder}/{name}")
    return claims


def _counting_mode(in_container: bool) -> int:
    """Return the mode of a file that the workload writes. A container's user can be anyone."""
    return 0o666 if in_container else 0o644


def _write(path: str, data: bytes, mode: int) -> None:
    draft = f"{path}.new"
    with suppress(FileNotFoundError):
        os.unlink(draft)
    with open(draft, "xb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(data)
    os.rename(draft, path)


def with_libraries(env: Mapping[str, str], libraries: Mapping[str, str]) -> dict[str, str]:
    """The loader's variables that change: another share's limiter goes, and ours comes last."""
    changed = {}
    for limiter in _LIMITERS:
        given = env.get(limiter.variable, "")
        kept = [path for path in given.split(":") if path and not path.endswith(limiter.library)]
        if limiter.variable in libraries or limiter.library in given:
            own = libraries.get(limiter.variable)
            changed[limiter.variable] = ":".join([*kept, own] if own else kept)
        tunables = env.get("GLIBC_TUNABLES", "")
        if limiter.tunable and limiter.variable in libraries and limiter.tunable not in tunables:
            changed["GLIBC_TUNABLES"] = ":".join(filter(None, [limiter.tunable, tunables]))
    return changed


def without_limits(env: Mapping[str, str]) -> dict[str, str]:
    """For what a workload submits, which gets limits of its own and may outlive these."""
    return {**env, **with_libraries(env, {})}
