"""What a running keeper of release 0.1 imports by this name, at the first check of a share.

After an upgrade in place, an ImportError would end that keeper and lose its job's exit status.
"""

from typing import NoReturn

from gpuyard.model.errors import GpuyardError


def seen_by_driver(*_: object) -> NoReturn:
    """Make that keeper skip the check. The limiter still holds the share."""
    raise GpuyardError("gpuyard has been upgraded")
