"""Workloads that take their devices whoever holds them."""

import pytest

import gpuyard
from gpuyard import Gpus
from tests.support import nvml
from tests.support.cli import UNTIL_FILE

TWO = Gpus(count=2, devices=[0, 1], overbook=True)


def test_it_passes_holders_and_waiters_and_then_holds_others_back(yard, tmp_path):
    def isolation(name):
        return [(grant.device_label, grant.isolation) for grant in yard.get(name).grants]

    owner = yard.reserve(Gpus(devices=[0]), name="owner")
    sharer = yard.reserve(Gpus(devices=[1], memory="100%"))
    waiter = yard.run(["true"], gpus=Gpus(devices=[1]), priority=9)
    job = yard.run([*UNTIL_FILE, "done"], gpus=TWO, name="guest", no_wait=True)
    with yard.reserve(TWO, no_wait=True):
        pass
    assert job.wait_until_running(30)
    assert isolation("guest") == [("0", "none"), ("1", "none")]
    assert isolation("owner") == [("0", "none")]
    assert yard.get("owner").grants[0].isolation_note == "guest overbooks this device"

    sharer.release()
    with pytest.raises(gpuyard.NoRoom, match="in use by guest"):
        yard.reserve(Gpus(devices=[1], memory="1Gi"), no_wait=True)
    assert waiter.status().state == "queued"
    (tmp_path / "done").touch()
    assert (job.wait(30), waiter.wait(30)) == (0, 0)
    assert isolation("owner") == [("0", "exclusive")]
    owner.release()


def test_it_takes_a_faulty_card_that_it_names(driver):
    code = """import gpuyard
lease = gpuyard.Yard().reserve(gpuyard.Gpus(devices=[0], overbook=True), no_wait=True)
print(lease.grants[0].device_label)"""
    assert driver([nvml.card(0, ecc=2), nvml.card(1)]).python(code) == 0


@pytest.mark.parametrize(
    "fields", [{}, {"devices": [0], "memory": "1Gi"}, {"count": "all", "isolation": "hardware"}]
)
def test_it_names_its_devices_and_asks_for_no_promise(fields):
    with pytest.raises(gpuyard.InvalidInput, match=r"^overbook: "):
        Gpus(overbook=True, **fields)
