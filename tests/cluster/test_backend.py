"""What the Kubernetes backend decides before it calls a cluster."""

import json
import shlex
import threading

import httpx2
import pytest

from gpuyard.backends.kubernetes import validate
from gpuyard.backends.kubernetes.naming import dns_label
from gpuyard.backends.kubernetes.streams import LogReader
from gpuyard.backends.kubernetes.tasks import INDEX, TaskMap
from gpuyard.clients.kube import objects
from gpuyard.clients.kube.api import Api, Follower
from gpuyard.clients.kube.credentials import find_login
from gpuyard.model.workloads import QUEUE_FIELDS
from tests.support.cli import GPUYARD
from tests.support.terminal import Terminal

RUN = "run", "--on", "kubernetes", "--image", "x", "--gpus", "0"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ulimit", "memlock=-1"], "--ulimit: Kubernetes"),
        (["--restart", "on-failure:2"], "--restart: Kubernetes counts no"),
        (["--priority", "1"], "--priority"),
        (["--preemptible"], "--preemptible: a cluster"),
        (["--time-limit", "1h", "--warn-signal", "USR1"], "--warn-signal: a kubelet"),
        (["--after", "a"], "--after: a cluster"),
        (["--after-any", "a"], "--after-any: a cluster"),
        (["--on-end", "true"], "--on-end: nothing"),
        (["--output", "log"], "--output: a node"),
        (["--array", "0-3", "--restart", "on-failure"], "--restart: a Job"),
        (["--array", "0-3", "--no-wait"], "--no-wait: a Job"),
        (["--array", "0-100000"], "--array: a Job of more than 100,000"),
        (["--array", "0-99", "--name", "n" * 61], "--name: is too long"),
        (["-u", "me"], "--user: Kubernetes cannot look 'me' up"),
        (["-v", "./here:/x"], "--volume: './here' is on this machine"),
        (["-v", "/a:/x:z"], "--volume"),
        (["-p", "10.0.0.1:80:80"], "--publish"),
        (["-e", "CUDA_VISIBLE_DEVICES=0"], "--env"),
        (["--queue", ""], "--queue: is empty"),
        (["--queue", "a", "-l", "kueue.x-k8s.io/queue-name=b"], "--queue: differs"),
        (["--queue", "a", "--no-wait"], "--no-wait"),
        (["-d", "--rm"], "need the foreground"),
        (["--on", "local", "--node", "n"], "--node: is for a cluster"),
    ],
)
def test_what_a_pod_cannot_honour_is_refused_by_name(no_cluster, flags, words):
    assert words in no_cluster(*RUN, *flags, status=2).stderr


def test_an_unreachable_cluster_and_an_unknown_context(no_cluster):
    (line,) = no_cluster(*RUN, status=125).stderr.splitlines()
    assert "does not answer" in line
    assert "Did you mean 'c'" in no_cluster(*RUN, "--context", "cc", status=125).stderr
    assert no_cluster("ps").stderr == ""


def test_manifests_are_masked_on_a_terminal_and_whole_in_a_pipe(no_cluster):
    no_cluster.env["PASSED"] = "hunter2"
    words = *RUN, "--dry-run", "-e", "HF_TOKEN=hunter2", "-e", "PASSED"
    forms = "hunter2", "aHVudGVyMg=="
    piped = no_cluster(*words).stdout
    terminal = Terminal(no_cluster.env)
    terminal.type(f"{shlex.join([GPUYARD, *words])}\n", "secrets are masked")
    shown = terminal.type("", "prompt> ")
    terminal.hang_up()
    assert [(each in piped, each in shown) for each in forms] == [(True, False)] * 2
    assert '"HF_TOKEN"' in shown


def test_a_dry_run_without_gpus_needs_no_cluster_and_keeps_text_literal(no_cluster):
    plan = no_cluster(*RUN, "--dry-run", "-e", "A=$(B) $$ $C", "--", "$(A)").stdout
    (container,) = json.loads(plan)["items"][0]["spec"]["containers"]
    assert (container["args"], container["env"][-1]["value"]) == (["$$(A)"], "$$(B) $$$ $C")


def test_every_field_of_the_queue_is_honoured_or_refused():
    honoured = {"time_limit", "retries", "array", "each", "tasks", "max_parallel", "max_failures"}
    assert set(QUEUE_FIELDS) == honoured | set(validate.HOST_ONLY)


