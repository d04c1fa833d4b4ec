"""Offering a trace's pods to a policy, one by one."""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.model.devices import Device, Inventory
from gpuyard.model.requests import Request
from gpuyard.model.traces import TraceNode, TracePod
from gpuyard.model.units import MIB
from gpuyard.placement.cluster.baselines import Fgd
from gpuyard.placement.cluster.fleet import Fleet, Node, Pod
from gpuyard.placement.cluster.scheduler import POLICIES, Scheduler
from gpuyard.placement.cluster.shortfall import stranded_cards, why_refused
from gpuyard.placement.host import Host

# Stands in where a trace gives no size, so that thousandths of it are exact.
_NOMINAL_BYTES = 10**10
_PROGRESS_PODS = 250
# The paper's.
FIRST_SEED = 42


class Placed(Struct, frozen=True):
    pod: str
    node: str | None
    devices: tuple[int, ...] = ()
    # Of a refusal: "kind", "gpu", "cpu" or "memory".
    reason: str | None = None


class Run(Struct, frozen=True, kw_only=True):
    """The result of one replay.

    Percentages are of all GPUs. Lists of figures have one for each pod, as they arrived.
    """

    placements: list[Placed]
    arrival_hours: list[float]
    arrived_percents: list[float]
    allocated_percents: list[float]
    # At the end; with times, on average between the first arrival and the last.
    allocated_percent: float
    refusals: dict[str, int]
    stranded_gpus: dict[str, float]

    def allocated_at(self, arrived_percent: int) -> float | None:
        """Return the paper's measure: the mean allocation while arrived demand rounds to this."""
        there = np.rint(self.arrived_percents) == arrived_percent
        return float(np.mean(self.allocated_percents, where=there)) if there.any() else None


def fleet_of(nodes: Sequence[TraceNode]) -> Fleet:
    @cache
    def host(model: str, count: int, size_mib: int | None) -> Host:
        size_bytes = size_mib * MIB if size_mib else _NOMINAL_BYTES
        card = Device(id="", vendor="gpu", index=0, name=model, memory_bytes=size_bytes)
        cards = tuple(replace(card, id=str(at), index=at) for at in range(count))
        return Host(Inventory(vendors=(), devices=cards))

    fleet = Fleet()
    for each in nodes:
        own = host(each.model, each.gpu, each.gpu_memory_mib)
        fleet.set_node(
            Node(
                name=each.name,
                cpu_millicores=each.cpu_milli,
                memory_bytes=each.memory_mib * MIB,
                host=own,
            )
        )
    return fleet


def pod_of(listed: TracePod) -> Pod:
    percent, compute, size_mib = (
        listed.gpu_milli / 10,
        listed.gpu_compute_percent,
        listed.gpu_memory_mib,
    )
    request = Request(count=listed.num_gpu, models=listed.gpu_spec)
    if size_mib or percent < 100 or compute not in (None, 100):
        request = replace(
            request,
            memory_bytes=size_mib and size_mib * MIB,
            memory_percent=None if size_mib else percent,
            # Rounded down, so that it never binds before the thousandths do.
            compute_percent=(int(percent) if compute is None else compute) or None,
        )
    requests = (request,) if listed.num_gpu else ()
    return Pod(
        cpu_millicores=listed.cpu_milli, memory_bytes=listed.memory_mib * MIB, requests=requests
    )


def demand_milli(pod: TracePod, card_mib: float) -> float:
    size_mib = pod.gpu_memory_mib
    return pod.num_gpu * (1000 * size_mib / card_mib if size_mib else pod.gpu_milli)


def mean_card_mib(nodes: Sequence[TraceNode]) -> float:
    total_mib = sum(node.gpu * (node.gpu_memory_mib or 1) for node in nodes)
    return total_mib / sum(node.gpu for node in nodes)


