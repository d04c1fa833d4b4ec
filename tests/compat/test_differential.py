"""The released gpustack-runtime and ours, on one stand-in NVIDIA driver."""

import json
from pathlib import Path

import pytest

from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from tests.support import nvml

CLEAR_SCREEN = "\x1b[2J\x1b[H"
COMMANDS = ["detect"], ["detect", "--no-usage"], ["topology"]
# Its command line and its API, all in one process, since it is slow to start.
SCRIPT = """
import contextlib, importlib, io, json, os, runpy, sys
os.environ["GPUSTACK_RUNTIME_DEPLOY_NUMA_AFFINITY"] = "1"
package, commands, found = sys.argv[1], json.loads(sys.argv[2]), []
for command in commands:
    sys.argv[1:] = *command, "--format", "json"
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        runpy.run_module(package, run_name="__main__")
    found.append(text.getvalue())
api = importlib.import_module(package + ".detector")
devices, topologies = api.detect_devices(), api.get_devices_topologies()
stale = api.detect_devices(usage=False)
for each in api.supported_list() if stale else ():
    each.detect_usage(stale)
engine = importlib.import_module(package + ".deployer").DockerDeployer()
names, some = [*engine.get_runtime_envs(), "OTHER"], ["1", "3", "5", "99"]
formats = [(name, fmt) for name in names for fmt in ("plain", "cdi", "kdp")]
found.append(json.dumps({
    "maps": {
        "makers": [[name, engine.get_manufacturer(name)] for name in names],
        "all": [engine.get_runtime_visible_devices(*each) for each in formats],
        "runtime": [engine.map_runtime_visible_devices(name, some, fmt) for name, fmt in formats],
        "backend": engine.map_backend_visible_devices(names, some),
        "counts": [engine.count_requested_devices(names, each) for each in (some, ["all"])],
        "order": engine.map_visible_devices_ordering(names),
        "near": engine.map_visible_devices_affinities(names, some),
    },
    "expanded": [each.to_dict() for each in api.expand_mig_devices(devices)],
    "backends": [api.detect_backend(), api.detect_backend(False), api.available_backends()],
    "makers": [api.supported_manufacturers(), api.available_manufacturers()],
    "refreshed": [each.to_dict() for each in stale],
    "near": [api.reduce_devices_distances(x.devices_distances) for x in topologies],
}))
print(json.dumps(found))
"""
FACTS = {
    "capability": (9, 0),
    "architecture": 9,
    "cores": 16896,
    "limit_milliwatts": 700_000,
    "default_milliwatts": 700_000,
    "numa": 0,
}


def readings(index):
    return FACTS | {"milliwatts": 67_740 + 9000 * index, "utilization": 7 * index}


def cards(count, **values):
    return [
        nvml.card(at, used_mib=1234 * at, **readings(at) | {"minor": count - at - 1} | values)
        for at in range(count)
    ]


def paths(listed, path_of):
    for a, card in enumerate(listed):
        card |= {f"ancestor{b}": path_of(a, b) for b in range(len(listed))}
    return listed


@pytest.fixture
def both(driver, peer):
    """Its answers and ours: three commands, and then the API."""

    def ask(listed, instances=""):
        cli = driver(listed)
        del cli.env["GPUYARD_SYSROOT"]  # It reads this machine's NUMA nodes, so we do too.
        Path(cli.env["NVML_STANDIN"] + ".mig").write_text(instances)
        theirs = json.loads(peer("-c", SCRIPT, "gpustack_runtime", json.dumps(COMMANDS)))
        ours = cli.python(SCRIPT, "gpuyard.compat.gpustack", json.dumps(COMMANDS))
        assert all(text.startswith(CLEAR_SCREEN) for text in theirs[:-1])
        return [text.removeprefix(CLEAR_SCREEN) for text in theirs], ours

    return ask


