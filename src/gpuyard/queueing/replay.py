"""A trace of jobs, played through the real scheduler on a virtual clock."""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean

from msgspec import Struct

from gpuyard.inputs.job_traces import TraceJob
from gpuyard.inputs.rules import Allowance, Rules
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import InvalidField
from gpuyard.model.requests import Request
from gpuyard.placement.allocator import place_together
from gpuyard.placement.host import Host, Usage
from gpuyard.placement.refusal import Refusal
from gpuyard.queueing.interface import Admission, Capacity, QueueState, Schedule
from gpuyard.queueing.quotas import place_alone
from gpuyard.queueing.scheduler import schedule
from gpuyard.queueing.simulation import Simulation

# A preempted job holds its cards this long to save its work, and again to load it.
SAVE_SECONDS = LOAD_SECONDS = 60
# Slowdown counts a run as at least this long, and compares users who have this many jobs.
_LEAST_RUN_SECONDS = 60
_LEAST_JOBS = 5
# Stands for the trace's first user. No account is expected there.
_FIRST_UID = 4_000_000_000

Report = Callable[[int], None]


class Run(Struct):
    start_s: float
    end_s: float
    devices: list[int]


class Outcome(Struct, omit_defaults=True):
    job: str
    runs: list[Run]
    # Why it never ran.
    refused: str = ""
    # Its time limit ended it.
    timed_out: bool = False


class Figures(Struct, frozen=True):
    """Waiting is all time in the system without progress. Slowdown is that time over the run's."""

    mean_wait_s: float
    longest_wait_s: float
    mean_slowdown: float
    worst_user_slowdown: float
    utilization_percent: float
    preemptions: int


class _TraceRules(Rules, frozen=True, kw_only=True):
    """The rules for users who are only names."""

    allowances: dict[int, Allowance]

    def of(self, uid: int) -> Allowance:
        return self.allowances[uid]


def replay(
    jobs: Sequence[TraceJob], inventory: Inventory, rules: Rules, report: Report = lambda done: None
) -> list[Outcome]:
    """Return what becomes of each job. `report` hears how many have ended."""
    return _Replay(jobs, inventory, rules, schedule).run(report)


def replay_in_order(
    jobs: Sequence[TraceJob],
    outcomes: Sequence[Outcome],
    inventory: Inventory,
    report: Report = lambda done: None,
) -> tuple[list[TraceJob], list[Outcome]]:
    """Replay what ran in `outcomes`, for as long, by first come, first served and with no rules."""
    plain = [
        TraceJob(job.job, job.user, job.submit_s, _work_seconds(job, outcome), job.gpus)
        for job, outcome in zip(jobs, outcomes, strict=True)
        if outcome.runs
    ]
    return plain, _Replay(plain, inventory, Rules(), _first_come).run(report)


def _first_come(state: QueueState) -> Schedule:
    first = min(state.waiters, key=lambda waiter: waiter.id)
    placed = place_together(state.host, state.usage.uses, first.requests)
    if isinstance(placed, Refusal):
        return Schedule(refused=dict.fromkeys([waiter.id for waiter in state.waiters], placed))
    return Schedule(admitted=[Admission(first, placed)])


def _work_seconds(job: TraceJob, outcome: Outcome) -> float:
    if not outcome.timed_out:
        return job.duration_s
    pauses = (len(outcome.runs) - 1) * (SAVE_SECONDS + LOAD_SECONDS)
    return max(sum(run.end_s - run.start_s for run in outcome.runs) - pauses, 0)


def measure(
    jobs: Sequence[TraceJob], outcomes: Sequence[Outcome], inventory: Inventory
) -> Figures | None:
    """Sum up the jobs that ran. None if there are none."""
    ran = [(job, outcome) for job, outcome in zip(jobs, outcomes, strict=True) if outcome.runs]
    if not ran:
        return None
    waits, gpu_seconds = [], 0.0
    by_user: dict[str, list[float]] = {}
    for job, outcome in ran:
        stay, work = outcome.runs[-1].end_s - job.submit_s, _work_seconds(job, outcome)
        waits.append(max(stay - work, 0))
        gpu_seconds += work * job.gpus
        by_user.setdefault(job.user, []).append(max(stay / max(work, _LEAST_RUN_SECONDS), 1))
    regulars = [own for own in by_user.values() if len(own) >= _LEAST_JOBS] or by_user.values()
    devices = sum(len(card.partitions) or 1 for card in inventory.devices)
    span = max(x.runs[-1].end_s for _, x in ran) - min(job.submit_s for job, _ in ran)
    return Figures(
        mean_wait_s=fmean(waits),
        longest_wait_s=max(waits),
        mean_slowdown=fmean(slowdown for own in by_user.values() for slowdown in own),
        worst_user_slowdown=max(map(fmean, regulars)),
        utilization_percent=100 * gpu_seconds / (span * devices or 1),
        preemptions=sum(len(outcome.runs) - 1 for _, outcome in ran),
    )


class _Progress(Struct):
    """Only the replay knows this of a job. The scheduler never sees it."""

    job: TraceJob
    outcome: Outcome
    left_seconds: float
    works_from: float = 0
    is_saving: bool = False


