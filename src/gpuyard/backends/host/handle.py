"""Following one of the caller's own workloads through its record."""

import os
import time
from contextlib import suppress

from gpuyard.backends.host import status
from gpuyard.backends.host.reconcile import reconcile
from gpuyard.backends.host.records import Record
from gpuyard.backends.host.scheduler import Watch, sleep
from gpuyard.model import checks
from gpuyard.model.errors import NotFound, StateError, WaitTimeout
from gpuyard.node.context import NodeContext

CHECK_SECONDS = 0.1
_RECONCILE_SECONDS = 2


class Handle:
    """`name` has its namespace, unless that is the default one."""

    def __init__(self, ctx: NodeContext, name: str) -> None:
        self.ctx, self.name = ctx, name
        self.files = ctx.files.workload(name)
        self._reconciled_at = time.monotonic()

    def record(self) -> Record:
        if record := self.files.load():
            return record
        raise status.not_found(self.ctx, self.name, self.ctx.ledger.read())

    def record_with(self, container: str | None) -> Record:
        record = self.record()
        known = [each.name for each in record.containers] or [record.entry.requests[0].container]
        if container is not None:
            checks.check_choice(container, "container", known)
        return record

    def latest_record(self) -> Record | None:
        self._reconcile_if_due()
        return self.files.load()

    def pause(self, record: Record, longest_seconds: float) -> None:
        """Sleep until something may have changed."""
        seconds = min(longest_seconds, _RECONCILE_SECONDS)
        lifeline = record.entry.holder.lifeline
        if record.state == "running" and self.ctx.ledger.lifelines.is_held(lifeline):
            sleep(self.ctx, Watch(lifelines=[lifeline], seconds=seconds))
        else:
            time.sleep(min(seconds, CHECK_SECONDS))
        self._reconcile_if_due()

    def _reconcile_if_due(self) -> None:
        if time.monotonic() - self._reconciled_at >= _RECONCILE_SECONDS:
            with suppress(StateError):
                reconcile(self.ctx)
            self._reconciled_at = time.monotonic()

    def wait(self, timeout_seconds: float | None, *, until_running: bool) -> Record:
        if timeout_seconds is not None:
            checks.check_seconds(timeout_seconds, "timeout_seconds")
        deadline = time.monotonic() + (float("inf") if timeout_seconds is None else timeout_seconds)
        last_record_fd = self.files.open_last_record()
        try:
            record = self.record()
            while not (
                record.ended or (until_running and (record.state == "running" or record.hopeless))
            ):
                if (left_seconds := deadline - time.monotonic()) <= 0:
                    raise WaitTimeout(
                        f"{self.name} is still {record.state} after {timeout_seconds:g} s"
                        + f" ({record.message})" * bool(record.message)
                    )
                self.pause(record, left_seconds)
                latest = self.files.load()
                if latest is None or latest.entry.id != record.entry.id:
                    latest = self._last_record(last_record_fd)
                record = latest
            return record
        finally:
            if last_record_fd is not None:
                os.close(last_record_fd)

    def _last_record(self, fd: int | None) -> Record:
        data = b"" if fd is None else os.pread(fd, os.fstat(fd).st_size, 0).strip()
        if not data:
            raise NotFound(f"{self.name} was removed")
        return self.files.decode(data)
