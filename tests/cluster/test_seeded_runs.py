"""Mixed priorities, gangs, deletions and restarts, judged from the API server's side alone."""

import random
from collections import Counter
from itertools import product

import pytest

from tests.cluster.control_plane import CARD_MIB, priority_of

NODES, NODE_CPU = {"a": 2, "b": 2, "c": 3}, 8
CARDS = [f"{node}-{at}" for node, count in NODES.items() for at in range(count)]


def asked(pod):
    limits = pod["spec"]["containers"][0]["resources"]["limits"]
    return int(limits.get("nvidia.com/gpumem", CARD_MIB)), int(limits["cpu"])


def gang_name(pod):
    return pod["metadata"]["annotations"].get("gpuyard.io/gang")


class Judge:
    """Checks each binding and each preemption as it happens. Every pod asks for one device."""

    def __init__(self, plane):
        self.plane, self.preemptions = plane, 0
        perform = plane.controller._perform

        def watched(action):
            if type(action).__name__ == "Preempt":
                self.check_preemption(action)
            perform(action)

        plane.controller._perform = watched

    def running(self):
        return {name: pod for name, pod in self.plane.live().items() if self.plane.node_of(name)}

    def free(self, names):
        memory, cpu = dict.fromkeys(CARDS, CARD_MIB), dict.fromkeys(NODES, NODE_CPU)
        for name in names:
            (card,), (size, cores) = self.plane.cards_of(name), asked(self.plane.pods[name])
            memory[card] -= size
            cpu[card[0]] -= cores
        return memory, cpu

    def fits(self, pods, beside, nodes=None):
        """Whether these equal pods fit, on any nodes or as many on each as `nodes` says."""
        (memory, cpu), (size, cores) = self.free(beside), asked(pods[0])
        room = {
            node: min(sum(memory[x] // size for x in CARDS if x[0] == node), cpu[node] // cores)
            for node in NODES
        }
        if nodes:
            return all(room[node] >= count for node, count in nodes.items())
        return sum(room.values()) >= len(pods)

    def check_preemption(self, action):
        plane, self.preemptions = self.plane, self.preemptions + 1
        if not plane.controller.planner.still_wants(action):
            return
        members = [plane.pods[each.pod.name] for each in action.nominations]
        victims = {each.name for each in action.victims}
        assert max(priority_of(plane.pods[x]) for x in victims) < min(map(priority_of, members))
        running = self.running()
        staying = {name for name in running if not plane.state.is_leaving(name)}
        assert self.fits(members, staying, Counter(each.node for each in action.nominations))
        # Room that is held for others is not theirs to take, so only then can less be enough.
        if plane.state.holds == {each.pod.uid for each in action.nominations}:
            for unit in {gang_name(running[name]) or name for name in victims}:
                spared = {name for name in victims if unit in (name, gang_name(running[name]))}
                assert not self.fits(members, staying | spared), f"{spared} died in vain"

    def check_state(self, sizes):
        memory, cpu = self.free(self.running())
        assert min(*memory.values(), *cpu.values()) >= 0
        bound = Counter(name.rpartition("-")[0] for name in self.plane.bound)
        assert all(bound[gang] in (0, size) for gang, size in sizes.items())


@pytest.mark.parametrize("seed", range(6))
def test_a_mixed_run_never_overbooks_deadlocks_or_preempts_in_vain(plane, seed):
    draw, sizes = random.Random(seed), {}
    for name, cards in NODES.items():
        plane.node(name, cards, cpu=NODE_CPU)
    judge, preemptions = Judge(plane), 0
    shapes = list(product([{}, {"mem": 5000}, {"mem": 9000}], [1, 1, 3]))
    for at in range(70):
        (share, cpu), roll = draw.choice(shapes), draw.random()
        given = {
            "priority": draw.choice([0, 0, 1, 2, 3]),
            "grace": draw.choice([0, 1, 6]),
            "cpu": cpu,
        }
        if roll < 0.2:
            sizes[f"g{at}"] = size = draw.randint(2, 5)
            plane.gang(f"g{at}-", size, **given, **share)
        elif roll < 0.6:
            plane.create(f"p{at}", **given, **share)
        elif roll < 0.95 and plane.live():
            chosen = plane.pods[draw.choice(list(plane.live()))]
            for name, pod in plane.live().items():
                if pod is chosen or (gang_name(pod) and gang_name(pod) == gang_name(chosen)):
                    plane.delete(name)
        else:
            plane.restart()
            preemptions, judge = preemptions + judge.preemptions, Judge(plane)
        plane.run(draw.choice([0, 0.5, 3]))
        judge.check_state(sizes)
    assert preemptions + judge.preemptions > 0
    # Whatever waits must start, as what runs ends.
    while plane.live():
        plane.run(8)
        judge.check_state(sizes)
        running = judge.running()
        assert running or not plane.live(), plane.refusals
        for name in running:
            plane.finish(name)
    plane.run(1)
    assert (plane.state.residents, plane.state.holds, plane.state.priorities) == ({}, set(), {})
