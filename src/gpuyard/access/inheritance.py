"""What a job's environment holds that gpuyard chose for it, and that its own jobs must not get."""

from collections.abc import Mapping

from gpuyard.access.edits import NO_VULKAN, ORDER_ENV, RESERVED_VARIABLES
from gpuyard.access.shares import without_limits
from gpuyard.hardware.vendors import VENDORS

# With --pin-cpus, the CPUs that the job would have had without it.
UNPINNED_VARIABLE = "GPUYARD_UNPINNED_CPUS"
# With --bind-memory, the NUMA nodes that its memory is bound to.
MEMORY_NODES_VARIABLE = "GPUYARD_MEMORY_NODES"
_CHOSEN = RESERVED_VARIABLES.union(
    (UNPINNED_VARIABLE, MEMORY_NODES_VARIABLE, "GPUYARD_NICS"),
    filter(None, (row.mask_variable for row in VENDORS.values())),
)
_TUNABLES = [row.limiter.tunable for row in VENDORS.values() if row.limiter]


def without_parents_choices(env: Mapping[str, str]) -> dict[str, str]:
    """Return the caller's environment without what gpuyard chose for the job that it runs in."""
    own = without_limits(env)
    if "GPUYARD_DEVICES" not in env:
        return own
    # A user may have set these, so they go only if they have the value that gpuyard gives.
    given = ORDER_ENV | NO_VULKAN | {"NCCL_IB_HCA": f"={env.get('GPUYARD_NICS')}"}
    tunables = [x for x in own.pop("GLIBC_TUNABLES", "").split(":") if x and x not in _TUNABLES]
    if tunables:
        own["GLIBC_TUNABLES"] = ":".join(tunables)
    return {
        name: value
        for name, value in own.items()
        if name not in _CHOSEN and given.get(name) != value
    }
