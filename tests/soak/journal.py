"""One file that jobs, clients and faults append to. Its order is the only clock.

What it proves does not rest on gpuyard's ledger or records.
"""

import math
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

# $0 is the journal. A job lives from its first line there to its last, however it ends.
# It prints each line before it notes it, so the journal says what its output must hold.
_SCRIPT = """
{at_start}
echo start; echo "start $1 $GPUYARD_DEVICES $GPUYARD_MEMORY_BYTES $$" >> "$0"
for _ in $2; do sleep 0.1; echo alive; echo "alive $1" >> "$0"; done
echo end {redirection}; echo "end $1" >> "$0"; exit $3
"""
# At SIGTERM a job dies, or exits with 0 like one that saves its work, or goes on.
TRAPS = "", "trap 'exit 0' TERM", "trap '' TERM"
# Between a job's last sign of life and the fault that is blamed for what it lost.
MOST_LINES_APART = 100
_DROPPED = "of output were dropped here"


def script(kind, trap):
    # Opening its own stream anew must not truncate the log.
    redirection = "> /dev/stderr" if kind == "local-detached" else ""
    return _SCRIPT.format(
        at_start="" if kind.startswith(("container", "lease")) else trap, redirection=redirection
    )


def note(path, *words):
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(fd, " ".join(map(str, words)).encode() + b"\n")
    os.close(fd)


@dataclass
class Job:
    name: str
    # "local" or "container", then "-detached" or "-foreground"; "lease"; or a task's "attempt".
    kind: str
    count: int
    memory_bytes: int
    compute_percent: int
    exit_code: int
    asked_at: int
    # Its client's exit status.
    answer: int | None = None
    starts: list[int] = field(default_factory=list)
    seen_at: int = 0
    finished: bool = False
    printed: str = ""
    pid: int | None = None
    granted: dict[str, int] = field(default_factory=dict)

    @property
    def is_accepted(self):
        """Whether its client reported success or its result, or it began as a local process."""
        has_answered = self.answer is not None and self.answer >= 0
        if self.starts and self.kind == "local-detached":
            return True
        if self.starts and self.kind == "local-foreground":  # Killing its client kills it.
            return has_answered
        return self.answer == (0 if self.kind.endswith("detached") else self.exit_code)


@dataclass
class Shutdown:
    began_at: int
    # Of the processes that got SIGTERM, or had ended and were not yet reaped.
    pids: set[int]
    booted_at: float = math.inf

    def has_hit(self, job):
        return (
            job.pid in self.pids and job.asked_at < self.began_at and job.starts[0] < self.booted_at
        )


