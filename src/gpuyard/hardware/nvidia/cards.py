"""Each card's facts."""

import ctypes
import uuid
from contextlib import suppress

import pynvml
from msgspec.structs import replace

from gpuyard.hardware import pci
from gpuyard.hardware.binding import checked_count, set_bits
from gpuyard.hardware.nvidia import mig, readings
from gpuyard.hardware.nvidia.driver import Driver, Handle
from gpuyard.hardware.nvidia.links import links_up, read_links
from gpuyard.hardware.probe import Detection, Probe
from gpuyard.model.devices import ComputeMode, Device, normalize_pci_address
from gpuyard.model.units import format_ranges

_ARCHITECTURES = {
    2: "Kepler",
    3: "Maxwell",
    4: "Pascal",
    5: "Volta",
    6: "Turing",
    7: "Ampere",
    8: "Ada Lovelace",
    9: "Hopper",
    10: "Blackwell",
    13: "Rubin",
}
# Chips whose GPU has no memory of its own. NVML has no query for that, and a discrete card can
# answer "not supported" too.
_UNIFIED_MEMORY_CHIPS = {"GB10", "Thor", "Orin", "Xavier", "Tegra"}
_MASK_WORDS = 64
_COMPUTE_MODES: dict[int, ComputeMode] = {
    pynvml.NVML_COMPUTEMODE_DEFAULT: "default",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive_process",
}
_FABRIC_PROBLEMS = {
    pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED: "has not been started",
    pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS: "is still starting",
}
_START_FAILURES = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: Detection(
        "absent", "the NVIDIA kernel module is not loaded"
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: Detection(
        "broken",
        "the loaded kernel module and the NVML library differ (driver/library version mismatch); "
        "reload the nvidia module or reboot",
    ),
}


def read_cards(library: ctypes.CDLL, probe: Probe) -> Detection:
    driver = Driver(library, probe)
    try:
        driver.call("Init")
    except pynvml.NVMLError as error:
        return _START_FAILURES.get(error.value, Detection("broken", f"NVML did not start: {error}"))
    try:
        return _read_started(driver)
    except pynvml.NVMLError as error:
        return Detection("broken", f"{probe.step} failed: {error}")
    finally:
        with suppress(pynvml.NVMLError):
            driver.call("Shutdown")


def _read_started(driver: Driver) -> Detection:
    cuda = driver.ask("SystemGetCudaDriverVersion_v2") or driver.ask("SystemGetCudaDriverVersion")
    blank = Device(
        id="",
        vendor="nvidia",
        index=0,
        name="NVIDIA GPU",
        driver_version=driver.ask("SystemGetDriverVersion"),
        runtime_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
    )
    cards: list[Device] = []
    handles: dict[str, Handle] = {}
    for index in range(checked_count(driver.call("DeviceGetCount"))):
        card = replace(blank, id=f"nvidia-unreadable-{index}", index=index)
        try:
            handle = driver.call("DeviceGetHandleByIndex", index)
            card = replace(card, id=driver.call("DeviceGetUUID", handle))
            card = _with_facts(driver, handle, card)
            card = _with_state(driver, handle, card)
            handles[card.id] = handle
        except pynvml.NVMLError as error:
            card = readings.failed(driver, card, error)
        cards.append(card)
    if not cards:
        return Detection("absent", "the NVIDIA driver lists no device")
    links = read_links(driver, cards, handles) if driver.probe.wants_links else ()
    return Detection("found", "", mig.with_instances(driver, cards, handles), links)


