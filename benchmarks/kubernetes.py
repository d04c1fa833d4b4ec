"""On a real control plane: kubernetes.py [throughput] [agent] [launch] [memory]. Needs root."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from gpuyard.backends.kubernetes import annotations
from gpuyard.cluster.agent.node_annotations import devices_text
from gpuyard.cluster.config import Config
from gpuyard.cluster.dialect import resource_names
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from tests.support import nvml
from tests.support.cli import GPUYARD, eventually
from tests.support.engines import IMAGE
from tests.support.kube import Lab
from tests.support.pods import pod

ADDRESS, PODS = "127.0.0.1:8470", "/api/v1/namespaces/default/pods"
HOST = BUILTIN_HOSTS["dgx-h100"]()
EXTENDERS = {
    "plain kube-scheduler": None,
    "an extender that does nothing": (sys.executable, "-m", "benchmarks.idle_extender", ADDRESS),
    "gpuyard": (GPUYARD, "kube", "scheduler", "--listen", ADDRESS),
}


def post_all(lab, path, objects):
    def post(each):
        lab.http.post(path, json=each).raise_for_status()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(post, objects))


def add_nodes(lab, count, holders=lambda at: {}):
    text, room = (
        devices_text(HOST, Config(), {}),
        {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": "80"},
    )

    def node(at):
        # Real nodes' cards differ, and so share no strings.
        given = {annotations.DEVICES: text, **holders(at)}
        return {
            "metadata": {
                "name": f"n{at}",
                "annotations": {k: v.replace("GPU-", f"GPU-{at}-") for k, v in given.items()},
            },
            "status": {
                "capacity": room,
                "allocatable": room,
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        }

    post_all(lab, "/api/v1/nodes", map(node, range(count)))


def waiting_pods(count, has_extender):
    draw = random.Random(0)
    for at in range(count):
        share = {"mem": draw.choice([4000, 8000, 20000, 40000]), "cores": draw.choice([10, 25, 50])}
        limits = {"gpu": draw.choice([1, 1, 1, 2]), "cpu": draw.choice([1, 2, 4])}
        yield pod(
            f"p{at}",
            spec={"tolerations": [{"operator": "Exists"}]},
            **limits,
            **share if has_extender and at % 4 else {},
        )


def start_extender(lab, command):
    process = lab.start("kube", *command, stderr=subprocess.PIPE, text=True)
    assert "ready" in (line := process.stderr.readline()), line
    return process


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def control_plane_cpu_seconds(lab):
    """Return the processor time of the lab's kube-scheduler, extender, and API server with etcd."""
    parts = {"kube-scheduler": "kube-scheduler", "kube-apiserver": "API", "etcd": "API"}
    init = (lab.folder / "kube/init.pid").read_text().split()[0]
    own, found = os.readlink(f"/proc/{init}/ns/pid"), Counter()
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(folder / "ns/pid") == own:
                name = (folder / "comm").read_text().strip()
                is_extender = ADDRESS in (folder / "cmdline").read_text()
                if part := "extender" if is_extender else parts.get(name):
                    found[part] += cpu_seconds(folder.name)
    return found


def time_bindings(lab, count):
    """Return the seconds from the first binding to the last, and the processor time in them."""
    query = {"watch": 1, "fieldSelector": "spec.nodeName!="}
    slim = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
    bound, began = set(), None
    # The API server ends a watch that falls behind. The next one begins with all that are bound.
    while True:
        with lab.http.stream("GET", PODS, params=query, headers=slim) as watch:
            for change in map(json.loads, watch.raise_for_status().iter_lines()):
                if change["type"] == "ADDED":
                    bound.add(change["object"]["metadata"]["uid"])
                    began = began or (time.perf_counter(), control_plane_cpu_seconds(lab))
                if len(bound) == count:
                    return time.perf_counter() - began[0], control_plane_cpu_seconds(lab) - began[1]


