"""`--on kubernetes`, beyond what tests/engines/test_conformance.py shows on every backend."""

import asyncio
import base64
import json
import os
import signal
import sys
from pathlib import Path

import msgspec
import pytest

import gpuyard
from gpuyard.backends.kubernetes.pods import Pods
from gpuyard.clients.kube.credentials import connect
from gpuyard.clients.kube.retry import PassingFailure
from tests.support.cli import GPUYARD, eventually
from tests.support.engines import IMAGE
from tests.support.kube import HOSTS, Seen
from tests.support.pods import SHOW, STAY, container
from tests.support.terminal import Terminal

ON = "--on", "kubernetes"
PLAIN = "run", *ON, "--image", IMAGE, "--gpus", "0"
WITH_GPUS = "run", *ON, "--image", IMAGE
SMALL = [card.id for card in HOSTS["node2"].devices]


def write(cli, name="w", container=(), **fields):
    main = {"image": IMAGE, "command": ["sh", "-c", STAY], **dict(container)}
    (cli.folder / "w.json").write_text(json.dumps({"name": name, "containers": [main], **fields}))
    return "apply", *ON, "-f", "w.json"


def manifests(cli, *arguments):
    return json.loads(cli(arguments[0], "--dry-run", *arguments[1:]).stdout)["items"]


def test_a_share_waits_starts_and_needs_no_flag_afterwards(cli, kube):
    flags = "-d", "--node", "node2", "--device", "1", "--gpu-memory", "75%", "--gpu-compute", "30"
    for name in ("a", "b"):
        started = cli(*WITH_GPUS, *flags, "--name", name, "sh", "-c", f"{SHOW}; {STAY}")
        assert started.stdout == f"{kube.namespace}/{name}\n"
        cli("wait", "a", "--for", "running")
    eventually(lambda: "4 GiB free" in cli.json("get", "b")["message"])
    assert cli.states() == {"a": "running", "b": "queued"}
    assert "no room now" in cli(*WITH_GPUS, *flags, "--no-wait", "true", status=75).stderr
    assert "can never fit" in cli(*WITH_GPUS, "--gpu-memory", "1Ti", "true", status=2).stderr
    assert "still queued" in cli("wait", "b", "--timeout", "0.2", status=125).stderr
    follower = cli.start("logs", "-f", "b")
    cli("stop", "a")
    cli("wait", "b", "--for", "running")
    status = cli.json("get", "b")
    (grant,) = status["grants"]
    assert (status["node"], grant["device_id"], grant["compute_percent"]) == ("node2", SMALL[1], 30)
    assert (status["annotations"], status["labels"]) == ({}, {})
    assert f"{kube.namespace}/b" in cli("ps").stdout
    cli("rm", "-f", "a", "b")
    assert Seen(follower.communicate()[0]).limits == {SMALL[1]: (12 << 30, 30)}
    assert (kube.leftovers(), cli.json("ps", "-a")) == ([], [])


def test_an_amd_share_of_memory_alone_leaves_compute_free(cli):
    seen = Seen(cli(*WITH_GPUS, "--model", "mi210", "--gpu-memory", "25%", "sh", "-c", SHOW).stdout)
    assert (list(seen.limits.values()), seen.units) == ([(16380 << 20, 0)], {})


