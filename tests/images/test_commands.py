"""`gpuyard images`, with a script in place of skopeo. tests/engines has the real one."""

import base64
import io
import json
import os
import re
import signal
import socket
import sys
import tarfile
from contextlib import closing

import pytest

from gpuyard.images import archives, engine_loader, references, skopeo
from gpuyard.images.catalogue import own_platform
from gpuyard.model.errors import EngineError, InvalidInput
from tests.support.cli import eventually, is_running, read_when_written

# Acts on the name of the repository, and records what it was given.
SKOPEO = """#!{python} -S
import json, os, shutil, sys, time
*options, source, destination = sys.argv[1:]
logins = [open(x.partition("=")[2]).read() for x in options if "authfile" in x]
with open("{folder}/calls", "a+") as calls:
    calls.seek(0)
    is_first = source not in calls.read()
    print(json.dumps([sys.argv, dict(os.environ), logins]), file=calls)
print("Copying blob a\\nCopying blob b", flush=True)
if "-archive:" in destination:
    shutil.copy("{folder}/whole.tar", destination.split(":")[1])
if "/hangs" in source and is_first:
    print(os.getpid(), file=open("{folder}/pid", "w"), flush=True)
    time.sleep(100)
if "/flaky" in source and is_first:
    sys.exit('time="0" level=fatal msg="connection reset by peer"')
if "/absent" in source:
    sys.exit('time="0" level=fatal msg="manifest unknown"')
"""


def write_archive(path, names=("docker.io/library/app:1",), platform=None):
    system, architecture = (platform or own_platform()).split("/")
    documents = {
        "manifest.json": [{"Config": "c.json", "RepoTags": names}],
        "c.json": {"os": system, "architecture": architecture},
        "layer.tar": "x" * 20_000,
    }
    with tarfile.open(path, "w") as archive:
        for name, document in documents.items():
            data, entry = json.dumps(document).encode(), tarfile.TarInfo(f"./{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


@pytest.fixture
def calls(cli, tmp_path):
    write_archive(tmp_path / "whole.tar")
    (tmp_path / "skopeo").write_text(SKOPEO.format(python=sys.executable, folder=tmp_path))
    (tmp_path / "skopeo").chmod(0o755)
    cli.env["PATH"] = str(tmp_path)
    return lambda: [*map(json.loads, (tmp_path / "calls").read_text().splitlines())]


def test_list_filters_the_real_catalogue(cli):
    def listed(*flags):
        return {x["image"].partition(":")[2] for x in cli.json("images", "list", *flags)}

    release = "--service", "vllm", "--service-version", "0.13.*"
    assert listed(*release, "--backend", "rocm") == {"rocm7.0-vllm0.13.0"}
    assert "rocm6.4-vllm0.13.0" in listed(*release, "--deprecated")
    assert listed(*release, "--here") == {"cuda12.9-vllm0.13.0"}
    table = cli("images", "list", *release, "--backend-variant", "a3").stdout.splitlines()
    assert table[1:] == ["gpustack/runner:cann8.5-a3-vllm0.13.0  linux/amd64, linux/arm64"]


def test_passwords_are_in_no_argument_or_variable(cli, calls):
    cli.env |= {
        "GPUYARD_SOURCE_PASSWORD": "first:secret",
        "GPUYARD_REGISTRY": "site.invalid/mirror",
        "GPUYARD_REGISTRY_USER": "b",
        "GPUYARD_REGISTRY_PASSWORD": "second secret",
    }
    flags = "--source-username", "a", "--destination-namespace", "team"
    result = cli("images", "copy", "far.invalid/x/app:1", *flags)
    assert result.stdout == "site.invalid/mirror/team/app:1\n"
    [(arguments, env, logins)] = calls()
    tokens = {k: v["auth"] for each in logins for k, v in json.loads(each)["auths"].items()}
    assert {host: base64.b64decode(token) for host, token in tokens.items()} == {
        "far.invalid": b"a:first:secret",
        "site.invalid": b"b:second secret",
    }
    shown = f"{arguments} {env} {result.stderr}"
    assert not any(word in shown for word in ("first:secret", "second secret", *tokens.values()))


def test_retries_are_for_passing_failures_and_one_failure_stops_no_other(cli, calls, tmp_path):
    result = cli("images", "save", "out", "r.invalid/flaky", "r.invalid/absent", status=1)
    assert "connection reset by peer; retry 1 of 3" in result.stderr
    assert "absent:latest failed: manifest unknown" in result.stderr
    assert len(calls()) == 3
    assert [f"out/{x.name}" for x in (tmp_path / "out").iterdir()] == result.stdout.split()
    assert "flaky" in result.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_save_leaves_nothing_that_looks_whole(cli, calls, tmp_path, number):
    command, out = ("images", "save", "out", "r.invalid/hangs"), tmp_path / "out"
    saving = cli.start(*command)
    pid = read_when_written(tmp_path / "pid")
    if number == signal.SIGKILL:
        assert "another command is writing" in cli(*command, status=1).stderr
    saving.send_signal(number)
    assert saving.wait() == -number
    eventually(lambda: not is_running(pid))
    assert not list(out.rglob("*.tar"))
    if number == signal.SIGKILL:
        path = cli(*command).stdout.strip()
        assert list(out.iterdir()) == [tmp_path / path]
    else:
        assert not list(out.iterdir())


def test_progress_counts_layers_and_bytes(calls, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(skopeo, "_PROGRESS_SECONDS", 0)
    told, ends = [], (skopeo.End("docker://r.invalid/hangs"), skopeo.End("docker://r.invalid/b"))
    with closing(skopeo.copy(*ends, (), told.append)) as steps:
        eventually(lambda: next(steps) or re.fullmatch(r"at layer 2, [1-9].*B read", told[-1]))


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b'HTTP/1.0 200 OK\r\n\r\n{"error": "no space left"}', "refused it: no space left"),
        (b'HTTP/1.0 500 Oops\r\n\r\n{"message": "bad tar"}', "refused it: bad tar"),
        (b"", "broke off"),
    ],
)
def test_an_engine_that_refuses_a_load(answer, message):
    def copy_to(pipe):
        with engine.accept()[0] as client:
            client.recv(1 << 16)
            client.sendall(answer)
        os.write(pipe.fd, b"layers")
        yield

    engine = socket.create_server("s", family=socket.AF_UNIX)
    with engine, pytest.raises(EngineError, match=message):
        list(engine_loader.into_engine("unix://s", references.parse("app:1"), copy_to))


