"""What the queue's rule remembers of an entry from one pass to the next."""

from msgspec import Struct
from msgspec.structs import replace


class Turn(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # Of a waiter: when another job was first let past it.
    passed_at: float | None = None
    # How often it would have fitted but for jobs that passed it. Those booked up to
    # `counted_until` have been counted.
    delays: int = 0
    counted_until: float = 0
    # Of a waiter that others give way to: until when their room is held, for how many of its
    # tasks, and on which devices. It may start elsewhere too, but not on `barred_ids`.
    room_until: float = 0
    room_tasks: int = 0
    room_ids: tuple[str, ...] = ()
    barred_ids: tuple[str, ...] = ()

    # Of a booking with no time limit: how long it was expected to run.
    expected_seconds: float = 0
    # Of one with a time limit: for that limit it got room that was kept for, or held by, another.
    went_ahead: bool = False
    # Of a preemptible booking: the ids of the waiters whose kept room it took.
    borrowed_from: tuple[str, ...] = ()
    # Of one that has been asked to go: the id of the waiter that gets its room, and when it is due.
    gives_way_to: str = ""
    leaves_by: float = 0

    def after_task(self) -> "Turn":
        """Return an array's turn once one of its tasks has been booked."""
        if self.room_tasks <= 1:
            return Turn()
        return replace(self, passed_at=None, delays=0, room_tasks=self.room_tasks - 1)
