"""Shares from their booking to their end: planning their files, making them, and clearing them."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.access.limits import Limits, device_limits, is_share
from gpuyard.access.shares import Share, holder_of
from gpuyard.inputs.settings import ShareTerms
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.folder import NEIGHBOURS
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import CannotStart, StateError
from gpuyard.model.requests import Gpus, Grant
from gpuyard.node.context import NodeContext
from gpuyard.system.failures import state_errors
from gpuyard.system.sysfs import list_names

_NOT_ASKED = "it was started with isolation none"


def _folder(ctx: NodeContext, holder: str) -> str:
    return f"{ctx.user_folder.shown_path}/shares/{holder}"


def neighbours_folder(ctx: NodeContext) -> str:
    return f"{ctx.folder.path}/{NEIGHBOURS}"


def holder_name(entry: Entry, container: str) -> str:
    return f"{entry.id}_{container}"


def plan_share(
    ctx: NodeContext,
    entry: Entry,
    terms: ShareTerms,
    grants: Sequence[Grant],
    gpus: Gpus,
    inventory: Inventory,
) -> Share | None:
    """Plan the share of one container's grants. None if they need no limiter, or want none."""
    if gpus.isolation == "none" or not any(map(is_share, grants)):
        return None
    container = grants[0].container
    holder = holder_name(entry, container)
    limits = Limits(
        holder=holder,
        priority=entry.priority,
        strict=any(each.strict_compute for each in entry.requests if each.container == container),
        context_bytes=terms.context_bytes,
        devices=device_limits(grants, inventory),
    )
    return Share(
        folder=_folder(ctx, holder),
        neighbours=neighbours_folder(ctx),
        limits=limits,
        other_entry_ids=_other_claims(ctx, entry),
    )


def _other_claims(ctx: NodeContext, entry: Entry) -> tuple[str, ...]:
    """Return the ids of the other DRA claims that the pods of this one use."""
    pods = set(entry.holder.pods)
    bookings = ctx.ledger.read().bookings() if pods else ()
    return tuple(e.id for e in bookings if e.id != entry.id and pods.intersection(e.holder.pods))


def refuse_if_required(gpus: Gpus | None, obstacle: str | None) -> None:
    if gpus and gpus.isolation == "library" and obstacle:
        remedy = "Without isolation: library it runs, with its share booked but not enforced."
        raise CannotStart(f"the share cannot be enforced: {obstacle}", remedy)


def with_isolation(
    grants: Sequence[Grant], container: str, obstacle: str | None
) -> tuple[Grant, ...]:
    """Set the isolation of a container's grants. None as `obstacle` means no limiter at all."""
    note = _NOT_ASKED if obstacle is None else obstacle
    return tuple(
        replace(grant, isolation="none" if note else "library", isolation_note=note)
        if grant.container == container and is_share(grant)
        else grant
        for grant in grants
    )


def with_obstacles(grants: Sequence[Grant], obstacles: Mapping[str, str]) -> tuple[Grant, ...]:
    """Give each share its isolation. `obstacles` lacks a container that was planned no limiter."""
    for container in {grant.container for grant in grants}:
        grants = with_isolation(grants, container, obstacles.get(container))
    return tuple(grants)


def unexpected_notes(grants: Sequence[Grant]) -> list[str]:
    notes = dict.fromkeys(grant.isolation_note for grant in grants)
    return [note for note in notes if note not in ("", _NOT_ASKED)]


def create(ctx: NodeContext, share: Share, *, in_container: bool) -> None:
    with state_errors(ctx.folder.root):
        _prepare_neighbours(ctx, share)
        join_gate(ctx, share, in_container=in_container)
        share.create(in_container=in_container)


def join_gate(ctx: NodeContext, share: Share, *, in_container: bool) -> None:
    """Give a share the gate of its workload's other containers, unless it has one."""
    entry_ids = {share.limits.holder.partition("_")[0], *share.other_entry_ids}
    holders = (name for name in list_names(_folder(ctx, "")) if name.partition("_")[0] in entry_ids)
    with state_errors(ctx.folder.root):
        share.join_gate([_folder(ctx, name) for name in holders], in_container=in_container)


def publish(ctx: NodeContext, share: Share) -> None:
    with state_errors(ctx.folder.root):
        _prepare_neighbours(ctx, share)
        share.publish()


def _prepare_neighbours(ctx: NodeContext, share: Share) -> None:
    for device in share.limits.devices:
        folder = ctx.folder.make_folder(f"{NEIGHBOURS}/{device.name}")
        for name in os.listdir(folder):
            if not _is_booked(ctx, holder_of(name)):
                with suppress(OSError):
                    os.unlink(f"{folder}/{name}")


def load(ctx: NodeContext, entry: Entry, container: str) -> Share | None:
    """Read a share of the caller's from disk. None if it has no limiter."""
    folder = _folder(ctx, holder_name(entry, container))
    if not os.path.isdir(folder):
        if any(g.container == container and g.isolation == "library" for g in entry.grants or ()):
            raise StateError(f"{folder}, which held its limits, is gone", "Start it again.")
        return None
    with state_errors(folder), open(f"{folder}/limits/limits", "rb") as file:
        limits = Limits.decode(file.read())
    if limits is None:
        remedy = "Start the workload again, with the gpuyard that you mean to use."
        raise StateError(f"{folder}/limits/limits is damaged, or of a newer gpuyard", remedy)
    return Share(folder=folder, neighbours=neighbours_folder(ctx), limits=limits)


def usage_path(ctx: NodeContext, entry: Entry, container: str, device_name: str) -> str:
    return f"{_folder(ctx, holder_name(entry, container))}/usage/{device_name}"


def _is_booked(ctx: NodeContext, holder: str) -> bool:
    return ctx.ledger.may_be_booked(holder.partition("_")[0])


def sweep(ctx: NodeContext, unended_ids: Callable[[], Collection[str]] = tuple) -> None:
    """Clear the caller's shares that have ended, however they did.

    `unended_ids` gives the workloads that keep their limits even if the whole ledger was lost.
    """
    ended = {name for name in list_names(_folder(ctx, "")) if not _is_booked(ctx, name)}
    if ended:
        kept = unended_ids()
        _clear(ctx, [name for name in ended if name.partition("_")[0] not in kept])


def discard(ctx: NodeContext, entry_id: str) -> None:
    """Clear the shares of one workload, of which nothing runs."""
    _clear(ctx, [name for name in list_names(_folder(ctx, "")) if name.startswith(entry_id)])


def _clear(ctx: NodeContext, holders: Iterable[str]) -> None:
    import shutil

    for holder in holders:
        for device in list_names(f"{_folder(ctx, holder)}/activity"):
            folder = f"{neighbours_folder(ctx)}/{device}"
            for name in (name for name in list_names(folder) if holder_of(name) == holder):
                with suppress(OSError):
                    os.unlink(f"{folder}/{name}")
        shutil.rmtree(_folder(ctx, holder), ignore_errors=True)
