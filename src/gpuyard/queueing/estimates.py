"""How long jobs will run: by their time limits, or else by guesses from their owners' history."""

import math

from gpuyard.ledger.entries import Entry
from gpuyard.ledger.standings import LONGEST_SECONDS, Run, Standing, devices_asked, is_job
from gpuyard.queueing.interface import QueueState

# A job with a time limit of at most this is short. A newcomer's jobs are guessed to take as long.
SHORT_SECONDS = 600
# How long past its notice a job that has to go is still counted on to do so.
LATE_SECONDS = 60
_LEAST_GUESS_SECONDS = 0.01
_NEWCOMER = Standing()


def limit_of(entry: Entry) -> float | None:
    seconds = entry.time_limit_seconds
    return seconds if seconds and 0 < seconds < LONGEST_SECONDS else None


def is_short(entry: Entry) -> bool:
    return (limit_of(entry) or math.inf) <= SHORT_SECONDS


def _runs(standing: Standing) -> list[Run]:
    return [run for run in standing.runs if 0 <= run.seconds < LONGEST_SECONDS]


def expected_seconds(state: QueueState, waiter: Entry) -> float:
    """Return a waiter's time limit, or else the median of its owner's last runs of its size.

    A job that they have started since, and that has run longer already, counts instead.
    """
    if limit := limit_of(waiter):
        return limit
    standing, size = state.standings.get(waiter.owner_uid, _NEWCOMER), devices_asked(waiter)
    runs = _runs(standing)
    times = sorted([x.seconds for x in runs if x.devices == size] or [x.seconds for x in runs])
    if not times:
        return SHORT_SECONDS
    ages = [
        state.now - booking.granted_at
        for booking in state.bookings
        if booking.owner_uid == waiter.owner_uid
        and booking.granted_at is not None
        and booking.granted_at >= standing.last_began_at
        and is_job(booking)
        and not limit_of(booking)
    ]
    return max(times[(len(times) - 1) // 2], _LEAST_GUESS_SECONDS, *ages)


def is_leaving(booking: Entry, now: float) -> bool:
    """Whether it has been asked to give way, and is not yet late."""
    turn = booking.turn
    return bool(turn.gives_way_to) and now < turn.leaves_by + LATE_SECONDS < now + LONGEST_SECONDS


def expected_end(state: QueueState, booking: Entry) -> tuple[float, bool]:
    """Return when a booking will end, and whether that is firm.

    A guess that is outlived becomes the median of its owner's longer runs, or else doubles.
    """
    now = state.now
    began_at = now if booking.granted_at is None else min(booking.granted_at, now)
    if is_leaving(booking, now):
        return max(booking.turn.leaves_by, now), True
    seconds = limit_of(booking)
    if seconds and now < began_at + seconds + booking.notice_seconds + LATE_SECONDS:
        return max(began_at + seconds, now), True
    guess = seconds or booking.turn.expected_seconds
    if not _LEAST_GUESS_SECONDS <= guess < LONGEST_SECONDS:
        guess = SHORT_SECONDS
    while began_at + guess <= now:
        runs = _runs(state.standings.get(booking.owner_uid, _NEWCOMER))
        if longer := sorted([run.seconds for run in runs if run.seconds > guess]):
            guess = longer[len(longer) // 2]
        else:  # An array's tasks are alike, but any other job may be of a new kind.
            guess = max(2 * guess, 0 if booking.array_id else SHORT_SECONDS)
    return began_at + guess, False
