"""A cluster as the lists that its API server would give, in files that any web server can serve."""

import json
import random
import re
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.job_status import OwnJob
from gpuyard.backends.kubernetes.status import OwnPod
from gpuyard.clients.kube.objects import Node
from gpuyard.cluster.agent.history import MOST_ROWS
from gpuyard.cluster.agent.node_annotations import devices_text
from gpuyard.cluster.config import Config
from gpuyard.cluster.history import NodeHistory, config_map
from gpuyard.cluster.overview import Look
from gpuyard.ledger.history import Ended, Mean, merge_until
from tests.cluster.conftest import decoded
from tests.cluster.control_plane import host_of
from tests.support.cli import Cli
from tests.support.pods import pod
from tests.web.ledgers import DAY, HOUR

CARD_MIB = 81920


def stamp(epoch_seconds):
    return datetime.fromtimestamp(epoch_seconds, UTC).isoformat()


class Listed:
    """Times are given in seconds from now."""

    def __init__(self):
        self.now, self.nodes, self.pods, self.jobs = int(time.time()), {}, [], []
        self._holders, self._ended, self._running = {}, {}, {}

    def node(self, name, cards=8, *, cpu=64, spec=(), has_agent=True, paused=()):
        text = devices_text(host_of(name, cards, CARD_MIB), Config(), dict(paused), "gpu-system")
        self.nodes[name] = {
            "metadata": {
                "name": name,
                "labels": {"kubernetes.io/hostname": name},
                "annotations": {annotations.DEVICES: text} if has_agent else {},
            },
            "spec": dict(spec),
            "status": {"allocatable": {"cpu": cpu, "pods": 110, "nvidia.com/gpu": cards}},
        }

    def waits(self, owner, name, *, since=-60, limit=None, why="", spec=(), **given):
        spec = {"restartPolicy": "Never", "activeDeadlineSeconds": limit, **dict(spec)}
        found = pod(name, spec=spec, **{"gpu": 1} | given)
        created = stamp(self.now + since)
        found["metadata"] |= {"uid": name, "namespace": owner, "creationTimestamp": created}
        resources = found["spec"]["containers"][0]["resources"]
        resources["requests"] = resources["limits"]
        found["status"] = {"conditions": [{"type": "PodScheduled", "message": why}]}
        self.pods.append(found)
        return found

    def runs(
        self,
        owner,
        name,
        node,
        cards,
        *,
        since=-60,
        share_mib=None,
        idle=None,
        used_gib=None,
        **given,
    ):
        found = self.waits(owner, name, since=since, gpu=len(cards), **given)
        found["spec"]["nodeName"] = node
        state = {"running": {"startedAt": stamp(self.now + since)}}
        main = {"name": "main", "ready": True, "state": state}
        found["status"] = {
            "phase": "Running",
            "startTime": stamp(self.now + since),
            "containerStatuses": [main],
        }
        held = {"memory_bytes": (share_mib or CARD_MIB) << 20, "whole": not share_mib}
        self._holders.setdefault(node, {})[name] = {
            "name": f"{owner}/{name}",
            "devices": {f"{node}-{at}": held for at in cards},
            "used_bytes": {f"{node}-{at}": used_gib << 30 for at in cards if used_gib},
            "idle_since": idle and self.now + idle,
        }
        self._running.setdefault(node, {})[name] = self._row(owner, name, node, cards, since, 0)
        return found

    def ran(self, owner, name, node, cards, since, seconds, *, wait=0, busy=None):
        row = self._row(owner, name, node, cards, since, since + seconds)
        used = Mean(row.gpu_seconds * busy / 100, row.gpu_seconds) if busy else Mean()
        figures = {"wait_seconds": wait, "longest_wait_seconds": wait, "busy": used}
        self._ended.setdefault(node, []).append(msgspec.structs.replace(row, **figures))

    def _row(self, owner, name, node, cards, since, until):
        return Ended(
            uid=0,
            owner=owner,
            name=f"{owner}/{name}",
            began_at=self.now + since,
            ended_at=self.now + until,
            cards={f"{node}-{at}": str(at) for at in cards},
            gpu_seconds=len(cards) * (until - since),
            run_seconds=until - since,
            devices=len(cards),
        )

    def ended(self):
        return [row for rows in self._ended.values() for row in rows]

    def _listed_nodes(self):
        for name in self._holders.keys() & self.nodes.keys():
            text = json.dumps({"version": 1, "holders": self._holders[name]})
            self.nodes[name]["metadata"]["annotations"][annotations.HOLDERS] = text
        return list(self.nodes.values())

    def look(self, **options):
        nodes = [decoded(each, Node) for each in self._listed_nodes()]
        jobs = [decoded(each, OwnJob) for each in self.jobs]
        return Look(Config(), nodes, [decoded(each, OwnPod) for each in self.pods], jobs, **options)

    def _histories(self):
        for node in sorted({*self._ended, *self._running}):
            ended = dict(enumerate(sorted(self._ended.get(node, ()), key=lambda x: x.ended_at)))
            merge_until(MOST_ROWS, ended)
            rows = {"ended": tuple(ended.values()), "running": self._running.get(node, {})}
            history = NodeHistory(version=1, node=node, written_at=self.now, **rows)
            yield config_map(f"history-{node}", history)

    def write(self, folder):
        for path, items in {
            "api/v1/nodes": self._listed_nodes(),
            "api/v1/pods": self.pods,
            "apis/batch/v1/jobs": self.jobs,
            "api/v1/namespaces/default/pods": [],
            "apis/batch/v1/namespaces/default/jobs": [],
            "api/v1/namespaces/gpu-system/configmaps": list(self._histories()),
        }.items():
            (file := folder / path).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(msgspec.json.encode({"metadata": {}, "items": items}))

    def serve(self, cli, enter=()):
        """Serve the lists, and make them the cluster of `cli`'s kubeconfig."""
        self.write(cli.folder)
        files = Cli(cli.folder, cli.env, [*enter, sys.executable, "-um"])
        files.started = cli.started
        with open(cli.folder / "requests.log", "w") as log:
            words = "http.server", "--bind", "127.0.0.1", "-d", cli.folder, "0"
            line = files.start(*words, stderr=log).stdout.readline()
        server = re.search(r"http://[\d.:]+", line)[0]
        config = {
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": server}}],
            "users": [{"name": "u", "user": {}}],
        }
        (path := Path(cli.folder, "kubeconfig")).write_text(json.dumps(config))
        cli.env.pop("GPUYARD_SIMULATE", None)
        cli.env |= {"KUBECONFIG": str(path), "NO_PROXY": "*", "no_proxy": "*"}