def test_it_owns_its_objects_and_the_same_file_changes_nothing(cli, kube):
    def versions():
        kinds = "pods", "services", "configmaps", "secrets"
        listed = (kube.get(kube.path(x), labelSelector="gpuyard.io/workload") for x in kinds)
        return [
            (x["metadata"]["uid"], x["metadata"].get("ownerReferences"))
            for y in listed
            for x in y["items"]
        ]

    cli.env |= {"TOKEN": "s3cret", "GPUYARD_REGISTRY": "localhost", "GPUYARD_REGISTRY_USER": "me"}
    server = {
        "name": "Web_1",
        "image": "lab/busybox:latest",
        "command": ["sh", "-c", "echo $TOKEN > /tmp/index.html; httpd -p 80 -h /tmp; " + STAY],
        "pass_env": ["TOKEN"],
        "files": [{"path": "/a", "content": "a"}],
        "ports": ["8081:80", "127.0.0.1:9:9"],
        "readiness": {"http": 80},
    }
    apply = write(cli, "My.Server", server)
    kube.kubectl("create", "--dry-run=server", "-f", "-", input=cli(*apply, "--dry-run").stdout)
    cli(*apply, "-d")
    cli("wait", "My.Server", "--for", "running")
    (port,), before = cli.json("get", "My.Server")["ports"], versions()
    assert [owners[0]["uid"] for _, owners in before[1:]] == [before[0][0]] * 4
    service = kube.get(kube.path("services", port["address"].split(".")[0]))["spec"]
    curl = (
        "exec",
        "node1",
        "curl",
        "-s",
        "--noproxy",
        "*",
        "-m",
        "1",
        f"{service['clusterIP']}:{port['host_port']}",
    )
    eventually(lambda: kube.lab(*curl, check=False).stdout == "s3cret\n")
    (pod,) = kube.pods()
    assert "s3cret" not in json.dumps(pod)
    login = kube.get(kube.path("secrets", pod["spec"]["imagePullSecrets"][0]["name"]))["data"]
    assert b'"localhost": {"username": "me"' in base64.b64decode(login[".dockerconfigjson"])
    assert ("unchanged" in cli(*apply, "-d").stderr, versions()) == (True, before)
    # Whoever deletes the pod, the rest goes too.
    kube.delete(pod["metadata"]["name"])
    eventually(lambda: not kube.leftovers())


def test_labels_and_contexts_never_reach_a_namesake(cli, kube):
    namespace = "--namespace", kube.namespace
    cli("run", "-d", "--gpus", "0", "--name", "w", *namespace, "sleep", "600")
    cli(*PLAIN, "-d", "--name", "w", "-l", "a=b", "sh", "-c", STAY)
    assert (
        "has no context" in cli("rm", "-f", "w", "--context", "other", *namespace, status=1).stderr
    )
    cli("rm", "-f", "-l", "a=b", *namespace)
    assert [each["backend"] for each in cli.json("ps")] == ["local"]


def test_edited_manifests_are_still_a_workload(cli, kube):
    pod, service = manifests(
        cli, *write(cli, container={"command": ["sleep", "1"], "ports": ["80"]})
    )
    pod["spec"]["containers"].append(container("injected") | {"image": IMAGE})
    note = pod["metadata"]["annotations"]
    note["gpuyard.io/workload"] = json.dumps(
        json.loads(note["gpuyard.io/workload"]) | {"owner": "else"}
    )
    kube.create(pod, service)
    assert "else already has a workload" in cli(*write(cli), status=2).stderr
    cli("wait", "w", *ON)
    assert cli.json("get", "w", *ON)["state"] == "succeeded"
    cli("rm", "w", *ON)
    assert kube.leftovers() == []


def test_an_evicted_pod_has_failed_even_if_it_exits_with_0(cli, kube):
    running = cli.start(
        *PLAIN, "--name", "w", "sh", "-c", "trap 'exit 0' TERM; echo up; sleep 600 & wait"
    )
    assert running.stdout.readline() == "up\n"
    kube.http.post(
        kube.path("pods", "w/eviction"),
        json={"kind": "Eviction", "apiVersion": "policy/v1", "metadata": {"name": "w"}},
    ).raise_for_status()
    assert (running.wait(), "EvictionByEvictionAPI" in running.stderr.read()) == (143, True)


def test_what_the_server_refuses_leaves_nothing_and_stops_nothing(cli, kube):
    cli(*write(cli), "-d")
    (before,) = kube.pods()
    for fields in ({"labels": {"a": "not valid!"}}, {"container": {"ports": ["80:80", "80:81"]}}):
        error = cli(*write(cli, **fields), status=1).stderr
        assert (error.count("\n"), " is invalid: " in error) == (1, True)
    assert [each["metadata"]["uid"] for each in kube.pods()] == [before["metadata"]["uid"]]
    kube.create({"kind": "Service", "metadata": {"name": "x"}, "spec": {"ports": [{"port": 1}]}})
    assert "is not this workload's" in cli(*PLAIN, "--name", "x", "-p", "80", status=2).stderr
    assert "already has a workload" in cli(*PLAIN, "--name", "w", status=2).stderr
    assert "has no node 'far'" in cli(*PLAIN, "--node", "far", status=2).stderr
    assert kube.leftovers() == ["w"]


