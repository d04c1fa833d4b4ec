"""What a step works with. A step is a function that is run twice: without and with the limiter."""

import itertools
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct, to_builtins

from gpuyard.backends.host.handle import HostHandle
from gpuyard.model.errors import GpuyardError
from gpuyard.model.statuses import Status
from gpuyard.model.units import MIB
from gpuyard.node import readings
from gpuyard.selftest.results import Figure, Run, Value, Wanted
from gpuyard.selftest.testbed import GPUYARD, JOBS_PACKAGE, Testbed
from gpuyard.selftest.workers import StepFailure, Worker

# What the backstop allows a process beyond its share.
UNCHARGED_MIB = 256
_RECLAIM_SECONDS = 5
_job_numbers = itertools.count(1)


class Skipped(Exception):
    """The step does not apply here. Its text says why."""


class Terms(Struct, frozen=True, kw_only=True):
    """What the user chose."""

    # The one that has the frameworks.
    python: str
    # For how long a rate is measured.
    window_seconds: float


class Memory(Struct, frozen=True):
    """A job's use of the first card, by the driver and by the limiter. None is unknown."""

    driver_mib: float | None
    charged_mib: float | None
    is_listed_by_pid: bool


class Trial:
    def __init__(self, testbed: Testbed, terms: Terms, seconds: float, control: Run | None) -> None:
        """`control` is the run without the limiter, and None in that run itself."""
        self.testbed, self.terms, self.is_limited = testbed, terms, control is not None
        self.run = Run()
        self.events: list[dict[str, Any]] = []
        self.workers: list[Worker] = []
        self._control = control
        self._began_at = time.monotonic()
        self._deadline = self._began_at + seconds
        self._used_before: dict[str, int | None] = {}

    def log(self, event: str, /, **facts: object) -> None:
        seconds = round(time.monotonic() - self._began_at, 3)
        self.events.append({"seconds": seconds, "event": event, **facts})

    def report(
        self,
        name: str,
        value: Value,
        *,
        limited: Wanted | None = None,
        unlimited: Wanted | None = None,
        always: Wanted | None = None,
        is_timed: bool = False,
    ) -> None:
        """Add a figure, and what is wanted of it with the limiter, without it, or both."""
        wanted = always or (limited if self.is_limited else unlimited)
        self.run.figures.append(Figure(name=name, value=value, wanted=wanted, is_timed=is_timed))

    def control(self, name: str) -> float | None:
        """Return that figure of the run without the limiter, if it got so far."""
        figure = self._control.figure(name) if self._control else None
        return figure.value if figure and isinstance(figure.value, int | float) else None

    def share(
        self,
        *,
        memory_bytes: int | None = None,
        compute: int | None = None,
        is_strict: bool = False,
        is_limited: bool | None = None,
        cards: Sequence[int] = (0,),
    ) -> list[str]:
        """Return `run`'s flags for a share, which has the limiter if this run does."""
        is_limited = self.is_limited if is_limited is None else is_limited
        flags = self.whole(cards)
        flags += "--gpu-memory", f"{(memory_bytes or self.testbed.share_bytes) // MIB}Mi"
        flags += "--isolation", "library" if is_limited else "none"
        flags += ("--gpu-compute", str(compute)) if compute else ()
        return flags + (["--strict-compute"] if is_strict and is_limited else [])

    def whole(self, cards: Sequence[int] = (0,)) -> list[str]:
        devices = (f"--device={self.testbed.cards[at].id}" for at in cards)
        return ["--gpus", str(len(cards)), *devices]

    def start(
        self,
        flags: Sequence[str] | None,
        program: str = "driver",
        env: Mapping[str, str] | None = None,
    ) -> Worker:
        """Start a job through `gpuyard run`, or with no flags outside gpuyard. It does not wait."""
        name = f"{program}-{next(_job_numbers)}"
        python = sys.executable if program == "driver" else self.terms.python
        command = [python, "-m", JOBS_PACKAGE, program]
        if flags is not None:
            # The limit ends a job that is stuck when the self-test itself has been killed.
            limit = f"--time-limit={max(self._deadline - time.monotonic(), 0) + 30:.0f}s"
            command = [
                *GPUYARD,
                "run",
                "--no-wait",
                f"--name={name}",
                limit,
                *flags,
                "--",
                *command,
            ]
        worker = Worker(self.testbed, name, command, env or {}, self._deadline, self.log)
        self.workers.append(worker)
        self.measure_from_now(worker)
        return worker

    def open(self, *shares: Sequence[str]) -> list[Worker]:
        """Start a driver job in each share, and wait until all have a context and the kernels."""
        workers = [self.start(flags) for flags in shares]
        for worker in workers:
            worker.send("open")
        for worker in workers:
            worker.receive()
        return workers

    def command(
        self, *words: str, status: int | None = 0, is_private: bool = False
    ) -> "subprocess.CompletedProcess[str]":
        """Run a program to its end, and fail unless it gives that status.

        What `is_private` prints may name other users' programs, and stays out of the archive.
        """
        try:
            result = subprocess.run(
                words,
                env=self.testbed.env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=max(self._deadline - time.monotonic(), 0),
            )
        except subprocess.TimeoutExpired:
            raise StepFailure(f"`{shlex.join(words)}` had not ended at the time limit") from None
        outputs = {"stdout": None if is_private else result.stdout, "stderr": result.stderr}
        self.log("command", command=shlex.join(words), status=result.returncode, **outputs)
        if status not in (None, result.returncode):
            said = (result.stderr or result.stdout).strip().partition("\n")[0]
            raise StepFailure(f"a command gave status {result.returncode}: {said}")
        return result

    def status(self, worker: Worker) -> Status:
        return HostHandle(self.testbed.ctx, worker.name).status()

    def log_compute_use(self, *workers: Worker) -> None:
        """Note what the limiter believes that they have just used, to set beside what they got."""
        for worker in workers if self.is_limited else ():
            percents = [grant.compute_used_percent for grant in self.status(worker).grants]
            self.log("compute", job=worker.name, used_percent=percents)

    def wait_for_idle_card(self) -> None:
        """Give the driver a moment to take back what ended jobs held, or a booking might fail."""
        give_up_at = min(time.monotonic() + _RECLAIM_SECONDS, self._deadline)
        while True:
            used_bytes = self.testbed.first_card_now().reading.memory_used_bytes or 0
            if used_bytes <= self.testbed.idle_bytes + 32 * MIB:
                return
            self.log("not idle", used_bytes=used_bytes, idle_bytes=self.testbed.idle_bytes)
            if time.monotonic() >= give_up_at:
                self.testbed.idle_bytes = used_bytes  # Or every later run would wait as long.
                return
            time.sleep(0.2)

    def measure_from_now(self, worker: Worker) -> None:
        """Note the card's use while this job has none."""
        self._used_before[worker.name] = self.testbed.first_card_now().reading.memory_used_bytes

    def memory(self, worker: Worker) -> Memory:
        """Read a job's use of memory.

        Where the driver hides whose a process is, its figure is the card's growth since
        `measure_from_now`, so no other job's use may have changed in between.
        """
        ctx, reading = self.testbed.ctx, self.testbed.first_card_now().reading
        listed = (x.memory_bytes for x in reading.processes or () if x.pid == worker.pid)
        driver_bytes, before_bytes = next(listed, None), self._used_before[worker.name]
        is_listed = driver_bytes is not None
        if not is_listed and reading.memory_used_bytes is not None and before_bytes is not None:
            driver_bytes = reading.memory_used_bytes - before_bytes
        (entry,) = (each for each in ctx.ledger.read().bookings() if each.name == worker.name)
        grant = next(x for x in entry.grants or () if x.device_id == self.testbed.cards[0].id)
        charge = readings.charged(ctx, entry, grant)
        self.log(
            "memory",
            job=worker.name,
            driver_bytes=driver_bytes,
            is_listed_by_pid=is_listed,
            card_used_bytes=reading.memory_used_bytes,
            card_used_before_bytes=before_bytes,
            listed_bytes=[each.memory_bytes for each in reading.processes or ()],
            charge=to_builtins(charge),
        )
        return Memory(
            None if driver_bytes is None else driver_bytes / MIB,
            charge.memory_bytes / MIB if charge else None,
            is_listed,
        )

    def compare_memory(self, worker: Worker, when: str) -> Memory:
        """Report the driver's figure. The limiter's charge must not fall far short of it."""
        memory = self.memory(worker)
        self.report(f"{when}: driver MiB", memory.driver_mib)
        if self.is_limited:
            least = max((memory.driver_mib or 0) - UNCHARGED_MIB, 1)
            self.report(f"{when}: charged MiB", memory.charged_mib, limited=Wanted(least=least))
        return memory

    def finish(self) -> None:
        for worker in self.workers:
            worker.finish()

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
            with suppress(GpuyardError):  # It ran outside gpuyard, or was refused.
                status = to_builtins(self.status(worker))
                facts = {
                    key: status[key] for key in status if key not in ("owner", "pid", "command")
                }
                self.log("status", job=worker.name, **facts)
        self.run.seconds = round(time.monotonic() - self._began_at, 3)
