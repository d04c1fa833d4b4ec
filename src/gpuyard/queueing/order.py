"""The queue's rule, as a pure function that every waiter evaluates alike.

Entries are tried by priority, then arrival. A later one may pass one that does not fit, until
that one runs out of patience. From then on the devices that it needs are kept for it.
Nobody knows which job will end first, so while others still pass it, ever more are kept.
One that its owner's cap holds back keeps no device, and is a hindrance only to that owner.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.inputs.rules import NO_RULES
from gpuyard.ledger.entries import Entry
from gpuyard.model.requests import Grant, Request, Steps
from gpuyard.placement.allocator import place_together
from gpuyard.placement.host import IDLE, Host, Usage, Use
from gpuyard.placement.refusal import Refusal
from gpuyard.queueing.quotas import Accounts, Placed

Requests = tuple[Request, ...]
_PASSES_PER_WIDENING = 8
_TAKEN = Use(booked_whole=True, holders=("itself",))


class Schedule(Struct, frozen=True):
    """Who is admitted and who refused, by entry id.

    `passed` lists the waiting entries that each admitted one goes before.
    """

    admitted: dict[str, tuple[Grant, ...]] = {}
    refused: dict[str, Refusal] = {}
    passed: dict[str, list[str]] = {}


def schedule(
    host: Host, usage: Usage, queue: Sequence[Entry], now: float, accounts: Accounts | None = None
) -> Schedule:
    result = Schedule()
    accounts = Accounts(host, NO_RULES, ()) if accounts is None else accounts
    uses = dict(usage.uses)
    # Room only shrinks during a pass, so a sweep's thousand equal requests are judged once.
    refusals: dict[tuple[int, Requests], Refusal] = {}
    patient: dict[str, Entry] = {}
    impatient: list[Entry] = []
    provided_for: dict[Requests, str] = {}
    # By uid: the first entry that waits for its owner's other work.
    capped: dict[int, Entry] = {}

    def attempt(entry: Entry) -> Placed:
        account, ahead = accounts[entry.owner_uid], capped.get(entry.owner_uid)
        placed = place_together(host, uses, entry.requests)
        placed = account.within_cap(uses, entry.requests, placed)
        if ahead and not _is_patient(ahead, now) and placed and not _is_capped(placed):
            rule = f"behind its owner's {ahead.name}, which waits for room under their cap"
            return account.refuse(entry.requests, rule)
        return placed

    for entry in queue:
        uid = entry.owner_uid
        placed = refusals.get((uid, entry.requests)) or attempt(entry)
        if not isinstance(placed, Refusal) and impatient:
            # Worked out only now, since usually nothing behind a waiter fits either.
            for waiter in impatient:
                if waiter.requests not in provided_for:
                    provided_for[waiter.requests] = waiter.id
                    _keep_devices(host, uses, usage, waiter)
            impatient.clear()
            placed = attempt(entry)
        if isinstance(placed, Refusal):
            result.refused[entry.id] = refusals[uid, entry.requests] = placed
            if placed.is_capped:
                if not placed.permanent:
                    capped.setdefault(uid, entry)
            elif _is_patient(entry, now):
                patient[entry.id] = entry
            else:
                impatient.append(entry)
            continue
        result.admitted[entry.id] = placed
        host.book(uses, placed, entry.title)
        accounts[uid].add(placed)
        result.passed[entry.id] = [
            waiter_id
            for waiter_id in (*patient, *provided_for.values())
            if any(result.refused[waiter_id].could_use(grant.device_id) for grant in placed)
        ]
        for waiter_id in [each for each in result.passed[entry.id] if each in patient]:
            waiter = patient[waiter_id]
            patient[waiter_id] = replace(waiter, passes_left=waiter.passes_left - 1)
            if waiter.passes_left == 1:
                impatient.append(patient.pop(waiter_id))
        if placed and (ahead := capped.get(uid)):
            result.passed[entry.id].append(ahead.id)
            capped[uid] = replace(ahead, passes_left=ahead.passes_left - 1)
    return result


def _is_patient(entry: Entry, now: float) -> bool:
    return entry.passes_left > 0 and now < entry.yields_until


def _is_capped(placed: Placed) -> bool:
    return isinstance(placed, Refusal) and placed.is_capped


def _keep_devices(host: Host, uses: dict[str, Use], usage: Usage, waiter: Entry) -> None:
    """Keep the devices that are nearest to free. They take no new work, so they stay so."""
    requests = [
        replace(request, steps=Steps(filters=request.steps.filters, scores=("least-held",)))
        for request in waiter.requests
    ]
    ideal = dict(usage.outside)
    for _ in range(1 + max(-waiter.passes_left, 0) // _PASSES_PER_WIDENING):
        placed = place_together(host, ideal, requests, scored_on=uses)
        if isinstance(placed, Refusal):
            # If faults or outside programs are in its way, holding others back would not help.
            if ideal != usage.outside:  # Too few are left for another set, so keep those too.
                _keep(uses, [key for key in host.by_id if key not in placed.rejections], waiter)
            return
        ids = [each for grant in placed for each in host.with_overlapping(grant.device_id)]
        _keep(uses, ids, waiter)
        ideal |= dict.fromkeys(ids, _TAKEN)


def _keep(uses: dict[str, Use], device_ids: Sequence[str], waiter: Entry) -> None:
    for device_id in device_ids:
        use = uses.get(device_id, IDLE)
        uses[device_id] = replace(use, kept_for=use.kept_for or waiter.title)
