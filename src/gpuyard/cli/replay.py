"""`replay`: what a cluster would make of a list of pods, or this host's queue of a list of jobs."""

import os
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

from gpuyard.cli.common import Options, format_option, print_json
from gpuyard.cli.replay_progress import Progress
from gpuyard.model.checks import check_choice
from gpuyard.model.errors import GpuyardError, InvalidInput
from gpuyard.model.traces import TraceNode, TracePod

if TYPE_CHECKING:
    from gpuyard.placement.cluster.replay import Run

_FILE = click.Path(dir_okay=False)


@click.command()
@click.option("--jobs", "jobs_path", type=_FILE, help="Jobs for this host's queue, as CSV.")
@click.option("--rules", "rules_path", type=_FILE, help="With --jobs: try these, not the host's.")
@click.option("--nodes", "nodes_path", type=_FILE, help="A cluster's nodes. CSV, plain or gzipped.")
@click.option("--pods", "pods_path", type=_FILE, help="Its pods, likewise.")
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="NAME",
    help="priced (the default), binpack, spread, hami, fgd or bestfit. Repeat it to compare.",
)
@click.option("--timed", is_flag=True, help="Pods come and go at creation_time and deletion_time.")
@click.option(
    "--seeds",
    type=click.IntRange(1, 1000),
    metavar="N",
    help="Average N runs, each with the pods shuffled and drawn up to --demand.",
)
@click.option(
    "--demand",
    "demand_percent",
    type=click.IntRange(1, 1000),
    metavar="PERCENT",
    help="With --seeds: the demand that arrives, in percent of all GPUs. Default 130.",
)
@click.option("--curve", "curve_path", type=_FILE, help="Draw the allocation in this SVG file.")
@format_option
@click.pass_obj
def replay(
    options: Options,
    jobs_path: str | None,
    rules_path: str | None,
    nodes_path: str | None,
    pods_path: str | None,
    policies: Sequence[str],
    timed: bool,
    seeds: int | None,
    demand_percent: int | None,
    curve_path: str | None,
    output_format: str,
) -> None:
    """Play jobs through this host's queue, or offer pods to a cluster."""
    if jobs_path:
        if any((nodes_path, pods_path, policies, timed, seeds, demand_percent, curve_path)):
            raise InvalidInput(
                "--jobs takes no option of a cluster's replay", "Give only --rules and --format."
            )
        from gpuyard.cli.replay_jobs import replay_jobs

        replay_jobs(options, jobs_path, rules_path, output_format)
        return
    if not (nodes_path and pods_path):
        raise InvalidInput("replay needs --jobs, or both --nodes and --pods", "Name the lists.")
    if rules_path:
        raise InvalidInput("--rules needs --jobs", "A cluster does not go by a host's rules.")
    if seeds and timed:
        raise InvalidInput("--seeds shuffles the pods, so --timed cannot hold", "Leave one out.")
    if demand_percent and not seeds:
        raise InvalidInput("--demand needs --seeds", "Without it, every pod is offered once.")
    if not find_spec("numpy"):
        raise GpuyardError(
            "replay needs numpy", "In gpuyard's source folder, run: pip install '.[kubernetes]'"
        )
    # Its matrices are small: more threads only spin, and could change the order of sums.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from gpuyard.cli.replay_tables import print_summaries
    from gpuyard.inputs.traces import read_nodes, read_pods
    from gpuyard.placement.cluster.scheduler import DEFAULT_POLICY, POLICIES
    from gpuyard.placement.cluster.summaries import summarize

    names = [name.strip() for each in policies or [DEFAULT_POLICY] for name in each.split(",")]
    for name in names:
        check_choice(name, "--policy", POLICIES)
    pods = read_pods(pods_path, needs_times=timed)
    nodes = read_nodes(nodes_path, needs_sizes=any(pod.gpu_memory_mib for pod in pods))
    if seeds and not any(pod.num_gpu for pod in pods):
        raise InvalidInput(f"no pod in {pods_path} asks for a GPU", "Leave out --seeds.")
    if curve_path:
        _check_output(curve_path, (nodes_path, pods_path))

    demand_percent = demand_percent or 130
    runs = _run(nodes, pods, list(dict.fromkeys(names)), timed, seeds, demand_percent)
    gpus = sum(node.gpu for node in nodes)
    marks = sorted({100, demand_percent}) if seeds else []
    summaries = [summarize(name, each, gpus, marks) for name, each in runs.items()]
    if curve_path:
        from gpuyard.cli.curves import svg_of

        with open(curve_path, "w", encoding="utf-8") as file:
            file.write(svg_of(runs, timed=timed))
    if output_format == "table":
        print_summaries(summaries, len(nodes), gpus, seeds=seeds, timed=timed)
        return
    document: dict[str, object] = {"nodes": len(nodes), "gpus": gpus, "policies": summaries}
    if not seeds:
        placed = runs[names[0]][0].placements
        document["placements"] = [
            {"pod": p.pod, "node": p.node, "devices": p.devices} for p in placed
        ]
        document["refusals"] = [{"pod": p.pod, "reason": p.reason} for p in placed if p.reason]
    print_json(document)


def _check_output(path: str, inputs: Sequence[str]) -> None:
    """Refuse an unusable `--curve` path before the run, which may be long."""
    if os.path.exists(path) and any(os.path.samefile(path, each) for each in inputs):
        raise InvalidInput(f"--curve would overwrite the list {path}", "Name another file.")
    if not os.access(path if os.path.exists(path) else os.path.dirname(path) or ".", os.W_OK):
        raise InvalidInput(f"--curve: {path} cannot be written", "Check its folder.")


def _run(
    nodes: Sequence[TraceNode],
    pods: Sequence[TracePod],
    policies: Sequence[str],
    timed: bool,
    seeds: int | None,
    demand_percent: int,
) -> dict[str, list["Run"]]:
    from gpuyard.placement.cluster.replay import FIRST_SEED, by_protocol, replay

    runs: dict[str, list[Run]] = {name: [] for name in policies}
    progress = Progress(len(policies) * (seeds or 1))
    try:
        for seed in range(FIRST_SEED, FIRST_SEED + (seeds or 1)):
            lists = by_protocol(nodes, pods, seed, demand_percent) if seeds else (nodes, pods)
            for name in policies:
                report = partial(progress.show, sum(map(len, runs.values())), len(lists[1]))
                foretold = pods if seeds else ()
                runs[name].append(
                    replay(*lists, name, timed=timed, foretold=foretold, report=report)
                )
    finally:
        progress.clear()
    return runs
