"""A node's history on its way from the ledger to a cluster's report."""

import csv
import gzip
import os
import time
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from gpuyard.clients.kube.objects import Node
from gpuyard.cluster.agent.history import MOST_ROWS, HistoryWriter
from gpuyard.cluster.history import HISTORY, ClusterHistory
from gpuyard.cluster.node_cards import NodeCards
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.errors import ClusterError
from gpuyard.web.cluster import ClusterSource
from tests.cluster.conftest import decoded
from tests.cluster.test_overview import with_agent
from tests.web.clusters import Listed
from tests.web.ledgers import DAY, HOUR, Books


class Api:
    """Keeps ConfigMaps by name. tests/kube has the real one, with the chart's rights."""

    def __init__(self):
        self.maps, self.writes, self.refusal = {}, 0, None

    def call(self, method, path, body=None, query=()):
        if self.refusal:
            raise ClusterError("refused", status=self.refusal)
        if method == "DELETE":
            day = int(query["labelSelector"].removeprefix(f"{HISTORY}<"))
            days = {k: int(x["metadata"]["labels"][HISTORY]) for k, x in self.maps.items()}
            self.maps = {name: self.maps[name] for name in days if days[name] >= day}
        elif method == "PUT" and body["metadata"]["name"] not in self.maps:
            raise ClusterError("not found", status=404)
        else:
            self.maps[body["metadata"]["name"]] = body
            self.writes += 1

    def list_into(self, path, query, kind, take):
        if self.refusal:
            raise ClusterError("refused", status=self.refusal)
        if path.endswith("/clusterrolebindings"):
            take(decoded({"subjects": [{"namespace": "gpus"}]}, kind))
            return
        assert path == "/api/v1/namespaces/gpus/configmaps"
        for each in self.maps.values():
            take(msgspec.json.decode(msgspec.json.encode(each), type=kind))

    def period(self, *nodes, days=7):
        by_name = {node.metadata.name: NodeCards(node, VENDORS) for node in nodes}
        now = time.time()
        return ClusterHistory.read(self, by_name).period(by_name, now - days * DAY, now)


@pytest.fixture
def api():
    return Api()


@pytest.fixture
def books(cli):
    return Books()


@pytest.fixture
def wait(monkeypatch):
    """A function that moves both clocks on."""
    skipped, wall, monotonic = [0], time.time, time.monotonic
    monkeypatch.setattr(time, "time", lambda: wall() + sum(skipped))
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(skipped))
    return skipped.append


def writer(api, books, node="n"):
    return HistoryWriter(api, books.ctx, node, "gpus/gpuyard-agent")


def hours(period):
    return {x.user: round(x.booked_gpu_hours, 1) for x in period.by_user()}


def test_pods_and_local_jobs_count_under_their_users_after_their_node_is_gone(api, books):
    with books.table():
        books.ran(0, "ml/a", [0, 1], books.now - DAY, 2 * HOUR, owner="ml", busy=50, peak_gib=8)
        books.ran(0, "web/b", [2], books.now - DAY, HOUR, owner="web", wait=90)
        books.ran(0, "local", [3], books.now - DAY, 3 * HOUR)
    writer(api, books).write()
    period = api.period()
    assert hours(period) == {"ml": 4, "root": 3, "web": 1}
    assert (period.total().used_gpu_hours, period.total().longest_wait_seconds) == (2, 90)
    assert list(period.ended[0].cards.values()) == ["n:0", "n:1"]


def test_a_booking_counts_until_now_and_on_a_lost_node_until_its_last_hour(api, books, wait):
    with books.table() as table:
        table.put(entry := books.entry(0, "w", [0, 1], began_at=books.now - HOUR, owner="ml"))
    agent = writer(api, books)
    for _ in range(10):
        agent.write_if_due()
        wait(HOUR / 4)
    assert api.writes == 3
    node = with_agent("n", "dgx-h100", **{entry.id: {"name": "w", "devices": {}}})
    assert (hours(api.period(node)), api.period(node).ended) == ({"ml": 7}, [])
    assert (hours(api.period()), api.period().running) == ({"ml": 6}, [])
    wait(3 * DAY)  # Its Node stays, and so do the holders on it.
    assert hours(api.period(node)) == {"ml": 6}


def test_a_booking_counts_once_when_its_ledger_is_rebuilt_or_its_node_renamed(api, books):
    with books.table() as table:
        table.put(entry := books.entry(0, "w", [0, 1], began_at=books.now - HOUR))
    writer(api, books).write()
    os.unlink(books.ctx.folder.ledger_file)
    with books.table() as table:
        table.put(entry)
    writer(api, books).write()
    assert (len(api.maps), hours(api.period())) == (2, {"root": 2})
    books.ctx.ledger.release(entry.id)
    for node in ("n", "renamed"):
        writer(api, books, node).write()
        assert (api.period().total().jobs, hours(api.period())) == (1, {"root": 2})


def test_a_full_history_is_small_keeps_its_totals_and_is_written_seldom(api, books, wait):
    with books.table():
        for at in range(89 * 64):
            began_at = books.now - 89 * DAY + at // 8 * 3 * HOUR
            books.ran(0, os.urandom(8).hex(), [at % 8], began_at, HOUR, owner=f"team{at % 10}")
    agent = writer(api, books)
    agent.write_if_due()
    period = api.period(days=90)
    assert len(period.ended) <= MOST_ROWS
    assert (period.total().jobs, round(period.total().booked_gpu_hours)) == (89 * 64, 89 * 64)
    assert len(msgspec.json.encode(api.maps)) < 150_000
    for _ in range(12):
        with books.table():
            books.ran(0, "brief", [0], time.time(), 1)
        wait(5)
        agent.write_if_due()
    assert api.writes == 1
    wait(300)
    agent.write_if_due()
    assert api.writes == 2


