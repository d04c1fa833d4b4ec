"""One budget, however a program allocates and however it finds the driver."""

import os
import random
import signal
import subprocess
import sys
import time
import zlib
from unittest import mock

import pytest

import gpuyard
from tests.support import nvml
from tests.support.cli import eventually, is_running
from tests.support.gpu import CONTEXT_MIB

KINDS = "plain managed pitched async pool array array3d mipmap vmm mapped graph".split()  # noqa: SIM905
# What 256 MiB blocks come to in 1 GiB: how many and the status, then free, total and the device's.
FULL = ["3 2", "192 960 1024"]
EMPTY = "960 960 1024"
both_apis = pytest.mark.parametrize("api", ["cuda", "hip"])


@both_apis
def test_every_kind_of_allocation_is_refused_past_the_limit_and_given_back(rig, api):
    lines = rig.lines(" ".join(f"fill {kind} 256 info free info" for kind in KINDS), api=api)
    found = {kind: lines[4 * at : 4 * at + 4] for at, kind in enumerate(KINDS)}
    assert found == {kind: [*FULL, "freed", EMPTY] for kind in KINDS}
    assert rig.device(api).peak_mib <= 1024


@both_apis
def test_the_kinds_draw_on_one_budget(rig, api):
    takes = "take async 256 take vmm 256 take graph 256 take pool 160 take array 128 take plain 128"
    assert rig.lines(takes, api=api) == ["1 0"] * 4 + ["0 2"] * 2


@pytest.mark.parametrize(
    ("api", "route"),
    [(api, route) for api in ("cuda", "hip") for route in ("linked", "dlsym", "default", "address")]
    + [("cuda", "address-1"), ("cuda", "per-thread")],
)
def test_every_way_of_finding_the_driver(rig, api, route):
    lines = rig.lines("fill plain 256 info free fill async 256 info", api=api, route=route)
    assert lines == [*FULL, "freed", *FULL]


def test_a_pointer_that_is_not_ours_and_a_bad_request_get_the_drivers_answer(rig):
    rig.python("""
assert cu.cuMemFree(12345)[0] == cu.CUresult.CUDA_ERROR_INVALID_VALUE
assert cu.cuMemAlloc(0)[0] == cu.CUresult.CUDA_ERROR_INVALID_VALUE
assert cu.cuMemAllocManaged(MIB, 77)[0] == cu.CUresult.CUDA_ERROR_INVALID_VALUE
assert cu.cuDevicePrimaryCtxRetain(5)[0] == cu.CUresult.CUDA_ERROR_INVALID_DEVICE
assert refused(cu.cuMemAlloc, 2**64 - 1) and refused(cu.cuMemAllocAsync, 2**64 - 1, 0)
assert refused(cu.cuMemAllocPitch, 2**40, 2**40, 4)
address = call(cu.cuMemAlloc, 100 * MIB)
call(cu.cuMemFree, address)
assert cu.cuMemFree(address)[0] == cu.CUresult.CUDA_ERROR_INVALID_VALUE
assert free_mib() == 960
call(cu.cuCtxSetCurrent, 0)
assert cu.cuMemAlloc(MIB)[0] == cu.CUresult.CUDA_ERROR_INVALID_CONTEXT
""")


def test_a_pitch_wider_than_expected_is_charged_or_taken_back(rig):
    rig.python("""
call(cu.cuMemAllocPitch, 100, 300 << 9, 16)
assert free_mib() == 660
assert refused(cu.cuMemAllocPitch, 100, 700 << 9, 16) and free_mib() == 660
""")
    assert rig.device().used_mib == 300 + CONTEXT_MIB


def test_vmm_memory_is_charged_to_the_device_in_the_request(rig):
    code = """
import threading
def without_context():
    made.append(call(cu.cuMemCreate, 512 * MIB, physical(1), 0))
    made.append(call(cu.cuMemCreate, 4096 * MIB, physical("host"), 0))
    made.append(refused(cu.cuMemCreate, 514 * MIB, physical(1), 0))
made = []
(thread := threading.Thread(target=without_context)).start()
thread.join()
assert made[2] is True and free_mib() == 960
use(1)
assert free_mib() == 448
for handle in made[:2]:
    call(cu.cuMemRelease, handle)
assert free_mib() == 960
"""
    rig.python(code, "--vendor", "nvidia", "--gpus", "2", "--gpu-memory", "1Gi")


