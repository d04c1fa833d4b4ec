"""Copying the node's history from its ledger to the cluster."""

import hashlib
import math
import time
from http import HTTPStatus

import msgspec
from msgspec.structs import replace

from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.naming import collection
from gpuyard.clients.kube.api import Api
from gpuyard.clients.kube.objects import segment
from gpuyard.cluster.history import HISTORY, RENEW_SECONDS, NodeHistory, config_map
from gpuyard.ledger import history
from gpuyard.ledger.history import KEPT_DAYS, Ended
from gpuyard.ledger.hours import DAY_SECONDS
from gpuyard.ledger.store import open_table
from gpuyard.model.errors import ClusterError
from gpuyard.node.context import NodeContext

MOST_ROWS = 2000
# etcd keeps every version for minutes, so the pause after a write grows with its size.
_BYTES_PER_SECOND, _LEAST_PAUSE_SECONDS = 500, 2
_RETRY_SECONDS = 30


class HistoryWriter:
    """Writes when a booking has begun or ended, and each hour in case the node is lost."""

    def __init__(self, api: Api, ctx: NodeContext, node: str, daemon_set: str) -> None:
        self._api, self._ctx, self._node = api, ctx, node
        self.namespace, _, self._prefix = daemon_set.partition("/")
        self._path = collection("ConfigMap", self.namespace)
        self._written: object = None
        self._pause_ends_at = self._written_at = self._swept_at = -math.inf

    def write_if_due(self) -> None:
        if time.monotonic() >= self._pause_ends_at:
            self.write()

    def write(self) -> None:
        """Write what has changed, whatever the pause."""
        began_at = time.monotonic()
        self._pause_ends_at = began_at + _RETRY_SECONDS
        with open_table(self._ctx.folder, write=False) as table:
            bookings, now = [each for each in table.bookings() if each.grants], time.time()
            seen = table.history.latest(), {each.id for each in bookings}
            is_old = bookings and began_at >= self._written_at + RENEW_SECONDS
            is_due = any(seen) and (is_old or seen != self._written)
            stored = table.history.stored(now - KEPT_DAYS * DAY_SECONDS) if is_due else []
        size_bytes = 0
        if stored or (is_due and bookings):
            rows = dict(history.decoded(stored))
            history.merge_until(MOST_ROWS, rows)
            found = NodeHistory(
                version=annotations.VERSION,
                node=self._node,
                written_at=now,
                ended=tuple(map(_for_the_cluster, rows.values())),
                running={x.id: _for_the_cluster(history.ended(x, now)) for x in bookings},
            )
            size_bytes = self._put(found)
            self._written_at = began_at
        self._written = seen
        self._pause_ends_at = began_at + max(size_bytes / _BYTES_PER_SECOND, _LEAST_PAUSE_SECONDS)
        if size_bytes and began_at >= self._swept_at + DAY_SECONDS:
            self._swept_at = began_at
            expired = {"labelSelector": f"{HISTORY}<{int(now // DAY_SECONDS)}"}
            self._api.call("DELETE", self._path, query=expired)

    def _put(self, found: NodeHistory) -> int:
        """Store it, and return its size. A node with a new ledger gets a new ConfigMap."""
        with open_table(self._ctx.folder, write=True) as table:
            identity = f"{self._node} {table.history.identity()}"
        name = f"{self._prefix}-history-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        body = config_map(name, found)
        try:
            self._api.call("PUT", f"{self._path}/{segment(name)}", body)
        except ClusterError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            self._api.call("POST", self._path, body)
        return len(msgspec.json.encode(body))


def _for_the_cluster(row: Ended) -> Ended:
    """Return the row with its user's name, since a uid means nothing beyond the node."""
    return replace(row, uid=0, owner=row.user)
