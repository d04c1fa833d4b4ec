"""What a workload used, which `get` shows after its end."""

import pytest

from gpuyard.model.requests import Grant
from gpuyard.model.units import GIB
from gpuyard.model.usage import GrantUsage, advice_for
from tests.support import nvml
from tests.support.cli import eventually


def usage_of(cli, name):
    return eventually(lambda: cli.json("get", name)["usage"])[0]


def test_a_whole_cards_peak_and_mean_utilisation_outlast_the_job(driver, visible):
    cli = driver([nvml.card(0)])
    cli.env["GPUYARD_SHARE_CHECK_SECONDS"] = "0.1"
    cli.hold("job")
    pid = visible(cli.json("get", "job")["pid"])
    usage_of(cli, "job")
    driver([nvml.card(0, used_mib=9216, utilization=80, compute=nvml.processes((pid, 9216)))])
    eventually(lambda: usage_of(cli, "job")["peak_memory_bytes"] == 9 * GIB)
    driver([nvml.card(0)])
    cli.finish("job")
    usage = usage_of(cli, "job")
    assert usage["peak_memory_bytes"] == 9 * GIB
    assert 0 < usage["mean_utilization_percent"] < 80
    assert "peak 9 GiB; mean utilisation" in cli("get", "job").stdout


def test_on_a_shared_card_each_has_its_own_utilisation(driver, visible, tmp_path):
    cli = driver([nvml.card(0, compute=nvml.NOT_SUPPORTED)])
    cli.env["GPUYARD_SHARE_CHECK_SECONDS"] = "0.1"
    for name in "ab":
        cli.hold(name, "--gpu-memory", "8Gi", "--isolation", "none")
    a, b = (visible(cli.json("get", name)["pid"]) for name in "ab")
    listed = nvml.processes((a, 1024), (b, 2048))
    driver([nvml.card(0, used_mib=3072, utilization=70, compute=listed, busy=(1, a, 70))])
    for name, expected in (("a", (GIB, 70)), ("b", (2 * GIB, 0))):
        eventually(lambda name=name: usage_of(cli, name)["peak_memory_bytes"])
        # While it runs, since a look between its end and its record would add a 0.
        usage = usage_of(cli, name)
        assert (usage["peak_memory_bytes"], usage["mean_utilization_percent"]) == expected


def test_a_refused_job_is_told_what_to_ask_for(rig):
    words = rig.client("take plain 3000 take plain 5950")
    rig.cli("run", "--name", "w", "--device", "nvidia:0", "--gpu-memory", "4Gi", *words)
    status = rig.cli.json("get", "w")
    assert status["advice"] == "refused 8.8 GiB at its 4 GiB share; try --gpu-memory 10Gi"
    (usage,) = status["usage"]
    assert usage["refusals"] == 1
    assert 3000 << 20 < usage["peak_memory_bytes"] < 4 * GIB
    assert status["advice"] in rig.cli("get", "w").stdout


@pytest.mark.parametrize(
    ("share_gib", "facts", "succeeded", "advice"),
    [
        (
            4,
            {"wanted_bytes": 75 * GIB},
            False,
            "refused 75 GiB at its 4 GiB share; try a whole device",
        ),
        (4, {"wanted_bytes": 90 * GIB}, False, "the whole device has only 80 GiB"),
        (8, {"wanted_bytes": 6 * GIB}, True, ""),
        (80, {"peak_memory_bytes": 3 * GIB}, True, "3 GiB of its 80 GiB; --gpu-memory 4Gi would"),
        (80, {"peak_memory_bytes": 3 * GIB}, False, ""),
        (80, {"peak_memory_bytes": 3 * GIB, "samples": 2}, True, ""),
        (80, {"peak_memory_bytes": 50 * GIB}, True, ""),
        (80, {"peak_memory_bytes": 0}, True, ""),
    ],
)
def test_advice_is_given_only_where_the_figures_bear_it_out(share_gib, facts, succeeded, advice):
    where = {"container": "main", "device_id": "a"}
    grant = Grant(
        **where,
        memory_bytes=share_gib * GIB,
        compute_percent=None,
        isolation="library",
        whole=False,
        card_id="a",
        device_label="0",
    )
    usage = GrantUsage(**where, **{"samples": 100, "device_bytes": 80 * GIB} | facts)
    given = advice_for([grant], [usage], succeeded=succeeded)
    assert advice in given
    assert bool(given) == bool(advice)
