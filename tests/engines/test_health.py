"""Readiness and liveness."""

import subprocess
import sys

from tests.support.cli import eventually
from tests.support.engines import IMAGE

FAST = {"interval_seconds": 0.2, "retries": 1}
TLS_SERVER = """
import http.server, ssl
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        asked = self.path, self.headers["X-Token"], self.headers["Host"]
        self.send_response(204 if asked == ("/up?a=1", "t", "h") else 403)
        self.end_headers()
server = http.server.HTTPServer(("127.0.0.1", 8443), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/tls/cert", "/tls/key")
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""


def message_holds(cli, text):
    return eventually(lambda: text in (status := cli.json("get", "w"))["message"] and status)


def test_checks_need_nothing_of_the_image(apply, cli, engine):
    image = engine.make_image(
        "localhost/bare:1", dict.fromkeys(["httpd", "true"], engine.busybox())
    )
    files = [{"path": "/www/health", "content": "ok"}]
    server = {"image": image, "command": ["/httpd", "-f", "-p", "80", "-h", "/www"], "files": files}
    for check in ({"http": 80, "path": "/health"}, {"tcp": 80}, {"exec": ["/true"]}):
        apply(
            server | {"readiness": check, "user": 1000},
            flags=["-d"],
            sysctls={"net.ipv4.ip_unprivileged_port_start": 0},
        )
        cli("wait", "w", "--for", "running", "--timeout", "60")
        assert len(engine.containers()) == 1


def test_each_kind_of_failure_says_why_and_is_only_starting(apply, cli):
    for check, why in (
        ({"http": 1270, "path": "/missing"}, "/missing answers with status 404"),
        ({"tcp": 127}, "port 127: no connection"),
        ({"https": 1270, "timeout_seconds": 1}, "not ready: "),
        ({"exec": ["sh", "-c", "echo sick; exit 3"]}, "sh exits with status 3: sick"),
        ({"exec": ["sleep", "600"], "timeout_seconds": 0.2}, "no answer within 0.2 s"),
    ):
        apply({"command": ["httpd", "-f", "-p", "1270"], "readiness": check | FAST}, flags=["-d"])
        assert message_holds(cli, why)["state"] == "starting"
    assert "no answer" in cli("wait", "w", "--for", "running", "--timeout", "0", status=125).stderr
    assert int(cli("exec", "w", "--", "sh", "-c", "ps -o comm | grep -c sleep; true").stdout) <= 1


def test_https_with_headers(apply, cli, tmp_path):
    (tls := tmp_path / "tls").mkdir()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=x -keyout key -out cert"
    subprocess.run(request.split(), cwd=tls, check=True, capture_output=True)
    borrowed = {"/usr", "/lib", "/lib64", sys.base_prefix}
    mounts = [{"host_path": path, "path": path, "read_only": True} for path in borrowed]
    check = {"https": 8443, "path": "/up?a=1", "headers": {"X-Token": "t", "Host": "h"}}
    server = {
        "command": [f"{sys.base_prefix}/bin/python3", "-c", TLS_SERVER],
        "env": {"LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"},
        "mounts": [*mounts, {"host_path": "tls", "path": "/tls"}],
    }
    apply(server | {"readiness": check}, flags=["-d"])
    cli("wait", "w", "--for", "running", "--timeout", "60")
    apply(server | {"readiness": check | {"headers": {}}}, flags=["-d"])
    message_holds(cli, "answers with status 403")


def test_readiness_never_restarts_and_liveness_waits_for_it(apply, cli, engine):
    container = {
        "command": ["sh", "-c", "echo up; rm -f /tmp/ready; sleep 600"],
        "readiness": {"exec": ["test", "-e", "/tmp/ready"], **FAST},
        "liveness": {"exec": ["test", "-e", "/tmp/alive"], **FAST},
        "gpus": {},
    }
    apply(container, flags=["-d"])
    assert message_holds(cli, "exits with status 1")["state"] == "starting"
    waiter = cli.start("wait", "w", "--for", "running")
    cli("exec", "w", "touch", "/tmp/alive", "/tmp/ready")
    assert waiter.wait() == 0
    cli("exec", "w", "rm", "/tmp/ready")
    assert cli.until("w", "unhealthy")["restarts"] == 0

    cli("exec", "w", "rm", "/tmp/alive", status=None)
    status = eventually(lambda: (s := cli.json("get", "w"))["restarts"] and s)
    assert (status["state"], status["restarts"], len(status["grants"])) == ("starting", 1, 1)
    eventually(lambda: cli("logs", "w").stdout == "up\nup\n")
    (only,) = engine.containers()
    assert not any(".sock" in mount["Source"] for mount in engine.inspect(only)["Mounts"])


def test_a_crash_loop_reads_as_one(cli, engine):
    script = "echo no such model; sleep 1; exit 2"
    cli("run", "-d", "--name", "w", "--restart", "always", "--image", IMAGE, "sh", "-c", script)
    status = message_holds(cli, "crash loop: main exited with status 2")
    assert (status["state"], status["containers"][0]["exit_code"]) == ("unhealthy", 2)
    assert status["restarts"] >= 2
    assert "crash loop" in cli("ps").stdout
    assert "crash loop" in cli("wait", "w", "--for", "running", status=125).stderr
    assert cli("logs", "w").stdout.count("no such model\n") >= 4
    cli("stop", "w")
    assert cli.states("--all") == {"w": "stopped"}


def test_a_liveness_restart_is_shown_can_be_stopped_and_has_a_limit(apply, cli):
    stuck = {"command": ["sleep", "600"], "liveness": {"exec": ["false"], **FAST}}
    apply(stuck, flags=["-d"], grace_seconds=600)
    assert "failed its liveness check" in cli.until("w", "unhealthy")["message"]
    cli("stop", "w", "--grace", "0")
    apply(stuck, flags=["-d"], restart="on-failure:1")
    status = cli.until("w", "failed")
    assert (status["restarts"], "liveness" in status["message"]) == (1, True)
