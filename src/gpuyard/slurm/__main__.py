"""The commands in `bin`, which a batch job has on its PATH."""

import os
import sys
from collections.abc import Sequence

from gpuyard.model.errors import GpuyardError, InvalidInput, quote
from gpuyard.slurm import batch, processes

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127


def _scontrol(words: Sequence[str]) -> None:
    """Answer the question by which scripts find their first node."""
    if list(words[:2]) not in (["show", "hostname"], ["show", "hostnames"]):
        cause = f"cannot honour {quote(' '.join(words))}"
        raise InvalidInput(cause, "Only `scontrol show hostnames` works here.")
    print((words[2] if words[2:] else os.environ["SLURM_JOB_NODELIST"]).replace(",", "\n"))


def main(command: str, *words: str) -> int:
    try:
        if command == batch.PROGRAM:
            batch.main(words)
        if command == processes.STEP_NAME:
            from gpuyard.slurm import srun

            srun.main(words)
        _scontrol(words)
    except GpuyardError as error:
        processes.say(f"{command}: {error}")
        return 1
    except OSError as error:
        processes.say(": ".join(filter(None, (command, error.filename, error.strerror))))
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