class _Replay:
    def __init__(
        self,
        jobs: Sequence[TraceJob],
        inventory: Inventory,
        rules: Rules,
        decide: Callable[[QueueState], Schedule],
    ) -> None:
        self._inventory, self._host, self._decide = inventory, Host(inventory), decide
        groups: dict[str, set[str]] = {}
        for job in jobs:
            groups.setdefault(job.user, set()).update(job.groups)
        self._uids = {user: _FIRST_UID + at for at, user in enumerate(groups)}
        allowances = {
            uid: rules.of_member([user], groups[user]) for user, uid in self._uids.items()
        }
        self._rules = _TraceRules(allowances=allowances)
        self._all = [_Progress(job, Outcome(job.job, []), job.duration_s) for job in jobs]
        by_arrival = sorted(self._all, key=lambda progress: progress.job.submit_s)
        self._by_id = {f"{at:09}": progress for at, progress in enumerate(by_arrival)}
        self._simulation = Simulation(
            QueueState(
                host=self._host,
                usage=Usage(),
                capacity=Capacity(0, 0),
                bookings=(),
                waiters=(),
                standings={},
                rules=self._rules,
                now=0,
            )
        )
        # By booking id.
        self._running: dict[str, _Progress] = {}
        self._queued: Counter[int] = Counter()
        self._misfits: dict[tuple[int, Allowance | None], str] = {}
        self._ended = 0

    def run(self, report: Report) -> list[Outcome]:
        simulation, coming = self._simulation, deque(self._by_id.items())
        valid_until = math.inf
        while coming or self._running:
            arrives_at = coming[0][1].job.submit_s if coming else math.inf
            ends = [progress.outcome.runs[-1].end_s for progress in self._running.values()]
            now = simulation.now = min(arrives_at, valid_until, *ends)
            for key, ends_at in zip(list(self._running), ends, strict=True):
                if ends_at <= now:
                    self._end(key)
            while coming and coming[0][1].job.submit_s <= now:
                key, progress = coming.popleft()
                if self._is_at_max_queued(progress.job):
                    self._settle()  # Its owner's jobs that can start do not count as queued.
                self._submit(key, progress)
            valid_until = self._settle()
            report(self._ended)
        return [progress.outcome for progress in self._all]

    def _settle(self) -> float:
        """Make passes until none starts anything. Return when the next is due."""
        simulation = self._simulation
        while simulation.lines:
            plan = self._decide(simulation.state())
            for victim in (entry for entry in plan.changed if entry.turn.gives_way_to):
                self._preempt(self._running[victim.id])
            for booking in simulation.apply(plan):
                self._start(booking)
            if simulation.is_settled:
                return plan.valid_until or math.inf
        return math.inf

    def _is_at_max_queued(self, job: TraceJob) -> bool:
        most = self._rules.of(uid := self._uids[job.user]).max_queued
        return most is not None and self._queued[uid] >= most

    def _submit(self, key: str, progress: _Progress) -> None:
        job, uid = progress.job, self._uids[progress.job.user]
        allowance = self._rules.of(uid)
        limit_seconds, why = job.time_limit_s, self._misfit(job, uid)
        try:
            if job.gpus:
                limit_seconds = allowance.time_limit_seconds(job.time_limit_s)
        except InvalidField as error:
            why = error.cause
        if allowance.max_priority is not None and job.priority > allowance.max_priority:
            why = f"its priority is above {allowance.max_priority}, the rules' max_priority"
        elif self._is_at_max_queued(job):
            why = f"its owner has {allowance.max_queued} jobs queued, the rules' max_queued"
        if why:
            progress.outcome.refused = why
            self._ended += 1
            return
        self._queued[uid] += 1
        self._simulation.submit(
            Entry(
                id=key,
                name=job.job,
                owner_uid=uid,
                priority=job.priority,
                arrived_at=job.submit_s,
                requests=(_request(job.gpus),),
                holder=Holder(lifeline=key),
                time_limit_seconds=limit_seconds,
                preemptible=job.preemptible,
                notice_seconds=SAVE_SECONDS if job.preemptible else 0,
            )
        )

    def _misfit(self, job: TraceJob, uid: int) -> str:
        """Say why a job could not start even on the idle host, or return nothing."""
        key = job.gpus, None if job.preemptible else self._rules.of(uid)
        if key not in self._misfits:
            requests, why = [_request(job.gpus)], ""
            placed = place_alone(self._inventory, self._rules, uid, requests, job.preemptible)
            if isinstance(placed, Refusal):
                why = "it is over its owner's cap" if placed.is_capped else placed.error().cause
            self._misfits[key] = why
        return self._misfits[key]

    def _start(self, booking: Entry) -> None:
        progress, now = self._by_id[booking.id], self._simulation.now
        self._running[booking.id] = progress
        self._queued[booking.owner_uid] -= 1
        progress.works_from = now + (LOAD_SECONDS if progress.outcome.runs else 0)
        ends_at = progress.works_from + progress.left_seconds
        stopped_at = now + (booking.time_limit_seconds or math.inf)
        progress.outcome.timed_out = stopped_at < ends_at
        devices = [self._host.by_id[x.device_id].device.index for x in booking.grants or ()]
        progress.outcome.runs.append(Run(now, min(ends_at, stopped_at), devices))

    def _preempt(self, progress: _Progress) -> None:
        now = self._simulation.now
        progress.left_seconds -= max(now - progress.works_from, 0)
        progress.is_saving = True
        progress.outcome.runs[-1].end_s = now + SAVE_SECONDS

    def _end(self, key: str) -> None:
        progress = self._running.pop(key)
        self._simulation.end(key, requeues=progress.is_saving)
        if progress.is_saving:
            self._queued[self._uids[progress.job.user]] += 1
        else:
            self._ended += 1
        progress.is_saving = False


@cache
def _request(gpus: int) -> Request:
    return Request(count=gpus)
