"""Long-running callers: no leaks, late drivers, hung drivers."""

import shutil

import pytest

from tests.support import captures, nvml

POLL = """
import ctypes, gc, json, os, sys, threading, gpuyard

def held():
    gc.collect()
    with open("/proc/self/statm") as statm:
        resident_kib = int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE") // 1024
    descriptors = len(os.listdir("/proc/self/fd"))
    return descriptors, threading.active_count(), len(gc.get_objects()), resident_kib

def poll(times):
    for _ in range(times):
        states = [vendor.state for vendor in gpuyard.detect().vendors[:2]]
    return states

times = int(sys.argv[1])
poll(times // 10 + 2)
before = held()
states = poll(times)
growth = [now - then for now, then in zip(held(), before)]
library = ctypes.CDLL("libnvidia-ml.so.1")
counters = "standin_open_sessions", "standin_open_samples"
left = [ctypes.c_int.in_dll(library, name).value for name in counters]
print(json.dumps([states, growth, left]))
"""


def assert_flat(cli, times, expected_states):
    # On a busy machine threads overlap as they end, and glibc then opens an arena for each.
    cli.env["MALLOC_ARENA_MAX"] = "1"
    states, (descriptors, threads, objects, resident_kib), left_open = cli.python(POLL, times)
    assert states == expected_states
    assert (descriptors, threads, left_open) == (0, 0, [0, 0])
    assert objects < 50
    assert resident_kib < 1024


def test_polls_of_an_amd_card_beside_a_driver_that_fails_leak_nothing(driver, sysfs, data):
    sysfs.unpack(data / "amd/kfd/vega10-old-kernel.tar.gz")
    shutil.rmtree(sysfs.root / "sys/class/kfd/kfd/topology/nodes/2")
    assert_flat(driver([], init=nvml.VERSION_MISMATCH), 2000, ["broken", "found"])


@pytest.mark.parametrize(
    ("system", "state"), [({}, "found"), ({"count": nvml.UNKNOWN}, "broken")], ids=["ok", "error"]
)
def test_every_nvml_start_is_matched_by_a_shutdown(driver, system, state):
    cli = driver([nvml.card(0), nvml.card(1, celsius=nvml.GPU_IS_LOST)], **system)
    assert_flat(cli, 1000, [state, "absent"])


def test_gpm_samples_are_freed_also_when_sampling_fails(driver, data):
    card, _ = captures.h100_with_mig(data)
    assert_flat(driver([card | {"gpm": 1, "gpm2": 50, "gpm9": "!15"}]), 5, ["found", "absent"])


def test_a_driver_installed_later_is_picked_up(driver, nvml_library, tmp_path):
    cli = driver([nvml.card(0)])
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libnvidia-ml.so.1").write_text("half installed")
    cli.env["LD_LIBRARY_PATH"] = str(tmp_path / "lib")
    script = """
import json, os, shutil, sys, gpuyard
def look():
    return gpuyard.detect().vendors[0].state
states = [look()]
shutil.copy(sys.argv[1], "lib")
os.rename("nvml.txt", "later.txt")  # The library is there, and its kernel module not yet.
states.append(look())
os.rename("later.txt", "nvml.txt")
print(json.dumps([*states, look()]))
"""
    states = cli.python(script, nvml_library(3) / "libnvidia-ml.so.1")
    assert states == ["broken", "absent", "found"]


def test_a_hung_call_is_broken_piles_nothing_up_and_recovers(driver, sysfs, tmp_path):
    sysfs.amd_card(1, 110000, 1 << 34)
    cli = driver([nvml.card(0, celsius="!hang")])
    cli.env["GPUYARD_DRIVER_TIMEOUT_SECONDS"] = "2"
    (tmp_path / "nvml.txt.hang").touch()
    found = cli.json("devices")
    assert [vendor["state"] for vendor in found["vendors"][:2]] == ["broken", "found"]
    assert "nvmlDeviceGetTemperature timed out after 2 s" in found["vendors"][0]["reason"]

    script = """
import json, os, threading, time, gpuyard
os.rename("nvml.txt.hang", "later")
gpuyard.detect()  # The first look is taken by another process.
os.rename("later", "nvml.txt.hang")
states = {gpuyard.detect().vendors[0].state for _ in range(50)}
threads = threading.active_count()
os.remove("nvml.txt.hang")
while threading.active_count() > 1:
    time.sleep(0.01)
print(json.dumps([list(states), threads, gpuyard.detect().vendors[0].state]))
"""
    assert cli.python(script) == [["broken"], 2, "found"]