def by_protocol(
    nodes: Sequence[TraceNode], pods: Sequence[TracePod], seed: int, demand_percent: float = 130
) -> tuple[list[TraceNode], list[TracePod]]:
    """Prepare the lists as Weng et al. do.

    Both are shuffled, and pods are dropped or drawn again to reach that demand.
    """
    random, card_mib = np.random.default_rng(seed), mean_card_mib(nodes)
    line_milli = 10 * demand_percent * sum(node.gpu for node in nodes)
    drawn = [pods[at] for at in random.permutation(len(pods))]
    total_milli = sum(demand_milli(pod, card_mib) for pod in drawn)
    must_grow = 0 < total_milli <= line_milli
    while total_milli > line_milli:
        total_milli -= demand_milli(drawn.pop(), card_mib)
    while must_grow:
        pod = pods[int(random.integers(len(pods)))]
        if (
            must_grow := total_milli + demand_milli(pod, card_mib) / (pod.num_gpu or 1)
            <= line_milli
        ):
            drawn.append(pod)
            total_milli += demand_milli(pod, card_mib)
    return [nodes[at] for at in random.permutation(len(nodes))], drawn


def replay(
    nodes: Sequence[TraceNode],
    listed: Sequence[TracePod],
    policy: str,
    *,
    timed: bool = False,
    foretold: Sequence[TracePod] = (),
    report: Callable[[int], None] = lambda done: None,
) -> Run:
    """Offer the pods to a policy.

    `foretold` is for `fgd` alone, which the paper tells every pod beforehand.
    """
    fleet, card_mib = fleet_of(nodes), mean_card_mib(nodes)
    told = Fgd(fleet, list(map(pod_of, foretold))) if foretold and policy == "fgd" else None
    scheduler = Scheduler(fleet, told or POLICIES[policy](fleet))
    order = list(range(len(listed)))
    if timed:
        order.sort(key=lambda at: listed[at].creation_time or 0)
    percent_per_milli = 0.1 / sum(node.gpu for node in nodes)
    placements = [Placed(each.name, None) for each in listed]
    arrived, allocated, refused = [0.0], [0.0], []
    leaving: list[tuple[float, int, float]] = []
    began = now = (listed[order[0]].creation_time or 0) if listed else 0
    area, reasons = 0.0, _Reasons(fleet)

    for done, at in enumerate(order, 1):
        each, pod, held = listed[at], pod_of(listed[at]), allocated[-1]
        if timed:
            while leaving and leaving[0][0] <= (each.creation_time or 0):
                then, gone, percent = heapq.heappop(leaving)
                area, now, held = area + held * (then - now), then, held - percent
                fleet.release(str(gone))
            area, now = area + held * ((each.creation_time or 0) - now), each.creation_time or 0
        if found := scheduler.choose(pod):
            fleet.book(str(at), found.node, pod, found.grants)
            placements[at] = Placed(
                each.name, found.node, tuple(int(g.device_id) for g in found.grants)
            )
            size_mib = nodes[fleet.row_of[found.node]].gpu_memory_mib or 1
            percent = demand_milli(each, size_mib) * percent_per_milli
            held += percent
            if timed and each.deletion_time is not None:
                heapq.heappush(leaving, (each.deletion_time, at, percent))
        else:
            placements[at] = Placed(each.name, None, reason=reasons.of(pod))
            refused.append(pod)
        arrived.append(arrived[-1] + demand_milli(each, card_mib) * percent_per_milli)
        allocated.append(held)
        if done % _PROGRESS_PODS == 0:
            report(done)
    return Run(
        placements=placements,
        arrival_hours=[((listed[at].creation_time or 0) - began) / 3600 for at in order],
        arrived_percents=arrived[1:],
        allocated_percents=allocated[1:],
        allocated_percent=area / (now - began) if timed and now > began else allocated[-1],
        refusals=Counter(each.reason for each in placements if each.reason),
        stranded_gpus=stranded_cards(fleet, refused),
    )


class _Reasons:
    """A cache of why pods were refused, valid while the fleet stays the same."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._clock = fleet, -1
        self._known: dict[Pod, str] = {}

    def of(self, pod: Pod) -> str:
        if self._clock != self._fleet.clock:
            self._clock, self._known = self._fleet.clock, {}
        if pod not in self._known:
            self._known[pod] = why_refused(self._fleet, pod)
        return self._known[pod]
