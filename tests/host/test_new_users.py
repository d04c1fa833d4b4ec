"""Sweeps from the shell, and the mistakes that people bring from other tools."""

import json
import re
import shlex
import shutil
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import gpuyard
from gpuyard.cli import suggestions
from tests.support.kube import ROOT
from tests.test_manual import parse


def test_waiting_for_a_sweep(cli, yard):
    for name, status in (("good", 0), ("bad", 3), ("worse", 4)):
        yard.run(["sh", "-c", f"exit {status}"], name=name, labels={"sweep": "a"})
    cli.hold("slow", "-l", "sweep=b")
    assert cli("wait", "-l", "sweep=a", status=3).stderr.splitlines() == [
        "gpuyard: bad ended with status 3",
        "gpuyard: worse ended with status 4",
    ]
    late = cli("wait", "worse", "slow", "--timeout", "0.1", status=125)
    assert "slow has not ended after 0.1 s" in late.stderr
    assert "no workload named god" in cli("wait", "slow", "god", status=125).stderr
    cli("wait", "good", "slow", "--for", "running")
    for command, status in (("wait", 125), ("stop", 0), ("rm", 0)):
        assert "yours has sweep=c" in cli(command, "-l", "sweep=c", status=status).stderr
    (cli.folder / "slow.done").touch()
    cli("wait", "worse", "-l", "sweep=b", status=4)
    assert cli.states() == {}


def test_a_waiter_on_a_full_host(cli, yard):
    leases = [yard.reserve(gpuyard.Gpus(), name=f"holder-{at}") for at in range(8)]
    said = cli("run", "-d", "--name", "late", "true").stderr.splitlines()[-2]
    assert said.endswith("; `gpuyard get late` has the rest)")
    assert "device 0: in use by holder-0" in said
    rows = [line for line in cli("get", "late").stdout.splitlines() if "in use by" in line]
    assert len(rows) == len(leases)
    logs = cli("logs", "late")
    assert (logs.stdout, "late is queued" in logs.stderr) == ("", True)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("cancel x", "Try: gpuyard stop"),
        ("squeue -u ann", "Try: gpuyard ps"),
        ("run --gres=gpu:2 true", "--gpus N"),
        ("devices --json", "--format json"),
        ("snapshot -o host.json", "snapshot --help"),
        ("completion", "Choose from: bash, zsh, fish"),
        ("run -f train.yaml", "gpuyard apply -f FILE"),
        ("run --gpus 2,5 true", "--gpus 2 --device 2 --device 5"),
        ("run --gpus 0.25 true", "--gpu-memory 25%"),
        ("run --memory 900Ti true", "--gpu-memory"),
        ("run --model Qwen/Qwen2.5 true", "HBM3, not Qwen/Qwen2.5"),
        ("run vllm/vllm-openai", "--image"),
        ("run RATE=1 true", "--env"),
        ("run --array 0-1 --output o-%a true", "{task}"),
        ("run --after a,b true", "Repeat it"),
        ("wait x --timeout soon", "such as 5m"),
        ("web --listen http://localhost:80", "HOST:PORT"),
        ("apply -f {root}/examples/kubernetes/vllm-amd.yaml", "kubectl apply"),
    ],
)
def test_a_habit_gets_the_right_advice(cli, words, advice):
    result = cli(*(word.format(root=ROOT) for word in words.split()), status=None)
    assert result.returncode in (2, 127)
    assert advice in result.stderr


def test_every_command_that_is_advised_exists():
    for meant in set(suggestions.COMMANDS.values()) - {"--help", "--version"}:
        parse(shlex.split(meant))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_manuals_webhook_carries_any_message(cli):
    posts = []

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    _, recipe = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/sweeps.md").read_text(), re.S)
    (config := cli.folder / "config.toml").write_text(recipe)
    reason = """it's "é" \\n $(touch hacked) `id`\nand more"""
    with HTTPServer(("127.0.0.1", 0), Chat) as server:
        url, server.timeout = f"http://127.0.0.1:{server.server_port}/", 60
        cli.env |= {"GPUYARD_CONFIG": str(config), "WEBHOOK_URL": url, "no_proxy": "127.0.0.1"}
        cli.hold("job")
        cli("stop", "job", "--reason", reason)
        server.handle_request()
    assert posts == [{"text": f"job stopped: stopped on request: {reason}"}]
    assert not (cli.folder / "hacked").exists()


@pytest.mark.parametrize(
    ("text", "advice"),
    [("command: [true]", "belongs to a container"), ("services: {}", "a Compose file")],
)
def test_a_file_of_another_shape_gets_the_right_advice(cli, text, advice):
    assert advice in cli("apply", "-f", "-", input=text, status=2).stderr


def test_slurms_name_for_a_task_does_not_lead_to_its_whole_array(cli):
    cli("run", "-d", "--name", "12345", "--array", "0-2", "--", "true")
    assert "'12345[2]'" in cli("stop", "12345_2", status=1).stderr


@pytest.mark.parametrize("words", ["run -- python tr", "sbatch tr", "run --env-file tr"])
def test_the_shell_completes_files_where_one_is_expected(cli, words):
    env = {
        "_GPUYARD_COMPLETE": "bash_complete",
        "COMP_WORDS": f"gpuyard {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    assert cli(env=cli.env | env).stdout == "file,tr\n"
