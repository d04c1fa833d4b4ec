"""Steps on compute shares, with only the driver.

A rate is in percent of what the same kernels get alone on the card. Two jobs that both crawl can
still be 30 to 70 between themselves, so no figure is a ratio of neighbours.
"""

import itertools
import mmap
import tempfile
import time
from collections.abc import Sequence
from statistics import median

from gpuyard.selftest.results import NO, Wanted, around
from gpuyard.selftest.testbed import GPUYARD
from gpuyard.selftest.trial import Trial
from gpuyard.selftest.workers import Worker

MARGIN_POINTS = 5
LONGEST_STEP_SECONDS = 1
_BATCH = 5


class Window:
    """The time over which jobs are measured together. They get a third as long to settle."""

    def __init__(self, trial: Trial, stretch: int = 1) -> None:
        self.seconds = trial.terms.window_seconds * stretch
        begin_at = time.monotonic() + self.seconds / 3
        self.bounds = {"begin_at": begin_at, "end_at": begin_at + self.seconds}

    def per_second(self, ends: Sequence[float]) -> float:
        return sum(0 <= end < self.seconds for end in ends) / self.seconds


def longest_step_seconds(ends: Sequence[float]) -> float:
    return max(later - earlier for earlier, later in itertools.pairwise(ends))


class _Kernels:
    """Kernels of about 1 ms. The first step that needs them measures them on the whole card."""

    def __init__(self, trial: Trial) -> None:
        if trial.testbed.calibration is None:
            (job,) = trial.open(trial.whole())
            rounds, window = job.call("calibrate"), Window(trial)
            ends = job.call("keep_busy", rounds=rounds, batch=_BATCH, **window.bounds)
            job.finish()
            trial.wait_for_idle_card()
            trial.testbed.calibration = rounds, _BATCH * len(ends) / (ends[-1] + window.seconds / 3)
        self.rounds, self._alone_per_second = trial.testbed.calibration
        trial.log("calibration", rounds=self.rounds, kernels_per_second=self._alone_per_second)

    def keep_busy(self, job: Worker, window: Window) -> None:
        job.send("keep_busy", rounds=self.rounds, batch=_BATCH, **window.bounds)

    def percent(self, window: Window, ends: Sequence[float], kernels: float = _BATCH) -> float:
        """`kernels` is the work of one step, in those of 1 ms."""
        return 100 * window.per_second(ends) * kernels / self._alone_per_second

    def busy_percents(self, trial: Trial, *jobs: Worker) -> list[float]:
        window = Window(trial)
        for job in jobs:
            self.keep_busy(job, window)
        percents = [self.percent(window, job.receive()) for job in jobs]
        trial.log_compute_use(*jobs)
        return percents


def _report_share(trial: Trial, name: str, percent: float, share: int) -> None:
    trial.report(f"{name}, %", percent, limited=around(share, MARGIN_POINTS), is_timed=True)


def shares(trial: Trial) -> None:
    kernels = _Kernels(trial)
    jobs = trial.open(trial.share(compute=30), trial.share(compute=70))
    for share, percent in zip((30, 70), kernels.busy_percents(trial, *jobs), strict=True):
        _report_share(trial, f"{share} beside a busy {100 - share}", percent, share)
    _report_share(trial, "30 beside an idle 70", kernels.busy_percents(trial, jobs[0])[0], 100)


def resize_compute(trial: Trial) -> None:
    kernels = _Kernels(trial)
    (job,) = trial.open(trial.share(compute=20, is_strict=True))
    _report_share(trial, "strict 20", kernels.busy_percents(trial, job)[0], 20)
    trial.command(*GPUYARD, "resize", job.name, "--gpu-compute=60")
    _report_share(trial, "resized to 60", kernels.busy_percents(trial, job)[0], 60)


