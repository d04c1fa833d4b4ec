"""KFD nodes, grouped into cards and their compute partitions."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuyard.hardware import pci
from gpuyard.hardware.amd import drm, kfd
from gpuyard.hardware.amd.kfd import Node
from gpuyard.hardware.probe import Detection, Probe
from gpuyard.model.devices import Device, Link, Process, partition_index
from gpuyard.system.sysfs import read_text


def read_cards(probe: Probe) -> Detection:
    probe.begin("reading the KFD topology")
    nodes, problems = kfd.read_nodes(probe.root)
    gpu_nodes = [node for node in nodes if node.get("simd_count")]
    selectors = kfd.selectors(gpu_nodes)
    # Grouped by address: newer drivers give each partition a unique id of its own.
    by_card: dict[object, list[Node]] = {}
    for node in gpu_nodes:
        if node.get("vendor_id") == probe.vendor.pci_vendor_id:
            key = node.pci_address if node.can_be_partitioned else node.number
            by_card.setdefault(key, []).append(node)
    if not by_card:
        if problems:
            return Detection("broken", "; ".join(problems))
        return Detection("absent", "KFD lists no AMD GPU")
    groups = list(by_card.values())
    # A card can be split into at most one partition per compute die.
    slots = max(sum(node.get("num_xcc") or 1 for node in group) for group in groups)
    cpu_nodes = [node.number for node in nodes if node.get("cpu_cores_count")]
    unique_ids = [group[0].get("unique_id") for group in groups]
    cards = []
    for index, group in enumerate(groups):
        first, unique_id = group[0], unique_ids[index]
        probe.begin(f"reading card {first.pci_address}")
        is_unique = unique_id and unique_ids.count(unique_id) == 1
        card_id = f"GPU-{unique_id:016x}" if is_unique else f"amd-{first.pci_address}"
        card = _card(probe, group, card_id, index, cpu_nodes)
        if len(group) == 1:
            card = _as_node(probe, card, first, selectors)
        else:
            first_index = partition_index(len(groups) - 1, index, slots, 0)
            card = _with_partitions(probe, card, group, first_index, selectors)
        cards.append(card)
    links = tuple(_xgmi_links(groups, cards)) if probe.wants_links else ()
    return Detection("found", "; ".join(problems), tuple(cards), links)


def _card(
    probe: Probe, group: Sequence[Node], card_id: str, index: int, cpu_nodes: Sequence[int]
) -> Device:
    first = group[0]
    folder = drm.find_folder(probe.root, first)
    numa_node = pci.numa_node(folder)
    if numa_node is None:
        # KFD lists one CPU node per NUMA node, in order, and links each card to its own.
        near = (link.get("node_to") for link in first.links())
        numa_node = next((cpu_nodes.index(to) for to in near if to in cpu_nodes), None)
    mode = None
    if len(group) > 1:
        mode = (read_text(f"{folder}/current_compute_partition") or "partitioned").lower()
    card = Device(
        id=card_id,
        vendor=probe.vendor.name,
        index=index,
        name=drm.product_name(probe.root, folder, first),
        memory_bytes=sum(node.memory_bytes() or 0 for node in group) or None,
        pci_address=first.pci_address,
        numa_node=numa_node,
        cpus=read_text(f"{folder}/local_cpulist")
        or read_text(f"{probe.root}/sys/devices/system/node/node{numa_node}/cpulist"),
        driver_version=read_text(f"{probe.root}/sys/module/amdgpu/version"),
        architecture=first.gfx_target,
        compute_units=sum(node.compute_units or 0 for node in group) or None,
        fabric_clique=f"{first.get('hive_id'):016x}" if first.get("hive_id") else None,
        partition_mode=mode,
    )
    return drm.with_state(card, folder, first)


def _as_node(probe: Probe, device: Device, node: Node, selectors: Mapping[int, str]) -> Device:
    """Add what belongs to the node that programs open, be it a card or a partition."""
    minor = node.get("drm_render_minor") or None
    used = node.process_memory(probe.root)
    processes: tuple[Process, ...] | None = None
    if used is not None:
        processes = tuple(probe.process(pid, size) for pid, size in used.items())
    return replace(
        device,
        minor_number=minor,
        compute_unit_group=node.compute_unit_group if node.compute_units else None,
        render_node=f"/dev/dri/renderD{minor}" if minor else None,
        selector=None if selectors[node.number] == device.id else selectors[node.number],
        reading=replace(device.reading, processes=processes),
    )


def _with_partitions(
    probe: Probe,
    card: Device,
    group: Sequence[Node],
    first_index: int,
    selectors: Mapping[int, str],
) -> Device:
    partitions, folder = [], drm.find_folder(probe.root, group[0])
    memory_mode = read_text(f"{folder}/current_memory_partition")
    modes = f" ({card.partition_mode}_{memory_mode.lower()})" if memory_mode else ""
    for node in group:
        slot = node.get("location_id") & 7
        partition = _as_node(
            probe,
            replace(
                card,
                id=f"{card.id}-p{slot}",
                index=first_index + slot,
                name=f"{card.name} partition {slot}{modes}",
                memory_bytes=node.memory_bytes(),
                compute_units=node.compute_units,
                profile=card.partition_mode,
                partition_mode=None,
            ),
            node,
            selectors,
        )
        # DRM measures the whole card, so a partition's use is that of its processes.
        processes = partition.reading.processes
        used_bytes = None if processes is None else sum(p.memory_bytes or 0 for p in processes)
        reading = replace(partition.reading, memory_used_bytes=used_bytes, utilization_percent=None)
        partitions.append(replace(partition, reading=reading))
    return replace(card, partitions=tuple(partitions))


def _xgmi_links(groups: Sequence[Sequence[Node]], cards: Sequence[Device]) -> Iterator[Link]:
    card_at = {group[0].number: card for group, card in zip(groups, cards, strict=True)}
    for group, card in zip(groups, cards, strict=True):
        for link in group[0].links():
            peer = card_at.get(link.get("node_to", -1))
            if peer and peer.index > card.index and link.get("type") == kfd.XGMI:
                # The least bandwidth is that of one link, and the most that of all together.
                one, together = link.get("min_bandwidth"), link.get("max_bandwidth")
                count = together // one if one and together else None
                yield Link(a=card.id, b=peer.id, fabric="xgmi", fabric_links=count)
