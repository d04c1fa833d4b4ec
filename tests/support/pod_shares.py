"""A workload of two containers on Kubernetes, each with a share of a stand-in card."""

import json

from tests.support.cli import eventually
from tests.support.pods import IMAGE

MODEST = "./cuda-client address info"
GREEDY = "./cuda-client address take plain 3000 take plain 8040"


def run_two_containers(cli, standins, cards, scripts, **gpus):
    """Run `w` to its end. Its two shares do not fit on one card."""
    containers = [
        {
            "name": name,
            "image": IMAGE,
            "command": ["sh", "-c", f"cd {standins}; {script}"],
            "env": {"STANDIN_GPUS": str(cards)},
            "gpus": {"model": "t4", "memory": "9Gi"} | gpus,
            "mounts": [{"host_path": str(p), "path": str(p)} for p in (standins, cards)],
        }
        for name, script in zip(("first", "second"), scripts, strict=True)
    ]
    (cli.folder / "w.json").write_text(json.dumps({"name": "w", "containers": containers}))
    cli("apply", "-f", "w.json", "--on", "kubernetes", "--detach")
    cli("wait", "w")


def assert_usage_is_kept(cli):
    """For a second container that has run GREEDY. A context is charged 224 MiB."""
    get = "get", "w", "--on", "kubernetes"
    usage = eventually(lambda: cli.json(*get)["usage"])
    figures = {x["container"]: (x["peak_memory_bytes"] >> 20, x["refusals"]) for x in usage}
    assert figures == {"first": (224, 0), "second": (3224, 1)}
    shown = cli(*get).stdout
    assert "peak 3.1 GiB; allocations refused: 1" in shown
    assert "refused 11 GiB at its 9 GiB share; try --gpu-memory 13Gi" in shown