def busy_cluster(nodes, *, waiters, days):
    """Ten teams that have kept every card busy, with jobs of one to eight hours."""
    listed, chance = Listed(), random.Random(0)
    teams = [f"team-{letter}" for letter in "abcdefghij"]
    for node in (f"gpu-{at}" for at in range(nodes)):
        listed.node(node)
        for card in range(8):
            since = -chance.randrange(4 * HOUR)
            limit = chance.choice([None, 6 * HOUR])
            idle = -1800 if chance.random() < 0.05 else None
            terms = {
                "since": since,
                "limit": limit,
                "idle": idle,
                "used_gib": chance.randrange(1, 80),
            }
            listed.runs(chance.choice(teams), f"train-{node}-{card}", node, [card], **terms)
            while since > -days * DAY:
                seconds = chance.randrange(HOUR, 8 * HOUR)
                since -= seconds + chance.randrange(1800)
                use = {"wait": chance.randrange(HOUR), "busy": chance.randrange(20, 95)}
                name = f"run-{chance.randrange(1 << 32):x}"
                listed.ran(chance.choice(teams), name, node, [card], since, seconds, **use)
    why = f"0/{nodes} nodes are available: {nodes} no room now for the pod."
    for at in range(waiters):
        size = chance.choice([{"gpu": 1}, {"gpu": 2}, {"mem": 20_000}])
        terms = {"since": at - waiters - 60, "limit": chance.choice([None, 2 * HOUR]), "why": why}
        listed.waits(chance.choice(teams), f"waiter-{at}", **size, **terms)
    return listed
