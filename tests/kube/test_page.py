"""The page of a cluster."""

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
    assert "nodes are available" in waiter["message"]
    assert "secret" not in str(seen)
