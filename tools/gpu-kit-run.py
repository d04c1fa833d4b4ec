#!/usr/bin/env python3
"""Installs gpuyard from the wheels beside this script, and runs its self-test.

    python3 run.py [OPTIONS OF gpuyard selftest]

It needs no network, no pip and no root, and installs into a temporary folder that it removes.
The frameworks are looked for in the Python that runs it, unless TORCH_PYTHON names another.
"""

import compileall
import os
import signal
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

WHEELS = Path(__file__).resolve().with_name("wheels")


def wheels_for_this_python() -> "list[Path]":
    """Return one wheel of each package, or exit with the Pythons that the kit is for."""
    own_tag = "cp{}{}".format(*sys.version_info)
    packages, chosen, offered = set(), {}, set()
    for path in sorted(WHEELS.glob("*.whl")):
        package, *_, abi, platforms = path.stem.split("-")
        packages.add(package)
        offered |= {f"3.{abi[3:]}"} if abi.startswith("cp3") else set()
        if platforms != "any" and not platforms.endswith(os.uname().machine):
            sys.exit(f"{path.name} is not for {os.uname().machine}. Make the kit on such a host.")
        if abi in ("none", "abi3", own_tag):
            chosen[package] = path
    if "gpuyard" not in packages:
        sys.exit(f"{WHEELS} has no wheel of gpuyard. Copy the whole folder of `make gpu-kit`.")
    if packages != chosen.keys():
        versions = " or ".join(sorted(offered))
        sys.exit(f"This kit needs Python {versions}. TORCH_PYTHON can name this one for PyTorch.")
    return list(chosen.values())


def install(folder: Path) -> Path:
    """Unpack the wheels into an environment of their own, and return its Python."""
    wheels = wheels_for_this_python()
    venv.create(folder, symlinks=True, with_pip=False)
    (packages,) = folder.glob("lib/python*/site-packages")
    for path in wheels:
        with zipfile.ZipFile(path) as wheel:
            for member in wheel.infolist():
                extracted = wheel.extract(member, packages)
                if member.external_attr >> 16 & 0o100:
                    os.chmod(extracted, 0o755)
    # The self-test starts gpuyard a hundred times, perhaps where Python is told to cache nothing.
    for name in ("gpuyard", "click", "msgspec"):
        compileall.compile_dir(packages / name, quiet=2)
    return folder / "bin/python"


def main() -> int:
    # Libraries cannot be loaded from a file system that is mounted noexec.
    is_noexec = os.statvfs(tempfile.gettempdir()).f_flag & os.ST_NOEXEC
    parent = WHEELS.parent if is_noexec else None
    with tempfile.TemporaryDirectory(prefix="gpuyard-kit-", dir=parent) as name:
        python = install(Path(name))
        env = {**os.environ, "TORCH_PYTHON": os.environ.get("TORCH_PYTHON") or sys.executable}
        # In a session of its own it gets each signal once, from here.
        command = [python, "-I", "-m", "gpuyard", "selftest", *sys.argv[1:]]
        selftest = subprocess.Popen(command, env=env, start_new_session=True)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda received, frame: selftest.send_signal(received))
        status = selftest.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