def test_vmm_memory_is_charged_until_its_last_mapping_and_reference_are_gone(rig):
    rig.python("""
base = 1 << 50
for at in range(3):
    handle = call(cu.cuMemCreate, 128 * MIB, physical(0 if at != 1 else "host"), 0)
    call(cu.cuMemMap, base + at * 128 * MIB, 128 * MIB, 0, handle, 0)
    call(cu.cuMemRelease, handle)
kept = call(cu.cuMemRetainAllocationHandle, base + 5)
assert cu.cuMemUnmap(base, 384 * MIB - 1)[0] and free_mib() == 704
call(cu.cuMemUnmap, base, 384 * MIB)
assert free_mib() == 832
call(cu.cuMemRelease, kept)
assert free_mib() == 960
""")


# `call_beside` runs `other` in a thread when the driver has done its work, but not yet returned.
BESIDE = """
import ctypes, threading
def call_beside(other, *arguments):
    thread = threading.Thread(target=other)
    act = ctypes.CFUNCTYPE(None)(lambda: thread.start() or thread.join(0.5))
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "standin_meanwhile")
    hook.value = ctypes.cast(act, ctypes.c_void_p).value
    call(*arguments)
    thread.join()
"""


def test_an_address_that_another_thread_maps_again_during_an_unmap_stays_charged(rig):
    rig.python(f"""{BESIDE}
def map_new(mib=256):
    handle = call(cu.cuMemCreate, mib * MIB, physical(0), 0)
    call(cu.cuMemMap, 1 << 50, mib * MIB, 0, handle, 0)
    call(cu.cuMemRelease, handle)
map_new(128)
call_beside(map_new, cu.cuMemUnmap, 1 << 50, 128 * MIB)
assert free_mib() == 704
call(cu.cuMemUnmap, 1 << 50, 256 * MIB)
assert free_mib() == 960
""")


def test_a_context_that_gets_the_address_of_one_being_destroyed_stays_charged(rig):
    rig.python(f"""{BESIDE}
made = []
def make():
    made.append(call(cu.cuCtxCreate, None, 0, 0))
    call(cu.cuMemAlloc, 256 * MIB)
make()
call_beside(make, cu.cuCtxDestroy, made[0])
use(0)
assert int(made[0]) == int(made[1]) and free_mib() == 640
""")


def test_what_a_pool_keeps_is_charged_used_again_and_given_up_when_needed(rig):
    rig.python("""
pool = call(cu.cuDeviceGetDefaultMemPool, 0)
threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
call(cu.cuMemPoolSetAttribute, pool, threshold, cu.cuuint64_t(2**64 - 1))
for _ in range(3):
    call(cu.cuMemFreeAsync, call(cu.cuMemAllocAsync, 800 * MIB, 0), 0)
call(cu.cuStreamSynchronize, 0)
assert free_mib() == 160
plain = call(cu.cuMemAlloc, 940 * MIB)
# It fits, but the 32 MiB by which the pool grows do not.
assert refused(cu.cuMemAllocAsync, 4 * MIB, 0) and free_mib() == 20
""")
    assert rig.device().used_mib == 940 + CONTEXT_MIB


def test_memory_that_a_stream_has_yet_to_free_serves_a_larger_request(rig):
    rig.python("""
call(cu.cuMemFreeAsync, call(cu.cuMemAllocAsync, 600 * MIB, 0), 0)
call(cu.cuMemFreeAsync, call(cu.cuMemAllocAsync, 700 * MIB, 0), 0)
properties = cu.CUmemPoolProps()
properties.location = physical(0).location
call(cu.cuMemAllocFromPoolAsync, 900 * MIB, call(cu.cuMemPoolCreate, properties), 0)
""")
    assert rig.device().peak_mib <= 1024


def test_a_process_that_runs_out_of_descriptors_keeps_its_limits(rig):
    rig.python("""
import resource, time
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
time.sleep(0.2)
call(cu.cuMemAlloc, 900 * MIB)
assert refused(cu.cuMemAlloc, 100 * MIB) and free_mib() == 60
""")


