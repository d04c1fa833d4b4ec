"""Times to come, as people read them."""

import time

from gpuyard.model.units import format_rough_duration


def expected_start(epoch_seconds: float | None, *, is_firm: bool) -> str:
    """Say when a waiter starts, and whether that is firm. Empty if nobody can tell."""
    if epoch_seconds is None:
        return ""
    wait = format_rough_duration(epoch_seconds - time.time())
    return f"within {wait} (firm)" if is_firm else f"in about {wait} (a guess)"
