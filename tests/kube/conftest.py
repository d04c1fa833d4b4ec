import os

import pytest

from tests.support.kube import MARKS


def pytest_itemcollected(item):
    for mark in MARKS:
        item.add_marker(mark)


@pytest.fixture
def kube(installed):
    """With a namespace of its own, and idle cards."""
    if installed.is_changed:
        installed.install()
    installed.enter(name := f"test-{os.urandom(4).hex()}")
    yield installed
    # Shown if the test has failed.
    for each in installed.get(installed.path("events"))["items"]:
        print(each["involvedObject"]["name"], each["reason"], each.get("message"))
    installed.clear()
    installed.http.delete(f"/api/v1/namespaces/{name}")


@pytest.fixture
def cli(kube, bare_cli, tmp_path, monkeypatch):
    """With a kubeconfig whose context has that namespace."""
    for name, value in kube.kubeconfig(tmp_path / "kubeconfig", kube.namespace).items():
        bare_cli.env[name] = value
        monkeypatch.setenv(name, value)
    bare_cli.env["GPUYARD_GRACE_SECONDS"] = "1"
    return bare_cli