def test_pools_of_the_host_are_free_and_a_destroyed_pool_lasts_as_its_memory_does(rig):
    rig.python("""
def pool_on(device):
    properties = cu.CUmemPoolProps()
    properties.location = physical(device).location
    return call(cu.cuMemPoolCreate, properties)
call(cu.cuMemAllocFromPoolAsync, 4096 * MIB, pool_on("host"), 0)
for get in (cu.cuMemGetDefaultMemPool, cu.cuMemGetMemPool):
    of_host = call(get, physical("host").location, physical("host").type)
    call(cu.cuMemAllocFromPoolAsync, 4096 * MIB, of_host, 0)
    own = call(get, physical(0).location, physical(0).type)
    assert refused(cu.cuMemAllocFromPoolAsync, 4096 * MIB, own, 0)
address = call(cu.cuMemAllocFromPoolAsync, 256 * MIB, pool := pool_on(0), 0)
call(cu.cuMemPoolDestroy, pool)
assert free_mib() == 704
call(cu.cuMemFree, address)
assert free_mib() == 960
""")


def test_a_graph_is_charged_for_its_peak_when_it_runs_and_only_once(rig):
    rig.python("""
stream = call(cu.cuStreamCreate, 0)
def captured(mib):
    call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode(0))
    for _ in range(4):
        call(cu.cuMemFreeAsync, call(cu.cuMemAllocAsync, mib * MIB, stream), stream)
    return call(cu.cuStreamEndCapture, stream)
first, second = (call(cu.cuGraphInstantiate, captured(600), 0) for _ in range(2))
assert free_mib() == 960
for executable in (first, first, second, first):
    call(cu.cuGraphLaunch, executable, stream)
    assert free_mib() == 360
outer = call(cu.cuGraphCreate, 0)
call(cu.cuGraphAddChildGraphNode, outer, None, 0, captured(1000))
large = call(cu.cuGraphInstantiate, outer, 0)
assert refused(cu.cuGraphUpload, large, stream) and refused(cu.cuGraphLaunch, large, stream)
call(cu.cuMemAlloc, 900 * MIB)
assert refused(cu.cuGraphLaunch, first, stream)
""")
    assert rig.device().peak_mib <= 1024


def test_a_context_is_charged_and_takes_its_allocations_with_it(rig):
    rig.python("""
use(0)
call(cu.cuDevicePrimaryCtxRelease, 0)
call(cu.cuMemAlloc, 100 * MIB)
assert free_mib() == 860
other = call(cu.cuCtxCreate, None, 0, 0)
call(cu.cuMemAlloc, 750 * MIB)
assert free_mib() == 46 and refused(cu.cuCtxCreate, None, 0, 0)
call(cu.cuCtxDetach, call(cu.cuCtxAttach, 0))
assert free_mib() == 46
call(cu.cuCtxDetach, other)
call(cu.cuCtxDestroy, call(cu.cuCtxCreate, None, 0, 0))
use(0)
assert free_mib() == 860
for _ in range(2):
    call(cu.cuDevicePrimaryCtxRelease, 0)
use(0)
assert free_mib() == 960
""")
    assert rig.lines("fill plain 256 reset info") == ["3 2", "0", EMPTY]


def test_a_share_too_small_for_a_context_says_so(rig):
    result = rig.run("device 0", memory="32Mi")
    assert (result.stdout, "no room for this process's CUDA context" in result.stderr) == (
        "2\n",
        True,
    )
    rig.cli.env["GPUYARD_CONTEXT_MEMORY"] = "8Mi"
    assert rig.lines("info", memory="32Mi") == ["24 24 32"]


@pytest.mark.parametrize(
    ("api", "selector"), [("cuda", "CUDA_VISIBLE_DEVICES"), ("hip", "HIP_VISIBLE_DEVICES")]
)
def test_limits_follow_the_device_and_not_its_number(rig, api, selector):
    """The workload turns its devices round. They differ in size, or else in what is taken."""
    rig.name_the_host()
    devices = {"cuda": "nvidia:0,nvidia:2", "hip": "amd:0,amd:1"}[api]
    flags = "--gpus", "2", "--device", devices, "--gpu-memory", "10%"
    words = rig.client("device 0 take plain 512 device 1 info pause", api)
    first = rig.cli.start("run", "--name", "w", *flags, "--", *words)
    *_, second_device, _ = (first.stdout.readline().strip() for _ in range(5))
    script = f'{selector}="${{{selector}#*,}},${{{selector}%,*}}" exec "$@"'
    turned = rig.cli("exec", "w", "--", "sh", "-c", script, "sh", *rig.client("info", api)).stdout
    free_mib, total_mib, _ = map(int, second_device.split())
    assert turned.split()[:2] == [str(free_mib - CONTEXT_MIB), str(total_mib - CONTEXT_MIB)]


