"""A pod's containers under the limiter, and what the agent keeps of their use."""

import pytest

from tests.support.pod_shares import GREEDY, assert_usage_is_kept, run_two_containers
from tests.support.scenarios import Result, new_clock


def test_a_pods_containers_are_paced_together_and_their_use_outlasts_them(
    cli, kube, standins, cards
):
    new_clock(cards)
    first, second = (f"STANDIN_CLOCK={at}/2 ./virtual-job ranks=2" for at in range(2))
    scripts = first, f"{second}; {GREEDY}"
    run_two_containers(cli, standins, cards, scripts, compute=30, strict_compute=True)
    for name in ("first", "second"):
        result = Result.parse(kube.log("w", name).splitlines()[0])
        assert (result.useful_percent, result.spinning_percent) == pytest.approx((30, 0), abs=3)
    assert_usage_is_kept(cli)

    forged = {"metadata": {"annotations": {"gpuyard.io/usage": "{}"}}}
    for path in ("w", "w/status"):
        assert "only gpuyard's agent may write" in kube.patch(kube.path("pods", path), forged).text
    other_agent = {
        "Content-Type": "application/merge-patch+json",
        "Impersonate-User": "system:serviceaccount:kube-system:gpuyard-agent",
        "Impersonate-Extra-authentication.kubernetes.io%2Fnode-name": "node1",
    }
    refused = kube.http.patch(kube.path("pods", "w/status"), json=forged, headers=other_agent)
    assert "only write to its own node" in refused.text