def test_missing_rights_and_credential_plugins(cli, kube, tmp_path):
    def use_plugin(version, **status):
        answer = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
        script = 'case $KUBERNETES_EXEC_INFO in *"$1"*) printf %s "$ANSWER";; esac'
        plugin = {"apiVersion": version, "command": "sh", "args": ["-c", script, "sh", version]}
        user = {"exec": plugin | {"env": [{"name": "ANSWER", "value": answer}]}}
        kube.kubeconfig(tmp_path / "kubeconfig", kube.namespace, user)

    token = kube.kubectl("-n", kube.namespace, "create", "token", "default").stdout.strip()
    use_plugin("client.authentication.k8s.io/v1beta1", token=token)
    refused = cli(*PLAIN, "true", status=125).stderr
    assert (refused.count("\n"), 'default" cannot get resource "pods"' in refused) == (1, True)

    role = "--verb=*", "--resource=pods,pods/log"
    kube.kubectl("-n", kube.namespace, "create", "role", "r", *role)
    kube.kubectl(
        "-n",
        kube.namespace,
        "create",
        "rolebinding",
        "r",
        "--role=r",
        f"--serviceaccount={kube.namespace}:default",
    )
    use_plugin("client.authentication.k8s.io/v1", token=token)
    eventually(lambda: cli("ps", *ON, status=None).returncode == 0)
    assert 'cannot create resource "services"' in cli(*PLAIN, "-p", "80", status=125).stderr
    assert "--cluster-devices" in cli(*WITH_GPUS, "true", status=125).stderr
    assert kube.leftovers() == []
    shown = cli(*WITH_GPUS, "--cluster-devices", "shares", "-d", "--name", "w", "sh", "-c", STAY)
    cli("wait", shown.stdout.strip(), "--for", "running")
    assert 'resource "pods/exec"' in cli("exec", "w", "true", status=125).stderr

    certificate, key = ((kube.folder / f"kube/pki/admin.{x}").read_text() for x in ("crt", "key"))
    use_plugin(
        "client.authentication.k8s.io/v1", clientCertificateData=certificate, clientKeyData=key
    )
    assert cli("exec", "-w", "/tmp", "w", "pwd").stdout == "/tmp\n"

    (tmp_path / "token").write_text(f"{token}\n")
    inline = (base64.b64encode(each.encode()).decode() for each in (certificate, key))
    for user in (
        {"tokenFile": "token"},
        dict(zip(("client-certificate-data", "client-key-data"), inline, strict=True)),
    ):
        kube.kubeconfig(path := tmp_path / "kubeconfig", kube.namespace, user)
        config = json.loads(path.read_text())
        cluster = config["clusters"][0]["cluster"]
        authority = Path(cluster.pop("certificate-authority")).read_bytes()
        cluster["certificate-authority-data"] = base64.b64encode(authority).decode()
        path.write_text(json.dumps(config))
        assert cli.json("get", "w")["state"] == "running"


def test_from_inside_the_cluster(cli, kube):
    role = "--clusterrole=edit", f"--serviceaccount={kube.namespace}:default"
    kube.kubectl("-n", kube.namespace, "create", "rolebinding", "r", *role)
    inner = "gpuyard", *PLAIN, "--rm", "echo", "nested"
    flags = "--image=localhost/gpuyard:lab", "--restart=Never", "--env=GPUYARD_HOME=/tmp/state"
    kube.kubectl("-n", kube.namespace, "run", "outer", *flags, "--command", "--", *inner)
    eventually(lambda: kube.pod("outer")["status"]["phase"] in ("Succeeded", "Failed"))
    assert kube.log("outer", "outer") == "nested\n"


def test_the_kueue_rule(cli, kube):
    def gated(*flags):
        (pod,) = manifests(
            cli, *PLAIN, "--name", "w", "--node-selector", "kubernetes.io/os=linux", *flags
        )
        pod["spec"]["schedulingGates"] = [{"name": "kueue.x-k8s.io/admission"}]
        return pod

    assert "nodeName" in kube.post(gated("--node", "node2")).json()["message"]
    assert gated("--queue", "q")["spec"]["nodeSelector"] == {"kubernetes.io/os": "linux"}
    pod = gated("--node", "node2", "--queue", "q")
    assert pod["spec"] == gated("--node", "node2", "-l", "kueue.x-k8s.io/queue-name=q")["spec"]
    assert pod["spec"]["nodeSelector"] == {
        "kubernetes.io/os": "linux",
        "kubernetes.io/hostname": "node2",
    }
    kube.create(pod)
    status = cli.json("get", "w", *ON)
    assert (status["state"], status["message"]) == (
        "queued",
        "held by kueue.x-k8s.io/admission, in queue q",
    )
    kube.patch(kube.path("pods", "w"), {"spec": {"schedulingGates": None}})
    cli("wait", "w", *ON)
    assert cli.json("get", "w", *ON)["node"] == "node2"