def test_load_lists_the_archives_for_this_platform(cli, tmp_path):
    write_archive(tmp_path / "a.tar", ["docker.io/library/app:1", "q.invalid/x/tool:2"])
    write_archive(tmp_path / "b.tar", ["other:1"], "linux/s390x")
    (tmp_path / "._a.tar").write_text("metadata")
    cli.env["GPUYARD_REGISTRY"] = "site.invalid"
    result = cli("images", "load", ".", "--dry-run")
    assert result.stdout == "./a.tar site.invalid/app:1\n./a.tar q.invalid/x/tool:2\n"
    assert "b.tar is passed over: it is for linux/s390x" in result.stderr
    result = cli("images", "load", ".", "--dry-run", "--push", "--repository", "tool")
    assert result.stdout == "./a.tar site.invalid/x/tool:2\n"
    whole = (tmp_path / "a.tar").read_bytes()
    for data in (b"", b"text", whole[:700], whole[:15_000], whole.replace(b"Config", b"Conf\xff ")):
        (tmp_path / "c.tar").write_bytes(data)
        with pytest.raises(InvalidInput, match=r"c\.tar is not a whole"):
            archives.contents("c.tar")
    with pytest.raises(InvalidInput, match="no image with a name"):
        archives.contents(write_archive("c.tar", None))


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("save out r.invalid/a", 1, "skopeo is not on the PATH"),
        ("save out", 2, "no image is chosen"),
        ("save out --backend cudaa", 2, "Did you mean 'cuda'"),
        ("save out r.invalid/a --platform arm64", 2, "not a platform"),
        ("save out me:hunter2@r.invalid/a", 2, "cannot hold a login"),
        ("save out a --source me:hunter2@r.invalid", 2, "cannot hold a login"),
        ("save out r.invalid/a --source-username me", 2, "GPUYARD_SOURCE_PASSWORD"),
        ("copy r.invalid/a", 2, "no registry is named"),
        ("copy r.invalid/a q.invalid/a --destination s.invalid", 2, "would both become"),
    ],
)
def test_bad_input_is_refused(cli, tmp_path, words, status, message):
    cli.env["PATH"] = str(tmp_path)
    stderr = cli("images", *words.split(), status=status, input="").stderr
    assert message in stderr
    assert "hunter2" not in stderr
    assert not (tmp_path / "out").exists()
