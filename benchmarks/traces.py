"""The openb lists, and harder ones derived from them."""

import os
import random
from functools import cache

from msgspec.structs import replace

from gpuyard.inputs.traces import read_nodes, read_pods
from gpuyard.placement.cluster.replay import by_protocol

FOLDER = f"{os.environ.get('GPUYARD_TEST_DATA')}/openb"
# Weng et al., USENIX ATC 2023: best fit and FGD, each at 100% and 130% arrived demand.
PUBLISHED = {
    "default": {"bestfit": (92.86, 93.08), "fgd": (95.23, 95.39)},
    "gpushare60": {"bestfit": (89.06, 89.36), "fgd": (91.26, 91.40)},
    "multigpu30": {"bestfit": (94.57, 94.72), "fgd": (96.36, 96.46)},
    "gpuspec20": {"bestfit": (88.46, 93.30), "fgd": (94.66, 94.84)},
    "cpu100": {"bestfit": (93.26, 93.44), "fgd": (95.21, 95.35)},
}


@cache
def nodes():
    return read_nodes(f"{FOLDER}/openb_node_list_gpu_node.csv.gz")


def _naming_models(part):
    """Use more of gpuspec20's pods that name models, in place of those that do not."""
    listed, draw = pods("gpuspec20"), random.Random(0)
    naming = [pod for pod in listed if pod.gpu_spec]
    others = [at for at, pod in enumerate(listed) if pod.num_gpu and not pod.gpu_spec]
    swapped = set(draw.sample(others, round(part * (len(naming) + len(others))) - len(naming)))
    return [draw.choice(naming) if at in swapped else pod for at, pod in enumerate(listed)]


def _half_multi_card():
    listed, draw = list(pods("default")), random.Random(0)
    several = [pod for pod in listed if pod.num_gpu > 1]
    lacking = sum(pod.num_gpu * pod.gpu_milli * (1 if pod.num_gpu < 2 else -1) for pod in listed)
    while lacking > 0:
        listed.append(draw.choice(several))
        lacking -= 1000 * listed[-1].num_gpu
    return listed


def _many_without_gpus():
    return [*pods("default"), *[pod for pod in pods("default") if not pod.num_gpu] * 2]


def _compute_apart():
    """Give each share the compute of another share."""
    listed, draw = pods("gpushare60"), random.Random(0)
    sizes = [pod.gpu_milli // 10 for pod in listed if 0 < pod.gpu_milli < 1000]
    return [
        replace(pod, gpu_compute_percent=draw.choice(sizes)) if 0 < pod.gpu_milli < 1000 else pod
        for pod in listed
    ]


DERIVED = {
    "models25": lambda: _naming_models(1 / 4),
    "models33": lambda: _naming_models(1 / 3),
    "multigpu50": _half_multi_card,
    "cpu-only31": _many_without_gpus,
    "apart": _compute_apart,
}


@cache
def pods(name):
    return (
        DERIVED[name]() if name in DERIVED else read_pods(f"{FOLDER}/openb_pod_list_{name}.csv.gz")
    )


def with_departures(name, seed, turnovers=3):
    """Replay one pod a second, each staying so long that 130% of the cluster is wanted."""
    fleet, drawn = by_protocol(nodes(), pods(name), seed, 130 * turnovers)
    draw = random.Random(seed)
    return fleet, [
        replace(pod, creation_time=at, deletion_time=at + draw.expovariate(turnovers / len(drawn)))
        for at, pod in enumerate(drawn)
    ]
