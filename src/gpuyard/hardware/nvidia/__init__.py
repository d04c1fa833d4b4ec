"""NVIDIA, through NVML."""

import _ctypes
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from gpuyard.hardware.probe import Detection, Probe

if TYPE_CHECKING:
    import ctypes

LIBRARY = "libnvidia-ml.so.1"


@cache
def _load(path: str) -> "ctypes.CDLL":
    """Load NVML, where the binding then finds it by name.

    Only success is kept, so a driver that is installed later is found.
    """
    _ctypes.dlopen(path)  # Spares a host without it the import.
    import ctypes

    return ctypes.CDLL(path)


@cache
def _limiter_switch() -> Callable[[], None] | None:
    import ctypes

    return getattr(ctypes.CDLL(None), "gpuyard_see_whole_devices", None)


def load(probe: Probe) -> "ctypes.CDLL":
    probe.begin(f"loading {LIBRARY}")
    library = _load(probe.library_path or LIBRARY)
    # Inside a workload with a share, the limiter would show that share in place of the card.
    if see_whole_devices := _limiter_switch():
        see_whole_devices()
    return library


def detect(probe: Probe) -> Detection:
    # The binding is slow to import, and hides why a library did not load.
    try:
        library = load(probe)
    except OSError as error:
        if str(error).startswith(LIBRARY) and "No such file" in str(error):
            return Detection("absent", f"the NVIDIA driver is not installed (no {LIBRARY})")
        return Detection("broken", f"{LIBRARY} does not load: {error}")
    from gpuyard.hardware.nvidia.cards import read_cards

    return read_cards(library, probe)
