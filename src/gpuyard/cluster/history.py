"""A cluster's history, of which each agent keeps its node's part in a ConfigMap.

A ConfigMap outlives its node, so the hours of a node that an autoscaler has removed still count.
Only the agents' own namespace is read, since a tenant could write anything in theirs.
"""

import gzip
import time
import zlib
from collections.abc import Iterator, Mapping

import msgspec
from msgspec import field
from msgspec.structs import replace

from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.naming import Json, collection
from gpuyard.clients.kube.api import Api
from gpuyard.clients.kube.objects import Object
from gpuyard.cluster.node_cards import NodeCards
from gpuyard.ledger.entries import EpochSeconds
from gpuyard.ledger.history import KEPT_DAYS, Ended
from gpuyard.ledger.hours import DAY_SECONDS
from gpuyard.ledger.periods import Period
from gpuyard.model.errors import ClusterError, InvalidField

# A label with the last day on which it is worth keeping, counted from the epoch.
HISTORY = "gpuyard.io/history"
# An annotation, by which the chart's policy keeps each agent to its own node's.
NODE = "gpuyard.io/node"
_KEY = "history.json.gz"
_MOST_UNPACKED_BYTES = 16 << 20
# Where to look while no agent's node is left to say.
_USUAL_NAMESPACE = "kube-system"
_FORBIDDEN = 403


class NodeHistory(annotations.Versioned, frozen=True, kw_only=True):
    node: str
    written_at: EpochSeconds
    ended: tuple[Ended, ...] = ()
    # By the key that the Node has for each holder: its row, had it ended at `written_at`.
    running: dict[str, Ended] = field(default_factory=dict)


class _ConfigMap(Object, kw_only=True):
    binary_data: dict[str, bytes] = field(default_factory=dict)


def config_map(name: str, history: NodeHistory) -> Json:
    last_day = int(history.written_at // DAY_SECONDS) + KEPT_DAYS
    labels = {"app.kubernetes.io/name": "gpuyard", HISTORY: str(last_day)}
    return {
        "metadata": {"name": name, "labels": labels, "annotations": {NODE: history.node}},
        "binaryData": {_KEY: gzip.compress(msgspec.json.encode(history), 6)},
    }


def _unpacked(found: _ConfigMap) -> NodeHistory:
    name = f"the ConfigMap {found.metadata.name}"
    try:
        unpacker = zlib.decompressobj(zlib.MAX_WBITS | 16)
        text = unpacker.decompress(found.binary_data.get(_KEY, b""), _MOST_UNPACKED_BYTES).decode()
    except (zlib.error, UnicodeError) as error:
        raise InvalidField(name, f"is damaged ({error})") from None
    return annotations.decode(name, text, NodeHistory)


def card_key(node: str, card_id: str) -> str:
    """Name a card in a cluster's rows. Two nodes may have cards of one id."""
    return f"{node}/{card_id}"


class ClusterHistory:
    """What the agents have written, and the problem with each part that cannot be read."""

    def __init__(self, since: float) -> None:
        self._since = since
        self._parts: list[NodeHistory] = []
        self.problems: list[str] = []

    @classmethod
    def read(cls, api: Api, nodes: Mapping[str, NodeCards], since: float = 0) -> "ClusterHistory":
        """Read it, without the bookings that ended before that time."""
        history = cls(since)
        named = {node.devices.history_namespace for node in nodes.values() if node.devices}
        for namespace in sorted(named - {""}) or [_USUAL_NAMESPACE]:
            path = collection("ConfigMap", namespace)
            try:
                api.list_into(path, {"labelSelector": HISTORY}, _ConfigMap, history._add)
            except ClusterError as error:
                if error.status != _FORBIDDEN:
                    raise
                cause = f"the history is in ConfigMaps of {namespace}, which you may not list"
                raise ClusterError(cause, "Ask for that right.", status=_FORBIDDEN) from None
        return history

    def _add(self, found: _ConfigMap) -> None:
        try:
            part = _unpacked(found)
        except InvalidField as error:
            self.problems.append(error.cause)
            return

        def on_node(row: Ended) -> Ended:
            cards = {card_key(part.node, x): f"{part.node}:{y}" for x, y in row.cards.items()}
            return replace(row, cards=cards)

        ended = tuple(on_node(x) for x in part.ended if max(x.began_at, self._since) <= x.ended_at)
        running = {k: on_node(x) for k, x in part.running.items() if x.began_at <= x.ended_at}
        self._parts.append(replace(part, ended=ended, running=running))

    def ended(self) -> Iterator[Ended]:
        return (row for part in self._parts for row in part.ended)

    def period(self, nodes: Mapping[str, NodeCards], since: float, until: float) -> Period:
        """Return what has held a device at some time in the period, on nodes of now or before."""
        ended, running, now = list(self.ended()), [], time.time()
        for part in self._parts:
            holders = nodes[part.node].holders.holders if part.node in nodes else {}
            for key, row in part.running.items():
                if key in holders:
                    running.append(row.lasting_until(now))
                else:  # Its end is about to be written, or its node went without a word.
                    ended.append(row)
        return Period.of(ended, running, since, until)


def without_history(nodes: Mapping[str, NodeCards]) -> str:
    """Say which nodes' cards the history leaves out, if any."""
    names = [
        node.name
        for node in nodes.values()
        if node.inventory.devices and not (node.devices and node.devices.history_namespace)
    ]
    if not names:
        return ""
    others = f" and {len(names) - 1:,} more" * (len(names) > 1)
    return f"the history leaves out {names[0]}{others}, where no agent of gpuyard's keeps one"
