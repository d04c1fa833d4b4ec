"""The page and the report of a cluster."""

import time
from datetime import datetime

from gpuyard.cluster.overview import Cluster
from gpuyard.inputs.settings import load_settings
from gpuyard.node.context import NodeContext
from tests.support.cli import eventually
from tests.support.kube import HOSTS
from tests.support.pods import pod
from tests.web.server import Server


def test_the_page_has_every_card_its_holder_and_why_a_pod_waits(cli, kube):
    holder = pod("holder", node="node2", gpu=1)
    holder["spec"]["containers"][0]["env"] = [{"name": "TOKEN", "value": "secret-variable"}]
    kube.create(holder, pod("too-big", node="node2", gpu=3))
    kube.running("holder")
    kube.why_pending("too-big", "nodes are available")
    seen = Server(cli, "--on", "kubernetes").dashboard()
    assert len(seen["cards"]) == sum(len(host.devices) for host in HOSTS.values())
    (held,) = (card for card in seen["cards"] if card["holdings"])
    running, (waiter,) = seen["running"][held["holdings"][0]["job"]], seen["queue"]
    assert held["node"] == "node2"
    assert (running["name"], running["owner"]) == ("holder", kube.namespace)
    assert waiter["name"] == "too-big"
    assert waiter["message"].count("nodes are available") == 1
    assert "deallocate" not in waiter["message"]
    assert "secret" not in str(seen)


def test_a_pod_starts_by_its_firm_time_and_the_history_has_both(cli, kube):
    def jobs():
        found = cli.json("report", "--on", "kubernetes", "--jobs")["jobs"]
        return {x["name"].partition("/")[2]: x for x in found if x["user"] == kube.namespace}

    limited = {"activeDeadlineSeconds": 3600, "restartPolicy": "Never"}
    kube.create(pod("first", node="node2", gpu=2, spec=limited))
    kube.running("first")
    kube.create(pod("second", node="node2", gpu=1))
    kube.why_pending("second", "nodes are available")
    server = Server(cli, "--on", "kubernetes")
    seen = server.dashboard()
    (running,), (waiter,) = seen["running"], seen["queue"]
    began_at = datetime.fromisoformat(kube.pod("first")["status"]["startTime"]).timestamp()
    assert waiter["starts_at"] == running["ends_at"] == began_at + 3600
    assert waiter["start_is_firm"]
    assert seen["cards"][waiter["cards"][0]]["node"] == "node2"

    waited_seconds = time.time() - waiter["submitted_at"]
    kube.delete("first")
    kube.running("second")
    eventually(lambda: jobs().keys() == {"first", "second"} and jobs()["first"]["ended_at"])
    first, second = jobs().values()
    assert (first["cards"], second["ended_at"]) == (["node2:0", "node2:1"], None)
    assert second["wait_seconds"] > waited_seconds
    # The page reads the history again only after a pause, so a new one is asked.
    seen = Server(cli, "--on", "kubernetes").dashboard()
    assert [bar[2] for bar in seen["past"] if bar[1] == kube.namespace] == ["first"] * 2
    assert seen["week"]["total"]["jobs"] >= 2
    # It is found even when no node is left to say where it is.
    cluster = Cluster(NodeContext(load_settings(None, home=str(cli.folder / "state"))))
    assert kube.namespace in {row.user for row in cluster.history({}, 0).ended()}


def test_an_agent_may_write_its_own_history_and_no_other_config_map(kube):
    path = "/api/v1/namespaces/kube-system/configmaps"
    headers = {
        "Impersonate-User": "system:serviceaccount:kube-system:gpuyard-agent",
        "Impersonate-Extra-authentication.kubernetes.io%2Fnode-name": "node1",
    }

    def send(method, name, node, tail=""):
        labels = {"gpuyard.io/history": "5"}
        meta = {"name": name, "labels": labels, "annotations": {"gpuyard.io/node": node}}
        return kube.http.request(method, path + tail, json={"metadata": meta}, headers=headers)

    def delete(selector):
        return kube.http.delete(path, params={"labelSelector": selector}, headers=headers)

    own, others = "gpuyard-agent-history-own", "gpuyard-agent-history-others"
    assert send("POST", own, "node1").is_success
    assert "its own node's history" in send("POST", others, "node2").text
    kube.http.post(path, json={"metadata": {"name": others, "labels": {"gpuyard.io/history": "6"}}})
    assert "its own node's history" in send("PUT", others, "node1", f"/{others}").text
    assert "no ConfigMap but" in send("PUT", "gpuyard-config", "node1", "/gpuyard-config").text
    assert "no ConfigMap but" in delete("app.kubernetes.io/component=config").text
    deleted = delete("gpuyard.io/history<7").json()["items"]
    assert {each["metadata"]["name"] for each in deleted} == {own, others}