def test_rejections_pull_failures_and_crash_loops_are_read_in_get(cli, kube):
    cli(*PLAIN, "-d", "--name", "rejected", "--node", "node1", "--cpus", "999", "true")
    cli(*PLAIN, "-d", "--name", "large", "--cpus", "999", "true")
    cli(*PLAIN, "-d", "--name", "crashing", "--restart", "always", "sh", "-c", "echo try; exit 3")
    cli(*PLAIN, "-d", "--name", "unpulled", "--image", "127.0.0.1:5000/absent")
    assert "OutOfcpu: Pod was rejected" in cli.until("rejected", "failed")["message"]
    assert "OutOfcpu" in cli("get", "rejected").stdout
    eventually(lambda: "Insufficient cpu" in cli.json("get", "large")["message"])
    assert (
        "crash loop: container main exited with status 3"
        in cli("wait", "crashing", "--for", "running", status=None).stderr
        + cli.until("crashing", "unhealthy")["message"]
    )
    assert cli("logs", "crashing", "--previous").stdout == "try\n"
    assert cli("logs", "crashing").stdout in ("try\n", "try\ntry\n")
    eventually(lambda: "absent:latest: not found" in cli.json("get", "unpulled")["message"])
    assert "cannot pull" in cli(*PLAIN, "--image", "absent", "--pull", "never", status=125).stderr
    cli("stop", "large")
    assert sorted(kube.leftovers()) == ["crashing", "rejected", "unpulled"]

    kube.patch(
        kube.path("pods", "crashing"), {"metadata": {"annotations": {"vendor.example/x": "1"}}}
    )
    status = gpuyard.Yard().get("crashing")
    assert status.annotations == {"vendor.example/x": "1"}
    assert msgspec.json.decode(msgspec.json.encode(status), type=gpuyard.Status) == status


def test_the_log_from_before_a_restart_is_the_previous_one(cli, tmp_path):
    script = "[ -e /v/ran ] && echo second && sleep 600; touch /v/ran; echo first; exit 1"
    flags = "-d", "--name", "w", "--restart", "on-failure", "-v", f"{tmp_path}:/v"
    cli(*PLAIN, *flags, "sh", "-c", script)
    eventually(lambda: "second" in cli("logs", "w").stdout)
    assert cli("logs", "w", "--previous").stdout == "first\n"


@pytest.fixture
def stock_node(kube):
    """As a vendor's plugin and its labeller would leave it. No kubelet is behind it."""

    def make(name, labels=(), **offered):
        metadata = {
            "name": name,
            "labels": {"test": "stock", "kubernetes.io/hostname": f"{name}.local", **dict(labels)},
        }
        node = {"metadata": metadata, "status": {"capacity": offered, "allocatable": offered}}
        kube.http.post("/api/v1/nodes", json=node).raise_for_status()

    classes = "/apis/node.k8s.io/v1/runtimeclasses"
    # The chart has made a stand-in, which the vendor's operator would take over.
    eventually(lambda: kube.http.get(f"{classes}/nvidia").is_success)
    kube.patch(f"{classes}/nvidia", {"metadata": {"labels": None}}).raise_for_status()
    yield make
    kube.http.delete("/api/v1/nodes", params={"labelSelector": "test=stock"})
    kube.patch(f"{classes}/nvidia", {"metadata": {"labels": {"gpuyard.io/stand-in": ""}}})


