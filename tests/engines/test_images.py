"""Pulls, logins and the choice of an engine."""

import base64
import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.support.cli import GPUYARD
from tests.support.engines import IMAGE, LAB, Proxy
from tests.support.terminal import Terminal

PUBLIC, PRIVATE = "127.0.0.1:5000", "127.0.0.1:5001"
# Stands before the public registry at 300 KiB/s, until its stdin closes.
THROTTLE = """
import socket, sys, threading, time
def spawn(*call):
    threading.Thread(target=call[0], args=call[1:], daemon=True).start()
def copy(source, sink):
    while data := source.recv(30 << 10):
        sink.sendall(data)
        time.sleep(0.1)
    sink.shutdown(socket.SHUT_WR)
def serve(listener):
    while True:
        client, registry = listener.accept()[0], socket.create_connection(("127.0.0.1", 5000))
        spawn(copy, client, registry)
        spawn(copy, registry, client)
spawn(serve, socket.create_server(("127.0.0.1", 5002)))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def publish(engine):
    """Put an image in the registry alone. It prints its word."""

    def push(name, word):
        files = {"echo": engine.busybox(), "filler": os.urandom(1 << 20)}
        engine("push", engine.make_image(f"{PUBLIC}/{name}", files, f'CMD ["/echo", "{word}"]'))
        engine("rmi", "-f", f"{PUBLIC}/{name}")
        engine("rmi", "-f", f"{PRIVATE}/{name}", check=False)

    return push


def test_pull_policies_and_the_default_registry(cli, engine, publish):
    publish("team/app:latest", "one")
    run = "run", "--rm", "--image", f"{PUBLIC}/team/app"
    assert "pull policy is never" in cli(*run, "--pull", "never", status=125).stderr
    result = cli(*run)
    assert (result.stdout, f"pulling {PUBLIC}/team/app" in result.stderr) == ("one\n", True)

    engine("tag", f"{PUBLIC}/team/app", "localhost/kept")
    publish("team/app:latest", "two")
    engine("tag", "localhost/kept", f"{PUBLIC}/team/app")
    result = cli(*run)
    assert (result.stdout, "pull" in result.stderr) == ("one\n", False)

    cli.env["GPUYARD_REGISTRY"] = PUBLIC
    assert cli("run", "--image", "team/app", "--pull", "always").stdout == "two\n"
    assert cli("run", "--image", IMAGE, "echo", "own registry").stdout == "own registry\n"


def test_a_missing_image_is_named_and_none_is_needed_beside_it(apply, cli, engine, proxy):
    stderr = cli("run", "--image", f"{PUBLIC}/absent:1", status=125).stderr
    assert f"cannot pull {PUBLIC}/absent:1: " in stderr
    assert (cli.json("ps", "--all"), engine.leftovers()) == ([], [])

    images = engine("images", "-q")
    proxy.requests.clear()
    apply({"command": ["true"], "liveness": {"tcp": 1}}, {"name": "b", "command": ["true"]})
    assert not any("/images/create" in request for request in proxy.requests)
    assert engine("images", "-q") == images


@pytest.mark.parametrize("source", ["docker login", "podman login", "helper", "settings"])
def test_logins(cli, publish, tmp_path, source):
    publish("secret:1", "inside")
    run = "run", "--rm", "--image", f"{PRIVATE}/secret:1"
    assert "log in to its registry" in cli(*run, status=125).stderr

    (tmp_path / "docker_config").mkdir()
    auths = {"auths": {PRIVATE: {"auth": base64.b64encode(b"lab:lab-password").decode()}}}
    if source == "settings":
        login = {"": PRIVATE, "_USER": "lab", "_PASSWORD": "lab-password"}
        cli.env |= {f"GPUYARD_REGISTRY{key}": value for key, value in login.items()}
    elif source == "helper":
        helper = tmp_path / "docker-credential-test"
        helper.write_text('#!/bin/sh\necho \'{"Username": "lab", "Secret": "lab-password"}\'')
        helper.chmod(0o755)
        cli.env["PATH"] += f":{tmp_path}"
        auths = {"credHelpers": {PRIVATE: "test"}}
    if source != "settings":
        file = "registry_auth_file" if source == "podman login" else "docker_config/config.json"
        (tmp_path / file).write_text(json.dumps(auths))
    assert cli(*run).stdout == "inside\n"


@pytest.mark.only_on("docker26")
def test_a_docker_context_names_the_engine(cli, engine, tmp_path):
    engine(
        "--config",
        tmp_path / "docker_config",
        "context",
        "create",
        "lab",
        "--docker",
        f"host={engine.address}",
    )
    cli.env["DOCKER_CONTEXT"] = "lab"
    del cli.env[engine.variable]
    assert cli.json("run", "--dry-run", "--image", IMAGE)["engine"] == engine.address
    cli.env["DOCKER_CONTEXT"] = "absent"
    assert "no Docker context 'absent'" in cli("run", "--image", IMAGE, status=2).stderr


def test_whichever_engine_answers_is_used(cli, engine, tmp_path):
    for name in ("DOCKER_HOST", "CONTAINER_HOST"):
        cli.env.setdefault(name, f"unix://{tmp_path}/down")
    assert cli.json("run", "--dry-run", "--image", IMAGE)["backend"] == engine.host
    other = "podman" if engine.host == "docker" else "docker"
    assert f"{tmp_path}/down" in cli("run", "--on", other, "--image", IMAGE, status=125).stderr


def test_a_forwarded_socket_of_another_machine_is_refused(cli, engine, tmp_path_factory):
    def elsewhere(answer):
        return answer.replace(os.uname().release.encode(), b"9.9.9-other")

    forwarded = Proxy(tmp_path_factory.mktemp("p") / "s", engine.socket, elsewhere)
    cli.env[engine.variable] = forwarded.address
    assert "cannot use this host's ledger" in cli("run", "--image", IMAGE, status=125).stderr
    forwarded.close()


@pytest.mark.only_on("docker26")
def test_a_pull_that_fails_midway_is_explained_by_its_error_detail(cli, engine, tmp_path_factory):
    """Newer versions of the API deprecate the `error` beside it."""
    failure = b'HTTP/1.0 200 OK\r\n\r\n{"errorDetail": {"message": "no space left on device"}}\n'

    def failing(answer):
        return failure if b"manifest" in answer else answer

    edited = Proxy(tmp_path_factory.mktemp("p") / "s", engine.socket, failing)
    cli.env[engine.variable] = edited.address
    stderr = cli("run", "--image", f"{PUBLIC}/absent:1", status=125).stderr
    assert f"cannot pull {PUBLIC}/absent:1: no space left on device" in stderr
    edited.close()


def test_a_dry_run_prints_what_is_sent_and_makes_nothing(cli, engine):
    flags = "--image", IMAGE, "--gpus", "2", "-e", "A=1", "--shm-size", "1Gi", "-p", "8080:80"
    (request,) = cli.json("run", "--dry-run", *flags)["containers"].values()
    assert engine.leftovers() == []
    cli("run", *flags)
    made = engine.inspect(*engine.containers())
    (own_id,) = set(request["Env"]) - set(made["Config"]["Env"])
    assert own_id.startswith("GPUYARD_WORKLOAD_ID=")
    assert made["HostConfig"]["ShmSize"] == request["HostConfig"]["ShmSize"] == 1 << 30
    assert made["HostConfig"]["LogConfig"]["Type"] == "json-file"


@pytest.fixture
def slow_registry(engine):
    command = LAB, "-d", engine.folder, "exec", engine.host, sys.executable, "-c", THROTTLE
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as throttle:
        throttle.stdout.readline()
        yield "127.0.0.1:5002"


@pytest.mark.parametrize("on_terminal", [False, True])
def test_a_slow_pull_shows_how_far_it_is(cli, publish, slow_registry, on_terminal):
    publish("slow:1", "done")
    run = "run", "--rm", "--pull", "always", "--image", f"{slow_registry}/slow:1"
    if on_terminal:
        terminal = Terminal(cli.env)
        shown = terminal.type(f"{shlex.join([GPUYARD, *run])}\n", "done\r\n")
        terminal.hang_up()
        assert re.search(r"\[[# ]{30}\] \d+% of [^\r]+\r\x1b\[K[^\n]*pulled", shown), shown
    else:
        assert re.search(r"pulling \S+: \d+% of .*pulled", cli(*run).stderr, re.S)
