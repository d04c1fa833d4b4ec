"""What callers import from gpustack-runtime's Ascend detector."""

from gpuyard.hardware.ascend.socs import cann_variant


def get_ascend_cann_variant(name: str | None) -> str | None:
    """Return the CANN variant of an `arch_family`, such as Ascend910B3."""
    return cann_variant(name.removeprefix("Ascend"), None) if name else None
