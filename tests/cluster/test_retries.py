"""Calls to an API server whose connections break, or that is busy. See also tests/kube."""

import pickle
import socket
import struct
import threading
from contextlib import suppress
from types import SimpleNamespace

import httpx2
import pytest

from gpuyard import ClusterError
from gpuyard.backends.kubernetes.streams import LogReader
from gpuyard.clients.kube import objects, retry
from gpuyard.clients.kube.api import Api

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
RESET = None
BREAKS = {"closed": b"", "reset": RESET, "short": OK[:-1]}


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=taken.append))
    return taken


@pytest.fixture
def serve():
    """A server that gives each connection the next answer, and hangs up."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def answer(answers, requests):
            with suppress(OSError):
                for each in answers:
                    with listener.accept()[0] as peer:
                        requests.append(peer.recv(1 << 16))
                        if each is RESET:
                            linger = struct.pack("ii", 1, 0)
                            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                        else:
                            peer.sendall(each)

        def start(*answers, scheme="http"):
            requests = []
            threading.Thread(target=answer, args=(answers, requests), daemon=True).start()
            address = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
            return Api(httpx2.Client(base_url=address, trust_env=False, timeout=30)), requests

        yield start
        listener.shutdown(socket.SHUT_RDWR)


def busy(status, seconds):
    head = f"HTTP/1.1 {status} Busy\r\nRetry-After: {seconds}\r\nConnection: close\r\n"
    return f"{head}Content-Length: 4\r\n\r\nbusy".encode()


@pytest.mark.parametrize("kind", BREAKS)
@pytest.mark.parametrize(("method", "query"), [("GET", None), ("POST", {"dryRun": "All"})])
def test_what_changes_nothing_outlasts_broken_connections(serve, kind, method, query):
    api, _ = serve(BREAKS[kind], BREAKS[kind], OK)
    assert api.call(method, "/", query=query) == b"ok"


@pytest.mark.parametrize("kind", ["closed", "reset"])
def test_a_handshake_that_keeps_breaking_is_given_up(serve, pauses, kind):
    api, requests = serve(*[BREAKS[kind]] * 8, scheme="https")
    with pytest.raises(ClusterError, match="does not answer") as failure:
        api.call("GET", "/")
    assert (len(requests), sum(pauses)) == (7, pytest.approx(3.1))
    assert str(pickle.loads(pickle.dumps(failure.value))) == str(failure.value)


@pytest.mark.parametrize("kind", BREAKS)
def test_a_change_whose_answer_is_lost_is_not_sent_again(serve, kind):
    api, requests = serve(BREAKS[kind], OK)
    with pytest.raises(ClusterError) as failure:
        api.call("POST", "/")
    assert (len(requests), "may have been made" in failure.value.remedy) == (1, True)


def test_a_refused_connection_is_reported_at_once(pauses):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ClusterError, match="does not answer"):
            Api(httpx2.Client(base_url=address, trust_env=False)).call("GET", "/")
    assert pauses == []


@pytest.mark.parametrize(("method", "status"), [("GET", 429), ("GET", 503), ("POST", 429)])
def test_a_busy_server_is_called_again_when_it_asks(serve, pauses, method, status):
    api, _ = serve(busy(status, 2), OK)
    assert (api.call(method, "/"), pauses) == (b"ok", [2])


@pytest.mark.parametrize(
    ("method", "status", "seconds", "expected_pauses"),
    [
        ("GET", 429, 3, [3, 3]),
        ("GET", 429, 60, []),
        ("GET", 429, "soon", []),
        ("GET", 403, 1, []),
        ("POST", 504, 1, []),
    ],
)
def test_other_refusals_are_reported(serve, pauses, method, status, seconds, expected_pauses):
    api, _ = serve(*[busy(status, seconds)] * 3, OK)
    with pytest.raises(ClusterError, match="refused: busy") as failure:
        api.call(method, "/")
    assert (failure.value.status, pauses) == (status, expected_pauses)


def log_of(*stamps_ns):
    lines = (f"2026-01-01T00:00:00.{ns:09}Z line {at}\n" for at, ns in enumerate(stamps_ns))
    return "".join(lines).encode()


def sent(log, cut_at=None):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(log), log[:cut_at])


def reader_of(api, tail=None):
    return LogReader(api, objects.Pod(), "main", tail=tail, since=None, timestamps=False)


@pytest.mark.parametrize("stamps_ns", [(1, 2, 3, 4), (5, 5, 5, 5), (1, 4, 2, 3), (3, 1, 3, 1)])
def test_a_log_that_breaks_anywhere_gives_each_line_once(serve, stamps_ns):
    log = log_of(*stamps_ns)
    for cut_at in range(0, len(log), 19):
        api, _ = serve(sent(log, cut_at), sent(log, min(cut_at + 40, len(log) - 1)), sent(log))
        read = b"".join(reader_of(api).read(follow=False))
        assert read == b"line 0\nline 1\nline 2\nline 3\n", cut_at


def test_lines_that_are_alike_in_stamp_and_text_are_counted(serve):
    line = log_of(1)
    api, _ = serve(sent(line * 5, len(line) * 2), sent(line * 5))
    assert b"".join(reader_of(api).read(follow=False)) == b"line 0\n" * 5


def test_a_tail_that_begins_among_equal_stamps_is_not_repeated(serve):
    log = log_of(1, 1, 1, 2)
    api, _ = serve(sent(log.splitlines(keepends=True)[2]), sent(log))
    reader = reader_of(api, tail=1)
    assert [b"".join(reader.read(follow=True)) for _ in range(2)] == [b"line 2\n", b"line 3\n"]


def test_a_log_is_not_given_up_while_it_gets_further(serve):
    log = log_of(*range(1, 21))
    api, _ = serve(*(sent(log, at) for at in range(50, len(log), 50)), sent(log))
    assert b"".join(reader_of(api).read(follow=False)).count(b"\n") == 20


def test_a_tail_is_asked_for_until_some_of_it_has_come(serve):
    log = log_of(1, 2)
    api, requests = serve(b"", sent(log, -1), sent(log))
    assert b"".join(reader_of(api, tail=2).read(follow=False)) == b"line 0\nline 1\n"
    assert [b"tailLines=2" in each for each in requests] == [True, True, False]


def test_an_earlier_attempts_log_may_be_gone_but_is_not_lost_to_a_break(serve):
    api, _ = serve(busy(400, ""), *[b""] * 7)
    assert list(reader_of(api).read_previous()) == []
    with pytest.raises(ClusterError, match="does not answer"):
        list(reader_of(api).read_previous())
