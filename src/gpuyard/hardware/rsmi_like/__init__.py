"""Vendors whose library is shaped like ROCm SMI. AMD itself is read without one."""

import os
from collections.abc import Iterable, Iterator, Sequence
from ctypes import byref, c_bool, c_uint16, c_uint32, c_uint64
from importlib import import_module
from itertools import combinations

from msgspec.structs import replace

from gpuyard.hardware.amd import kfd
from gpuyard.hardware.binding import Binding, CallFailed, checked_count
from gpuyard.hardware.probe import Detection, Probe
from gpuyard.hardware.rsmi_like import api
from gpuyard.hardware.rsmi_like.cards import processes_by_card, read_device
from gpuyard.hardware.rsmi_like.dialects import DIALECTS, Dialect
from gpuyard.model.devices import Device, Link
from gpuyard.system.sysfs import read_text


def detect(probe: Probe) -> Detection:
    vendor, dialect = probe.vendor, DIALECTS[probe.vendor.name]
    modules = [f"{probe.root}/sys/module/{name}" for name in dialect.kernel_modules]
    library = Binding(probe, "rsmi_", errors=api.ERRORS)
    try:
        library.call("init", c_uint64(0))
    except CallFailed as failure:
        if failure.status != api.INIT_ERROR or any(map(os.path.isdir, modules)):
            raise
        return Detection("absent", f"the {vendor.title} driver is not loaded")
    count = checked_count(library.require(c_uint32, "num_monitor_devices").value)
    # Each of these libraries may list the other vendors' cards too.
    indexes = [
        index
        for index in range(count)
        if library.number("dev_vendor_id_get", index, kind=c_uint16) in (None, vendor.pci_vendor_id)
    ]
    if not indexes:
        return Detection("absent", f"{probe.library_path} lists no {vendor.title} device")
    driver_version = _first_text(f"{module}/version" for module in modules)
    runtime_version = _first_text(probe.root + path for path in dialect.runtime_version_files)
    nodes = [node for node in kfd.read_nodes(probe.root)[0] if node.get("simd_count")]
    processes = processes_by_card(library, count)
    cards = []
    for index in indexes:
        card = _with_kfd_facts(read_device(library, index), nodes)
        reading = replace(card.reading, processes=processes[index] if processes else None)
        cards.append(
            replace(
                card,
                driver_version=driver_version,
                runtime_version=runtime_version,
                reading=reading,
            )
        )
    links = tuple(_links(library, dialect, cards)) if probe.wants_links else ()
    if dialect.extension:
        cards = import_module(f"{__name__}.{dialect.extension}").completed(probe, cards)
    return Detection("found", "", tuple(cards), links)


def _first_text(paths: Iterable[str]) -> str | None:
    return next(filter(None, map(read_text, paths)), None)


def _with_kfd_facts(card: Device, nodes: Sequence[kfd.Node]) -> Device:
    """Add what KFD knows of the card.

    The runtime counts cards in KFD's order, which need not be the library's.
    """
    for ordinal, node in enumerate(nodes):
        if node.pci_address == card.pci_address:
            hive = node.get("hive_id")
            return replace(
                card,
                selector=str(ordinal),
                architecture=node.gfx_target,
                compute_units=node.compute_units,
                fabric_clique=f"{hive:016x}" if hive else None,
            )
    return replace(card, selector=str(card.index))


def _links(library: Binding, dialect: Dialect, cards: Sequence[Device]) -> Iterator[Link]:
    for a, b in combinations(cards, 2):
        hops, query = c_uint64(), dialect.fabric_query
        kind = library.number("topo_get_link_type", a.index, b.index, byref(hops))
        if kind == api.XGMI or (query and library.number(query, a.index, b.index, kind=c_bool)):
            yield Link(a=a.id, b=b.id, fabric="xgmi")
