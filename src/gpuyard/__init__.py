"""Ask for the GPU you need: gpuyard finds it, reserves it and runs your work there."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from gpuyard.backends.interface import Plan
    from gpuyard.hardware.detection import detect
    from gpuyard.model.containers import Container
    from gpuyard.model.devices import Device, Inventory
    from gpuyard.model.errors import (
        CannotStart,
        ClusterError,
        EngineError,
        GpuyardError,
        InvalidInput,
        NeverFits,
        NoRoom,
        NotFound,
        StateError,
        WaitTimeout,
    )
    from gpuyard.model.parts import Check, File, Mount, Port
    from gpuyard.model.requests import Gpus, Grant
    from gpuyard.model.statuses import ContainerStatus, Status, TaskCounts
    from gpuyard.model.workloads import Workload
    from gpuyard.yard.api import Yard
    from gpuyard.yard.job import Job
    from gpuyard.yard.lease import Lease

__all__ = [
    "CannotStart",
    "Check",
    "ClusterError",
    "Container",
    "ContainerStatus",
    "Device",
    "EngineError",
    "File",
    "Gpus",
    "GpuyardError",
    "Grant",
    "InvalidInput",
    "Inventory",
    "Job",
    "Lease",
    "Mount",
    "NeverFits",
    "NoRoom",
    "NotFound",
    "Plan",
    "Port",
    "StateError",
    "Status",
    "TaskCounts",
    "WaitTimeout",
    "Workload",
    "Yard",
    "detect",
]

# Cheapest first. A name is imported when it is first used, since start-up time is a feature.
_MODULES = (
    "model.errors",
    "model.devices",
    "model.requests",
    "model.parts",
    "model.statuses",
    "model.workloads",
    "hardware.detection",
    "backends.interface",
    "yard.api",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module in _MODULES if name in __all__ else ():
            if (found := getattr(import_module(f"gpuyard.{module}"), name, None)) is not None:
                globals()[name] = found
                return found
        raise AttributeError(f"module 'gpuyard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
