"""Statuses, from the owner's records and the ledger together."""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from msgspec.structs import replace

from gpuyard.backends.host import job_store, programs, records
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.job_view import current_record
from gpuyard.backends.host.queue_status import Outlook, moment
from gpuyard.backends.host.records import Record
from gpuyard.hardware.detection import read_host
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.ledger import View
from gpuyard.model import names
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import NotFound, StateError, suggest
from gpuyard.model.requests import Grant
from gpuyard.model.statuses import Status
from gpuyard.model.text import valid_unicode
from gpuyard.model.usage import advice_for
from gpuyard.node.context import ANY_MEMBER, NodeContext
from gpuyard.node.owners import Owners
from gpuyard.node.usage import observe
from gpuyard.placement.host import Host
from gpuyard.system.procfs import user_name

_UNSEEN = "its processes cannot be seen from here, so it keeps its devices"


def list_statuses(ctx: NodeContext, *, include_ended: bool) -> list[Status]:
    """List everyone's entries, and the caller's own ended workloads if asked, oldest first.

    An array is one status, with the grants of its tasks.
    """
    return _folded(statuses_and_view(ctx, include_ended=include_ended)[0])


def statuses_and_view(
    ctx: NodeContext,
    *,
    include_ended: bool,
    inventory: Inventory | None = None,
    owners: Owners | None = None,
    with_forecast: bool = True,
) -> tuple[list[Status], View]:
    """Return the statuses and the ledger that they show. Tasks are listed beside their arrays."""
    own = []
    for name in () if ctx.uid == ANY_MEMBER else job_store.names(ctx, active=not include_ended):
        with suppress(StateError):  # `get` on it says what is wrong.
            own.append(JobFiles(ctx, name).load())
    view = ctx.ledger.read(whole=True)
    read, entries = list(filter(None, own)), list(view.entries.values())
    statuses = _describe(ctx, view, read, entries, inventory, owners, with_forecast=with_forecast)
    shown = (status for status in statuses if include_ended or not status.ended)
    return sorted(shown, key=lambda status: status.submitted_at), view


def get_status(ctx: NodeContext, name: str) -> Status:
    files, record = JobFiles(ctx, name), None
    if files.origin.exists():
        record = current_record(ctx, files)
    view = ctx.ledger.read(whole=not (record and (record.ended or record.is_live)))
    named = sorted(
        (entry for entry in view.entries.values() if entry.name == name and not record),
        key=lambda entry: entry.owner_uid != ctx.uid,
    )[:1]
    wanted = [record.entry] if record else named
    tasks = [x for x in view.bookings() if wanted and x.array_id == wanted[0].id]
    if found := _describe(ctx, view, [record] if record else [], named + tasks):
        return _folded(found)[0] if tasks else found[0]
    raise not_found(ctx, name)


def of_records(ctx: NodeContext, own: Sequence[Record]) -> list[Status]:
    return _describe(ctx, ctx.ledger.read(whole=True), own, [])


def not_found(ctx: NodeContext, name: str) -> NotFound:
    for entry in ctx.ledger.named((names.split_task(name) or (name,))[0]):
        if entry.holder.pods_folder:
            return NotFound(f"{name} is a pod of this node's cluster", "Use kubectl for that.")
        if entry.owner_uid != ctx.uid:
            owner = user_name(entry.owner_uid)
            remedy = "Only its owner can do that."
            if ctx.uid == 0:
                remedy = (
                    f"To stop, hold, release or update it, add --user {owner.removeprefix('uid ')}."
                )
            return NotFound(f"{name} belongs to {owner}", remedy)
    close = suggest(name, job_store.names(ctx, active=False))
    if task := re.fullmatch(r"([0-9]+)_([0-9]+)", name):  # Slurm's spelling.
        close = f"Did you mean the task '{task[1]}[{task[2]}]'?"
    return NotFound(
        f"there is no workload named {name}",
        close if close.startswith("Did") else "`gpuyard ps --all` lists them.",
    )


