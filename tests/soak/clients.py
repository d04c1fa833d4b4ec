"""Processes that submit work. Run as: FOLDER SEED ROLE WORKLOADS CONTAINER_SHARE.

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

import gpuyard.yard.containers.keeper

import gpuyard
import gpuyard.backends.host.foreground
import gpuyard.cli.launch
import gpuyard.cli.main
import gpuyard.executors.engine.attach
from gpuyard.model.units import GIB, MIB
from gpuyard.system.libc import set_process_name
from tests.soak.journal import JOB, note
from tests.support.engines import IMAGE

CARD_BYTES = 81559 * MIB
CLIENT_NAME = "soak-client"
_REFUSED = 125


def _ask(journal, name, kind, dice):
    """Gives the devices to ask for, and the job's arguments."""
    gib, percent = dice.choice([(0, 0), (0, 0), (10, 0), (20, 40), (30, 0), (50, 30)])
    count = dice.choices([1, 2, 4, 8], [70, 20, 8, 2])[0]
    exit_code = dice.choice([0, 0, 0, 3])
    note(journal, "asked", name, kind, count, gib * GIB or CARD_BYTES, percent, exit_code)
    gpus = gpuyard.Gpus(count=count, memory=f"{gib}Gi" if gib else None, compute=percent or None)
    return gpus, ["sh", "-c", JOB, journal, name, "x " * dice.randint(0, 3), str(exit_code)]


def _run(journal, name, kind, gpus, command):
    flags = ["--name", name, "--gpus", str(gpus.count), *["-d"] * kind.endswith("detached")]
    flags += ["--gpu-memory", gpus.memory] if gpus.memory else []
    flags += ["--gpu-compute", str(gpus.compute)] if gpus.compute else []
    if kind.startswith("container"):
        flags += ["--image", IMAGE, "--network", "host", "-v", f"{journal}:{journal}"]
    sys.argv = ["gpuyard", "run", *flags, "--", *command]
    gpuyard.cli.main.run_command_line()


def _lease(yard, name, gpus, command):
    status = _REFUSED
    with suppress(gpuyard.GpuyardError), yard.reserve(gpus, name=name) as lease:
        status = subprocess.run(command, env=os.environ | lease.env).returncode
    return status


def _as_client(work):
    if (pid := os.fork()) == 0:
        try:
            set_process_name(CLIENT_NAME)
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
    """One program that uses the library for the whole run, so that its leaks would add up."""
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


def main(folder, seed, role, workloads, container_share):
    journal, dice, yard = f"{folder}/journal", random.Random(f"{seed}{role}"), gpuyard.Yard()
    left, number = int(workloads), 0
    while left and not os.path.exists(f"{folder}/enough"):
        name = f"{role}-{(number := number + 1)}"
        if role == "platform":
            answer = _platform(yard, journal, name, dice)
        else:
            answer = _lane(journal, name, dice, float(container_share))
        note(journal, "answer", name, answer)
        if answer == _REFUSED:
            time.sleep(0.2)
        else:
            left -= 1


if __name__ == "__main__":
    main(*sys.argv[1:])
