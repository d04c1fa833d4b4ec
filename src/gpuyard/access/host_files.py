"""The device nodes and driver files of this host that a vendor's devices need."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from glob import escape, glob

from msgspec.structs import asdict

from gpuyard.access.driver_files import find_installation
from gpuyard.access.loader_cache import CacheUpdate
from gpuyard.hardware.libraries import HOST_FOLDERS, SYSTEM_FOLDERS, Finder
from gpuyard.hardware.vendors import Injection, Vendors
from gpuyard.hardware.vendors.rows import Paravirtual
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.errors import CannotStart
from gpuyard.system.sysfs import list_names, read_text


def filled_in(pattern: str, device: Device) -> str:
    fields = asdict(device)
    for name in (each for each in re.findall(r"\{(\w+)\}", pattern) if fields[each] is None):
        raise CannotStart(
            f"{pattern} needs the {name} of {device.id}, which its driver does not give",
            f"Change the pattern in the setting vendors.{device.vendor}.",
        )
    return pattern.format(**fields)


class HostFiles:
    """This host's files for devices.

    Each result maps a path in the container to the host's, which is under the sysroot.
    """

    def __init__(
        self, inventory: Inventory, sysroot: str | None, vendors: Vendors, *, is_host: bool = False
    ) -> None:
        """Set it up. `is_host` says that the sysroot is a whole host's, as a pod sees it."""
        self.root = (sysroot or "").rstrip("/")
        self._inventory, self.vendors = inventory, vendors
        # A simulated host must never hand out this machine's real devices.
        self.exists = bool(sysroot) or not inventory.simulated
        self._is_complete = (is_host or not sysroot) and not inventory.simulated

    def _present(self, paths: Iterable[str]) -> dict[str, str]:
        return {p: self.root + p for p in paths if self.exists and os.path.exists(self.root + p)}

    def _matching(self, patterns: Iterable[str]) -> dict[str, str]:
        found = (path for each in patterns for path in sorted(glob(escape(self.root) + each)))
        return self._present(path.removeprefix(self.root) for path in found)

    def paravirtual(self, vendor: str) -> Paravirtual | None:
        """Return how this host reaches the vendor's cards, if it is a guest such as WSL2."""
        row = self.vendors[vendor].injection
        guest = row.paravirtual
        if guest and self._present([guest.node]) and not self._present(row.shared_nodes):
            return guest
        return None

    def shared_nodes(self, vendor: str) -> dict[str, str]:
        if self.paravirtual(vendor):
            return {}
        row = self.vendors[vendor].injection
        stand_ins = self._matching(row.node_stand_ins.values())
        nodes = {name: stand_ins[x] for name, x in row.node_stand_ins.items() if x in stand_ins}
        missing = [x for x in row.shared_nodes if x not in nodes and not self._present([x])]
        if self._is_complete and missing:
            _make_nodes(row, missing, self.root)
        return self._present(row.shared_nodes) | self._matching(row.optional_nodes) | nodes

    def node_names(self, device: Device) -> list[str]:
        """List the nodes without which the device cannot be opened."""
        if guest := self.paravirtual(device.vendor):
            return [guest.node]
        row = self.vendors[device.vendor].injection
        names = [filled_in(row.node, device)] if row.node else []
        names += [name for name in device.device_nodes if name not in names]
        for pattern in row.partition_capabilities if device.gpu_instance_id is not None else ():
            path = filled_in(pattern, device)
            match = re.search(r"DeviceFileMinor: (\d+)", read_text(self.root + path) or "")
            names.append(row.capability_node + match[1] if match else path)
        return names

    def own_nodes(self, device: Device) -> dict[str, str]:
        row, names = self.vendors[device.vendor].injection, self.node_names(device)
        if self._is_complete and len(self._present(names)) < len(names):
            _run_all(_own_node_makers(row, device), self.root)
        if not self._inventory.simulated:
            for name in (name for name in names if not os.path.exists(self.root + name)):
                raise CannotStart(
                    f"device {self._inventory.label(device)} needs {self.root}{name}, "
                    "which does not exist",
                    "Check the driver's installation.",
                )
        if row.sibling_nodes and names:
            found = glob(escape(self.root) + filled_in(row.sibling_nodes, device))
            names += [f"{os.path.dirname(names[0])}/{os.path.basename(path)}" for path in found]
        if row.render_nodes and device.pci_address and device.gpu_instance_id is None:
            found = glob(escape(self.root) + filled_in(row.render_nodes, device))
            names += [f"/dev/dri/{os.path.basename(path)}" for path in found]
        optional = (filled_in(pattern, device) for pattern in row.optional_own_nodes)
        return self._present(names) | self._matching(optional)

    def config_mounts(self, device: Device) -> dict[str, str]:
        """Return the mount of a partition's file, without which its nodes open the whole card."""
        folder, name = os.path.split(device.config_file or "")
        inside = self.vendors[device.vendor].injection.config_folders.get(folder)
        if inside is None:
            return {}
        source = f"{self.root}{folder}/{name}"
        if self.exists and os.path.isfile(source):
            return {f"{inside}/{name}": source}
        if self._inventory.simulated:
            return {}
        raise CannotStart(
            f"device {self._inventory.label(device)} needs {source}, which does not exist",
            "Its partition may have been destroyed; `gpuyard devices` lists what there is.",
        )

    def nic_nodes(self, nics: Iterable[str]) -> dict[str, str]:
        folders = [f"{self.root}/sys/class/infiniband/{n}/device/infiniband_verbs" for n in nics]
        names = [name for folder in folders for name in list_names(folder)]
        return self._present(f"/dev/infiniband/{name}" for name in names and [*names, "rdma_cm"])

    def driver(self, devices: Sequence[Device]) -> tuple[dict[str, str], CacheUpdate | None]:
        """Return the mounts of one vendor's driver, and what the loader must be told of them."""
        device = devices[0]
        row = self.vendors[device.vendor].injection
        mounts = self._matching((*row.mounts, *row.variant_mounts.get(device.variant or "", ())))
        for path, source in self._matching(row.loadable).items():
            mounts |= {f"{folder}/{os.path.basename(path)}": source for folder in SYSTEM_FOLDERS}
        if not (row.driver_files and self.exists):
            return mounts, None
        guest, version = self.paravirtual(device.vendor), device.driver_version or ""
        library = self.vendors[device.vendor].library
        folders = Finder(self.root).host_folders(library) if library else list(HOST_FOLDERS)
        if guest:
            folders, mounts = [guest.library_folder], mounts | self._present(guest.mounts)
        found = find_installation(
            row.driver_files,
            version,
            self.root,
            folders,
            required=row.libraries[0],
            any_version=bool(guest),
        )
        if not found.mounts:
            if self._is_complete:
                raise CannotStart(
                    f"{row.libraries[0]}.so.{version} is in none of " + ", ".join(folders),
                    "Install the driver's compute libraries, or name their folder in the setting "
                    f"vendors.{device.vendor}.library_folders.",
                )
            return mounts, None
        excluded = row.driver_files.compat_excludes
        refuses_compat = guest or any(word in each.name for each in devices for word in excluded)
        update = CacheUpdate(
            library_names=found.library_names,
            driver_version=version,
            compat_folder="" if refuses_compat else row.driver_files.compat_folder,
        )
        return mounts | found.mounts, update


