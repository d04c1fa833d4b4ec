"""NVIDIA's and AMD's own libraries, which load and give out their functions with no GPU."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.engines import LAB_TOOLS
from tests.support.gpu import cuda_hooks, hip_symbols

pytestmark = pytest.mark.e2e
IS_EXPECTED = os.environ.get("GPUYARD_TEST_LAB") and os.uname().machine == "x86_64"
PRELUDE = """
import ctypes, json, sys
library, asked = ctypes.CDLL(sys.argv[1]), json.loads(sys.argv[2])
maps = [line.split() for line in open("/proc/self/maps")]
def owner(address):
    spans = ((*(int(end, 16) for end in row[0].split("-")), row[-1]) for row in maps)
    return next(path for start, end, path in spans if start <= address < end).rpartition("/")[2]
def exported(symbol):
    return ctypes.cast(getattr(library, symbol), ctypes.c_void_p).value
out = ctypes.byref(ctypes.c_uint64())
"""


def bare_and_held(cli, vendor, library, code, asked):
    path = Path(LAB_TOOLS, "drivers", library)
    if not path.exists():
        (pytest.fail if IS_EXPECTED else pytest.skip)("`make e2e` installs it, on x86-64")
    cli.env["GPUYARD_SIMULATE"] = "mixed"
    words = "--", sys.executable, "-c", PRELUDE + code, path, json.dumps(asked)
    shares = (), ("--gpu-memory", "1Gi", "--gpu-compute", "30")
    return [json.loads(cli("run", "--vendor", vendor, *flags, *words).stdout) for flags in shares]


def test_libcuda_gives_our_hook_for_each_symbol_version_and_stream_kind(cli):
    code = """
def looked_up(name, version, flags):
    found = ctypes.c_void_p()
    library.cuGetProcAddress_v2(name.encode(), ctypes.byref(found), version, flags, None)
    return found.value
owners, wrong = set(), []
for symbol, name, since, flags in asked:
    if looked_up(name, since, flags) != exported(symbol):
        wrong.append(symbol)
    for version in (since, 11030, 12000, 12080, 13000):
        owners |= {owner(found) for kind in range(3) if (found := looked_up(name, version, kind))
                   if version >= 3020}
errors = [library.cuMemAlloc_v2(out, 1), library.cuMemAllocAsync(out, 1, None)]
errors += [library.cuDevicePrimaryCtxRetain(out, 0), library.cuLaunchKernel(*[None] * 11)]
print(json.dumps([sorted(owners), wrong, errors]))
"""
    asked = [hook[:4] for hook in cuda_hooks()]
    bare, held = bare_and_held(cli, "nvidia", "cuda-compat/libcuda.so.1", code, asked)
    assert bare[0][0].startswith("libcuda.so")
    assert held == [["libgpuyard-cuda.so"], [], bare[2]]


def test_hip_has_every_function_that_we_name_and_is_redirected(cli):
    code = """
owners = {owner(exported(symbol)) for symbol in asked["HOOK"]}
lacking = [symbol for symbol in asked["QUERY"] if not hasattr(library, symbol)]
errors = [library.hipMalloc(out, 1), library.hipMallocAsync(out, 1, None)]
print(json.dumps([sorted(owners), lacking, errors]))
"""
    bare, held = bare_and_held(cli, "amd", "lib/libamdhip64.so", code, hip_symbols())
    assert bare[0][0].startswith("libamdhip64.so")
    assert held == [["libgpuyard-hip.so"], [], bare[2]]


def test_libcuda_gives_our_hooks_also_to_the_loader_itself_after_a_deep_binding(cli):
    code = """
import os
libc, pointer = ctypes.CDLL("libc.so.6"), ctypes.c_void_p
libc.dlvsym.restype = pointer
def libcs_dlsym():
    return libc.dlvsym(pointer(libc._handle), b"dlsym", b"GLIBC_2.2.5")
look_up = ctypes.CFUNCTYPE(pointer, pointer, ctypes.c_char_p)(libcs_dlsym())
ctypes.CDLL("libm.so.6", os.RTLD_DEEPBIND)
found = [libcs_dlsym(), *(look_up(library._handle, symbol.encode()) for symbol in asked)]
print(json.dumps([sorted(set(map(owner, found))), library.cuMemAlloc_v2(out, 1)]))
"""
    symbols = [hook[0] for hook in cuda_hooks()]
    bare, held = bare_and_held(cli, "nvidia", "cuda-compat/libcuda.so.1", code, symbols)
    assert len(bare[0]) == 2
    assert held == [["libgpuyard-cuda.so"], bare[1]]


def test_hip_starts_rocr_with_the_mask_of_the_card_at_its_new_place(cli):
    code = """
import os
os.environ["ROCR_VISIBLE_DEVICES"] = "GPU-0123456789abcdef," + os.environ["ROCR_VISIBLE_DEVICES"]
library.hipInit(0)
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
print(json.dumps([os.environ["HSA_CU_MASK"], getenv(b"HSA_CU_MASK").decode()]))
"""
    _, (given, used) = bare_and_held(cli, "amd", "lib/libamdhip64.so", code, [])
    assert (given[:2], used) == ("0:", f"1:{given[2:]}")
