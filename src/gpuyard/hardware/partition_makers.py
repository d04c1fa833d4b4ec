"""The choice of what makes partitions: NVML, or its stand-in on a simulated host."""

from gpuyard.hardware.partitioning import Maker
from gpuyard.inputs.settings import Settings


def maker_for(settings: Settings) -> Maker:
    if settings.simulate:
        from gpuyard.hardware.simulated_instances import SimulatedMaker

        return SimulatedMaker(settings)
    from gpuyard.hardware.nvidia.mig_maker import NvmlMaker

    return NvmlMaker(settings)