def schedule_all(lab, command, count):
    lab.lab("stop", "kube", "scheduler")
    while lab.get(PODS, limit=1)["items"]:  # The API server gives a call a minute at most.
        lab.http.delete(PODS, params={"gracePeriodSeconds": 0}, timeout=600)
    post_all(lab, PODS, waiting_pods(count, bool(command)))
    names, counted = resource_names(Config()), Config().vendor_of
    managed = [{"name": x, "ignoredByScheduler": x not in counted} for x in names]
    extender = {"urlPrefix": f"http://{ADDRESS}", "filterVerb": "filter", "bindVerb": "bind"}
    extender |= {"nodeCacheCapable": True, "httpTimeout": "30s", "managedResources": managed}
    config = f"percentageOfNodesToScore: 100\nextenders: {json.dumps([extender])}\n"
    (path := lab.folder / "extender.yaml").write_text(config if command else "")
    process = command and start_extender(lab, command)
    with subprocess.Popen(
        [*lab.command, "up", "kube", "0"],
        env=os.environ | {"LAB_SCHEDULER_CONFIG": str(path)},
        stderr=subprocess.DEVNULL,
    ):
        seconds, used = time_bindings(lab, count)
    if process:
        lab.end(process)
    return (count - 1) / seconds, used


def throughput(lab, nodes=1000, pods=2000, rounds=6):
    lab.lab("up", "kube", "0")
    lab.connect()
    add_nodes(lab, nodes)
    rates = {title: [] for title in EXTENDERS}
    used = {title: Counter() for title in EXTENDERS}
    for at in range(rounds):
        # There and back, so that a machine that speeds up or slows down favours none.
        for title in list(EXTENDERS)[:: -1 if at % 2 else 1]:
            rate, seconds = schedule_all(lab, EXTENDERS[title], pods)
            rates[title].append(rate)
            used[title] += seconds
    for title, found in rates.items():
        ratio = sum(found) / sum(rates["an extender that does nothing"])
        print(f"{title}: {', '.join(f'{each:.0f}' for each in found)} pods/s, ratio {ratio:.2f}")
        each_ms = {part: 1000 * total / rounds / (pods - 1) for part, total in used[title].items()}
        parts = ", ".join(f"{part} {ms:.1f}" for part, ms in sorted(each_ms.items()))
        print(f"  processor time for a pod: {sum(each_ms.values()):.1f} ms ({parts})")


def pid_of(process):
    """Return the program at the end of the chain that `lab exec` forks."""
    pid = process.pid
    while children := Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        pid = int(children[0])
    return pid


def peak_mib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def memory(lab, nodes=5000, each_node=10):
    def holding(slot):
        return {
            HOST.devices[slot % 8].id: {"memory_bytes": (4000 + slot) << 20, "compute_percent": 20}
        }

    def create(at):
        node, slot = divmod(at, each_node)
        given = pod(f"p{at}", gpu=1, mem=4000 + slot, cores=20, cpu=2)
        uid = uids[node][slot] = lab.http.post(PODS, json=given).json()["metadata"]["uid"]
        grant = json.dumps({"version": 1, "pod_uid": uid, "containers": {"main": holding(slot)}})
        written = {annotations.GRANT: grant.replace("GPU-", f"GPU-{node}-")}
        binding = {
            "metadata": {"name": f"p{at}", "annotations": written},
            "target": {"name": f"n{node}"},
        }
        lab.http.post(f"{PODS}/p{at}/binding", json=binding).raise_for_status()

    def holders(node):
        held = {uid: {"name": "p", "devices": holding(slot)} for slot, uid in uids[node].items()}
        return {annotations.HOLDERS: json.dumps({"version": 1, "holders": held})}

    lab.lab("up", "kube", "0")
    lab.connect()
    for daemon in ("scheduler", "controller-manager"):
        lab.lab("stop", "kube", daemon)
    uids = [{} for _ in range(nodes)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(create, range(nodes * each_node)))
    add_nodes(lab, nodes, holders)
    began = time.perf_counter()
    process = start_extender(lab, EXTENDERS["gpuyard"])
    seconds = time.perf_counter() - began
    # Placing a pod on a node builds that node's tables of links, which stay.
    lab.lab("exec", "kube", sys.executable, "-c", EVERY_NODE, ADDRESS, str(nodes))
    most_mib = peak_mib(pid_of(process))
    print(f"{nodes} nodes, {nodes * each_node} pods: ready in {seconds:.0f} s, {most_mib} MiB")


EVERY_NODE = """
import httpx2, sys
from tests.support.pods import pod
with httpx2.Client(trust_env=False) as http:
    for at in range(int(sys.argv[2])):
        asked = {"Pod": pod("p", gpu=2, mem=1000 + at % 300), "NodeNames": [f"n{at}"]}
        assert http.post(f"http://{sys.argv[1]}/filter", json=asked).json()["NodeNames"]
"""


