"""A cluster's history, of which each agent keeps its node's part in a ConfigMap.

A ConfigMap outlives its node, so the hours of a node that an autoscaler has removed still count.
Only the agents' own namespace is read, since a tenant could write anything in theirs.
"""

import gzip
import time
import zlib
from collections.abc import Iterator, Mapping
from http import HTTPStatus

import msgspec
from msgspec import field
from msgspec.structs import replace

from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.naming import Json, collection
from gpuyard.clients.kube.api import Api
from gpuyard.clients.kube.objects import Metadata, Object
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
# An agent with bookings writes at least this often.
RENEW_SECONDS, _LATE_SECONDS = 3600, 900
_BINDINGS = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings"
_OF_THE_AGENT = "app.kubernetes.io/name=gpuyard,app.kubernetes.io/component=agent"
_USUAL_NAMESPACE = "kube-system"


class NodeHistory(annotations.Versioned, frozen=True, kw_only=True):
    node: str
    written_at: EpochSeconds
    ended: tuple[Ended, ...] = ()
    # By the key that the Node has for each holder: its row, had it ended at `written_at`.
    running: dict[str, Ended] = field(default_factory=dict)


class _Binding(Object, kw_only=True):
    subjects: list[Metadata] = field(default_factory=list)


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
        for namespace in sorted(named - {""} or history._agents_namespaces(api)):
            path = collection("ConfigMap", namespace)
            try:
                api.list_into(path, {"labelSelector": HISTORY}, _ConfigMap, history._add)
            except ClusterError as error:
                if error.status != HTTPStatus.FORBIDDEN:
                    raise
                cause = f"the history is in ConfigMaps of {namespace}, which you may not list"
                raise ClusterError(
                    cause, "Ask for that right.", status=HTTPStatus.FORBIDDEN
                ) from None
        history._drop_repeats()
        return history

    def _agents_namespaces(self, api: Api) -> set[str]:
        """Ask the chart's role binding, since no node says, as when all have been scaled away."""
        found: list[_Binding] = []
        try:
            api.list_into(_BINDINGS, {"labelSelector": _OF_THE_AGENT}, _Binding, found.append)
        except ClusterError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            self.problems.append(f"no agent runs, so only {_USUAL_NAMESPACE} is looked in")
            return {_USUAL_NAMESPACE}
        return {subject.namespace for each in found for subject in each.subjects} - {""}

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

    def _drop_repeats(self) -> None:
        """Leave each booking only in its newest part.

        A ledger that is rebuilt keeps its bookings, and one whose node is renamed keeps all.
        """
        newer: set[tuple[str, float]] = set()
        self._parts.sort(key=lambda part: -part.written_at)
        for at, part in enumerate(self._parts):
            ended = tuple(x for x in part.ended if (x.name, x.began_at) not in newer)
            running = {k: x for k, x in part.running.items() if (x.name, x.began_at) not in newer}
            self._parts[at] = replace(part, ended=ended, running=running)
            newer.update((row.name, row.began_at) for row in (*ended, *running.values()))

    def ended(self) -> Iterator[Ended]:
        return (row for part in self._parts for row in part.ended)

    def period(self, nodes: Mapping[str, NodeCards], since: float, until: float) -> Period:
        """Return what has held a device at some time in the period, on nodes of now or before."""
        ended, running, now = list(self.ended()), [], time.time()
        for part in self._parts:
            # A dead agent's holders stay on its Node.
            is_alive = part.node in nodes and now < part.written_at + RENEW_SECONDS + _LATE_SECONDS
            for key, row in part.running.items():
                if is_alive and key in nodes[part.node].holders.holders:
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
