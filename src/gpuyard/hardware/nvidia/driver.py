"""The one guard around NVML calls."""

import ctypes
from typing import Any

import pynvml

from gpuyard.hardware.probe import Probe

Handle = Any
# After these the card is gone. Any other error costs one value.
FATAL = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
NOT_OFFERED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


class Driver:
    """An initialised NVML. Functions are named without their `nvml` prefix."""

    def __init__(self, library: ctypes.CDLL, probe: Probe) -> None:
        self.library = library
        self.probe = probe
        # Why the latest `ask` gave None.
        self.last_error: int | None = None

    def call(self, function: str, *arguments: object) -> Any:
        self.probe.begin(f"nvml{function}")
        try:
            return getattr(pynvml, f"nvml{function}")(*arguments)
        except UnicodeDecodeError as error:
            # Some WSL2 drivers return a name that is not UTF-8.
            return bytes(error.object).decode(errors="replace")

    def ask(self, function: str, *arguments: object) -> Any:
        """Return a call's answer, or None if this card or driver gives none. A lost card raises."""
        self.last_error = None
        try:
            return self.call(function, *arguments)
        except pynvml.NVMLError as error:
            if error.value in FATAL:
                raise
            self.last_error = error.value
            return None

    def exports(self, function: str) -> bool:
        return hasattr(self.library, f"nvml{function}")
