"""Whether a booking's holder is still alive. Only proven death releases a booking."""

import os
import time
from typing import Literal

from msgspec import Struct

from gpuyard.ledger.entries import Entry
from gpuyard.system import procfs


class Verdict(Struct, frozen=True):
    # "away" is a waiter that cannot take its turn now. It keeps its place and blocks nobody.
    state: Literal["held", "alive", "unknown", "away", "dead"]
    # The processes that keep an "alive" booking, whose lifeline nobody holds any more.
    pids: tuple[int, ...] = ()


_HELD = Verdict("held")


def pod_is_gone(entry: Entry) -> bool:
    """Whether the kubelet has removed the folders of the entry's pods. Only root can look."""
    try:
        return set(entry.pod_uids).isdisjoint(os.listdir(entry.holder.pods_folder or ""))
    except (OSError, ValueError):
        return False


def judge(entry: Entry, lifeline_is_held: bool | None) -> Verdict:
    holder = entry.holder
    if entry.waiting:
        if not lifeline_is_held:
            return Verdict("away" if holder.durable or lifeline_is_held is None else "dead")
        if entry.retries_at and time.time() < entry.retries_at:
            return Verdict("away")
        process = holder.steward and holder.steward.stat()
        return Verdict("away") if process and process.state == "T" else _HELD
    if lifeline_is_held:
        return _HELD
    if holder.pods_folder:
        return Verdict("dead" if pod_is_gone(entry) else "unknown")
    if holder.engine:
        # Only its engine knows, which is too slow to ask while the ledger is locked.
        return Verdict("unknown")
    # Programs close descriptors that they do not know, so a free lifeline proves nothing yet.
    states = {process.pid: process.liveness() for process in holder.processes}
    pids = [pid for pid, state in states.items() if state == "alive"]
    pids = pids or [process.pid for process in procfs.processes_of(entry.id, holder.main)]
    if pids:
        return Verdict("alive", tuple(pids))
    unproven = "unknown" in states.values() or (lifeline_is_held is None and not states)
    return Verdict("unknown" if unproven else "dead")