def test_an_array_is_an_indexed_job(no_cluster):
    flags = "--array", "0-199%8", "--retries", "2", "--max-failures", "5", "--time-limit", "1m"
    (job,) = json.loads(no_cluster(*RUN, "--dry-run", *flags).stdout)["items"]
    expected = {
        "completions": 200,
        "parallelism": 8,
        "backoffLimitPerIndex": 2,
        "maxFailedIndexes": 4,
    }
    assert job["spec"].items() >= (expected | {"completionMode": "Indexed"}).items()
    pod = job["spec"]["template"]["spec"]
    assert (pod["restartPolicy"], pod["activeDeadlineSeconds"]) == ("Never", 60)
    sources = {x["name"]: x.get("valueFrom", ()) for x in pod["containers"][0]["env"]}
    assert ["fieldRef" in sources[x] for x in ("GPUYARD_TASK_ID", "GPUYARD_TASK")] == [True] * 2


def test_each_text_of_a_long_file_reaches_its_own_task(no_cluster):
    lines = [f"--lr {at} $(HOME) é {'x' * 30}" for at in range(20_000)]
    (no_cluster.folder / "tasks").write_text("\n".join(lines))
    job, *maps = json.loads(no_cluster(*RUN, "--dry-run", "--each", "tasks").stdout)["items"]
    by_name = {each["metadata"]["name"]: each["data"] for each in maps}
    assert (len(maps), max(len(json.dumps(x)) for x in maps) < 1 << 20) == (3, True)
    written = job["spec"]["template"]["metadata"]["annotations"]
    for index in (0, len(maps[0]["data"]) - 1, len(maps[0]["data"]), 19_999):
        meta = objects.Metadata(annotations=written | {INDEX: str(index)})
        task_id, text, _ = TaskMap.of(meta).variables(meta)
        source = text["valueFrom"]["configMapKeyRef"]
        assert (task_id["value"], by_name[source["name"]][source["key"]]) == (
            str(index),
            lines[index],
        )


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("3k", 3000),
        ("1.5Ki", 1536),
        ("12e2", 1200),
        ("2E", 2e18),
        ("500m", 0.5),
        (7, 7),
        ("", None),
        ("1K", None),
        ("1e999", None),
    ],
)
def test_quantities_are_read_as_kubernetes_writes_them(text, amount):
    assert objects.quantity(text) == amount


def test_names_stay_apart():
    names = ["a-b", "a.b", "A-b", "a_b", "1", "2", "a" * 63, "A" * 63]
    labels = list(map(dns_label, names))
    assert (len(set(labels)), labels[0], labels[6]) == (len(names), "a-b", "a" * 63)
    assert list(map(dns_label, labels)) == labels


def test_several_kubeconfigs_merge_as_kubectl_merges_them(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "a").write_text(
        "current-context: c\nusers: [{name: u, user: {token: first}}]\nclusters: null"
    )
    (tmp_path / "sub/b").write_text(
        "current-context: other\n"
        "contexts: [{name: c, context: {cluster: k, user: u, namespace: team}}]\n"
        "clusters: [{name: k, cluster: {server: 'https://k', certificate-authority: ca.crt}}]\n"
        "users: [{name: u, user: {token: second}}]"
    )
    login = find_login([str(tmp_path / "a"), str(tmp_path / "sub/b")])
    assert (login.namespace, login.user) == ("team", {"token": "first"})
    assert login.cluster["certificate-authority"] == str(tmp_path / "sub/ca.crt")


def test_a_bookmark_moves_a_watch_on_and_costs_no_listing():
    """A real server sends one a minute, which is too long for a test to wait."""
    stop, asked = threading.Event(), []
    mark = {"metadata": {"resourceVersion": "7"}, "spec": {"containers": None}}

    def answer(request):
        asked.append(request.url.params.get("resourceVersion"))
        if len(asked) == 3:
            stop.set()
        if "watch" in request.url.params:
            return httpx2.Response(
                200, text=json.dumps({"type": "BOOKMARK", "object": mark}) + "\n"
            )
        return httpx2.Response(200, json={"metadata": {"resourceVersion": "5"}})

    api = Api(httpx2.Client(transport=httpx2.MockTransport(answer), base_url="http://test"))
    api.follow(
        "/", {}, Follower(kind=objects.Pod, changed=pytest.fail, gone=pytest.fail, listed=len), stop
    )
    assert asked == [None, "5", "7"]


def test_a_log_that_is_read_again_repeats_no_line_though_its_stamps_are_out_of_order():
    lines = [f"2026-01-01T00:00:00.{n:09}Z {n}\n" for n in (100, 300, 200, 400)]
    answers = iter(["".join(lines[:3]), "".join(lines)])
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, text=next(answers)))
    api = Api(httpx2.Client(transport=transport, base_url="http://test"))
    reader = LogReader(api, objects.Pod(), "main", tail=None, since=None, timestamps=False)
    assert [b"".join(reader.read(follow=False)) for _ in range(2)] == [b"100\n300\n200\n", b"400\n"]
