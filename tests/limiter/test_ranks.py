"""Workloads whose kernels wait for each other across cards, on the stand-in's virtual clock."""

from dataclasses import replace

import pytest

from tests.support.scenarios import Workload, alone, busy, containers, play, ranks

SHORT = {"kernel_us": 100, "kernels": 20}


def neighbours(percent, count):
    return [busy(percent, card) for card in range(count)]


def assert_gets_its_share(job, percent):
    for rank in job:
        assert percent * 2 / 3 <= rank.useful_percent <= percent + 5
        assert rank.longest_step_seconds <= 1


def assert_keep_theirs(others, percent):
    assert min(only.useful_percent for (only,) in others) >= percent - 10


@pytest.mark.parametrize(
    ("count", "options"), [(2, {}), (4, {}), (2, SHORT), (4, {"kernel_us": 20_000, "kernels": 2})]
)
def test_ranks_with_a_strict_share(standins, count, options):
    (job,) = play(standins, ranks(30, count, strict=True, **options))
    assert_gets_its_share(job, 30)
    assert max(rank.spinning_percent for rank in job) < 3


@pytest.mark.parametrize(
    ("count", "percent", "options"),
    [
        (2, 20, {}),
        (4, 20, {}),
        (2, 20, SHORT),
        (2, 50, SHORT),
        (2, 20, {"kernel_us": 200, "rest_us": 2000}),
        (2, 20, {"kernel_us": 200, "uneven": 1, "sync": 0}),
    ],
)
def test_ranks_beside_busy_neighbours(standins, count, percent, options):
    job, *others = play(
        standins, ranks(percent, count, **options), *neighbours(100 - percent, count)
    )
    assert_gets_its_share(job, percent)
    assert_keep_theirs(others, 100 - percent)


def test_ranks_with_no_compute_share_beside_busy_90s(standins):
    job, *others = play(standins, ranks(None, 2), *neighbours(90, 2))
    assert_gets_its_share(job, 10)
    assert_keep_theirs(others, 90)


@pytest.mark.parametrize(
    ("processes", "busy_cards"),
    [
        ([{"device": 0}, {"device": 1}], 1),
        ([{"devices": 2}], 2),
        ([{"device": 0, "extra": 30}, {"device": 1}], 2),
    ],
    ids=["one card has a neighbour", "one thread drives both", "one rank launches more"],
)
def test_ranks_that_are_not_alike(standins, processes, busy_cards):
    workload = Workload(20, [each | {"ranks": 2} for each in processes], (0, 1))
    job, *others = play(standins, workload, *neighbours(80, busy_cards))
    assert_gets_its_share(job, 20)
    assert_keep_theirs(others, 80)


def test_ranks_within_their_share_are_no_slower_than_with_no_limiter(standins):
    job = ranks(20, 2, rest_us=100_000)
    held, free = (
        play(standins, replace(job, has_limiter=has), *neighbours(80, 2))[0][0]
        for has in (True, False)
    )
    assert held.steps >= 0.95 * free.steps


def test_two_jobs_on_the_same_cards_take_turns(standins):
    small, large = play(standins, ranks(30, 2, **SHORT), ranks(70, 2, signal=1, **SHORT))
    assert_gets_its_share(small, 30)
    assert_gets_its_share(large, 70)


def test_a_light_neighbour_does_not_wait_for_a_turn(standins):
    light = alone(80, rest_us=40_000)
    job, (neighbour,) = play(standins, ranks(20, 2), light)
    assert (job[0].useful_percent > 65, neighbour.longest_step_seconds < 0.025) == (True, True)


def test_a_thread_that_waits_inside_the_driver_holds_up_no_launch(standins):
    """Its cuMemFree waits for a collective, which needs a launch on the other card."""
    workload = Workload(50, [{"devices": 2, "ranks": 2, "frees": 1}], (0, 1), strict=True)
    ((result,),) = play(standins, workload)
    assert (33 < result.useful_percent < 55, result.longest_step_seconds < 1) == (True, True)


def test_long_kernels_beside_a_held_process_are_not_taken_for_waiting(standins):
    processes = [{"device": 0, "kernel_us": 50_000}, {"device": 1, "kernel_us": 100}]
    (job,) = play(standins, Workload(30, processes, (0, 1), strict=True), sync=0, until_ms=10_000)
    assert job[0].useful_percent == pytest.approx(30, abs=5)


@pytest.mark.parametrize("count", [2, 4])
def test_ranks_in_the_containers_of_one_workload(standins, count):
    job = containers(*(alone(20, card, ranks=count) for card in range(count)))
    results = play(standins, *job, *neighbours(80, count))
    assert_gets_its_share([only for (only,) in results[:count]], 20)
    assert_keep_theirs(results[count:], 80)


def test_a_container_with_no_compute_share_is_held_with_the_others(standins):
    job = containers(alone(30, 0, strict=True, ranks=2), alone(None, 1, ranks=2))
    (first,), (second,) = play(standins, *job)
    assert_gets_its_share([first, second], 30)
    assert second.spinning_percent < 3


@pytest.mark.parametrize(("others", "percent"), [([], 100), ([busy(60)], 40)])
def test_containers_on_one_card_pool_their_percents(standins, others, percent):
    (small,), (large,), *_ = play(standins, *containers(busy(10), busy(30)), *others)
    assert small.useful_percent + large.useful_percent == pytest.approx(percent, abs=5)


def test_a_container_does_not_get_the_percent_of_one_that_has_ended(standins):
    job = containers(busy(10, strict=True), busy(30, strict=True, stop_ms=100))
    (small,), _ = play(standins, *job, from_ms=3000, until_ms=6000)
    assert small.useful_percent == pytest.approx(10, abs=2)


@pytest.mark.parametrize(("count", "percent"), [(2, 10), (2, 30), (4, 30)])
def test_ranks_that_are_separate_workloads_do_not_spiral(standins, count, percent):
    workloads = [alone(percent, card, strict=True, ranks=count) for card in range(count)]
    results = play(standins, *workloads, until_ms=8000)
    assert_gets_its_share([only for (only,) in results], percent)


@pytest.mark.parametrize("cards", [(0, 1), (0, 0)], ids=["two cards", "one card"])
def test_ranks_that_are_separate_workloads_leave_their_neighbours_their_share(standins, cards):
    """They meet once in each step, as in data-parallel training."""
    workloads = [alone(20, card, ranks=2, every=10) for card in cards]
    rest = 100 - 20 * cards.count(0)
    others = [busy(rest, card) for card in set(cards)]
    (first,), (second,), *results = play(standins, *workloads, *others, until_ms=6000)
    assert min(first.useful_percent, second.useful_percent) >= 10
    assert max(first.longest_step_seconds, second.longest_step_seconds) <= 1
    assert_keep_theirs(results, rest)
