"""An image with this machine's glibc and a loader's cache, and the lab's real libcuda."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.engines import LAB_TOOLS

TRIPLE_FOLDER = f"/usr/lib/{os.uname().machine}-linux-gnu"
REAL_DRIVER = Path(LAB_TOOLS, "drivers/cuda-compat")
_GLIBC = "libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"


def real_libcuda():
    found = sorted(REAL_DRIVER.glob("libcuda.so.*.*"))
    if not found:
        pytest.skip("the lab has NVIDIA's library only on x86-64")
    return found[0]


def install_real_libcuda(root, folder, version):
    """Under the name that a driver of that version would give it."""
    (place := root / folder.lstrip("/")).mkdir(parents=True, exist_ok=True)
    shutil.copy(real_libcuda(), place / f"libcuda.so.{version}")
    (place / "libcuda.so.1").symlink_to(f"libcuda.so.{version}")


def build_root(root):
    """Fill `root` with glibc, ldconfig, /bin/probe, and a library that only the cache can find."""
    for folder in ("bin", "sbin", "etc", "lib64", "opt/own", TRIPLE_FOLDER[1:]):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for name in _GLIBC:
        shutil.copy(f"{TRIPLE_FOLDER}/{name}", root / TRIPLE_FOLDER[1:])
    shutil.copy("/lib64/ld-linux-x86-64.so.2", root / "lib64")
    shutil.copy("/sbin/ldconfig", root / "sbin")
    probe = Path(__file__).with_name("driver_probe.c")
    subprocess.run(["cc", "-o", root / "bin/probe", probe, "-ldl"], check=True)
    build_library(root / "opt/own/libown.so.1")
    (root / "etc/ld.so.conf").write_text("include /etc/ld.so.conf.d/*.conf\n/opt/own\n")
    subprocess.run(["/sbin/ldconfig", "-r", root], check=True)


def build_library(path, soname=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = "-shared", f"-Wl,-soname,{soname or path.name}", "-x", "c"
    subprocess.run(["cc", *flags, "-o", path, "/dev/null"], check=True)


def files_of(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}
