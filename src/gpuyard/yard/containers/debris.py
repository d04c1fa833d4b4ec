"""Containers and volumes whose workload is gone, and bookings whose containers are.

Removing a workload's files moves its deployment into a folder of debris, in one rename. So
however the remover dies, or if the engine is down, a later command finishes the job.
"""

import fcntl
import os
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from gpuyard.backends.host.job_store import DEPLOYMENT, UNSURE, WorkloadFiles
from gpuyard.clients.engine.api import Api, filters
from gpuyard.clients.engine.discovery import candidates
from gpuyard.executors.engine import objects
from gpuyard.executors.engine.group import (
    GROUP_VERSION,
    ID_LABEL,
    LASTING_LABEL,
    ContainerGroup,
)
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.folder import state_errors
from gpuyard.model.errors import EngineError, GpuyardError, StateError
from gpuyard.node.context import NodeContext

# Tidying up must not make every command wait long for a hung engine.
BRIEF_PING_SECONDS = 1
# How long after a crash a request that was under way may still make a container.
_UNSURE_SECONDS = 60


def load(files: WorkloadFiles) -> ContainerGroup | None:
    with state_errors(files.shown_path):
        try:
            with open(f"{files.path}/{DEPLOYMENT}", "rb") as file:
                group = msgspec.json.decode(file.read(), type=ContainerGroup)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise files.damaged(DEPLOYMENT, error) from None
    if group.version > GROUP_VERSION:
        raise StateError(f"{files.name} was started by a newer gpuyard", "Upgrade gpuyard.")
    return group


def sweep(ctx: NodeContext, *, wait: bool = False) -> None:
    """With `wait`, also what another process is sweeping is gone on return."""
    down = set()
    for path in ctx.files.debris():
        with suppress(OSError), open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            try:
                group = msgspec.json.decode(file.read(), type=ContainerGroup)
                if group.address in down:
                    continue
                down.add(group.address)
                group.api.ping(BRIEF_PING_SECONDS)
                down.remove(group.address)
                objects.remove(group)
            except EngineError:
                continue
            except (msgspec.DecodeError, UnicodeDecodeError):
                pass
            if not path.endswith(UNSURE) or time.time() - os.stat(path).st_ctime > _UNSURE_SECONDS:
                os.unlink(path)


def release_ended(ctx: NodeContext, orphans: Sequence[Entry]) -> bool:
    """Free the bookings, anyone's, that no keeper holds and whose containers have ended.

    Any member can write the ledger, so only an engine that this user would use anyway is asked.
    """
    released = False
    with suppress(GpuyardError):
        own = {address: address for address in candidates("auto", os.environ)}
        if ctx.settings.mirror:
            from gpuyard.executors.engine.mirror import addresses_by_hosts

            own = addresses_by_hosts(ctx, list(own))
        for address in own.keys() & {e.holder.engine for e in orphans}:
            (api := Api(own[address])).ping(BRIEF_PING_SECONDS)
            found = api.call("GET", "/containers/json", {"all": 1, **filters(label=[ID_LABEL])})
            alive = {
                each["Id"]
                for each in found or ()
                if each["State"] not in ("exited", "dead") or LASTING_LABEL in each["Labels"]
            }
            with ctx.ledger.transaction() as ledger:
                for entry in orphans:
                    is_over = entry.holder.engine == address and alive.isdisjoint(
                        entry.holder.containers
                    )
                    if is_over and entry.id in ledger.entries and ledger.is_orphan(entry):
                        ledger.delete(entry.id)
                        released = True
    return released
