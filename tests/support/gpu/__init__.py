"""Building the stand-in CUDA and HIP drivers and their clients, and looking into their devices."""

import re
import struct
import subprocess
from importlib.metadata import files
from pathlib import Path

from tests.support.compiler import ZIG

HERE = Path(__file__).parent
CONTEXT_MIB = 64


def include_flag(package, header):
    return f"-I{next(each.locate() for each in files(package) if each.name == header).parent}"


def _calls(api):
    return " ".join((HERE.parents[2] / f"native/limiter/{api}/calls.def").read_text().split())


def cuda_hooks():
    """Each symbol, its name, version and flag for cuGetProcAddress, and its parameters."""
    rest = r"\w+, \((.*?)\)"
    plain = re.findall(rf" HOOK\((cu\w+), (\w+), (\d+), {rest}", _calls("cuda"))
    hooks = [(symbol, name, int(since), 1, taken) for symbol, name, since, taken in plain]
    for name, *since, taken in re.findall(
        rf"ON_STREAM\((cu\w+), (\d+), (\d+), {rest}", _calls("cuda")
    ):
        hooks += (
            (name, name, int(since[0]), 1, taken),
            (f"{name}_ptsz", name, int(since[1]), 2, taken),
        )
    return hooks


def hip_symbols():
    return {
        kind: re.findall(rf"{kind}\((?:\w+, )??(hip\w+)", _calls("hip"))
        for kind in ("HOOK", "QUERY")
    }


def build(folder, compiler=ZIG, apis=("cuda", "hip")):
    """Makes libcuda.so.1, libamdhip64.so.7, cuda-client, hip-client, job and virtual-job."""
    flags = "-O2", "-D_GNU_SOURCE", "-Werror=incompatible-pointer-types", "-Wno-unused-value"
    flags += include_flag("nvidia-cuda-runtime", "cuda.h"), "-Wno-deprecated-declarations"

    def compile_c(output, source, *more):
        command = [*compiler, *flags, "-o", output, HERE / source, *more, "-ldl", "-lpthread"]
        subprocess.run(command, cwd=folder, check=True)

    (folder / "hip.map").write_text("hip_4.2 { global: hip*; local: *; };")
    for api, library, linking in (
        ("cuda", "libcuda.so.1", "-Wl,-Bsymbolic"),
        ("hip", "libamdhip64.so.7", "-Wl,--version-script=hip.map"),
    ):
        if api not in apis:
            continue
        compile_c(
            library, f"{api}_standin.c", "-shared", "-fPIC", f"-Wl,-soname,{library}", linking
        )
        found = f"./{library}", "-Wl,-rpath,$ORIGIN"
        compile_c(f"{api}-client", "client.c", f"-D{api.upper()}_CLIENT", *found)
        if api == "cuda":
            compile_c("job", "job.c", *found)
            compile_c("virtual-job", "job.c", HERE / "virtual_clock.c", "-rdynamic", *found)
    return folder


class Device:
    """The file that struct hardware of device.h lives in."""

    def __init__(self, folder, device_id):
        self.path = Path(folder, device_id)

    def _read(self):
        return struct.unpack_from("qq", self.path.read_bytes())

    @property
    def used_mib(self):
        return self._read()[0] >> 20

    @property
    def peak_mib(self):
        return self._read()[1] >> 20
