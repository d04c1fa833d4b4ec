"""Usage, processes and health, of a card or a MIG instance."""

import ctypes
import struct
import time

import pynvml
from msgspec.structs import replace

from gpuyard.hardware.nvidia.driver import NOT_OFFERED, Driver, Handle
from gpuyard.model.devices import Device, Process, Reading

_NOT_AVAILABLE = 2**64 - 1
_UTILIZATION_WINDOW_SECONDS = 1
_RECOVERY_ACTIONS = {1: "a GPU reset", 2: "a reboot", 3: "draining", 4: "draining and a reset"}


def failed(driver: Driver, device: Device, error: Exception) -> Device:
    return replace(device, health="unhealthy", health_reason=f"{driver.probe.step}: {error}")


def with_usage(driver: Driver, handle: Handle, device: Device) -> Device:
    # Version 1 counts what the driver sets aside for itself as used.
    memory = driver.ask("DeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2) or driver.ask(
        "DeviceGetMemoryInfo", handle
    )
    has_memory = memory is not None and memory.total not in (0, _NOT_AVAILABLE)
    rates = driver.ask("DeviceGetUtilizationRates", handle)
    milliwatts = driver.ask("DeviceGetPowerUsage", handle)
    reading = Reading(
        memory_used_bytes=memory.used if has_memory else None,
        utilization_percent=rates.gpu if rates else None,
        temperature_celsius=driver.ask("DeviceGetTemperature", handle, pynvml.NVML_TEMPERATURE_GPU),
        power_watts=None if milliwatts is None else milliwatts / 1000,
        processes=_processes(driver, handle),
    )
    return replace(
        device,
        memory_bytes=memory.total if has_memory else None,
        reserved_bytes=getattr(memory, "reserved", None) if has_memory else None,
        reading=reading,
    )


def uncorrected_errors(driver: Driver, handle: Handle) -> int | None:
    """Count the uncorrected ECC errors since the driver was loaded.

    The lifetime count includes faults that are long repaired.
    """
    count: int | None = driver.ask(
        "DeviceGetTotalEccErrors",
        handle,
        pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
        pynvml.NVML_VOLATILE_ECC,
    )
    return count


def with_health(driver: Driver, handle: Handle, card: Device) -> Device:
    errors = uncorrected_errors(driver, handle)
    unanswered = errors is None and driver.last_error not in NOT_OFFERED
    reason = f"the ECC query failed: {pynvml.NVMLError(driver.last_error)}" if unanswered else ""
    card = replace(card, reading=replace(card.reading, uncorrected_ecc_errors=errors))
    if fault := f"{errors} uncorrected ECC errors" if errors else _pending_repair(driver, handle):
        return replace(card, health="unhealthy", health_reason=fault)
    return replace(card, health="unknown" if unanswered else "healthy", health_reason=reason)


def _pending_repair(driver: Driver, handle: Handle) -> str:
    _, _, pending, failure = driver.ask("DeviceGetRemappedRows", handle) or (0, 0, 0, 0)
    if failure:
        return "a memory row could not be remapped"
    if pending:
        return "a memory row remap waits for a GPU reset"
    # Cards before Ampere retire whole pages instead of remapping rows.
    if driver.ask("DeviceGetRetiredPagesPendingStatus", handle):
        return "faulty memory pages wait to be retired; reset the GPU or reboot"
    field = pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
    values = driver.ask("DeviceGetFieldValues", handle, [field])
    if values and values[0].nvmlReturn == pynvml.NVML_SUCCESS and (action := values[0].value.uiVal):
        return f"the driver asks for {_RECOVERY_ACTIONS.get(action, f'recovery action {action}')}"
    return ""


def _processes(driver: Driver, handle: Handle) -> tuple[Process, ...] | None:
    """List the device's processes. One with both kinds of context is listed once, as compute."""
    computing = _process_rows(driver, handle, "DeviceGetComputeRunningProcesses")
    if computing is None:
        return None
    drawing = dict(_process_rows(driver, handle, "DeviceGetGraphicsRunningProcesses") or ())
    percents = _utilization_by_pid(driver, handle) if len(computing) > 1 else None
    found = {pid: driver.probe.process(pid, size, "graphics") for pid, size in drawing.items()}
    for pid, used_bytes in computing:
        found[pid] = replace(
            driver.probe.process(pid, used_bytes),
            also_draws=pid in drawing,
            utilization_percent=None if percents is None else percents.get(pid, 0),
        )
    return tuple(found.values())


def _utilization_by_pid(driver: Driver, handle: Handle) -> dict[int, int] | None:
    """Return the latest sample of each busy process. None if the driver takes no samples."""
    since_microseconds = int((time.time() - _UTILIZATION_WINDOW_SECONDS) * 1e6)
    samples = driver.ask("DeviceGetProcessUtilization", handle, since_microseconds)
    if samples is None:
        return {} if driver.last_error == pynvml.NVML_ERROR_NOT_FOUND else None
    oldest_first = sorted(samples, key=lambda sample: sample.timeStamp)
    return {sample.pid: min(sample.smUtil, 100) for sample in oldest_first}


def _record_bytes(driver: Driver, suffix: str) -> int:
    """Return the size of a process record.

    The binding's 24 is wrong for the oldest call and for early 535 drivers.

    Those added a field without a new version of the call. The release that took it out again
    introduced the detail list.
    """
    if not suffix:
        return 16
    grown = driver.exports("DeviceGetConfComputeMemSizeInfo") and not driver.exports(
        "DeviceGetRunningProcessDetailList"
    )
    return 32 if grown else 24


def _process_rows(
    driver: Driver, handle: Handle, function: str
) -> list[tuple[int, int | None]] | None:
    """Return each process's pid and bytes, from the newest entry point that the driver has."""
    suffix = next((each for each in ("_v3", "_v2", "") if driver.exports(function + each)), None)
    if suffix is None:
        return None
    driver.probe.begin(f"nvml{function}{suffix}")
    entry_point = getattr(driver.library, f"nvml{function}{suffix}")
    capacity = 64
    for _ in range(4):
        count = ctypes.c_uint(capacity)
        # Room for records of any known size, so that no driver can write past the end.
        buffer = ctypes.create_string_buffer(capacity * 64)
        status = entry_point(handle, ctypes.byref(count), buffer)
        if status == pynvml.NVML_SUCCESS:
            stride = _record_bytes(driver, suffix)
            starts = range(0, min(count.value, capacity) * stride, stride)
            rows = (struct.unpack_from("I4xQ", buffer, start) for start in starts)
            return [(pid, None if size == _NOT_AVAILABLE else size) for pid, size in rows]
        if status != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
            break
        capacity = min(max(count.value, capacity) * 2, 1 << 16)
    return None
