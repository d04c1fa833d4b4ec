"""The self-test's use of the driver, against NVIDIA's own header, library and assembler."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpuyard.selftest.jobs import driver_job, libcuda
from tests.support.compiler import ZIG
from tests.support.engines import LAB_TOOLS
from tests.support.gpu import include_flag


def compiles(tmp_path, statements):
    (tmp_path / "check.c").write_text(
        "\n".join(["#include <cuda.h>", "#include <stddef.h>", *statements])
    )
    header = include_flag("nvidia-cuda-runtime", "cuda.h")
    result = subprocess.run(
        [*ZIG, header, "-O1", "-c", "check.c"], cwd=tmp_path, capture_output=True
    )
    return result.stderr.decode() if result.returncode else True


def test_every_signature_constant_and_layout_is_that_of_cuda_h(tmp_path):
    claims = [
        f"__builtin_types_compatible_p(__typeof__({symbol}), CUresult({taken or 'void'}))"
        for symbol, taken in libcuda.SIGNATURES.items()
    ]
    # A name that the header turns into another is an older version's symbol.
    claims += [f'sizeof(TEXT({symbol})) == sizeof("{symbol}")' for symbol in libcuda.SIGNATURES]
    claims += [f"sizeof({name}) == {ctypes.sizeof(kind)}" for name, kind in libcuda.SCALARS.items()]
    claims += [
        f"{name} == {value}"
        for name, value in vars(libcuda).items()
        if name.startswith(("CU_", "CUDA_"))
    ]
    for struct in (libcuda.CUmemAllocationProp, libcuda.CUcheckpointLockArgs):
        claims.append(f"sizeof({struct.__name__}) == {ctypes.sizeof(struct)}")
        for field, _ in struct._fields_:
            claims.append(
                f"offsetof({struct.__name__}, {field}) == {getattr(struct, field).offset}"
            )
    for action in ("Checkpoint", "Restore", "Unlock"):
        claims.append(f"sizeof(CUcheckpoint{action}Args) == sizeof(CUcheckpointLockArgs)")
    macros = "#define QUOTED(name) #name", "#define TEXT(name) QUOTED(name)"
    assert compiles(tmp_path, [*macros, *(f"_Static_assert({each});" for each in claims)]) is True
    assert compiles(tmp_path, [*macros, f"_Static_assert(!({claims[0]}));"]) is not True


@pytest.mark.skipif(not shutil.which("ptxas"), reason="the CUDA toolkit's ptxas is not on the PATH")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_kernels_assemble(architecture):
    command = "ptxas", "--warning-as-error", f"--gpu-name={architecture}", driver_job.KERNELS
    subprocess.run([*command, "--output-file=kernels.cubin"], check=True)
    assert all(name in Path("kernels.cubin").read_bytes() for name in (b".text.meet", b".text.add"))


@pytest.mark.e2e
def test_the_real_libcuda_has_every_symbol_and_can_be_reached_past_the_limiter(cli):
    folder = Path(LAB_TOOLS, "drivers/cuda-compat")
    if not folder.exists():
        is_expected = os.environ.get("GPUYARD_TEST_LAB") and os.uname().machine == "x86_64"
        (pytest.fail if is_expected else pytest.skip)("`make e2e` installs it, on x86-64")
    code = """
from gpuyard.selftest.jobs import libcuda as cu
assert all(map(cu.unhooked_address_of, cu.SIGNATURES))
print(cu.address_of("cuLaunchKernel") != cu.unhooked_address_of("cuLaunchKernel"))
print(cu.CudaError("call", cu.function("cuMemFree_v2", hooked=False)(0)))
"""
    words = "-e", f"LD_LIBRARY_PATH={folder}", "--", sys.executable, "-c", code
    for flags, is_hooked in (((), False), (("--gpu-memory", "1Gi"), True)):
        lines = cli("run", *flags, *words).stdout.splitlines()
        assert lines == [str(is_hooked), "call gave 3 (CUDA_ERROR_NOT_INITIALIZED)"]
