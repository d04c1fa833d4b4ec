"""Compiles native/ into the package, with a compiler that pip installs."""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
# In the source tree, where an editable install finds it too.
OUTPUT = "src/gpuyard/_native"
HELPER_FLAGS = "-Os -s -static -nostdlib -ffreestanding -fno-stack-protector -fno-sanitize=all"
PARENT_FLAGS = "-std=gnu11 -D_GNU_SOURCE -Os -s -Wall -Wextra -Wno-missing-field-initializers"
USUAL_MACHINES = ("x86_64", "aarch64")
LIMITER_FLAGS = (
    "-std=gnu11 -D_GNU_SOURCE -shared -fPIC -fvisibility=hidden -Wall -Wextra "
    "-Wno-unused-parameter -Wno-missing-field-initializers"
)


def limiter_arguments(api: str) -> list[str]:
    """For any compiler, since the tests also build it with sanitizers."""
    folders = (ROOT / "native/limiter" / name for name in ("core", api))
    sources = (str(path) for folder in folders for path in sorted(folder.glob("*.c")))
    return [*LIMITER_FLAGS.split(), *sources, "-ldl", "-lpthread"]


def compile_all(machine: str, folder: Path) -> list[str]:
    glibc = f"{machine}-linux-gnu.2.17"
    # Every local job needs the parent, so on any other host it is built for that host's own libc.
    is_usual = machine in USUAL_MACHINES
    parents_target = glibc if is_usual and platform.libc_ver()[0] == "glibc" else "native"
    parent = [parents_target, *PARENT_FLAGS.split(), *map(str, ROOT.glob("native/parent/*.c"))]
    builds = {
        "helper": [f"{machine}-linux-none", *HELPER_FLAGS.split(), "-Wall", "native/helper.c"],
        "libgpuyard-cuda.so": [glibc, "-O2", "-s", *limiter_arguments("cuda")],
        "libgpuyard-hip.so": [glibc, "-O2", "-s", *limiter_arguments("hip")],
    }
    builds = {"parent": parent} | (builds if is_usual else {})
    folder.mkdir(exist_ok=True)
    # An editable install may be using the last build, and must never find half a file.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for name, arguments in builds.items():
            built = Path(scratch, name)
            compiler = [sys.executable, "-m", "ziglang", "cc", "-o", str(built), "-target"]
            subprocess.run([*compiler, *arguments], cwd=ROOT, check=True)
            built.replace(folder / name)
    return list(builds)


class BuildNative(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        machine = platform.machine()
        if sys.platform != "linux":
            return
        if version == "editable":
            compile_all(machine, ROOT / OUTPUT)
        else:
            # Not in the source tree, where `sudo pip install .` would leave files of root's.
            self._scratch = tempfile.TemporaryDirectory()
            for name in compile_all(machine, folder := Path(self._scratch.name)):
                build_data["force_include"][str(folder / name)] = f"gpuyard/_native/{name}"
        build_data["pure_python"] = False
        is_manylinux = machine in USUAL_MACHINES and platform.libc_ver()[0] == "glibc"
        build_data["tag"] = f"py3-none-{'manylinux_2_17' if is_manylinux else 'linux'}_{machine}"