def _folded(statuses: Sequence[Status]) -> list[Status]:
    """Leave the tasks out, and give each array the grants of those that run."""
    tasks: dict[tuple[str, str, str], list[Status]] = {}
    for status in statuses:
        if status.array:
            tasks.setdefault((status.owner, status.namespace, status.array), []).append(status)
    if not tasks:
        return list(statuses)
    folded = []
    for status in (each for each in statuses if not each.array):
        if own := tasks.pop((status.owner, status.namespace, status.name), None):
            grants = tuple(grant for task in own if not task.ended for grant in task.grants)
            idle = [task.idle_since for task in own if task.grants and not task.ended]
            idle_since = max(filter(None, idle)) if idle and all(idle) else None
            status = replace(status, grants=grants, idle_since=idle_since)
        folded.append(status)
    # Tasks whose array is gone still hold their devices.
    return [*folded, *(task for own in tasks.values() for task in own if not task.ended)]


def _describe(
    ctx: NodeContext,
    view: View,
    read: Sequence[Record],
    entries: Sequence[Entry],
    inventory: Inventory | None = None,
    owners: Owners | None = None,
    *,
    with_forecast: bool = True,
) -> list[Status]:
    """Make statuses. The view is newer than the records, and so decides who holds what."""
    own = _still_true(ctx, view, read)
    shown = {key: record.entry for key, record in own.items()} | {
        e.id: e for e in entries if not e.is_placeholder
    }
    shown = {key: view.entries.get(key, entry) for key, entry in shown.items()}
    if any(entry.waiting and key in view.entries for key, entry in shown.items()):
        inventory = inventory or ctx.inventory()
    outlook = Outlook(ctx, view, inventory if with_forecast else None)

    used, intruders = {}, {}
    if booked := [entry for key, entry in shown.items() if key in view.entries and entry.grants]:
        from gpuyard.node.readings import with_use

        owners = owners or Owners()
        if not ctx.settings.simulate:
            inventory = inventory or read_host(ctx.settings, links=False, slow_readings=False)
            intruders = observe(Host(inventory), view.bookings(), owners).intruders
        used = with_use(ctx, booked, inventory, owners)

    statuses, overbooked, has_changed = [], _overbooked(view), cache(programs.has_changed)
    for key, entry in shown.items():
        fields, record = _from_entry(ctx, entry), own.get(key)
        if key in view.entries:
            fields |= outlook.fields_of(entry)
            fields["grants"] = tuple(
                _beside(x, overbooked) for x in used.get(key, fields["grants"])
            )
            if view.verdicts[key].state == "unknown":
                fields["message"] = _UNSEEN
        if record:
            _add_record(ctx, fields, record)
            is_waiting = record.state == "queued" and not record.has_run
            if record.script and (
                has_changed(record.script) if is_waiting else record.script_has_changed
            ):
                fields["changed_script"] = record.script.path
        if entry.tasks:
            _add_tasks(ctx, fields, record, view)
        status = Status(**fields)
        statuses.append(_with_intruders(status, intruders) if key in used else status)
    return statuses


def _still_true(ctx: NodeContext, view: View, read: Sequence[Record]) -> dict[str, Record]:
    """Return the records by id. One whose entry has gone since it was read is read again."""
    own = {}
    for record in read:
        latest: Record | None = record
        if not record.ended and record.entry.id not in view.entries:
            latest = current_record(ctx, JobFiles(ctx, record.entry.name), record.entry.id)
        if latest:  # One that has started since holds devices which this view gives to others.
            own[record.entry.id] = record if latest.is_live else latest
    return own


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


