"""One placement decision from a bare inventory, with nothing cached."""

import random
from itertools import combinations
from statistics import median
from time import perf_counter

from msgspec.structs import replace

import gpuyard
from gpuyard.model.devices import Link, PciePath, Topology
from gpuyard.model.requests import Request
from gpuyard.placement.allocator import place
from gpuyard.placement.host import Host, Use

ROUNDS = 200


def sixteen_linked() -> gpuyard.Inventory:
    """Return the shape of a DGX-2: NVSwitch over a PCIe tree of pairs, fours and two sockets."""
    model = gpuyard.detect(simulate="dgx-h100").devices[0]
    cards = tuple(replace(model, id=f"GPU-{at}", index=at, numa_node=at // 8) for at in range(16))
    paths: list[PciePath] = ["pix", "pxb", "node", "sys"]
    links = tuple(
        Link(
            a=a.id,
            b=b.id,
            pcie=paths[(a.index ^ b.index).bit_length() - 1],
            fabric="nvswitch",
            fabric_links=6,
        )
        for a, b in combinations(cards, 2)
    )
    return gpuyard.Inventory(devices=cards, topology=Topology(links=links))


def report(title: str, inventory: gpuyard.Inventory, target_ms: float) -> None:
    ids = list(Host(inventory).by_id)
    chance = random.Random(0)
    busy = Use(booked_whole=True, holders=("other",))
    for state, busy_count in (("idle", 0), ("a quarter busy", len(ids) // 4)):
        times_ms = []
        for _ in range(ROUNDS):
            uses = dict.fromkeys(chance.sample(ids, busy_count), busy)
            start = perf_counter()
            grants = place(Host(inventory), uses, Request(count=8))
            times_ms.append((perf_counter() - start) * 1000)
            assert isinstance(grants, tuple) and len(grants) == 8
        p95_ms = sorted(times_ms)[ROUNDS * 95 // 100]
        print(
            f"{title}, {state}: median {median(times_ms):.1f} ms, p95 {p95_ms:.1f} ms "
            f"(target {target_ms} ms)"
        )


if __name__ == "__main__":
    report("8 of 16 linked devices", sixteen_linked(), 5)
    report("8 of 64 partitions", gpuyard.detect(simulate="mi300x-cpx"), 20)
