"""Each user's recent use over their weight, which orders the queue within a priority."""

import math

from gpuyard.ledger.entries import Entry
from gpuyard.ledger.standings import MEAN_LIFE_SECONDS, charge, faded
from gpuyard.queueing.interface import QueueState
from gpuyard.queueing.quotas import Accounts

# What is held counts at once, as if it had been held this much longer.
HOLDING_SECONDS = 3600


class FairShare:
    def __init__(self, state: QueueState, accounts: Accounts) -> None:
        self._state, self._accounts = state, accounts
        # By uid: the GPU-seconds of what they hold, and how many more each second brings.
        self._held: dict[int, float] = {}
        self._rates: dict[int, float] = {}
        for booking in state.bookings:
            began_at = state.now if booking.granted_at is None else booking.granted_at
            self.add(booking, booking.gpus, faded(max(state.now - began_at, 0)))

    def add(self, entry: Entry, gpus: float, seconds: float = 0) -> None:
        """Count a booking. One with no device counts as its part of the host's CPUs or RAM."""
        capacity, uid = self._state.capacity, entry.owner_uid
        size = gpus or max(
            entry.millicores / max(capacity.millicores, 1),
            entry.memory_bytes / max(capacity.memory_bytes, 1),
        )
        rate = charge(entry, size)
        self._held[uid] = self._held.get(uid, 0) + rate * (seconds + HOLDING_SECONDS)
        self._rates[uid] = self._rates.get(uid, 0) + rate

    def use(self, uid: int) -> float:
        standing = self._state.standings.get(uid)
        past = standing.used_at(self._state.now) if standing else 0
        return (past + self._held.get(uid, 0)) / self._accounts[uid].allowance.weight

    def overtakes_at(self, uid: int, ahead_uid: int) -> float:
        """Return when a user will come before one who is ahead now, if no job starts or ends."""
        lead = self.use(uid) - self.use(ahead_uid)
        gain = self._final_use(ahead_uid) - self._final_use(uid)
        if lead < 0 or gain <= 0:
            return math.inf
        # A second late, so that rounding cannot leave the order as it was.
        return self._state.now + MEAN_LIFE_SECONDS * math.log1p(lead / gain) + 1

    def _final_use(self, uid: int) -> float:
        """Return the use that a user tends to while they hold what they hold."""
        seconds = MEAN_LIFE_SECONDS + HOLDING_SECONDS
        return self._rates.get(uid, 0) * seconds / self._accounts[uid].allowance.weight
