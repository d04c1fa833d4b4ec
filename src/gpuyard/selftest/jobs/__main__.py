"""Runs the job that its argument names, such as `torch` for `torch_job.TorchJob`.

A job answers calls until stdin ends: one line of JSON in, and one line of JSON out.
"""

import faulthandler
import json
import os
import signal
import sys
import traceback
from importlib import import_module


def serve(program: str) -> None:
    """SIGUSR1 prints every thread's stack, also while a framework is still being imported."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    with open(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)  # NCCL and others print to stdout.
        print(json.dumps({"result": {"pid": os.getpid()}}), file=replies)
        job = getattr(import_module(f".{program}_job", __package__), f"{program.title()}Job")()
        for line in sys.stdin:
            name, arguments = json.loads(line)
            try:
                reply = {"result": getattr(job, name)(**arguments)}
            except Exception as error:  # noqa: BLE001 - the self-test reports it and goes on
                traceback.print_exc()
                reply = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    serve(sys.argv[1])