def _run_all(commands: Iterable[Sequence[str]], root: str) -> None:
    import subprocess

    for words in commands:
        with suppress(OSError, subprocess.TimeoutExpired):
            command = ("chroot", root, *words) if root else words
            subprocess.run(command, capture_output=True, timeout=30, check=False)


def _make_nodes(row: Injection, missing: Iterable[str], root: str) -> None:
    _run_all(row.node_makers, root)
    for name in (name for name in missing if not os.path.exists(root + name)):
        remedy = "; ".join(map(" ".join, row.node_makers))
        raise CannotStart(
            f"the driver's {name} does not exist", remedy and f"Run as root: {remedy}"
        )


def _own_node_makers(row: Injection, device: Device) -> Iterator[Sequence[str]]:
    fields = asdict(device)
    if row.own_node_maker:
        yield [word.format(**fields) for word in row.own_node_maker]
    if row.capability_maker and device.gpu_instance_id is not None:
        for pattern in row.partition_capabilities:
            yield [*row.capability_maker, pattern.format(**fields)]


def owning_groups(host_paths: Iterable[str]) -> tuple[int, ...]:
    """Return the groups that a user needs to open these paths, by number: images lack the names."""
    found = [os.stat(path) for path in host_paths]
    return tuple(sorted({each.st_gid for each in found if each.st_mode & 0o066 == 0o060}))
