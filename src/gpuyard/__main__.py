"""The program's entry point."""

import gc
from typing import NoReturn

# Imports make many objects and no garbage, so the default of 700 only costs time. The most,
# about 72,000, are made by a launch on Kubernetes.
_ALLOCATIONS_PER_COLLECTION = 100_000


def main() -> NoReturn:
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    from gpuyard.cli.main import run_command_line

    run_command_line()


if __name__ == "__main__":
    main()