def test_an_idle_node_writes_nothing_and_a_refused_write_is_made_later(api, books, wait):
    agent = writer(api, books)
    agent.write()
    assert api.maps == {}
    with books.table():
        books.ran(0, "w", [0], books.now - DAY, HOUR)
    api.refusal = 500
    with pytest.raises(ClusterError):
        agent.write()
    api.refusal = None
    for _ in range(3):
        wait(2 * HOUR)
        agent.write_if_due()
    assert (api.writes, hours(api.period())) == (1, {"root": 1})


def test_a_restarted_agent_counts_nothing_twice_and_a_new_ledger_loses_nothing(api, books):
    for at, has_new_ledger in enumerate((False, False, True)):
        if has_new_ledger:
            os.unlink(books.ctx.folder.ledger_file)
        with books.table():
            books.ran(0, "w", [0], books.now - DAY + at, HOUR)
        writer(api, books).write()
    assert (len(api.maps), hours(api.period())) == (2, {"root": 3})


def test_the_history_of_a_node_that_is_gone_expires(api, books, wait):
    for node, days in (("gone", 89), ("next", 2), ("last", 0)):
        with books.table():
            books.ran(0, "w", [0], time.time(), 1)
        writer(api, books, node).write()
        assert len(api.maps) == (1 if node == "gone" else 2)
        wait(days * DAY)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"junk", "is damaged"),
        (gzip.compress(b'{"version": 2}'), "has version 2"),
        (gzip.compress(b'{"version": 1, "node": "n", "written_at": -1}'), "is damaged"),
        (gzip.compress(b" " * (20 << 20) + b"{}"), "is damaged"),
    ],
    ids=["junk", "newer", "impossible", "huge"],
)
def test_one_unreadable_node_is_named_and_spares_the_others(api, books, data, words):
    with books.table():
        books.ran(0, "w", [0], books.now - DAY, HOUR)
    writer(api, books).write()
    api.maps["bad"] = {"metadata": {"name": "bad"}, "binaryData": {"history.json.gz": data}}
    (problem,) = ClusterHistory.read(api, {}).problems
    assert "the ConfigMap bad" in problem
    assert words in problem
    assert hours(api.period()) == {"root": 1}


def test_without_the_right_to_list_it_the_error_names_the_namespace(api):
    api.refusal = 403
    with pytest.raises(ClusterError, match="ConfigMaps of kube-system, which you may not list"):
        api.period(decoded({"metadata": {"name": "n"}}, Node))


def test_the_page_goes_on_with_its_last_history_if_the_next_cannot_be_read(api, books, wait):
    with books.table():
        books.ran(0, "w", [0], books.now - DAY, HOUR)
    writer(api, books).write()
    history = lambda nodes, since: ClusterHistory.read(api, nodes, since)  # noqa: E731
    source = ClusterSource(SimpleNamespace(title="c", look=Listed().look, history=history))
    assert source.look().dashboard.notices == []
    api.refusal = 504
    wait(120)
    seen = source.look().dashboard
    assert (seen.notices, seen.week.total.jobs) == (["The latest history cannot be read."], 1)


def test_version_1_is_read(api):
    sample = (Path(__file__).parents[1] / "formats/v1/node-history.json").read_bytes()
    api.maps["n"] = {"binaryData": {"history.json.gz": gzip.compress(sample)}}
    period = ClusterHistory.read(api, {}).period({}, 0, 2e9)
    assert hours(period) == {"ml": 4, "web": 0.5}
    assert (period.total().used_gpu_hours, period.total().total_wait_seconds) == (2, 90)


def test_report_sums_up_a_cluster_and_says_which_nodes_it_leaves_out(bare_cli):
    listed = Listed()
    listed.node("a")
    listed.node("plugin", has_agent=False)
    listed.ran("=cmd", "old", "removed", [0, 1], -DAY, HOUR, wait=60)
    listed.ran("ml", "older", "a", [0], -30 * DAY, HOUR)
    listed.runs("ml", "now", "a", [3], since=-3 * HOUR)
    listed.serve(bare_cli)
    result = bare_cli("report", "--on", "kubernetes", "--format", "csv")
    rows = csv.DictReader(result.stdout.splitlines())
    assert [(x["user"], round(float(x["booked_gpu_hours"]), 1)) for x in rows] == [
        ("ml", 3),
        ("'=cmd", 2),
    ]
    assert "leaves out plugin" in result.stderr
    jobs = bare_cli.json("report", "--context", "lab", "--jobs", "--since", "60d")["jobs"]
    assert [x["cards"] for x in jobs] == [["a:0"], ["removed:0", "removed:1"], ["a:3"]]
    trace = bare_cli("report", "--on", "kubernetes", "--format", "trace").stdout
    (bare_cli.folder / "jobs.csv").write_text(trace)
    assert [x["user"] for x in csv.DictReader(trace.splitlines())] == ["'=cmd"]
    bare_cli.env["GPUYARD_SIMULATE"] = "dgx-h100"
    bare_cli("replay", "--jobs", "jobs.csv")
