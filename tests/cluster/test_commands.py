import json
from contextlib import suppress

import httpx2
import pytest

from tests.cluster.conftest import free_port
from tests.support.cli import eventually
from tests.support.pods import pod


def test_malformed_and_oversized_requests_cost_only_themselves(no_cluster):
    port = free_port()
    server = no_cluster.start("kube", "scheduler", "--listen", f"127.0.0.1:{port}")
    http = httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30)

    def is_up():
        with suppress(httpx2.ConnectError):
            return http.get("/healthz").is_success

    eventually(is_up)
    assert http.get("/readyz").status_code == 503
    for path in ("/filter", "/bind", "/preempt", "/mutate"):
        for body in (
            b"",
            b"{}",
            b"null",
            b'{"Pod": 1, "request": 1}',
            b'{"x":' + b"[" * 100_000,
            b'{"Pod": {"spec": {"nodeName": "\xff"}}}',
        ):
            assert http.post(path, content=body).status_code == 400
    assert http.post("/filter", content=b" " * (33 << 20)).status_code == 413
    asked = {"Pod": pod("p", gpu=1), "NodeNames": ["n"]}
    assert "still reading" in http.post("/filter", json=asked).json()["Error"]
    review = {"request": {"uid": "u", "object": pod("p", gpu=1)}}
    assert http.post("/mutate", json=review).json()["response"]["patchType"] == "JSONPatch"
    server.terminate()
    assert "Traceback" not in server.stderr.read()


@pytest.mark.parametrize(
    ("flags", "config", "words"),
    [
        (["--listen", "0.0.0.0:0"], None, "not on loopback"),
        (["--listen", "8470"], None, "HOST:PORT"),
        (["--webhook-listen", "127.0.0.1:0"], None, "go together"),
        (
            ["--webhook-listen", "127.0.0.1:0", "--tls-cert", "x", "--tls-key", "x"],
            None,
            "cannot use x",
        ),
        ([], {"policy": "binpak"}, "Did you mean 'binpack'"),
        ([], {"version": 2, "new": 1}, "Upgrade gpuyard"),
        ([], {"nodes": {"n": {"split_count": 0}}}, "c.yaml:4: nodes.n.split_count"),
        ([], {"memory_scaling": 0}, "memory_scaling"),
        ([], {"resources": {"nvidia.com/gpus": {}}}, "Did you mean 'nvidia.com/gpu'"),
        ([], {"resources": {"amd.com/gpu": {"bind": "x"}}}, "Choose from: affinity"),
    ],
)
def test_bad_input_is_refused(no_cluster, tmp_path, flags, config, words):
    (tmp_path / "c.yaml").write_text(json.dumps(config or {}, indent=1))
    usual = "--listen", "127.0.0.1:0", "--cluster-config", "c.yaml"
    assert words in no_cluster("kube", "scheduler", *usual, *flags, status=2).stderr


@pytest.mark.parametrize("text", ["", "[", "a: 1", "clusters: 3", "\udcff"])
def test_a_malformed_kubeconfig_is_named_and_spares_local_runs(no_cluster, tmp_path, text):
    (tmp_path / "kubeconfig").write_text(text, errors="surrogateescape")
    assert "the kubeconfig " in no_cluster("kube", "agent", "--node", "n", status=1).stderr
    no_cluster("--simulate", "mixed", "run", "true")
