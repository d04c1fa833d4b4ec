"""MIG instances, listed under their card."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import pynvml
from msgspec.structs import replace

from gpuyard.hardware.nvidia import layouts, readings
from gpuyard.hardware.nvidia.driver import Driver, Handle
from gpuyard.model.devices import Device, partition_index
from gpuyard.model.units import GIB

# NVML refreshes its counters every 100 ms.
_GPM_WINDOW_SECONDS = 0.11


def with_instances(
    driver: Driver, cards: Sequence[Device], handles: Mapping[str, Handle]
) -> tuple[Device, ...]:
    if not any(card.partition_mode for card in cards):
        return tuple(cards)
    most: dict[str, int] = {}
    for card_id, handle in handles.items():
        with suppress(pynvml.NVMLError):
            most[card_id] = driver.call("DeviceGetMaxMigDeviceCount", handle)
    slots = max(most.values(), default=0)
    listed = []
    for position, card in enumerate(cards):
        if card.partition_mode and card.id in most:
            first_index = partition_index(cards[-1].index, position, slots, 0)
            try:
                found = (
                    _instance(driver, handles[card.id], card, slot, first_index + slot)
                    for slot in range(most[card.id])
                )
                partitions = tuple(filter(None, found))
                layout = layouts.read_layout(driver, handles[card.id])
                card = replace(card, partitions=partitions, layout=layout)
            except pynvml.NVMLError as error:
                card = readings.failed(driver, card, error)
        listed.append(card)
    if driver.probe.wants_slow_readings:
        return _with_utilization(driver, listed, handles)
    return tuple(listed)


def _instance(driver: Driver, parent: Handle, card: Device, slot: int, index: int) -> Device | None:
    handle = driver.ask("DeviceGetMigDeviceHandleByIndex", parent, slot)
    # An empty slot, or an instance destroyed since the call before.
    if handle is None or (uuid := driver.ask("DeviceGetUUID", handle)) is None:
        return None
    attributes = driver.ask("DeviceGetAttributes", handle)
    profile = _profile(driver.ask("DeviceGetName", handle), attributes)
    instance = readings.with_usage(driver, handle, card)
    errors = readings.uncorrected_errors(driver, handle)
    if errors:
        instance = replace(
            instance, health="unhealthy", health_reason=f"{errors} uncorrected ECC errors"
        )
    return replace(
        instance,
        id=uuid,
        index=index,
        name=f"{card.name} MIG {profile or 'instance'}",
        profile=profile,
        gpu_instance_id=driver.ask("DeviceGetGpuInstanceId", handle),
        compute_instance_id=driver.ask("DeviceGetComputeInstanceId", handle),
        compute_units=attributes.multiprocessorCount if attributes else None,
        cores=None,
        partition_mode=None,
        reading=replace(
            instance.reading,
            temperature_celsius=card.reading.temperature_celsius,
            power_watts=card.reading.power_watts,
            uncorrected_ecc_errors=errors,
        ),
    )


def _profile(name: str | None, attributes: Any) -> str | None:
    """Return an instance's profile, from its name or else its attributes.

    Asking the GPU instance itself would need privileges.
    """
    if name and " MIG " in name:
        return name.rpartition(" MIG ")[2]
    if attributes is None:
        return None
    slices, compute_slices = attributes.gpuInstanceSliceCount, attributes.computeInstanceSliceCount
    prefix = f"{compute_slices}c." if compute_slices != slices else ""
    return f"{prefix}{slices}g.{-(-(attributes.memorySizeMB << 20) // GIB)}gb"


def _with_utilization(
    driver: Driver, cards: Sequence[Device], handles: Mapping[str, Handle]
) -> tuple[Device, ...]:
    """Add each instance's utilisation, sampled over one window so that the wait is paid once."""
    percent: dict[str, float] = {}
    with ExitStack() as samples, suppress(pynvml.NVMLError):

        def sample(card: Device, instance: Device) -> Any:
            if (buffer := driver.ask("GpmSampleAlloc")) is None:
                return None
            samples.callback(driver.ask, "GpmSampleFree", buffer)
            return driver.ask("GpmMigSampleGet", handles[card.id], instance.gpu_instance_id, buffer)

        started = [
            (card, instance, first)
            for card in cards
            if card.partitions and _offers_gpm(driver, handles[card.id])
            for instance in card.partitions
            if instance.gpu_instance_id is not None and (first := sample(card, instance))
        ]
        if started:
            time.sleep(_GPM_WINDOW_SECONDS)
        for card, instance, first in started:
            second = sample(card, instance)
            if second and (busy := _busy_percent(driver, first, second)) is not None:
                percent[instance.id] = busy

    def updated(instance: Device) -> Device:
        busy = percent.get(instance.id)
        return replace(instance, reading=replace(instance.reading, utilization_percent=busy))

    return tuple(replace(card, partitions=tuple(map(updated, card.partitions))) for card in cards)


def _offers_gpm(driver: Driver, handle: Handle) -> bool:
    support = driver.ask("GpmQueryDeviceSupport", handle)
    return bool(support and support.isSupportedDevice)


def _busy_percent(driver: Driver, first: Any, second: Any) -> float | None:
    query = pynvml.c_nvmlGpmMetricsGet_t()
    query.version = pynvml.NVML_GPM_METRICS_GET_VERSION
    query.numMetrics = 1
    query.sample1, query.sample2 = first, second
    metric = query.metrics[0]
    metric.metricId = pynvml.NVML_GPM_METRIC_SM_UTIL
    if driver.ask("GpmMetricsGet", query) is None or metric.nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    return round(float(metric.value), 1) if 0 <= metric.value <= 100 else None
