"""What only Hygon has: model names, MIG instances and virtual devices, from two more libraries.

A partition is used through a file that the driver keeps for it, so those files say which exist.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_int, c_uint, c_void_p

from msgspec.structs import replace

from gpuyard.hardware.binding import Binding, decode
from gpuyard.hardware.probe import DriverError, Probe
from gpuyard.hardware.rsmi_like import api
from gpuyard.hardware.vendors.hygon import MIG_FOLDER, VDEV_FOLDER
from gpuyard.model.devices import Device, Place, Reading, normalize_pci_address, partition_index
from gpuyard.system.sysfs import list_names, read_text

_USUAL_SLOTS = 4


def completed(probe: Probe, cards: Sequence[Device]) -> list[Device]:
    dmi = _beside(probe, "libhydmi.so", "dmi", api.DMI_ERRORS)
    if dmi:
        cards = [_with_model(dmi, card) for card in cards]
    mig = _beside(probe, "libhydmi_mig.so", "nvml", {})
    files = list(_files(probe, MIG_FOLDER, r"dev(\d{1,4})gi(\d{1,4})ci(\d{1,4})\.conf"))
    is_mig = _is_in_mig_mode(mig, unless_told=bool(files))
    if is_mig:
        found = [each for path, ids in files if (each := _instance(probe, mig, cards, path, ids))]
    else:
        files = list(_files(probe, VDEV_FOLDER, r"vdev(\d{1,4})\.conf"))
        found = [each for path, (n,) in files if (each := _vdev(probe, dmi, cards, path, n))]
    by_card = [[x for x in found if x.pci_address == card.pci_address] for card in cards]
    slots = max(_USUAL_SLOTS, *map(len, by_card))
    listed = []
    for position, (card, own) in enumerate(zip(cards, by_card, strict=True)):
        first = partition_index(cards[-1].index, position, slots, 0)
        partitions = tuple(replace(each, index=index) for index, each in enumerate(own, first))
        # MIG is switched on for the whole host, and then no card can be used whole.
        mode = "mig" if is_mig else "vdev" if own else None
        listed.append(replace(card, partition_mode=mode, partitions=partitions))
    return listed


def _beside(probe: Probe, name: str, prefix: str, errors: Mapping[int, str]) -> Binding | None:
    for path in (f"{os.path.dirname(probe.library_path)}/{name}{end}" for end in ("", ".1")):
        if os.path.exists(path):
            try:
                return Binding(probe, prefix, errors=errors, path=path)
            except DriverError:
                continue
    return None


def _files(probe: Probe, folder: str, pattern: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield each matching file with the numbers in its name.

    Folders are skipped, since an engine leaves one where it missed a file.
    """
    for name in list_names(probe.root + folder):
        match = re.fullmatch(pattern, name, re.ASCII)
        if match and os.path.isfile(f"{probe.root}{folder}/{name}"):
            yield f"{folder}/{name}", tuple(map(int, match.groups()))


def _values(probe: Probe, path: str, key: str) -> list[str]:
    text = read_text(probe.root + path) or ""
    return re.findall(rf"^[ \t]*{key}:[ \t]*(\S+)", text, re.MULTILINE)


def _card_named(probe: Probe, cards: Sequence[Device], path: str, key: str) -> Device | None:
    addresses = {normalize_pci_address(text) for text in _values(probe, path, key)} - {None}
    return next((card for card in cards if card.pci_address in addresses), None)


def _with_model(dmi: Binding, card: Device) -> Device:
    """Name the card by its model. The main library knows only the series."""
    info = dmi.get(api.DmiDevice, "GetDeviceInfo", card.index)
    return replace(card, name=decode(info.name.partition(b",")[0]) or card.name) if info else card


def _is_in_mig_mode(mig: Binding | None, *, unless_told: bool) -> bool:
    current, pending = c_uint(), c_uint()
    if mig and mig.ask("GetSystemMigMode", byref(current), byref(pending)):
        return current.value == api.MIG_ENABLED
    return unless_told


