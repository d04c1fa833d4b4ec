"""What `gpuyard web` sends, and to whom."""

import gzip
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuyard.web import server as web_server
from gpuyard.web.dashboard import Reading
from gpuyard.web.past import MOST_BARS
from tests.support.cli import UNTIL_FILE
from tests.support.team import ALICE, BOB
from tests.web.ledgers import DAY
from tests.web.server import Server


def test_it_shows_its_starter_no_more_than_any_member(member):
    alice, bob = member(ALICE), member(BOB)
    alice.env["TOKEN"] = "secret-variable"
    marks = "--label", "secret-key=secret-label", "--gpus", "all"
    alice("run", "-d", "--name", "runs", *marks, "--", *UNTIL_FILE, "secret-argument")
    alice("run", "-d", "--name", "waits", "--after", "runs", *marks, "--", "echo", "secret")
    (alice.folder / "lines").write_text("secret-line\n")
    alice("run", "-d", "--name", "sweep", "--each", "lines", "--", "echo")
    assert "secret-argument" in alice("ps", "--format", "json").stdout
    own, others = (Server(user).dashboard() for user in (alice, bob))
    assert [job["name"] for job in (*own["running"], *own["queue"])] == ["runs", "sweep", "waits"]
    assert "secret" not in str(own)
    assert str(alice.folder) not in str(own)
    for key in ("running", "queue"):
        own_facts, other_facts = (
            [(job["name"], job.get("message"), sorted(job)) for job in seen[key]]
            for seen in (own, others)
        )
        assert own_facts == other_facts


def test_an_outside_program_has_no_name(busy, cli):
    assert "secret-program" in cli("ps", "--format", "json").stdout
    body = Server(cli).get()[1].decode()
    assert "pid 48211" in body
    assert "secret" not in body


def test_a_foreign_host_header_is_refused_and_nothing_can_be_changed(cli):
    server = Server(cli, "--allow-host", "GPUs.example.org")
    own = "localhost", "localhost:8080", "127.0.0.1:1", "[::1]:1", "gpus.example.org.:443"
    foreign = "evil.example", "localhost.evil.example", "127.0.0.1.evil.example", "192.0.2.1"
    malformed = "", "[", "evil.example@localhost", "localhost/x", socket.gethostname() + ".x"
    for path in ("/", "/dashboard.json"):
        assert {server.get(path, Host=host)[0] for host in own} == {200}
        assert {server.get(path, Host=host)[0] for host in (*foreign, *malformed)} == {403}
    assert "default-src 'none'" in server.get("/")[2]["Content-Security-Policy"]
    assert {server.get(path)[0] for path in ("/../server.py", "/static/app.js")} == {404}
    assert server.get(method="POST")[0] == 501
    assert "Traceback" not in server.stop()


def test_beyond_loopback_it_answers_to_addresses_and_to_the_hosts_name(monkeypatch):
    class Everywhere:
        def getsockname(self):
            return "::", 9472

    monkeypatch.setattr(socket, "getfqdn", lambda: "gpu1.example.org")
    hosts = web_server.OwnHosts.of(Everywhere(), [":9472"])
    for host in ("192.0.2.1:9472", socket.gethostname(), "gpu1.example.org"):
        assert hosts.refusal(host) is None
    assert all(hosts.refusal(host) for host in ("evil.example", ""))


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--listen", "9472"], "HOST:PORT"), (["--allow-host", "https://x/"], "is no host name")],
)
def test_bad_input_is_refused(cli, flags, words):
    assert words in cli("web", *flags, status=2).stderr


def test_a_busy_port_is_reported(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("web", "--listen", f"127.0.0.1:{taken.getsockname()[1]}", status=1)
    assert "Address already in use" in result.stderr


def test_twenty_pages_share_one_look(monkeypatch):
    monkeypatch.setattr(web_server, "REFRESH_SECONDS", 3600)
    looks = []
    feed = web_server.Feed(lambda: looks.append(1) or Reading(len(looks)))
    with ThreadPoolExecutor(20) as pool:
        bodies = {gzip.decompress(body) for _, _, body in pool.map(feed.reply, ["gzip"] * 20)}
    assert (bodies, looks) == ({b"1"}, [1])


def test_a_long_queue_and_a_sweep_fit_200_kb_and_hide_nobody(books, cli):
    with books.table() as table:
        books.ran(3, "long", [0], books.now - 3 * DAY, DAY)
        books.sweep(1, 4000, books.now - DAY, 150)
        table.put(books.entry(1, "holder", list(range(8))))
        for at in range(10_000):
            table.put(books.entry(1, f"{'x' * 55}-{at}", 8, wait=1))
        table.put(books.entry(2, "last", 8, priority=-1))
    server = Server(cli)
    assert len(server.get()[1]) < 200_000
    seen = server.dashboard()
    assert (seen["queue"][-1]["name"], seen["queue"][-1]["position"]) == ("last", 10_001)
    assert len(seen["queue"]) + seen["backlogs"][0]["count"] == seen["queue_length"] == 10_001
    assert len(seen["past"]) <= MOST_BARS
    assert (seen["past"][0][2], sum(bar[5] for bar in seen["past"])) == ("long", 4001)
    week = seen["week"]
    held = sum(sum(steps) for steps in week["held_gpus"].values())
    assert held * 4 == pytest.approx(week["total"]["booked_gpu_hours"], abs=0.1)
