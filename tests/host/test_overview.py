"""The split of each device's memory that `top` and `metrics` show."""

from tests.support import nvml
from tests.support.cli import read_when_written

LOOK = """
import msgspec
from gpuyard.inputs.settings import load_settings
from gpuyard.backends.host.overview import overview
from gpuyard.node.context import NodeContext
print(msgspec.json.encode(overview(NodeContext(load_settings()))).decode())
"""


def gib(view):
    """Used, reserved but unused, outside, free."""
    sizes = (view["memory"][f"{x}_bytes"] for x in ("used", "unused", "outside", "free"))
    return tuple(None if size is None else size / 2**30 for size in sizes)


def test_memory_is_split_among_workloads_promises_and_outsiders(driver, sysfs, tmp_path):
    def look(used_gib, *pids_and_gib):
        listed = nvml.processes(*((pid, size * 1024) for pid, size in pids_and_gib))
        silent = nvml.card(1, 81920, memory=nvml.NOT_SUPPORTED)
        return driver([nvml.card(0, 81920, used_gib * 1024, 0, compute=listed), silent]).python(
            LOOK
        )

    cli = driver([nvml.card(0, 81920)])
    script = "echo $$ > worker; exec sleep 600"
    cli("run", "-d", "--name", "a", "--gpu-memory", "40Gi", "--", "sh", "-c", script)
    cli.hold("b", "--gpu-memory", "70Gi")
    worker, outsider = int(read_when_written(tmp_path / "worker")), 4194000
    for pid in (worker, outsider):
        sysfs.process(pid, "python", 0, open_file="/dev/nvidia0")

    seen = look(35, (worker, 30), (outsider, 5))
    assert list(map(gib, seen["devices"])) == [(30, 10, 5, 35), (0, 0, None, None)]
    assert seen["devices"][0]["outside_programs"] == [f"pid {outsider} (root, python, 5 GiB)"]
    assert [(x["name"], x["grants"][0]["memory_used_bytes"]) for x in seen["workloads"]] == [
        ("a", 30 << 30)
    ]
    assert [(x["name"], "35 GiB free" in x["message"]) for x in seen["queue"]] == [("b", True)]
    # Beyond its share, and then with a promise that an outsider has left no room for.
    assert gib(look(50, (worker, 50))["devices"][0]) == (50, 0, 0, 30)
    assert gib(look(70, (worker, 10), (outsider, 60))["devices"][0]) == (10, 10, 60, 0)