def syncs(trial: Trial) -> None:
    """A job that waits for every two kernels of 0.1 ms never nears its share, so must not slow."""
    kernels = _Kernels(trial)
    job, neighbour = trial.open(trial.share(compute=30), trial.share(compute=70))
    window = Window(trial)
    kernels.keep_busy(neighbour, window)
    ends = job.call("sync_often", rounds=kernels.rounds // 10, batch=2, **window.bounds)
    trial.log_compute_use(job, neighbour)
    name = "30 with many syncs, %"
    least = min(0.9 * (trial.control(name) or 0), 30 - MARGIN_POINTS)
    trial.report(
        name, kernels.percent(window, ends, 0.2), limited=Wanted(least=least), is_timed=True
    )
    _report_neighbour(trial, kernels.percent(window, neighbour.receive()), 70)


def _report_neighbour(trial: Trial, percent: float, share: int) -> None:
    wanted = Wanted(least=share - 2 * MARGIN_POINTS)
    trial.report(f"its busy neighbour with {share}, %", percent, limited=wanted, is_timed=True)


def ranks(trial: Trial) -> None:
    """Two workloads whose kernels wait for each other, beside a busy one.

    With two cards each has its own. On one, a rank that waits spins until its turn is over.
    """
    kernels, share, batch = _Kernels(trial), 20, 10
    last_card = len(trial.testbed.cards) - 1
    *pair, neighbour = trial.open(
        trial.share(compute=share),
        trial.share(compute=share, cards=[last_card]),
        trial.share(compute=60),
    )
    # The driver can pin a page of shared memory, but not one of a file on disk.
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="gpuyard-selftest-") as page:
        page.truncate(mmap.PAGESIZE)
        for rank, job in enumerate(pair):
            job.call("join", path=page.name, rank=rank)
    # Ranks are held for tenths of a second at a time, which a short window would not average out.
    window = Window(trial, stretch=2)
    kernels.keep_busy(neighbour, window)
    for job in pair:
        job.send("work_in_step", rounds=kernels.rounds, batch=batch, **window.bounds)
    results = [job.receive() for job in pair]
    trial.log_compute_use(*pair, neighbour)
    useful = min(kernels.percent(window, each["ends"], batch) for each in results)
    longest = max(longest_step_seconds(each["ends"]) for each in results)
    gave_up = any(each["gave_up"] for each in results)
    # Separate workloads are held at different times and spin meanwhile. A spiral leaves under 0.1.
    wanted = Wanted(least=share * 0.4)
    trial.report(f"useful work with {share} each, %", useful, limited=wanted, is_timed=True)
    trial.report(
        "longest step, s", longest, always=Wanted(most=LONGEST_STEP_SECONDS), is_timed=True
    )
    trial.report("a rank gave up waiting", gave_up, always=NO, is_timed=True)
    _report_neighbour(trial, kernels.percent(window, neighbour.receive()), 60)


def turns(trial: Trial) -> None:
    """How long the card stays with a process, which the limiter and the stand-in both assume."""
    kernels = _Kernels(trial)
    watcher, neighbour = trial.open(trial.share(compute=50), trial.share(compute=50))
    seconds = min(trial.terms.window_seconds / 10, 0.3)
    trial.report("gaps when alone", len(watcher.call("watch", seconds=seconds)))
    now = time.monotonic()
    bounds = {"begin_at": now, "end_at": now + 3 * seconds}
    neighbour.send("keep_busy", rounds=kernels.rounds, batch=_BATCH, **bounds)
    time.sleep(seconds)
    gaps = watcher.call("watch", seconds=seconds)
    neighbour.receive()
    trial.report("gaps beside a busy job", len(gaps), always=Wanted(least=2), is_timed=True)
    if len(gaps) >= 2:
        turn_ns = median(later[0] - earlier[1] for earlier, later in itertools.pairwise(gaps))
        away_ns = median(end - start for start, end in gaps)
        trial.report("a turn, ms", turn_ns / 1e6)
        # A gap is the neighbour's turn and two switches.
        trial.report("a switch, ms", (away_ns - turn_ns) / 2e6)


def launch(trial: Trial) -> None:
    """What the limiter adds to a call. The run without it shows the noise of the method."""
    seconds = trial.terms.window_seconds / 3
    for title, flags, wanted in (
        ("memory share", trial.share(), Wanted(most=250)),
        ("compute share", trial.share(compute=50), None),
        ("strict share", trial.share(compute=90, is_strict=True), None),
    ):
        (job,) = trial.open(flags)
        kinds = {"launch": 200, "allocation": 20} if wanted else {"launch": 200}
        for kind, batch in kinds.items():
            times = job.call("time_calls", kind=kind, batch=batch, seconds=seconds)
            pairs = zip(times["as_found_ns"], times["direct_ns"], strict=True)
            added_ns = median(as_found - direct for as_found, direct in pairs)
            if wanted:
                trial.report(f"{kind} from Python, ns", median(times["direct_ns"]))
            judged = wanted if kind == "launch" else None
            trial.report(f"{kind}, {title}: added ns", added_ns, limited=judged, is_timed=True)
        job.finish()