def differences(theirs, ours, path=""):
    """By path: its value and ours."""
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        theirs, ours = dict(enumerate(theirs)), dict(enumerate(ours))
    if not (isinstance(theirs, dict) and isinstance(ours, dict)):
        return {} if repr(theirs) == repr(ours) else {path: (theirs, ours)}
    return {
        at: pair
        for key in theirs | ours
        for at, pair in differences(
            theirs.get(key, "absent"), ours.get(key, "absent"), f"{path}/{key}"
        ).items()
    }


def parsed(texts):
    return [json.loads(text) for text in texts]


def test_cards_on_pcie_and_on_a_switch(both):
    on_pcie = cards(4, capability=(8, 9), architecture=8)
    theirs, ours = map(
        parsed, both(paths(on_pcie, lambda a, b: ("PIX", "PHB", "SYS")[(a ^ b) - 1]))
    )
    assert differences(theirs, ours) == {}
    assert ours[2][0]["devices_distances"][0] == [0, 10, 30, 50]
    assert list(ours[0][3]) == list(theirs[0][3])
    assert ours[3]["maps"]["runtime"][0][:2] == [on_pcie[1]["uuid"], on_pcie[3]["uuid"]]

    links = {f"link{at}": "S00000000:05:00.0" for at in range(17)} | {"link17": "-", "links": 18}
    theirs, ours = map(parsed, both(cards(8, fabric=(3, 7, 0xAB), **links)))
    assert differences(theirs, ours) == {}
    assert (len(ours[0]), ours[2][0]["appendices"][7]["links_active_count"]) == (8, 17)


def test_mig_with_instances_without_any_and_a_plain_card(both):
    model = BUILTIN_HOSTS["h100-mig-empty"]().devices[0]
    split = [nvml.mig_card(at, model, **readings(at)) for at in range(3)]
    split[2] |= {"gpm": None}
    listed = paths([*split, cards(4)[3]], lambda a, b: "NODE")
    # A card, an instance's id, its profile's id, its start and its compute slices.
    theirs, ours = map(parsed, both(listed, "0 1 9 4 3\n0 5 14 0 2\n2 9 19 6 1\n"))
    assert differences(theirs, ours) == {}
    assert [(each["index"], each["name"]) for each in ours[3]["expanded"]] == [
        (4, "3g.40gb"),
        (5, "2g.20gb"),
        (1, listed[1]["name"]),
        (18, "1g.10gb"),
        (3, listed[3]["name"]),
    ]


def test_only_its_documented_faults_differ(both):
    """Each is listed in docs/moving.md."""
    listed = paths(cards(3), lambda a, b: "SYS")
    listed[0] |= {"links": 1, "link0": "G" + listed[1]["pci"], "ecc": 2}
    listed[1] |= {"links": 1, "link0": "G" + listed[0]["pci"], "utilization": None}
    listed[2] |= {"limit_milliwatts": 300_000}
    theirs, ours = map(parsed, both(listed))
    assert differences(theirs[0], ours[0]) == {
        "/0/memory_status": ("healthy", "unhealthy"),
        "/1/cores_utilization": (0, None),
        "/2/power": (700, 300),
    }
    assert differences(theirs[2][0], ours[2][0]) == {
        **{f"/devices_distances/{pair}": (5, 50) for pair in ("0/2", "2/0", "1/2", "2/1")},
        **{f"/appendices/2/links_{x}": (1, "absent") for x in ("count", "state", "active_count")},
    }

    listed[2] |= {"handle": nvml.GPU_IS_LOST}
    theirs, ours = both(listed)
    assert (json.loads(theirs[0]), theirs[2][:6]) == ([], "No GPU")
    assert [x["memory_status"] for x in json.loads(ours[0])] == [
        "unhealthy",
        "healthy",
        "unhealthy",
    ]


def test_names_fields_defaults_and_signatures(peer, bare_cli):
    script = Path(__file__).with_name("surface.py").read_text()
    theirs = json.loads(peer("-c", script, "gpustack_runtime"))
    ours = bare_cli.python(script, "gpuyard.compat.gpustack")
    assert len(theirs) > 130
    assert differences(theirs, {name: ours.get(name, "absent") for name in theirs}) == {}
