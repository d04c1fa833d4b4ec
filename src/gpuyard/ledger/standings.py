"""Each user's recent use, by which the queue is ordered."""

from msgspec import Struct

from gpuyard.ledger.entries import Entry

HALF_LIFE_SECONDS = 7 * 86400


class Standing(Struct, frozen=True, kw_only=True):
    # What their ended bookings have used, as it counted at the time `as_of`.
    gpu_seconds: float = 0
    as_of: float = 0

    def used_at(self, now: float) -> float:
        return self.gpu_seconds * float(0.5 ** (max(now - self.as_of, 0) / HALF_LIFE_SECONDS))

    def with_use(self, gpu_seconds: float, at: float) -> "Standing":
        return Standing(gpu_seconds=self.used_at(at) + gpu_seconds, as_of=at)

    def after(self, booking: Entry, ended_at: float) -> "Standing":
        """Return the standing once that booking has ended."""
        seconds = max(ended_at - (booking.granted_at or ended_at), 0)
        return self.with_use(booking.gpus * seconds, ended_at)
