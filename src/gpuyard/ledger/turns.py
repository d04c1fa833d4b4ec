"""What the queue's rule remembers from one pass to the next, of an entry and of a user."""

from msgspec import Struct


class Turn(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # Of a preemptible booking that has been asked to go: the id of the waiter that gets its room.
    gives_way_to: str = ""