def test_amd_cards_without_a_uuid_are_told_apart_by_their_place(rig, sysfs):
    for node in (1, 2):
        sysfs.amd_card(node, 110000, node << 34)
    del rig.cli.env["GPUYARD_SIMULATE"]
    rig.cli.env["GPUYARD_SYSROOT"] = str(sysfs.root)
    script = 'HIP_VISIBLE_DEVICES=1 "$@"; "$@"'
    flags = "--gpus", "2", "--gpu-memory", "25%", "--", "sh", "-c", script, "sh"
    lines = rig.cli("run", *flags, *rig.client("info", "hip")).stdout.splitlines()
    assert lines == ["8128 8128 8192", "4032 4032 4096"]
    code = f"""
import ctypes, os
total = (ctypes.c_size_t * 1)()
os.environ |= {{"ADDED": "moves the environment", "HIP_VISIBLE_DEVICES": "1"}}
ctypes.CDLL("{rig.standins}/libamdhip64.so.7").hipDeviceTotalMem(total, 0)
print(total[0] >> 20)
"""
    assert rig.cli("run", *flags[:5], sys.executable, "-c", code).stdout == "8192\n"


def test_a_device_that_was_not_granted_gives_no_memory(rig):
    other = rig.cli.json("devices")["devices"][1]["id"]
    words = "env", f"CUDA_VISIBLE_DEVICES={other}", *rig.client("device 0")
    result = rig.cli("run", *rig.flags(), "--", *words)
    assert (result.stdout, "was not granted the device" in result.stderr) == ("2\n", True)


def test_hips_own_calls(rig):
    code = """
from ctypes import *
hip, MIB, address, pitch = CDLL("libamdhip64.so.7"), 1 << 20, c_uint64(), c_size_t()
class Extent(Structure):
    _fields_ = [(name, c_size_t) for name in "whd"]
rgba, pitched, box = (c_int * 5)(8, 8, 8, 8), (c_size_t * 4)(), Extent(512, 512, 600)
def free_mib():
    hip.hipMemGetInfo(byref(pitch), byref(c_size_t()))
    return pitch.value // MIB
for allocate, free in (
    (lambda: hip.hipExtMallocWithFlags(byref(address), c_size_t(600 * MIB), 0), hip.hipFree),
    (lambda: hip.hipMallocPitch(byref(address), byref(pitch), 1024, 600 << 10), hip.hipFree),
    (lambda: hip.hipMallocArray(byref(address), rgba, 1024, 600 << 8, 0), hip.hipFreeArray),
    (lambda: hip.hipMalloc3DArray(byref(address), rgba, box, 0), hip.hipFreeArray),
):
    assert (allocate(), free_mib(), allocate(), hip.hipGetLastError()) == (0, 360, 2, 2)
    assert (free(address), free_mib()) == (0, 960)
assert [hip.hipMalloc3D(pitched, Extent(1024, 1024, 600)) for _ in range(2)] == [0, 2]
assert hip.hipMallocAsync(byref(address), c_size_t(100 * MIB), None) == 0
assert (hip.hipDeviceReset(), free_mib()) == (0, 960)
stream, graph, executable = c_void_p(), c_void_p(), c_void_p()
hip.hipStreamCreateWithFlags(byref(stream), 0), hip.hipStreamBeginCapture(stream, 0)
for _ in range(4):
    hip.hipMallocAsync(byref(address), c_size_t(600 * MIB), stream)
    hip.hipFreeAsync(address, stream)
hip.hipStreamEndCapture(stream, byref(graph))
hip.hipGraphInstantiateWithFlags(byref(executable), graph, 0)
assert (hip.hipGraphLaunch(executable, stream), free_mib()) == (0, 360)
properties = (c_size_t * 184)()
assert (hip.hipGetDevicePropertiesR0600(properties, 0), properties[36]) == (0, 1024 * MIB)
"""
    library = f"LD_LIBRARY_PATH={rig.standins}"
    rig.cli("run", *rig.flags("hip"), "-e", library, "--", sys.executable, "-c", code)


