"""Arrays and retries as Indexed Jobs, and the view of the whole cluster."""

import json

from gpuyard.cluster.overview import Cluster
from gpuyard.inputs.settings import load_settings
from gpuyard.node.context import NodeContext
from tests.support.cli import GPUYARD, eventually
from tests.support.engines import IMAGE
from tests.support.kube import HOSTS
from tests.support.pods import STAY, pod
from tests.support.terminal import Terminal

ON = "--on", "kubernetes"
RUN = "run", *ON, "--image", IMAGE, "--gpus", "0"
SMALL = [card.id for card in HOSTS["node2"].devices]


def counts(cli, name):
    return {state: count for state, count in cli.json("get", name)["tasks"].items() if count}


def test_arrays_run_each_task_with_its_text_and_its_retries(cli, kube):
    """They run side by side, since a Job's controller pauses 10 s before a retry."""
    texts = ["plain", "$(HOME) `id` 'é' \"$$\"; exit 3", "fails"]
    (cli.folder / "tasks").write_text("\n".join(texts))
    script = 'echo "$GPUYARD_TASK_ID $GPUYARD_ATTEMPT $GPUYARD_TASK"; [ "$GPUYARD_TASK" != fails ]'
    cli(*RUN, "-d", "--name", "each", "--each", "tasks", "--retries", "1", "sh", "-c", script)
    second_try = "sh", "-c", 'echo try $GPUYARD_ATTEMPT; [ "$GPUYARD_ATTEMPT" = 2 ]'
    cli(*RUN, "-d", "--name", "one", "--retries", "3", *second_try)
    cli(*RUN, "-d", "--name", "typo", "--array", "0-1", "--pull", "never", "--image", "absent")
    cli(*RUN, "-d", "--name", "halts", "--array", "0-9%1", "--max-failures", "1", "false")
    share = "run", *ON, "--image", IMAGE, "--gpu-memory", "1Gi", "--name", "steps"
    shown = cli(
        *share, "--array", "10-20:10", "sh", "-c", "echo $GPUYARD_TASK $GPUYARD_MEMORY_BYTES"
    )
    assert "2 succeeded" in shown.stderr
    assert cli("logs", "steps[20]").stdout == f"20 {1 << 30}\n"
    assert "no workload named steps[1]" in cli("get", *ON, "steps[1]", status=None).stderr

    assert "cannot pull" in cli("wait", "typo", status=125).stderr
    cli("rm", "-f", "typo")

    assert cli("logs", "-f", "one").stdout.endswith("try 2\n")
    assert cli("logs", "--previous", "one").stdout == "try 1\n"
    status = cli.json("get", "one")
    assert (status["state"], status["attempt"], status["tasks"]) == ("succeeded", 2, None)

    assert "each[2] failed" in cli("wait", "each", status=1).stderr
    assert counts(cli, "each") == {"succeeded": 2, "failed": 1}
    lines = cli("logs", "each").stdout.splitlines()
    assert lines[1::2] == [f"0 1 {texts[0]}", f"1 1 {texts[1]}", "2 2 fails"]
    assert lines[0] == f"==> {kube.namespace}/each[0] <=="
    cli("wait", "halts", status=1)
    assert (cli.json("get", "halts")["reason"], counts(cli, "halts")["failed"]) == (
        "max_failures",
        1,
    )

    assert "already has a workload" in cli(*RUN, "--name", "each", "true", status=2).stderr
    assert sorted(x["name"] for x in cli.json("ps", "-a")) == ["each", "halts", "one", "steps"]
    assert "goes with its array" in cli("rm", "each[0]", status=1).stderr
    cli("rm", "--ended")
    assert kube.leftovers() == kube.get(kube.path("jobs"))["items"] == []


def test_an_array_from_a_file_is_seen_beside_every_other_holder_and_stopped(cli, kube, tmp_path):
    main = {
        "image": IMAGE,
        "command": ["sh", "-c", f"echo up; {STAY}"],
        "gpus": {"memory": "6Gi", "devices": SMALL[:1]},
    }
    sweep = {
        "name": "sweep",
        "array": "0-5%3",
        "retries": 1,
        "max_failures": 1,
        "containers": [main],
    }
    (cli.folder / "w.json").write_text(json.dumps(sweep))
    cli("apply", "-d", *ON, "-f", "w.json")
    local = kube.local("node1")
    local(
        "run",
        "-d",
        "--name",
        "on-node",
        "--device",
        "nvidia:2",
        "--gpu-memory",
        "1Gi",
        "sleep",
        "600",
    )
    try:
        kube.create(pod("theirs", amd=1), pod("too-big", node="node2", gpu=2), pod("no-gpu"))
        assert "is unchanged" in cli("apply", "-d", *ON, "-f", "w.json").stderr
        kube.running("theirs")
        eventually(lambda: counts(cli, "sweep") == {"running": 2, "queued": 4})
        look = (
            Cluster(NodeContext(load_settings(None, home=str(tmp_path / "state"))))
            .look()
            .overview()
        )
        table = cli("devices", *ON).stdout
        cards = cli.json("devices", *ON)["devices"]
        listed = {each["name"]: each["state"] for each in cli.json("ps", *ON)}
        terminal = Terminal(cli.env)
        terminal.type(f"{GPUYARD} top --on kubernetes\n", "2 queued")
        terminal.hang_up()
        once = cli("top", "--once", *ON).stdout
    finally:
        local("rm", "-f", "on-node")
    assert listed == dict.fromkeys(("sweep", "theirs", "on-node"), "running") | {
        "too-big": "queued"
    }
    assert once.startswith("lab: 4 running, 2 queued")
    assert "node2:1" in once
    assert [(x["node"], x["id"]) for x in cards] == [
        (n, x.id) for n in HOSTS for x in HOSTS[n].devices
    ]
    assert cards[-2]["booked_bytes"] == 12 << 30
    rows = {line.split()[0]: line for line in table.splitlines() if line}
    assert rows["node2:0"].count("sweep[") == 2
    assert "on-node" in rows["node1:nvidia:2"]
    held = {
        x.name.partition("[")[0]: [g.device_label[:9] for g in x.grants] for x in look.workloads
    }
    assert held == {"sweep": ["node2:0"], "theirs": ["node1:amd"], "on-node": ["node1:nvi"]}
    assert {x.name: x.request for x in look.queue} == {
        "sweep": "6 GiB of 1 device",
        "too-big": "2 devices",
    }
    assert look.devices[-2].memory.free_bytes == 4 << 30

    first, *_ = (x.name for x in look.workloads if x.array)
    eventually(lambda: cli("logs", first).stdout == "up\n")
    assert "has no pod now" in cli("stop", "sweep[5]", status=1).stderr
    cli("stop", first)
    assert cli.json("get", first)["state"] == "stopped"
    eventually(lambda: counts(cli, "sweep") == {"running": 2, "queued": 3, "stopped": 1})
    kube.delete("too-big")
    assert "is running" in cli("rm", "sweep", status=1).stderr
    eventually(lambda: cli("logs", "sweep").stdout.count("up\n") == 3)
    cli("stop", "sweep")
    assert (cli.json("get", "sweep")["state"], counts(cli, "sweep")) == ("stopped", {"stopped": 6})
    assert cli("logs", "sweep").stdout.count("up\n") == 3
    cli("rm", "sweep")
    assert kube.leftovers() == []
