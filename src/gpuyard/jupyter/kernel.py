"""Runs ipykernel. This is a script for the user's own Python, which need not have gpuyard."""

import os
import sys
import threading
import time

# If set, the kernel holds no GPU, and answers each cell with this text.
REFUSAL_VARIABLE = "GPUYARD_KERNEL_REFUSAL"
_CHECK_SECONDS = 1


def _is_running(pid: str) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] != b"Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
    except OSError:
        return True


def _end_with(pid: str) -> None:
    """Exit once Jupyter has gone. ipykernel watches only its parent, which here is gpuyard."""
    while _is_running(pid):
        time.sleep(_CHECK_SECONDS)
    os._exit(1)


def main() -> None:
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    from ipykernel.kernelapp import IPKernelApp

    if jupyter := os.environ.get("JPY_PARENT_PID"):
        threading.Thread(target=_end_with, args=[jupyter], daemon=True).start()
    app = IPKernelApp.instance()
    app.initialize()
    if refusal := os.environ.get(REFUSAL_VARIABLE):
        app.shell.user_ns["_refusal"] = RuntimeError(refusal)
        app.shell.input_transformers_post.append(lambda _: ["raise _refusal.with_traceback(None)"])
    app.start()


if __name__ == "__main__":
    main()