def _from_entry(ctx: NodeContext, entry: Entry) -> dict[str, Any]:
    """Return the fields that every member may see."""
    first = None if entry.waiting else entry.holder.first
    namespace, name = names.split(entry.name)
    return {
        "name": name,
        "namespace": namespace,
        "backend": entry.backend,
        "state": "queued" if entry.waiting else "running",
        "message": "",
        "grants": entry.grants or (),
        "owner": user_name(entry.owner_uid),
        "request": "; ".join(request.describe() for request in entry.requests),
        "priority": entry.priority,
        "time_limit_seconds": entry.time_limit_seconds,
        "preemptible": entry.preemptible,
        "tasks": entry.tasks,
        "array": (names.split_task(name) or (None,))[0] if entry.array_id else None,
        "cpus": entry.millicores / 1000 or None,
        "memory_bytes": entry.memory_bytes or None,
        "idle_since": moment(entry.idle_since),
        "pid": first.pid if first else None,
        "submitted_at": moment(entry.arrived_at),
        "started_at": moment(entry.granted_at),
        "simulated": ctx.settings.simulate is not None,
    }


def _add_record(ctx: NodeContext, fields: dict[str, Any], record: Record) -> None:
    """Add what only its owner may see, and let the record decide where it knows better."""
    first = None if record.state == "queued" else record.entry.holder.first
    fields |= {
        "command": record.command,
        "working_dir": record.working_dir,
        "log_path": JobFiles(ctx, record.entry.name).log_path(record),
        "pid": first.pid if first else None,
        "started_at": moment(record.started_at),
        "ports": record.ports,
        "attempt": record.attempt,
        "restarts": record.restarts + sum(container.restarts for container in record.containers),
        "containers": record.containers,
        "labels": record.labels,
        "annotations": record.annotations,
        "enforcement": _enforcement(record),
    }
    if record.task and record.has_texts:
        from gpuyard.backends.host.arrays import task_of

        with suppress(StateError):
            fields["task"] = (task := task_of(ctx, record)) and valid_unicode(task.text)
    if record.has_hook and record.ended:
        fields["hook_log_path"] = JobFiles(ctx, record.entry.name).hook_log_path()
    if record.usage:
        advice = advice_for(fields["grants"], record.usage, succeeded=record.state == "succeeded")
        fields |= {"usage": record.usage, "advice": advice}
    if record.ended:
        fields |= {"state": record.state, "reason": record.reason, "exit_code": record.exit_code}
        fields |= {"message": record.message or record.notice, "ended_at": moment(record.ended_at)}
        fields |= dict.fromkeys(("ends_at", "starts_at", "queue_position", "idle_since"))
    elif record.is_live:
        message = record.warning or record.message or record.notice or fields["message"]
        fields |= {"state": record.state, "reason": record.reason, "message": message}
        if record.entry.time_limit_seconds:
            fields |= {"ends_at": moment(time.time() + record.seconds_left), "end_is_firm": True}
    elif fields["state"] == "running":
        fields |= {"state": "starting", "reason": record.reason, "message": record.message}
    elif record.entry.is_held:
        fields |= {"reason": "held", "message": record.hold_message}
    elif record.needs:
        fields |= {"reason": "dependency", "message": records.awaited(record)}
    elif record.message:
        fields["reason"] = record.reason
        if not (fields.get("queue_position") and fields["message"]):
            fields["message"] = record.message
    if record.needs and not record.ended:
        fields["after"] = tuple(need.name for need in record.needs)


def _enforcement(record: Record) -> str:
    entry = record.entry
    if record.containers:
        return (
            "its engine enforces both as limits" if entry.millicores or entry.memory_bytes else ""
        )
    parts = ["CPUs are booked, not enforced"] * bool(entry.millicores)
    if entry.memory_bytes:
        parts.append(f"RAM is checked every {record.terms.check_seconds:g} s, and more stops it")
    return "; ".join(parts)


def _add_tasks(ctx: NodeContext, fields: dict[str, Any], record: Record | None, view: View) -> None:
    """Give an array its counts and its state. Its owner's files are fresher than the ledger."""
    if record and record.array:
        from gpuyard.backends.host.arrays import Array

        with suppress(StateError):
            array = Array(ctx, record)
            fields["tasks"] = array.counts(view.bookings())
            fields["started_at"] = moment(array.began_at())
            if not record.entry.is_held and (task := array.postponed_task()):
                fields |= {"reason": task.reason, "message": task.message}
    counts = fields["tasks"]
    if fields["state"] == "queued" and counts.running:
        fields["state"] = "running"
