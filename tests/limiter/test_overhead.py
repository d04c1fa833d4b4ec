"""Memory that no allocation shows: contexts, stacks, heaps and code."""

import pytest

from tests.support.gpu import CONTEXT_MIB

# The stand-in holds 32,768 threads, so each KiB of stack takes 32 MiB.
KERNELS = """
import ctypes
make = ctypes.CDLL("libcuda.so.1").standin_function
make.restype = ctypes.c_uint64
def kernel(stack_kib=0, code_mib=0, is_library_kernel=False):
    return cu.CUfunction(make(stack_kib << 10, code_mib, is_library_kernel))
def launch(function):
    return cu.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)[0]
STACK, PRINTF, HEAP = map(cu.CUlimit, range(3))
"""


@pytest.fixture
def estimating(rig):
    """With the limiter's own estimate of a context."""
    del rig.cli.env["GPUYARD_CONTEXT_MEMORY"]
    return rig


@pytest.mark.parametrize(("api", "mib"), [("cuda", CONTEXT_MIB + 160), ("hip", 256 + 160)])
def test_a_context_is_charged_with_room_for_code(estimating, api, mib):
    assert estimating.lines("info", api=api) == [f"{1024 - mib} {1024 - mib} 1024"]


@pytest.mark.parametrize("kind", ["plain", "async", "vmm"])
def test_hips_context_is_charged_whatever_comes_first(estimating, kind):
    assert estimating.lines(f"take {kind} 640 take {kind} 608", api="hip") == ["0 2", "1 0"]


def test_limits_that_a_program_sets_are_charged_refused_and_given_back(rig):
    rig.python(f"""{KERNELS}
call(cu.cuCtxSetLimit, STACK, 5 << 10)
call(cu.cuCtxSetLimit, HEAP, 108 * MIB)
call(cu.cuCtxSetLimit, PRINTF, 33 * MIB)
assert free_mib() == 700
assert refused(cu.cuCtxSetLimit, STACK, 64 << 10) and refused(cu.cuCtxSetLimit, HEAP, 2**64 - 1)
assert call(cu.cuCtxGetLimit, STACK) == 5 << 10 and free_mib() == 700
assert cu.cuCtxSetLimit(cu.CUlimit(5), 1)[0] == cu.CUresult.CUDA_ERROR_UNSUPPORTED_LIMIT
call(cu.cuCtxSetLimit, STACK, 2 << 10)
assert free_mib() == 796
call(cu.cuDevicePrimaryCtxReset, 0)
use(0)
assert free_mib() == 960
""")
    assert rig.device().peak_mib == 1024 - 700


@pytest.mark.parametrize("is_library_kernel", [False, True])
def test_a_kernel_that_needs_wider_stacks_is_charged_once_or_refused(rig, is_library_kernel):
    rig.python(f"""{KERNELS}
small, wide, wider = (kernel(kib, 0, {is_library_kernel}) for kib in (1, 7, 9))
assert [launch(each) for each in (small, wide, wide, small)] == [0] * 4 and free_mib() == 768
held = call(cu.cuMemAlloc, 768 * MIB)
assert launch(wider) == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY and launch(wide) == 0
call(cu.cuMemFree, held)
assert launch(wider) == 0 and free_mib() == 704
""")
    assert rig.device().peak_mib == 1024


def test_shares_that_fill_a_card_are_each_usable_to_the_brim(estimating):
    """Each loads code and widens its stacks, as a job with NCCL does."""
    rig = estimating
    (card, *_) = rig.cli.json("devices")["devices"]
    half_mib = card["memory_bytes"] // 4 >> 20 << 1
    code = f"""{KERNELS}
assert launch(kernel(7, 150)) == 0
call(cu.cuMemAlloc, free_mib() * MIB)
assert refused(cu.cuMemAlloc, 2 * MIB)
print(free_mib(), flush=True)
input()
"""
    for _ in range(2):
        assert rig.start_python(code, *rig.flags(memory=f"{half_mib}Mi")).line() == "0"
    assert 2 * half_mib - 32 <= rig.device().used_mib <= 2 * half_mib


@pytest.mark.parametrize("context", ["528Mi", "688Mi"])
def test_vllms_test_at_start_up_passes_in_a_small_share(rig, context):
    """It wants 92% of the total to be free, once NCCL has started. The contexts are an H100's."""
    rig.cli.env["GPUYARD_CONTEXT_MEMORY"] = context
    code = f"""{KERNELS}
import math
assert launch(kernel(7)) == 0
free, total = call(cu.cuMemGetInfo)
assert free >= math.ceil(total * 0.92) > 2800 * MIB
call(cu.cuMemAlloc, math.ceil(total * 0.92))
assert call(cu.cuMemGetInfo)[1] == total and call(cu.cuDeviceTotalMem, 0) == 4096 * MIB
"""
    rig.python(code, *rig.flags(memory="4Gi"))


def test_a_launch_in_a_full_share_does_not_wait_for_a_thread_that_has_the_pools(rig):
    """The first two kernels need more than is free, and the last more than a trim would give."""
    rig.python(f"""{KERNELS}
import threading
pool = call(cu.cuDeviceGetDefaultMemPool, 0)
call(cu.cuMemPoolSetAttribute, pool, cu.CUmemPool_attribute(4), cu.cuuint64_t(1 << 40))
call(cu.cuMemFreeAsync, call(cu.cuMemAllocAsync, 896 * MIB, 0), 0)
call(cu.cuStreamSynchronize, 0)
assert free_mib() == 64
results = []
def launch_all():
    use(0)
    results.extend(launch(kernel(stack_kib)) for stack_kib in (9, 17, 40))
def inside_the_driver():
    (thread := threading.Thread(target=launch_all)).start()
    thread.join(20)
    results.append("left")
act = ctypes.CFUNCTYPE(None)(inside_the_driver)
hook = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "standin_meanwhile")
hook.value = ctypes.cast(act, ctypes.c_void_p).value
properties = cu.CUmemPoolProps()
properties.location.type = cu.CUmemLocationType(1)
call(cu.cuMemPoolCreate, properties)
assert results == [0, 0, 2, "left"], results
assert free_mib() == 960 - 512
""")