def _with_facts(driver: Driver, handle: Handle, card: Device) -> Device:
    bus = driver.ask("DeviceGetPciInfo", handle)
    address = normalize_pci_address(bus.busId) if bus else None
    capability = driver.ask("DeviceGetCudaComputeCapability", handle)
    limit_milliwatts = driver.ask("DeviceGetEnforcedPowerLimit", handle)
    mig_mode = driver.ask("DeviceGetMigMode", handle)
    display = driver.ask("DeviceGetDisplayActive", handle)
    cpus = set_bits(driver.ask("DeviceGetCpuAffinity", handle, _MASK_WORDS) or ())
    return replace(
        card,
        name=driver.ask("DeviceGetName", handle) or card.name,
        pci_address=address,
        minor_number=driver.ask("DeviceGetMinorNumber", handle),
        numa_node=_numa_node(driver, handle, address),
        cpus=format_ranges(cpus) or None,
        architecture=_ARCHITECTURES.get(driver.ask("DeviceGetArchitecture", handle)),
        compute_capability="{}.{}".format(*capability) if capability else None,
        cores=driver.ask("DeviceGetNumGpuCores", handle),
        power_limit_watts=limit_milliwatts / 1000 if limit_milliwatts else None,
        compute_mode=_COMPUTE_MODES.get(driver.ask("DeviceGetComputeMode", handle)),
        fabric_links_up=links_up(driver, handle),
        drives_display=None if display is None else bool(display),
        partition_mode="mig" if mig_mode and mig_mode[0] else None,
    )


def _with_state(driver: Driver, handle: Handle, card: Device) -> Device:
    card = readings.with_health(driver, handle, readings.with_usage(driver, handle, card))
    clique, fabric_fault = _fabric(driver, handle)
    card = replace(card, fabric_clique=clique)
    if card.health != "unhealthy" and (fault := fabric_fault or _mode_fault(card)):
        card = replace(card, health="unhealthy", health_reason=fault)
    if card.memory_bytes is None and _UNIFIED_MEMORY_CHIPS.intersection(card.name.split()):
        total_bytes, used_bytes = driver.probe.system_memory()
        reading = replace(card.reading, memory_used_bytes=used_bytes)
        return replace(card, unified_memory=True, memory_bytes=total_bytes, reading=reading)
    return card


def _numa_node(driver: Driver, handle: Handle, address: str | None) -> int | None:
    scope = pynvml.NVML_AFFINITY_SCOPE_NODE
    nodes = set_bits(driver.ask("DeviceGetMemoryAffinity", handle, _MASK_WORDS, scope) or ())
    if len(nodes) == 1:
        return nodes[0]
    return pci.numa_node(pci.device_folder(driver.probe.root, address)) if address else None


def _mode_fault(card: Device) -> str:
    if card.compute_mode != "prohibited":
        return ""
    return f"its compute mode is prohibited; to allow work: nvidia-smi -i {card.index} -c DEFAULT"


def _fabric(driver: Driver, handle: Handle) -> tuple[str | None, str]:
    """Return the card's NVLink clique, and the fault of a fabric that is not up.

    Cards of one clique reach each other over NVLink, also between hosts. Until a card has joined
    its fabric, CUDA refuses to start on it.
    """
    for function, info in (
        ("DeviceGetGpuFabricInfoV", pynvml.c_nvmlGpuFabricInfo_v2_t()),
        ("DeviceGetGpuFabricInfo", pynvml.c_nvmlGpuFabricInfo_t()),
    ):
        if driver.ask(function, handle, ctypes.byref(info)) is not None:
            break
    else:
        return None, ""
    if info.state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        return None, ""
    problem = _FABRIC_PROBLEMS.get(info.state)
    if not problem and info.status not in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_SUPPORTED):
        problem = f"failed to start ({pynvml.NVMLError(info.status)})"
    if problem:
        return None, (
            f"its NVLink fabric {problem}, so CUDA would fail with error 802; "
            "start nvidia-fabricmanager, in the driver's version"
        )
    # A host whose NVSwitches serve only itself reports zeroes.
    cluster = uuid.UUID(bytes=bytes(info.clusterUuid))
    return f"{cluster}.{info.cliqueId}" if cluster.int and not info.status else None, ""
