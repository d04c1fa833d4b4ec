"""The maker of MIG instances through NVML. It never changes a card's mode."""

import ctypes
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

import pynvml

from gpuyard.hardware import nvidia
from gpuyard.hardware.libraries import Finder
from gpuyard.hardware.nvidia.driver import Driver, Handle
from gpuyard.hardware.nvidia.layouts import explain, listed, offered, profile_infos
from gpuyard.hardware.partitioning import NotMade
from gpuyard.hardware.probe import Probe
from gpuyard.hardware.vendors import vendors_of
from gpuyard.inputs.settings import Settings
from gpuyard.model.devices import Place
from gpuyard.model.errors import GpuyardError

T = TypeVar("T")
_SHARED_ENGINES = pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
_COMPUTE_PROFILES = "GpuInstanceGetComputeInstanceProfileInfo"


class NvmlMaker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def make_instance(self, card_id: str, place: Place) -> int:
        def work(driver: Driver, card: Handle) -> int:
            if (info := dict(profile_infos(driver, card)).get(place.profile)) is None:
                raise GpuyardError(f"the card has no profile {place.profile}")
            where = ctypes.byref(pynvml.c_nvmlGpuInstancePlacement_t(place.start, place.size))
            try:
                made = driver.call("DeviceCreateGpuInstanceWithPlacement", card, info.id, where)
            except pynvml.NVMLError as error:
                raise NotMade(explain(driver, error)) from None
            return int(driver.call("GpuInstanceGetInfo", made).id)

        return self._on_card(card_id, work)

    def fill_instance(self, card_id: str, gpu_instance_id: int) -> None:
        def work(driver: Driver, card: Handle) -> None:
            instance = driver.call("DeviceGetGpuInstanceById", card, gpu_instance_id)
            infos = offered(driver, _COMPUTE_PROFILES, instance, _SHARED_ENGINES)
            largest = max(infos, key=lambda x: (x.sliceCount, x.multiprocessorCount), default=None)
            if largest is None:
                raise GpuyardError("the driver offers no compute instance in it")
            driver.call("GpuInstanceCreateComputeInstance", instance, largest.id)

        self._on_card(card_id, work)

    def destroy_instance(self, card_id: str, gpu_instance_id: int) -> None:
        def work(driver: Driver, card: Handle) -> None:
            instance = driver.call("DeviceGetGpuInstanceById", card, gpu_instance_id)
            kind = pynvml.c_nvmlComputeInstance_t
            for info in offered(driver, _COMPUTE_PROFILES, instance, _SHARED_ENGINES):
                for each in listed(
                    driver, "GpuInstanceGetComputeInstances", instance, info.id, kind
                ):
                    driver.call("ComputeInstanceDestroy", each)
            driver.call("GpuInstanceDestroy", instance)

        self._on_card(card_id, work)

    def _on_card(self, card_id: str, work: Callable[[Driver, Handle], T]) -> T:
        """Run `work` on a thread, which is abandoned if a driver call hangs."""
        settings, result = self._settings, Future[T]()
        root, vendor = (settings.sysroot or "").rstrip("/"), vendors_of(settings.vendors)["nvidia"]
        probe = Probe(vendor, root, links=False, slow_readings=False)
        probe.library_path = (vendor.library and Finder(root).find(vendor.library)) or ""

        def run() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            try:
                result.set_result(_in_session(probe, card_id, work))
            except Exception as error:  # noqa: BLE001 - it is raised again in the caller's thread
                result.set_exception(error)

        thread = threading.Thread(target=run, name="gpuyard-partition", daemon=True)
        thread.start()
        began_seconds = None
        try:
            while not result.done() and began_seconds != probe.step_began_seconds:
                began_seconds = probe.step_began_seconds
                wait([result], settings.driver_timeout_seconds)
        except KeyboardInterrupt:
            # Or the instance would appear after the caller has looked for it to clear it.
            wait([result], settings.driver_timeout_seconds)
            raise
        if not result.done():
            raise GpuyardError(probe.timed_out(settings.driver_timeout_seconds).reason)
        thread.join()  # The caller may fork next.
        return result.result()


def _in_session(probe: Probe, card_id: str, work: Callable[[Driver, Handle], T]) -> T:
    try:
        driver = Driver(nvidia.load(probe), probe)
    except OSError as error:
        raise GpuyardError(f"{nvidia.LIBRARY} does not load: {error}") from None
    try:
        driver.call("Init")
        try:
            return work(driver, driver.call("DeviceGetHandleByUUID", card_id))
        finally:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise GpuyardError(explain(driver, error)) from None
