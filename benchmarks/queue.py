"""The queue on real job traces, as ratios to first come, first served, and what a pass costs.

The rule was designed on the odd windows, so the even ones are reported apart.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean, median

from msgspec.structs import replace

from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.inputs.job_traces import TraceJob, read_jobs
from gpuyard.inputs.rules import NO_RULES
from gpuyard.model.requests import Request
from gpuyard.model.units import GIB, MIB
from gpuyard.placement.host import Host
from gpuyard.queueing.estimates import SHORT_SECONDS
from gpuyard.queueing.forecast import forecast
from gpuyard.queueing.replay import Figures, measure, replay, replay_in_order
from gpuyard.queueing.scheduler import schedule
from tests.support.queue import World

INVENTORY = BUILTIN_HOSTS["dgx-h100"]()
# The setting, the figure, whether it is a ratio, and the most that it may be.
TARGETS = (
    ("default", "mean_wait_s", True, 0.31),
    ("default", "worst_user_slowdown", True, 0.25),
    ("default", "longest_wait_s", True, 1.2),
    ("preemptible", "mean_slowdown", False, 8),
    ("preemptible", "longest_wait_s", True, 1.3),
)


def declared(job: TraceJob) -> TraceJob:
    """Return the job as if its user had said that it is short, or else made it preemptible."""
    if job.duration_s <= SHORT_SECONDS:
        return replace(job, time_limit_s=SHORT_SECONDS)
    return replace(job, preemptible=True)


def figures_of(path: Path) -> dict[str, Figures | None]:
    jobs = read_jobs(str(path))
    outcomes, marked = replay(jobs, INVENTORY, NO_RULES), list(map(declared, jobs))
    assert all(outcome.runs for outcome in outcomes)
    return {
        "default": measure(jobs, outcomes, INVENTORY),
        "preemptible": measure(marked, replay(marked, INVENTORY, NO_RULES), INVENTORY),
        "in order": measure(*replay_in_order(jobs, outcomes, INVENTORY), INVENTORY),
    }


def report_traces(paths: Sequence[Path]) -> bool:
    windows, is_met = list(map(figures_of, paths)), True
    print(f"Geometric means of {len(windows)} windows: all, odd, even")
    for setting, name, is_ratio, most in TARGETS:
        values = [
            getattr(window[setting], name) / (getattr(window["in order"], name) if is_ratio else 1)
            for window in windows
        ]
        means = [geometric_mean(each) for each in (values, values[0::2], values[1::2])]
        title = f"{setting}, {name.removesuffix('_s').replace('_', ' ')}"
        print(f"{title:34}", *(f"{mean:7.4f}" for mean in means), f" (target {most})")
        is_met &= means[0] <= most
    return is_met


def processor_ms(call: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        began_at = time.process_time()
        call()
        times.append(time.process_time() - began_at)
    return median(times) * 1000


def report_cost(
    title: str, running: int, waiting: int, users: int, behind: int = 0, sizes: int = 1
) -> None:
    world = World()
    for _ in range(running):
        world.submit(0)
        world.settle()
        world.now += 1
    requests = [Request(), *(Request(memory_bytes=GIB + at * MIB) for at in range(1, sizes))]
    last = [world.submit(at % users, requests[at % sizes]) for at in range(waiting)][-1]
    state, rounds = world.state(), 3 if waiting > 1000 else 21
    # A real pass has a new Host, with nothing worked out yet.
    hosts = [replace(state, host=Host(INVENTORY)) for _ in range(rounds)]
    pass_ms, plan = processor_ms(lambda: schedule(hosts.pop()), rounds), schedule(state)
    forecast_ms = processor_ms(lambda: forecast(state, plan, {last: behind}), rounds)
    print(f"{title}: a pass {pass_ms:.2f} ms, a forecast {forecast_ms:.1f} ms")


def main() -> None:
    report_cost("64 equal waiters, none fits", 8, 64, 1)
    report_cost("64 equal waiters, one fits", 7, 64, 1)
    report_cost("64 equal waiters and 10,000 behind them", 8, 64, 1, 10_000)
    report_cost("100 waiters of 10 users", 8, 100, 10)
    report_cost("100 waiters of 10 users, all different", 8, 100, 10, sizes=100)
    report_cost("10,000 waiters of 10 users", 8, 10_000, 10)
    report_cost("10,000 waiters of 10 users, all different", 8, 10_000, 10, sizes=10_000)
    paths = sorted(Path(os.environ.get("GPUYARD_TEST_DATA", ""), "jobs").glob("*.csv.gz"))
    if len(paths) < 2:
        sys.exit("Set GPUYARD_TEST_DATA to the folder that holds jobs/.")
    if not report_traces(paths):
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
