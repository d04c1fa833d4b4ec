"""Statuses, from the owner's records and the ledger together."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from msgspec.structs import replace

from gpuyard.backends.host import job_store, revive
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.records import Record
from gpuyard.backends.host.scheduler import preview
from gpuyard.hardware.detection import read_host
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.ledger import View
from gpuyard.model import names
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import NotFound, StateError, suggest
from gpuyard.model.requests import Grant
from gpuyard.model.statuses import Status
from gpuyard.model.usage import advice_for
from gpuyard.node.context import NodeContext
from gpuyard.node.owners import Owners
from gpuyard.node.usage import observe
from gpuyard.placement.host import Host
from gpuyard.system.procfs import user_name


def list_statuses(ctx: NodeContext, *, include_ended: bool) -> list[Status]:
    """List everyone's entries, and the caller's own ended workloads if asked, oldest first."""
    return statuses_and_view(ctx, include_ended=include_ended)[0]


def statuses_and_view(
    ctx: NodeContext,
    *,
    include_ended: bool,
    inventory: Inventory | None = None,
    owners: Owners | None = None,
) -> tuple[list[Status], View]:
    records = []
    for name in job_store.names(ctx, active=not include_ended):
        with suppress(StateError):  # `get` on it says what is wrong.
            records.append(JobFiles(ctx, name).load())
    view = ctx.ledger.read()
    statuses = _describe(
        ctx, view, list(filter(None, records)), list(view.entries.values()), inventory, owners
    )
    shown = (status for status in statuses if include_ended or not status.ended)
    return sorted(shown, key=lambda status: status.submitted_at), view


def get_status(ctx: NodeContext, name: str) -> Status:
    record = JobFiles(ctx, name).load()
    view = ctx.ledger.read()
    named = sorted(
        (entry for entry in view.entries.values() if entry.name == name and not record),
        key=lambda entry: entry.owner_uid != ctx.uid,
    )
    if found := _describe(ctx, view, [record] if record else [], named[:1]):
        return found[0]
    raise not_found(ctx, name, view)


def not_found(ctx: NodeContext, name: str, view: View) -> NotFound:
    for entry in view.entries.values():
        if entry.name == name and entry.holder.pods_folder:
            return NotFound(f"{name} is a pod of this node's cluster", "Use kubectl for that.")
        if entry.name == name and entry.owner_uid != ctx.uid:
            return NotFound(
                f"{name} belongs to {user_name(entry.owner_uid)}", "Only its owner can do that."
            )
        if entry.name == name:
            return NotFound(
                f"{name} is a lease, which has no process or log of its own",
                "It ends when the program that took it releases it or exits.",
            )
    close = suggest(name, job_store.names(ctx, active=False))
    return NotFound(
        f"there is no workload named {name}",
        close if close.startswith("Did") else "`gpuyard ps --all` lists them.",
    )


def _describe(
    ctx: NodeContext,
    view: View,
    records: Sequence[Record],
    entries: Sequence[Entry],
    inventory: Inventory | None = None,
    owners: Owners | None = None,
) -> list[Status]:
    """Make statuses. The view is newer than the records, and so decides who holds what."""
    own: dict[str, Record] = {}
    for record in records:
        latest: Record | None = record
        if not record.ended and record.entry.id not in view.entries:
            latest = JobFiles(ctx, record.entry.name).load()
        if (
            latest
            and latest.entry.id == record.entry.id
            and (latest.ended or latest.state == record.state)
        ):
            own[record.entry.id] = latest
    shown = {key: record.entry for key, record in own.items()} | {
        e.id: e for e in entries if not e.is_placeholder
    }
    shown = {key: view.entries.get(key, entry) for key, entry in shown.items()}
    positions = {entry.id: at for at, entry in enumerate(view.queue(), 1)}
    refused, hindrance = {}, ""
    if shown.keys() & positions.keys():
        inventory = inventory or ctx.inventory()
        try:
            refused = preview(view, inventory, ctx.rules()).refused
        except StateError as error:
            hindrance = error.cause
    # A sweep's equal requests share one refusal.
    texts: dict[int, str] = {}

    used, intruders = {}, {}
    if booked := [entry for key, entry in shown.items() if key in view.entries and entry.grants]:
        from gpuyard.node.readings import with_use

        owners = owners or Owners()
        if not ctx.settings.simulate:
            inventory = inventory or read_host(ctx.settings, links=False, slow_readings=False)
            intruders = observe(Host(inventory), view.bookings(), owners).intruders
        used = with_use(ctx, booked, inventory, owners)

    statuses, overbooked = [], _overbooked(view)
    for key, entry in shown.items():
        message = ""
        if key in refused:
            shared = id(refused[key])
            message = texts[shared] = texts.get(shared) or refused[key].describe()
        elif entry.waiting and entry.retries_at > time.time():
            message = "its start failed, and will be tried again"
        elif key in own and entry.waiting and key in view.entries and view.is_away(entry):
            message = _why_on_hold(ctx, entry)
        elif key in view.entries:
            message = _NOTES.get(view.verdicts[key].state, hindrance * entry.waiting)
        status = replace(
            _from_entry(ctx, entry), message=message, queue_position=positions.get(key)
        )
        status = replace(status, grants=used.get(key, status.grants))
        if overbooked and key in view.entries:
            status = replace(status, grants=tuple(_beside(x, overbooked) for x in status.grants))
        status = _with_record(status, own[key]) if key in own else status
        statuses.append(_with_intruders(status, intruders) if key in used else status)
    return statuses


def _why_on_hold(ctx: NodeContext, entry: Entry) -> str:
    if lacking := entry.holder.durable and revive.lacking_for(ctx, entry):
        return (
            f"its supervisor is gone, and this login lacks the {lacking} that it was submitted "
            "with; any gpuyard command in a login that has them resumes it"
        )
    return _NOTES["away"]


def _with_intruders(status: Status, intruders: Mapping[str, Sequence[str]]) -> Status:
    """Add to its message who else works on the devices that it holds."""
    labels = {grant.device_id: grant.device_label for grant in status.grants}
    notes = [
        f"device {label} is also used by {', '.join(dict.fromkeys(intruders[device_id]))}"
        for device_id, label in labels.items()
        if intruders.get(device_id)
    ]
    if not notes or status.ended:
        return status
    return replace(status, message="; ".join(filter(None, [status.message, *notes])))


def _overbooked(view: View) -> dict[str, str]:
    """Return, by device id, who has taken it regardless of others."""
    return {
        grant.device_id: entry.name
        for entry in view.bookings()
        for grant in entry.grants or ()
        if grant.overbooks
    }


def _beside(grant: Grant, overbooked: Mapping[str, str]) -> Grant:
    if grant.device_id in overbooked and grant.isolation in ("exclusive", "hardware"):
        note = f"{overbooked[grant.device_id]} overbooks this device"
        return replace(grant, isolation="none", isolation_note=note)
    return grant


_NOTES = {
    "away": "its waiting process is gone or stuck, so others go first until that is back",
    "unknown": "its processes cannot be seen from here, so it keeps its devices",
}


def _from_entry(ctx: NodeContext, entry: Entry) -> Status:
    main = entry.holder.main
    namespace, name = names.split(entry.name)
    return Status(
        name=name,
        namespace=namespace,
        backend=entry.backend,
        state="queued" if entry.waiting else "running",
        grants=entry.grants or (),
        owner=user_name(entry.owner_uid),
        request="; ".join(request.describe() for request in entry.requests),
        priority=entry.priority,
        time_limit_seconds=entry.time_limit_seconds,
        pid=main.pid if main else None,
        submitted_at=datetime.fromtimestamp(entry.arrived_at, UTC),
        started_at=_time(entry.granted_at),
        simulated=ctx.settings.simulate is not None,
    )


def _with_record(status: Status, record: Record) -> Status:
    main = record.entry.holder.main
    status = replace(
        status,
        command=record.command,
        pid=main.pid if main else None,
        started_at=_time(record.started_at),
        ports=record.ports,
        reason=record.reason,
        attempt=record.attempt,
        restarts=record.restarts + sum(container.restarts for container in record.containers),
        containers=record.containers,
        labels=record.labels,
        annotations=record.annotations,
    )
    if record.usage:
        advice = advice_for(status.grants, record.usage, succeeded=record.state == "succeeded")
        status = replace(status, usage=record.usage, advice=advice)
    if record.ended:
        return replace(
            status,
            state=record.state,
            exit_code=record.exit_code,
            message=record.message or record.notice,
            ended_at=_time(record.ended_at),
        )
    if record.is_live:
        message = record.message or record.notice or status.message
        return replace(status, state=record.state, message=message)
    if status.state == "running" and record.state == "queued":
        return replace(status, state="starting", message=record.message)
    if record.message and not (status.queue_position and status.message):
        return replace(status, message=record.message)
    return status


def _time(epoch_seconds: float | None) -> datetime | None:
    return None if epoch_seconds is None else datetime.fromtimestamp(epoch_seconds, UTC)
