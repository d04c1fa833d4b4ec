"""Workloads side by side on the stand-in CUDA driver, on a virtual clock or the real one."""

import os
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import gpuyard


@dataclass
class Workload:
    """Each process is the options of tests/support/gpu/job.c."""

    compute: int | None
    processes: list[dict] = field(default_factory=lambda: [{}])
    cards: tuple[int, ...] = (0,)
    strict: bool = False
    priority: int = 0
    has_limiter: bool = True
    # It is another container of the workload before it.
    is_sibling: bool = False


class Result(NamedTuple):
    """What one process got. The percents are of its device's time, by the device's own count."""

    useful_percent: float
    spinning_percent: float
    steps: int
    longest_step_seconds: float

    @classmethod
    def parse(cls, line):
        useful, spinning, steps, longest = line.split()
        return cls(float(useful), float(spinning), int(steps), float(longest))


def alone(compute, card=0, *, strict=False, priority=0, has_limiter=True, **options):
    """One process on one card."""
    return Workload(compute, [options], (card,), strict, priority, has_limiter)


def busy(compute, card=0, **options):
    """A neighbour that always has work queued."""
    return alone(compute, card, **{"sync": 0} | options)


def ranks(compute, count, *, strict=False, **options):
    """A process on each of the first cards, with a collective after each kernel."""
    processes = [{"device": at, "ranks": count} | options for at in range(count)]
    return Workload(compute, processes, tuple(range(count)), strict)


def containers(first, *others):
    """The same workloads as the containers of one."""
    return [first, *(replace(each, is_sibling=True) for each in others)]


def job_words(options):
    return [f"{name}={value:d}" for name, value in options.items()]


def new_clock(folder):
    (path := Path(folder, "clock")).write_bytes(b"")
    path.chmod(0o666)


def _reserve(yard, workload):
    gpus = gpuyard.Gpus(
        count=len(workload.cards),
        devices=[str(card) for card in workload.cards],
        memory="2Gi",
        compute=workload.compute,
        strict_compute=workload.strict and workload.has_limiter,
        isolation="auto" if workload.has_limiter else "none",
    )
    return yard.reserve(gpus, priority=workload.priority)


def _gate_of(lease):
    return Path(lease.env["LD_PRELOAD"].split(":")[-1]).parents[1] / "gate"


def play(standins, *workloads, is_virtual=True, seed=0, prepare=None, **options):
    """Run the workloads to their end, and return for each the results of its processes.

    `options` go to every process. `prepare` gets the leases before anything starts.
    """
    count = sum(len(workload.processes) for workload in workloads)
    program = standins / ("virtual-job" if is_virtual else "job")
    with ExitStack() as stack:
        # The leases' keeper lingers, and may be opening the ledger just as it is deleted.
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        yard = stack.enter_context(gpuyard.Yard(simulate="dgx-h100", home=f"{folder}/home"))
        leases = [stack.enter_context(_reserve(yard, workload)) for workload in workloads]
        for at in (at for at, workload in enumerate(workloads) if workload.is_sibling):
            _gate_of(leases[at]).unlink()
            _gate_of(leases[at]).hardlink_to(_gate_of(leases[at - 1]))
        if prepare:
            prepare(*leases)
        new_clock(folder)
        started = []
        for workload, lease in zip(workloads, leases, strict=True):
            env = os.environ | lease.env | {"STANDIN_GPUS": folder, "STANDIN_SEED": str(seed)}
            for own in workload.processes:
                env["STANDIN_CLOCK"] = f"{len(started)}/{count}"
                words = [program, *job_words(options | own)]
                process = subprocess.Popen(words, env=env, stdout=subprocess.PIPE, text=True)
                stack.enter_context(process)
                stack.callback(process.kill)
                started.append(process)
                if is_virtual:
                    _keep_to_one_core(process.pid)
        results = iter([Result.parse(each.communicate(timeout=120)[0]) for each in started])
        return [[next(results) for _ in workload.processes] for workload in workloads]


def _keep_to_one_core(pid):
    """Only one thread runs at a time, and waking it on another core takes several times as long."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(pid, {cores[os.getpid() % len(cores)]})