def agent(lab, pods=8, seconds=60):
    lab.lab("up", "kube", "1")
    lab.connect()
    nvml.write_state(state := lab.folder / "nvml.txt", [nvml.card(at) for at in range(8)])
    (root := lab.folder / "root/dev").mkdir(parents=True)
    for at in range(8):
        os.mknod(root / f"nvidia{at}", 0o20666, os.makedev(1, 3))
    variables = f"LD_LIBRARY_PATH={nvml.build(lab.folder)}", f"NVML_STANDIN={state}"
    variables += "GPUYARD_HOME=/var/lib/gpuyard", f"GPUYARD_SYSROOT={root.parent}"
    process = lab.start("node1", "env", *variables, GPUYARD, "kube", "agent", "--node", "node1")
    for at in range(pods):
        given = pod(f"p{at}", gpu=1)
        given["spec"]["containers"][0]["image"] = IMAGE
        lab.http.post(PODS, json=given).raise_for_status()
    eventually(lambda: len(lab.get(PODS, fieldSelector="status.phase=Running")["items"]) == pods)
    pid = pid_of(process)
    before = cpu_seconds(pid)
    time.sleep(seconds)
    used = (cpu_seconds(pid) - before) / seconds
    print(f"idle agent, 8 cards, {pods} pods: {peak_mib(pid)} MiB, {used:.2%} of a core")


def launch(lab, rounds=30, listed=500):
    lab.lab("up", "kube", "1")
    lab.connect()
    home = f"GPUYARD_HOME={lab.folder}/state"
    run = f"{GPUYARD} run --on kubernetes --gpus 0 --grace 1 --image {IMAGE} --name w"
    manifests = lab.lab(
        "exec", "kube", "env", home, "sh", "-c", f"{run} --dry-run sleep 600"
    ).stdout
    (path := lab.folder / "pod.json").write_text(manifests)
    scripts = {
        "gpuyard": f"{run} -d sleep 600 && {GPUYARD} wait w --for running",
        "kubectl": f"kubectl apply -f {path} && kubectl wait pod/w --for condition=Ready",
    }

    def seconds(script):
        timed = f"TIMEFORMAT=%R; time {{ {script}; }}"
        return float(lab.lab("exec", "kube", "env", home, "bash", "-c", timed).stderr)

    for script in scripts.values():  # A node's first pod is slow, whoever asks for it.
        seconds(script)
        lab.kubectl("delete", "pod", "w")
    times = {name: [] for name in scripts}
    for at in range(rounds):
        for name, script in scripts.items():
            # The kubelet looks at its containers once a second. Start all over that second.
            time.sleep(at / rounds)
            times[name].append(seconds(script))
            lab.kubectl("delete", "pod", "w")
    ours, theirs = map(statistics.mean, times.values())
    print(f"create to running: {ours:.2f} s against {theirs:.2f} s, ratio {ours / theirs:.2f}")

    (template,) = json.loads(manifests)["items"]
    template["spec"]["schedulingGates"] = [{"name": "held"}]
    post_all(
        lab,
        PODS,
        (
            template | {"metadata": template["metadata"] | {"name": f"w{at}"}}
            for at in range(listed)
        ),
    )

    def reads():
        lines = lab.http.get("/metrics").text.splitlines()
        counts = (
            x for x in lines if x.startswith("apiserver_request_total") and 'resource="pods"' in x
        )
        return sum(int(x.split()[-1]) for x in counts if 'verb="LIST"' in x or 'verb="GET"' in x)

    before, taken = reads(), seconds(f"{GPUYARD} ps --on kubernetes --format json")
    print(f"ps of {listed}: {taken:.2f} s, {reads() - before} calls")


def main(*names):
    for name in names or ("throughput", "agent", "launch", "memory"):
        with tempfile.TemporaryDirectory() as folder:
            lab = Lab(folder)
            try:
                {"throughput": throughput, "memory": memory, "agent": agent, "launch": launch}[
                    name
                ](lab)
            finally:
                lab.close()
                lab.lab("down")


if __name__ == "__main__":
    main(*sys.argv[1:])
