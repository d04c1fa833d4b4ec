"""A cluster's dashboard, from its nodes, its pods and the history that its agents keep."""

import math
import time
from functools import partial
from http import HTTPStatus

from msgspec.structs import replace

from gpuyard.cluster.forecast.outlook import foresee
from gpuyard.cluster.history import ClusterHistory, card_key, without_history
from gpuyard.cluster.overview import Cluster, Look
from gpuyard.ledger.hours import DAY_SECONDS
from gpuyard.model.errors import ClusterError
from gpuyard.web import past
from gpuyard.web.dashboard import MOST_CARDS_AT_ONCE, Reading, clipped
from gpuyard.web.present import present

# The history is the largest part and changes least, so it is read again only after this many
# times as long as its last reading took.
_REST_FACTOR, _LONGEST_REST_SECONDS = 100, 120
_WEEK_SECONDS = 7 * DAY_SECONDS
_MOST_PROBLEMS = 3


class ClusterSource:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._history: ClusterHistory | None = None
        self._problem, self._stale_at = "", -math.inf

    def look(self) -> Reading:
        look = self._cluster.look()
        self._renew_history(look)
        history, now = self._history, time.time()
        foresee(look, history.ended() if history else (), now)
        dashboard = present(look.overview(), self._cluster.title, is_cluster=True)
        problems = [self._problem]
        if history:
            problems += *history.problems[:_MOST_PROBLEMS], without_history(look.nodes)
        dashboard.notices.extend(map(_sentence, filter(None, problems)))
        if history is None:
            return Reading(dashboard)
        period = history.period(look.nodes, now - _WEEK_SECONDS, now)
        dashboard = replace(dashboard, week=past.week(period))
        rows: dict[str, dict[str, int]] = {}
        cards = ((node.name, x.id) for node in look.nodes.values() for x in node.inventory.devices)
        for at, (node, card_id) in enumerate(cards):
            rows.setdefault(node, {})[card_key(node, card_id)] = at
        if len(dashboard.cards) > MOST_CARDS_AT_ONCE:
            by_node = {node: partial(past.bars, period, own) for node, own in rows.items()}
            return Reading(dashboard, by_node)
        everywhere = {key: at for own in rows.values() for key, at in own.items()}
        return Reading(replace(dashboard, past=past.bars(period, everywhere)))

    def _renew_history(self, look: Look) -> None:
        """Read it again if that is due. If that fails, the page goes on with the last reading."""
        began_at = time.monotonic()
        if began_at < self._stale_at:
            return
        try:
            self._history = self._cluster.history(look.nodes, time.time() - _WEEK_SECONDS)
            self._problem = ""
        except ClusterError as error:
            # Any other cause can name the starter's own files or addresses.
            is_plain = error.status == HTTPStatus.FORBIDDEN
            self._problem = error.cause if is_plain else "the latest history cannot be read"
        rest_seconds = (time.monotonic() - began_at) * _REST_FACTOR
        self._stale_at = time.monotonic() + min(rest_seconds, _LONGEST_REST_SECONDS)


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{clipped(text[1:], 400)}."