def test_a_vendors_plugin_slices_and_plain_variables(cli, kube, stock_node):
    def spec(*flags):
        (pod,) = manifests(cli, *WITH_GPUS, "--node-selector", "test=stock", *flags)
        assert kube.post(pod, params={"dryRun": "All"}).is_success
        return pod["spec"] | pod["spec"]["containers"][0].get("resources", {})

    def refusal(*flags):
        return cli(*WITH_GPUS, "--node-selector", "test=stock", *flags, status=2).stderr

    stock_node("bare")
    assert "offers no GPU" in cli(*WITH_GPUS, "--node", "bare", status=125).stderr
    found = spec("--node", "bare", "--device", "GPU-a", "--device", "GPU-b")
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "GPU-a"} in found["containers"][0]["env"]
    assert (found["nodeName"], found["runtimeClassName"]) == ("bare", "nvidia")

    stock_node("a10", {"nvidia.com/gpu.product": "NVIDIA-A10"}, **{"nvidia.com/gpu": "2"})
    stock_node("a100", {"nvidia.com/gpu.product": "NVIDIA-A100"}, **{"nvidia.com/gpu": "8"})
    stock_node("amd", **{"amd.com/gpu": "4"})
    found = spec("--gpus", "all", "--model", "a10")
    assert (found["limits"], found["runtimeClassName"]) == ({"nvidia.com/gpu": "2"}, "nvidia")
    assert '["NVIDIA-A10"]' in json.dumps(found["affinity"])
    found = spec("--node", "amd", "--queue", "q")
    assert (found["limits"], "runtimeClassName" in found) == ({"amd.com/gpu": "1"}, False)
    assert found["nodeSelector"]["kubernetes.io/hostname"] == "amd.local"
    assert "--gpu-memory: the cluster's device plugin cannot" in refusal("--gpu-memory", "8Gi")
    assert "can never fit" in refusal("--gpus", "9")

    stock_node("npu", **{"huawei.com/Ascend310P": "2"})
    found = spec("--node", "npu")
    assert (found["limits"], found["tolerations"][0]["key"]) == (
        {"huawei.com/Ascend310P": "1"},
        "huawei.com/Ascend310P",
    )
    assert "--node-selector" in refusal("--node", "npu", "--model", "310P")

    stock_node("mig", **{"nvidia.com/mig-1g.10gb": "7", "nvidia.com/mig-3g.40gb": "2"})
    assert spec("--gpu-memory", "8Gi")["limits"] == {"nvidia.com/mig-1g.10gb": "1"}
    assert spec("--gpu-memory", "8Gi")["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert spec("--gpu-memory", "10Gi")["limits"] == {"nvidia.com/mig-3g.40gb": "1"}
    assert "may not outlive" in refusal("--node", "mig", "--device", "MIG-1234")
    assert "--gpu-compute" in refusal("--gpu-memory", "8Gi", "--gpu-compute", "10")


def test_watches_and_logs_survive_a_410_and_a_broken_connection(cli, kube):
    count = "i=0; until [ -e /tmp/end ]; do echo $((i += 1)); sleep 0.05; done; exit 4"
    cli(*PLAIN, "-d", "--name", "w", "sh", "-c", count)
    follower, waiter = cli.start("logs", "-f", "w"), cli.start("wait", "w")
    assert follower.stdout.readline() == "1\n"
    pods = Pods(connect(), kube.namespace)
    stale = pods.find("w")
    stale.metadata.resource_version = "1"
    with pytest.raises(gpuyard.ClusterError) as expired:
        next(pods.api.watch(kube.path(), {}, type(stale), "1", 5))
    assert expired.value.status == 410
    states = pods.follow(stale, 30)
    assert [next(states).metadata.resource_version == "1" for _ in range(2)] == [True, False]
    kube.relay.cut()
    assert [follower.stdout.readline() for _ in range(60)] == [f"{n}\n" for n in range(2, 62)]
    cli("exec", "w", "touch", "/tmp/end", status=None)
    assert (waiter.wait(), follower.wait()) == (4, 0), (
        waiter.communicate(),
        follower.communicate(),
    )
    last = cli("logs", "w").stdout.split()[-1]
    assert cli("logs", "-t", "-n", "1", "w").stdout.split()[1] == last
    assert cli("logs", "--since", "2100-01-01", "w").stdout == ""


def test_reads_outlast_breaks_in_the_handshake_and_in_the_answer(cli, kube, monkeypatch):
    cli(*PLAIN, "-d", "--name", "w", "sh", "-c", "seq 5000; exit 4")
    lines = [f"{n}\n" for n in range(1, 5001)]
    for words, status, shown, cuts_at_bytes in [
        (["wait", "w"], 4, [], [0, 100, 4000]),
        (["logs", "w"], 0, lines, [100, 50_000, 100_000]),
        (["logs", "-f", "-n", "3000", "w"], 0, lines[2000:], [50_000, 100]),
    ]:
        monkeypatch.setattr(kube.relay, "cuts_at_bytes", cuts_at_bytes)
        assert cli(*words, status=status).stdout == "".join(shown)
        assert not cuts_at_bytes


def test_a_pod_whose_answer_was_lost_is_listed(cli, kube, monkeypatch):
    create = Pods.create

    def lose_the_answer(*arguments):
        create(*arguments)
        raise PassingFailure("lost")

    monkeypatch.setattr(Pods, "create", lose_the_answer)
    with pytest.raises(gpuyard.ClusterError, match="lost"):
        gpuyard.Yard().run(["true"], image=IMAGE, on="kubernetes", name="w")
    assert [each.name for each in gpuyard.Yard().ps(all=True)] == ["w"]


def test_python_and_large_streams(cli, kube):
    yard, data = gpuyard.Yard(), os.urandom(3 << 20)
    command = ["sh", "-c", f"echo up; {STAY}"]
    job = yard.run(
        command, image=IMAGE, gpus=gpuyard.Gpus(memory="1Gi"), on="kubernetes", labels={"a": "b"}
    )
    assert job.wait_until_running(60)
    assert job.exec(["cat"], input=data).stdout == data

    async def first_chunk():
        return await anext(job.logs_async(follow=True))

    assert asyncio.run(first_chunk()) == b"up\n"
    assert [each.full_name for each in yard.ps()] == [yard.job(job.name).name]
    container = gpuyard.Container(image=IMAGE)
    plan = yard.plan(gpuyard.Workload(containers=[container]), on="kubernetes", node="node1")
    assert (plan.change, plan.manifests[0]["spec"]["nodeName"]) == ("create", "node1")
    with pytest.raises(gpuyard.InvalidInput, match="keeps the 10 s"):
        job.stop(0)
    assert (yard.remove(labels={"a": "b"}, force=True), kube.leftovers()) == ([job.name], [])


def test_stdin_a_terminal_and_ctrl_c(cli, kube):
    assert (
        cli(*PLAIN, "--rm", "-i", "sh", "-c", "echo early; tr a-z A-Z", input="in\n").stdout
        == "early\nIN\n"
    )
    terminal = Terminal(cli.env | {"PATH": f"{Path(GPUYARD).parent}:{cli.env['PATH']}"})
    try:
        terminal.type(
            f"stty rows 31 cols 99; gpuyard {' '.join(PLAIN)} --name w -it sh; echo =$?\n",
            "press Enter if no prompt shows",
        )
        terminal.type("\n", "/ # ")
        terminal.type("sleep 0.5; stty size\n", "31 99")
        assert cli("exec", "-t", "w", "tty").stdout.startswith("/dev/pts/")
        terminal.type("exit 6\n", "=6")
    finally:
        terminal.hang_up()
    running = cli.start(
        *PLAIN, "--name", "s", "sh", "-c", "trap 'exit 9' TERM; echo up; sleep 600 & wait"
    )
    assert running.stdout.readline() == "up\n"
    running.send_signal(signal.SIGINT)
    assert (running.wait(), cli.json("get", "s")["state"]) == (9, "stopped")


def test_a_cluster_that_fails_costs_other_commands_a_warning_at_most(cli, tmp_path):
    cli(*PLAIN, "-d", "--name", "w", "true")
    (tmp_path / "kubeconfig").write_text("[")
    assert cli("run", "--gpus", "0", "--name", "here", sys.executable, "-c", "").stderr == ""
    assert cli("get", "here").stderr == ""
    listed = cli("ps", "-a")
    assert ("here" in listed.stdout, "workloads are left out" in listed.stderr) == (True, True)
    assert "cannot use the kubeconfig" in cli("get", "w", status=1).stderr


def test_a_runner_tag_is_resolved_from_what_the_agents_publish(cli):
    run = "run", *ON, "--image", "gpustack/runner:HostX.Y-vllm0.20.2"
    for model, build in (("mi210", "rocm7.2"), (HOSTS["node2"].devices[0].name, "cuda13.0")):
        (main,) = manifests(cli, *run, "--model", model)[0]["spec"]["containers"]
        assert main["image"] == f"gpustack/runner:{build}-vllm0.20.2"
    assert "runner:HostX.Y" in cli(*run, "--model", "none such", status=2).stderr