def test_nvml_reports_the_share_but_gpuyard_within_sees_the_card(rig, driver):
    del rig.cli.env["GPUYARD_SIMULATE"]
    driver([nvml.card(0), nvml.card(1)])
    code = """
import gpuyard, pynvml
call(cu.cuMemAlloc, 100 * MIB)
pynvml.nvmlInit()
for index, version in ((0, None), (0, pynvml.nvmlMemory_v2), (1, None)):
    memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(index), version)
    print(memory.total // MIB, memory.used // MIB, memory.free // MIB)
print(gpuyard.detect().devices[0].memory_bytes // MIB)
"""
    rig.standins = f"{rig.standins}:{rig.cli.env['LD_LIBRARY_PATH']}"
    lines = rig.python(code).stdout.splitlines()
    assert lines == ["1024 164 860", "1024 164 860", "81559 479 81080", "81559"]


@both_apis
def test_processes_share_the_budget_and_workloads_do_not(rig, api):
    first = rig.start("take plain 600 pause", api=api)
    assert first.until_pause() == ["1 0"]
    assert rig.beside("take plain 600 take plain 200", api=api) == ["0 2", "1 0"]
    assert rig.lines("take plain 600", api=api) == ["1 0"]


@both_apis
def test_fork_and_exec(rig, api):
    """A child has none of its parent's charge, and an exec gives all of it back."""
    client = " ".join(rig.client("info", api))
    lines = rig.lines(f"take plain 400 fork take plain 300 info exec {client}", api=api)
    child, parent = 324 - 2 * CONTEXT_MIB, 324 - CONTEXT_MIB
    assert [line.split()[0] for line in lines] == [
        *("1", "1", str(child), str(624 - 2 * CONTEXT_MIB)),
        *("1", str(parent), str(1024 - CONTEXT_MIB)),
    ]


def test_a_forked_child_does_not_keep_its_killed_parents_charge(rig):
    rig.cli.hold("w", *rig.flags())
    words = rig.client("take plain 900 pause fork pause")
    parent = rig.cli.start("exec", "w", "--", *words)
    parent.stdin.write("\n")
    parent.stdin.flush()
    _, parent_pid, child_pid = (parent.stdout.readline() for _ in range(3))
    os.kill(int(parent_pid), signal.SIGKILL)
    eventually(lambda: not is_running(int(parent_pid)))
    assert (rig.beside("info"), is_running(int(child_pid))) == ([EMPTY], True)


def start_many(rig, count, commands, api, memory):
    """Processes of one lease, which the test itself can signal."""
    with mock.patch.dict(os.environ, GPUYARD_CONTEXT_MEMORY=f"{CONTEXT_MIB}Mi"):
        yard = gpuyard.Yard(simulate="mixed")
    vendor = {"cuda": "nvidia", "hip": "amd"}[api]
    lease = yard.reserve(gpuyard.Gpus(devices=[f"{vendor}:0"], memory=memory))
    options = {"env": rig.cli.env | lease.env, "text": True, "stdout": subprocess.PIPE}
    started = [
        subprocess.Popen(rig.client(commands, api), stdin=subprocess.PIPE, **options)
        for _ in range(count)
    ]
    rig.cli.started += started
    return lease, started, options


@both_apis
def test_sixteen_processes_racing_for_the_last_bytes_never_pass_the_limit(rig, api):
    lease, racers, _ = start_many(
        rig,
        16,
        "info pause " + "fill plain 2 pause free pause " * 30,
        api,
        "1300Mi",
    )

    def step():
        for racer in racers:
            racer.stdin.write("\n")
            racer.stdin.flush()
        return [(racer.stdout.readline(), racer.stdout.readline())[0] for racer in racers]

    with lease:
        for racer in racers:
            racer.stdout.readline(), racer.stdout.readline()
        for _ in range(30):
            assert sum(int(line.split()[0]) for line in step()) == 138
            step()
    assert rig.device(api).peak_mib == 276 + 16 * CONTEXT_MIB


