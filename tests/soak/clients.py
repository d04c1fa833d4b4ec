"""Processes that submit work. Run as: FOLDER SEED ROLE CONTAINER_SHARE.

A lane forks each client, which runs the real command line without an interpreter's start-up.
"""

import os
import random
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import gpuyard
import gpuyard.backends.host.foreground
import gpuyard.cli.launch
import gpuyard.cli.main
import gpuyard.executors.process.detached
import gpuyard.executors.process.job_control
from gpuyard.model.units import GIB, MIB
from gpuyard.system.libc import set_process_name
from tests.soak import batches
from tests.soak.faults import CLIENT
from tests.soak.journal import TRAPS, note, script
from tests.support.engines import IMAGE

CARD_BYTES = 81559 * MIB
_REFUSED = 125


def _ask(journal, name, kind, dice):
    """Note a request, and return the devices to ask for and the job's command."""
    gib, percent = dice.choice([(0, 0), (0, 0), (10, 0), (20, 40), (30, 0), (50, 30)])
    count = dice.choices([1, 2, 4, 8], [70, 20, 8, 2])[0]
    exit_code = dice.choice([0, 0, 0, 3])
    note(journal, "asked", name, kind, count, gib * GIB or CARD_BYTES, percent, exit_code)
    gpus = gpuyard.Gpus(count=count, memory=f"{gib}Gi" if gib else None, compute=percent or None)
    arguments = journal, name, "x " * dice.choice([0, 1, 2, 3, 8]), str(exit_code)
    return gpus, ["sh", "-c", script(kind, dice.choice(TRAPS)), *arguments]


def output_path(folder, name):
    """Return the file that takes the stdout of a job in the foreground, or under a lease."""
    return Path(folder, "output", name)


def _run(journal, name, kind, gpus, command):
    flags = ["--name", name, "--gpus", str(gpus.count), *["-d"] * kind.endswith("detached")]
    flags += ["--gpu-memory", gpus.memory] if gpus.memory else []
    flags += ["--gpu-compute", str(gpus.compute)] if gpus.compute else []
    if kind.startswith("container"):
        flags += ["--image", IMAGE, "--network", "host", "-v", f"{journal}:{journal}"]
    if kind.endswith("foreground"):
        os.dup2(os.open(output_path(".", name), os.O_WRONLY | os.O_CREAT), 1)
    sys.argv = ["gpuyard", "run", *flags, "--", *command]
    gpuyard.cli.main.run_command_line()


def _lease(yard, name, gpus, command):
    status = _REFUSED
    with (
        suppress(gpuyard.GpuyardError),
        open(output_path(".", name), "w") as output,
        yard.reserve(gpus, name=name) as lease,
    ):
        status = subprocess.run(command, env=os.environ | lease.env, stdout=output).returncode
    return status


def _as_client(work):
    if (pid := os.fork()) == 0:
        try:
            set_process_name(CLIENT)
            os._exit(work())
        except BaseException:  # noqa: BLE001 - a forked child must never return
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _lane(journal, name, dice, container_share):
    place = "container" if dice.random() < container_share else "local"
    kind = dice.choices([f"{place}-detached", f"{place}-foreground", "lease"], [70, 20, 10])[0]
    gpus, command = _ask(journal, name, kind, dice)
    if kind == "lease":
        return _as_client(lambda: _lease(gpuyard.Yard(), name, gpus, command))
    return _as_client(partial(_run, journal, name, kind, gpus, command))


def _platform(yard, journal, name, dice):
    """Submit through the library in this one process, so that its leaks would add up."""
    with suppress(gpuyard.GpuyardError):
        for _ in range(3):
            yard.ps()
            yard.reserve(gpuyard.Gpus(count=0), timeout_seconds=1).release()
    if dice.random() < 0.8:
        return _lease(yard, name, *_ask(journal, name, "lease", dice))
    gpus, command = _ask(journal, name, "local-detached", dice)
    try:
        yard.run(command, gpus=gpus, name=name)
    except gpuyard.GpuyardError:
        return _REFUSED
    return 0


def _sweeper(yard, journal, name, dice):
    def submit(job, **options):
        note(journal, "asked", job, "local-detached", 1, CARD_BYTES, 0, 0)
        command = "sh", "-c", script("local-detached", dice.choice(TRAPS)), journal, job, "x", "0"
        answer = _REFUSED
        with suppress(gpuyard.GpuyardError):
            yard.run(command, name=job, **options)
            answer = 0
        note(journal, "answer", job, answer)

    batches.sweep(yard, journal, name, CARD_BYTES, submit)
    time.sleep(dice.uniform(0, 2))  # The other lanes have the cards meanwhile.


def main(folder, seed, role, container_share):
    journal, dice, yard = f"{folder}/journal", random.Random(f"{seed}{role}"), gpuyard.Yard()
    number = 0
    while not os.path.exists(f"{folder}/enough"):
        name = f"{role}-{(number := number + 1)}"
        if role.startswith("sweeper"):
            _sweeper(yard, journal, name, dice)
            continue
        if role.startswith("platform"):
            answer = _platform(yard, journal, name, dice)
        else:
            answer = _lane(journal, name, dice, float(container_share))
        note(journal, "answer", name, answer)
        if answer == _REFUSED:
            time.sleep(0.2)


if __name__ == "__main__":
    main(*sys.argv[1:])
