"""Shares of one card's time, by the stand-in device's own count and on its virtual clock."""

from functools import partial
from pathlib import Path

import pytest

from tests.support import scenarios
from tests.support.cli import eventually
from tests.support.scenarios import Workload, alone, busy
from tests.support.shares import Rig, Running
from tests.support.team import ALICE, BOB

within_5_points = partial(pytest.approx, abs=5)


@pytest.fixture
def percents(standins):
    """The useful time of each workload."""

    def play(*workloads, **options):
        results = scenarios.play(standins, *workloads, **options)
        return [sum(process.useful_percent for process in each) for each in results]

    return play


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ({"kernel_us": 1000}, {"kernel_us": 1000}),
        ({"kernel_us": 50_000}, {"kernel_us": 100}),
        ({"kernel_us": 100}, {"kernel_us": 50_000}),
        ({"kernel_us": 20_000, "graph": 1}, {"kernel_us": 500, "uneven": 1}),
        ({"kernel_us": 5000, "sync": 1}, {"kernel_us": 2000, "graph": 1}),
    ],
)
def test_shares_of_30_and_70_whatever_the_kernels(percents, small, large):
    found = percents(busy(30, **small), busy(70, **large), from_ms=2000, until_ms=6000)
    assert found == within_5_points([30, 70])


def test_three_shares(percents):
    assert percents(busy(20), busy(30), busy(50)) == within_5_points([20, 30, 50])


@pytest.mark.parametrize(
    ("from_ms", "until_ms", "percent"), [(100, 1000, 100), (1500, 4000, 30), (4300, 5000, 100)]
)
def test_a_lone_share_has_the_device_until_a_neighbour_comes_and_again_after(
    percents, from_ms, until_ms, percent
):
    workloads = busy(30, kernel_us=20_000), busy(70, start_ms=1000, stop_ms=4000)
    assert percents(*workloads, from_ms=from_ms, until_ms=until_ms)[0] == within_5_points(percent)


def test_time_that_a_neighbour_leaves_idle_is_used(percents):
    resting = alone(70, kernel_us=20_000, kernels=1, rest_us=80_000)
    assert percents(busy(30), resting) == within_5_points([80, 18])


@pytest.mark.parametrize("options", [{"sync": 0}, {"kernel_us": 10_000}, {"kernel_us": 150_000}])
def test_a_strict_share_is_capped_on_an_idle_device(percents, options):
    capped = alone(30, strict=True, **options)
    assert percents(capped, from_ms=3000, until_ms=12_000) == within_5_points([30])


def test_a_long_kernels_debt_stalls_a_job_for_under_a_second_and_then_no_more(standins):
    job = alone(30, strict=True, first_ms=3000, until_ms=20_000)
    early, late = (scenarios.play(standins, job, settle_ms=at)[0][0] for at in (3100, 15_000))
    assert 0.3 < early.longest_step_seconds < 1
    assert late.longest_step_seconds < 0.1


def test_a_workload_without_a_compute_share_gets_what_is_not_booked(percents):
    assert percents(busy(None), busy(70)) == within_5_points([30, 70])


def test_a_higher_priority_gets_the_spare_time_but_not_a_neighbours_booking(percents):
    assert percents(busy(20, priority=1), busy(20)) == within_5_points([80, 20])


def test_the_processes_of_a_workload_share_its_percent(percents):
    assert percents(Workload(30, [{"sync": 0}] * 3), busy(70)) == within_5_points([30, 70])


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_us": 100, "kernels": 2},
        {"kernel_us": 100, "kernels": 2, "sync": 2},
        {"kernel_us": 100, "kernels": 7},
        {"kernel_us": 500, "kernels": 1, "rest_us": 5300},
        {"kernel_us": 500, "kernels": 40, "host_us": 60_000},
    ],
    ids=["syncs", "polls", "nearly its share", "rests", "works while its kernels run"],
)
def test_a_job_within_its_share_is_no_slower_than_with_no_limiter(percents, options):
    held, free = (percents(alone(40, has_limiter=x, **options), busy(60))[0] for x in (True, False))
    assert 0.98 * free < held < 40


def test_a_strict_job_within_its_share_may_burst(percents):
    options = {"kernel_us": 500, "kernels": 200, "host_us": 250_000, "until_ms": 11_000}
    assert percents(alone(50, strict=True), **options) == pytest.approx([40], abs=0.5)


@pytest.mark.parametrize("kernel_us", [1000, 1900, 2200])
def test_waiting_for_each_kernel_gains_nothing(percents, kernel_us):
    found = percents(alone(20, kernel_us=kernel_us, kernels=1), busy(80))
    assert found == within_5_points([20, 80])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("launches", "seconds"), [(4, 0.05), (40, 0.6)])