@both_apis
def test_processes_killed_or_stopped_in_the_middle_of_a_charge_block_nobody(rig, api):
    lease, workers, options = start_many(rig, 8, "info pause churn 2 600", api, "1Gi")
    with lease:
        for worker in workers:
            worker.stdout.readline(), worker.stdout.readline()
        for worker in workers:
            worker.stdin.write("\n")
            worker.stdin.flush()
        time.sleep(0.3)
        assert rig.device(api).peak_mib <= 1024
        for worker in workers:
            time.sleep(random.random() / 20)
            worker.send_signal(signal.SIGSTOP)
        probe = subprocess.run(rig.client("device 0", api), timeout=30, check=True, **options)
        assert probe.stdout in ("0\n", "2\n")
        for worker in workers:
            worker.kill()
            worker.wait()
        last = subprocess.run(rig.client("fill plain 256 info", api), check=True, **options)
    assert last.stdout.splitlines() == FULL


def with_checksum(body):
    return b"%b\nend %d\n" % (body, zlib.adler32(body))


@both_apis
def test_bad_limits_never_mean_unlimited(rig, api):
    rig.cli.hold("w", *rig.flags(api))
    env = dict(x.split("=", 1) for x in rig.cli("exec", "w", "env", "-0").stdout.split("\0") if x)
    path = rig.share_folder() / "limits/limits"
    good = path.read_bytes()
    body = good.rpartition(b"\nend")[0]
    for content, problem in (
        (None, "is missing"),
        (b"", "is damaged"),
        (good[:-12], "is damaged"),
        (good.replace(b"memory=1", b"memory=9"), "is damaged"),
        (good.replace(b"\n", b"\r\n"), "is damaged"),
        (os.urandom(100_000), "is damaged"),
        (with_checksum(body.replace(b"memory=", b"memory=-")), "is damaged"),
        (with_checksum(body.replace(b"memory=", b"memory=" + b"9" * 30)), "is damaged"),
        (with_checksum(body.replace(b"limits 2", b"limits 3")), "was written by a newer gpuyard"),
    ):
        path.unlink(missing_ok=True)
        if content is not None:
            path.write_bytes(content)
        words = rig.client("device 0 take vmm 2 take vmm 2", api)
        result = subprocess.run(words, env=env, capture_output=True, text=True, check=True)
        assert result.stdout.splitlines()[1:] == ["0 2", "0 2"]
        assert (
            result.stderr
            == f"gpuyard: the limits file {path} {problem}, so no GPU memory is given\n"
        )


def test_limits_that_go_bad_under_a_running_process_and_a_damaged_usage_file(rig):
    running = rig.start("take plain 2 pause take plain 2 pause take plain 2 pause")
    assert running.until_pause() == ["1 0"]
    path = rig.share_folder() / "limits/limits"
    for expected, source, target in (("0 2", path, "away"), ("1 0", "away", path)):
        os.rename(source, target)
        time.sleep(0.2)
        assert running.resume() == [expected]
    (usage,) = rig.share_folder().glob("usage/*")
    usage.unlink()
    usage.write_text("short")
    result = rig.cli("exec", "w", "--", *rig.client("device 0"))
    assert (result.stdout, "usage file" in result.stderr) == ("2\n", True)


def test_oversubscription_is_off_needs_everyones_consent_and_ends_in_the_drivers_refusal(rig):
    flags = "--device", "0", "--gpu-memory", "60Gi"
    cli = rig.cli
    cli.env["GPUYARD_SIMULATE"] = "dgx-h100"
    cli.hold("careful", *flags)
    assert cli.granted(*flags) == []
    cli.env["GPUYARD_MEMORY_OVERSUBSCRIPTION"] = "1.6"
    assert cli.granted(*flags) == []
    cli.finish("careful")
    first = cli.start("run", *flags, "--", *rig.client("take plain 51200 pause"))
    assert first.stdout.readline() == "1 0\n"
    second = cli("run", *flags, "--", *rig.client("take plain 51200 take plain 20480"))
    assert second.stdout == "0 2\n1 0\n"
    assert "only 79.6 GiB in all" in cli("run", "--gpu-memory", "100Gi", "true", status=2).stderr