def _partition_of(card: Device, path: str) -> Device:
    shared = card.reading
    return replace(
        card,
        # It is the only device that its user sees.
        selector="0",
        serves_alone=True,
        config_file=path,
        memory_bytes=None,
        compute_units=None,
        reading=Reading(
            temperature_celsius=shared.temperature_celsius, power_watts=shared.power_watts
        ),
    )


def _instance(
    probe: Probe, mig: Binding | None, cards: Sequence[Device], path: str, ids: Sequence[int]
) -> Device | None:
    """Read a MIG instance from its file.

    That describes the GPU instance, and then with the same keys the compute instance.
    """

    def numbers(key: str) -> list[int]:
        return [int(text) for text in _values(probe, path, key) if re.fullmatch("[0-9]{1,9}", text)]

    card_number, gpu_instance_id, compute_instance_id = ids
    card = _card_named(probe, cards, path, "pci")
    if card is None:
        return None
    uuids, mib = _values(probe, path, "mig_uuid"), numbers("memory_size_MB")
    slices, units = numbers("gpu_slice_count"), numbers("cu_count")
    profile, place = None, None
    if mig and (handle := mig.get(c_void_p, "DeviceGetHandleByIndex", card_number)):
        profile = _profile(mig, handle, slices[0]) if slices else None
        place = _place(mig, handle, gpu_instance_id, profile or "")
    instance = replace(
        _partition_of(card, path),
        id=f"MIG-{uuids[0].removeprefix('MIG-')}"
        if uuids
        else f"{card.id}-gi{gpu_instance_id}-ci{compute_instance_id}",
        name=f"{card.name} MIG {profile or 'instance'}",
        profile=profile,
        place=place,
        memory_bytes=mib[0] << 20 if mib else None,
        compute_units=units[-1] if units else None,
        gpu_instance_id=gpu_instance_id,
        compute_instance_id=compute_instance_id,
    )
    # Given an id that it does not know, the runtime takes any instance.
    reason = f"{path} lacks its id or its size"
    return (
        instance if uuids and mib else replace(instance, health="unhealthy", health_reason=reason)
    )


def _place(mig: Binding, handle: c_void_p, gpu_instance_id: int, profile: str) -> Place | None:
    instance = mig.get(c_void_p, "DeviceGetGpuInstanceById", handle, gpu_instance_id)
    info = mig.get(api.GpuInstance, "GpuInstanceGetInfo", instance) if instance else None
    return Place(profile=profile, start=info.start, size=info.size) if info else None


def _profile(mig: Binding, handle: c_void_p, slices: int) -> str | None:
    if not 0 < slices <= _USUAL_SLOTS:
        return None
    info = mig.get(api.MigProfile, "DeviceGetGpuInstanceProfileInfo", handle, slices - 1)
    return decode(info.name.removeprefix(b"MIG ")) if info else None


def _vdev(
    probe: Probe, dmi: Binding | None, cards: Sequence[Device], path: str, number: int
) -> Device | None:
    info = dmi.get(api.DmiDevice, "GetVDeviceInfo", number) if dmi else None
    failure = dmi.last_failure if dmi else None
    if failure and failure.status == api.DMI_NO_SUCH_VDEV:
        return None
    card = _card_named(probe, cards, path, "PciBusId")
    card = card or next((x for x in cards if info and x.index == info.card_index), None)
    if card is None:
        # Any card might be the one that must not be granted whole.
        raise DriverError(f"{path} describes a virtual device, and its card cannot be told")
    vdev = replace(
        _partition_of(card, path),
        id=f"{card.id}-vdev{number}",
        name=f"{card.name} virtual device {number}",
        profile="vdev",
        needs_container=True,
    )
    if not (dmi and info):
        reason = str(failure or "libhydmi.so is missing, or does not load")
        return replace(vdev, health="unhealthy", health_reason=reason)
    busy_percent = dmi.number("GetVDevBusyPercent", number, kind=c_int)
    reading = replace(
        vdev.reading, memory_used_bytes=info.used_bytes, utilization_percent=busy_percent
    )
    # With no compute units of its own, it shares the card's.
    units = info.compute_units if info.compute_units > 0 else None
    return replace(vdev, memory_bytes=info.memory_bytes, compute_units=units, reading=reading)