def test_launches_pass_behind_a_kernel_that_the_host_releases(standins, launches, seconds, strict):
    """Only the first step is slow, while nothing is known of how long its launches take."""
    job = alone(90, strict=strict, gated=1, kernels=launches, kernel_us=20)
    ((result,),) = scenarios.play(standins, job, from_ms=1000, until_ms=1500)
    assert result.longest_step_seconds < seconds
    assert result.steps > 250


def test_what_a_workload_writes_for_its_neighbours_cannot_raise_its_share_nor_take_theirs(
    percents, monkeypatch
):
    def name_the_file(liar, _):
        (path,) = Path(liar.env["LD_PRELOAD"]).parents[1].glob("activity/*")
        monkeypatch.setenv("FALSE_REPORTS", str(path))

    liar, honest = percents(busy(30, strict=True, lies=1), busy(70), prepare=name_the_file)
    assert (liar < 35, honest > 65) == (True, True)


def test_resizing_a_compute_share(percents):
    found = percents(busy(None), busy(None), prepare=lambda first, _: first.resize(compute=75))
    assert found == within_5_points([75, 25])


def test_shares_hold_between_users(member, standins, cards):
    rigs = [Rig(member(uid), standins, cards) for uid in (ALICE, BOB)]
    jobs = [
        rig.cli.start(
            "run", *rig.flags(), "--gpu-compute", percent, *rig.virtual_job(at, 2, sync=0)
        )
        for at, (rig, percent) in enumerate(zip(rigs, ("30", "70"), strict=True))
    ]
    assert [Running(job).useful_percent() for job in jobs] == within_5_points([30, 70])


def test_the_use_of_a_share_is_shown(rig):
    rig.start("spin kernel 20000 600", "--gpu-compute", "30").line()
    eventually(lambda: (rig.cli.json("get", "w")["grants"][0]["compute_used_percent"] or 0) > 50)


def test_pacing_spoils_no_capture_and_outlives_a_context(rig):
    commands = "spin ex 2000 0.2 spin graph 2000 0.2 reset spin cooperative 100 0.2 take graph 2"
    result = rig.run(commands, "--gpu-compute", "50", "--strict-compute")
    assert (result.stdout.splitlines()[-1], "compute share" in result.stderr) == ("1 0", False)


LAUNCH = """
def launch(nanoseconds, stream=0):
    call(cu.cuLaunchKernel, cu.CUfunction(nanoseconds + 1), 1, 1, 1, 1, 1, 1, 0, stream, 0, 0)
"""


def test_a_kernel_that_never_ends_does_not_hold_launches_back_for_ever(rig):
    code = """
launch(3600 * 10**9)
for _ in range(20):
    launch(1000)
other = call(cu.cuStreamCreate, 0)
for _ in range(1000):
    launch(0, other)
"""
    rig.python(LAUNCH + code, *rig.flags(), "--gpu-compute", "10", "--strict-compute")


@pytest.mark.parametrize("name", ["Create", "Record", "Query"])
def test_an_error_of_the_driver_that_ends_pacing_is_told_once(rig, name):
    code = f"""
import ctypes
ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "standin_{name.lower()}_error").value = 201
for _ in range(100):
    launch(1000)
"""
    result = rig.python(LAUNCH + code, *rig.flags(), "--gpu-compute", "10", "--strict-compute")
    told = f"cuEvent{name} failed with error 201, and the compute share is not held while it does"
    assert result.stderr.count(told) == 1


def test_a_launch_goes_while_another_thread_waits_inside_the_driver_for_the_same_card(rig):
    code = """
import os, threading, time
address = call(cu.cuMemAlloc, MIB)
launch(3600 * 10**9)
threading.Thread(target=lambda: use(0) or cu.cuMemFree(address), daemon=True).start()
time.sleep(1)
launch(1000, call(cu.cuStreamCreate, 0))
launch(1000)
os._exit(0)
"""
    rig.python(LAUNCH + code, *rig.flags(), "--gpu-compute", "50", "--strict-compute")


@pytest.mark.parametrize("others", [[], [busy(50)]], ids=["alone", "beside a neighbour"])
def test_launches_go_from_the_moment_that_another_thread_blocks_in_the_driver(standins, others):
    """Its cuMemFree waits for a kernel that the host releases only after the step's launches."""
    options = {"gated": 1, "frees": 1, "kernels": 20, "kernel_us": 200, "between_us": 300}
    (result,), *_ = scenarios.play(standins, alone(50, strict=True, **options), *others)
    assert result.longest_step_seconds < 0.5
    assert result.steps > 40


@pytest.mark.parametrize("kernel_us", [1000, 20_000])
def test_a_thread_that_keeps_the_meter_waiting_in_the_driver_gains_nothing(percents, kernel_us):
    assert percents(busy(30, frees=1, kernel_us=kernel_us), busy(70)) == within_5_points([30, 70])