class Journal:
    def __init__(self, text):
        self.jobs, self.shutdowns = {}, []
        # Each batch as the job that its attempts take after, and the states that its hook was told.
        self.batches, self.hooks, self.preemptions = {}, defaultdict(list), 0
        # By card, "engine" or "disk": the lines at which it failed and was back.
        self.outages, lost_at = defaultdict(list), {}
        for at, line in enumerate(text.splitlines()):
            event, name, *rest = line.split()
            if "#" in name and name not in self.jobs:
                self.jobs[name] = replace(
                    self.batches[name.partition("[")[0]], name=name, starts=[]
                )
            job = self.jobs.get(name)
            if event in ("asked", "batch"):
                asked = Job(name, rest[0], *map(int, rest[1:]), asked_at=at)
                (self.jobs if event == "asked" else self.batches)[name] = asked
            elif event == "hook":
                self.hooks[name] += rest
            elif event == "warned":
                self.preemptions += 1
            elif event == "answer":
                job.answer = int(rest[0])
            elif event == "lost":
                lost_at[name] = at
            elif event == "restoring":
                self.outages[name].append((lost_at.pop(name), at))
            elif event == "shutdown":
                self.shutdowns.append(Shutdown(at, set(map(int, rest))))
            elif event == "booted":
                self.shutdowns[-1].booted_at = at
            else:
                job.seen_at, job.finished = at, job.finished or event == "end"
                job.printed += f"{event}\n"
            if event == "start":
                job.starts.append(at)
                sizes, job.pid = map(int, rest[1].split(",")), int(rest[2])
                job.granted = dict(zip(rest[0].split(","), sizes, strict=True))
        self.ran = [job for job in self.jobs.values() if job.starts]

    def overbookings(self, card_bytes):
        memory, compute = Counter(), Counter()
        changes = [(job.starts[0], 1, job) for job in self.ran]
        changes += [(job.seen_at + 0.5, -1, job) for job in self.ran]
        for _, sign, job in sorted(changes, key=lambda change: change[0]):
            for card in job.granted:
                memory[card] += sign * job.memory_bytes
                compute[card] += sign * job.compute_percent
                if sign > 0 and (memory[card] > card_bytes or compute[card] > 100):
                    yield f"{job.name} overbooked {card}"

    def wrong_starts(self):
        for job in self.ran:
            if len(job.starts) > 1:
                yield f"{job.name} ran {len(job.starts)} times"
            if list(job.granted.values()) != [job.memory_bytes] * job.count:
                yield f"{job.name} was granted {job.granted}"
            for card in job.granted:
                if any(a < job.asked_at < job.starts[0] < b for a, b in self.outages[card]):
                    yield f"{job.name} started on {card} while that was lost"
            if job.kind == "local-detached" and (job.answer or 0) > 0:
                yield f"{job.name} ran, though its client exited with {job.answer}"
            # The engine is not shut down, and may be acting on a request that it has already.
            for shutdown in () if job.kind.startswith("container") else self.shutdowns:
                is_during = shutdown.began_at < job.starts[0] < shutdown.booted_at
                if is_during and not shutdown.has_hit(job):
                    yield f"{job.name} was started during a shutdown"

    def losses(self, statuses, excuses):
        """Yield what `ps --all` has wrong, and count in `excuses` what faults rightly cause."""
        for job in self.jobs.values():
            # A lease's status is of the lease, and not of the program that ran under it.
            status = None if job.kind == "lease" else statuses.get(job.name)
            if status and status["state"] == "succeeded" and not job.finished:
                yield f"{job.name} is said to have succeeded, but did not finish"
            if not job.is_accepted:
                continue
            if job.kind == "local-foreground" and job.answer != job.exit_code:
                yield f"{job.name} exited with {job.exit_code}, and its client with {job.answer}"
            if not status and job.kind != "lease":
                yield f"{job.name} was accepted and has no record"
            elif job.finished and (not status or status["exit_code"] == job.exit_code):
                continue
            elif excuse := status and self._excuse(job, status):
                excuses[excuse] += 1
            else:
                told = status and (status["state"], status["exit_code"], status["message"])
                yield f"{job.name} ({job.kind}) started {len(job.starts)} times, and is {told}"

    def _excuse(self, job, status):
        """Return the manual's reason for a job's failure, if it has one. No kill is a reason."""
        if status["state"] not in ("failed", "stopped"):
            return None
        if job.kind.startswith("local"):
            # One may have been hit before its first line. Then only its status has its pid.
            is_hit = any(
                each.has_hit(job) if job.starts else status["pid"] in each.pids
                for each in self.shutdowns
            )
            return is_hit and status["reason"] == "shutdown" and "job cut short by a shutdown"
        if "may have begun" in status["message"]:
            return "container not tried again, since it may have begun"
        is_engines = (
            status["exit_code"] in (137, 143, 255) or "when the engine" in status["message"]
        )
        is_hit = self._has_met_outage(job, "engine")
        return is_engines and is_hit and "container ended by its engine's crash"

    def _has_met_outage(self, job, name):
        began_at = job.starts[0] if job.starts else job.asked_at
        failures = (at for at, back_at in self.outages[name] if back_at > began_at)
        return any(not job.starts or at - job.seen_at < MOST_LINES_APART for at in failures)

    def lost_output(self, read_output, excuses):
        """Yield each job whose output is not what it printed.

        `read_output` takes a job, and gives None for an attempt too old for its log to be kept.
        """
        for job in self.ran:
            is_container = job.kind.startswith("container")
            if is_container and not (job.is_accepted and job.finished):
                continue
            if (output := read_output(job)) is None:
                continue
            # One that was cut short may have printed a line more than it noted.
            output = re.sub(r"gpuyard: preempted.*\n", "", output)
            if output == job.printed or (not job.finished and output.startswith(job.printed)):
                continue
            if _DROPPED in output and self._has_met_outage(job, "disk"):
                excuses["log that says what a full disk dropped"] += 1
            elif is_container and self._has_met_outage(job, "engine"):
                excuses["container whose log its engine's crash cut"] += 1
            else:
                yield f"{job.name} ({job.kind}) printed {job.printed!r}, but left {output!r}"
