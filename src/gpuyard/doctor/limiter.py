"""Whether the loader really takes each vendor's limiter into a program."""

import os
import subprocess
import sys

from gpuyard.access.shares import LOADER_SEPARATORS, NATIVE_FOLDER, with_libraries
from gpuyard.doctor.findings import Finding, Findings, Host, Status
from gpuyard.doctor.state import nearest_existing
from gpuyard.hardware.vendors import Limiter

_LOAD_SECONDS = 10
_PRINT_MAPS = "import sys; sys.stdout.buffer.write(open('/proc/self/maps', 'rb').read())"
_REINSTALL = "Reinstall gpuyard on this machine. The limiter needs glibc 2.17 or later."


def check_limiter(host: Host) -> Findings:
    for vendor, _ in host.present():
        if vendor.limiter:
            verdict = _of_folder(host.settings.state_root()) or _of_loading(vendor.limiter)
        else:
            verdict = "skipped", "there is none, so shares are booked but not enforced", ""
        yield Finding("limiter", *verdict, vendor.name)


def _of_folder(folder: str) -> tuple[Status, str, str] | None:
    """Check that workloads can load their copies of the limiter from the folder."""
    remedy = "Name another state folder with GPUYARD_HOME."
    if odd := set(LOADER_SEPARATORS) & set(folder):
        return "problem", f"the loader cannot take {folder}, which has {min(odd)!r} in it", remedy
    if os.statvfs(nearest_existing(folder)).f_flag & os.ST_NOEXEC:
        return "problem", f"it cannot load from {folder}, which is mounted noexec", remedy
    return None


def _of_loading(limiter: Limiter) -> tuple[Status, str, str]:
    path = f"{NATIVE_FOLDER}/{limiter.library}"
    if not os.access(path, os.R_OK):
        return "problem", f"{path} is missing or unreadable", _REINSTALL
    with open(path, "rb") as file:
        # By descriptor, since the loader would split an installation's path at a space.
        named = {limiter.variable: f"/proc/self/fd/{file.fileno()}"}
        try:
            ran = subprocess.run(
                [sys.executable, "-BSc", _PRINT_MAPS],
                env={**os.environ, **with_libraries(os.environ, named)},
                pass_fds=[file.fileno()],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_LOAD_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return "problem", f"a program hangs with {limiter.library}", _REINSTALL
    if ran.returncode == 0 and os.fsencode(os.path.realpath(path)) in ran.stdout:
        return "ok", f"{limiter.library} loads through {limiter.variable}", ""
    said = os.fsdecode(ran.stderr).strip().partition("\n")[0].replace(named[limiter.variable], path)
    why = said or f"a program given it ended with status {ran.returncode}"
    return "problem", f"{limiter.library} does not load: {why}", _REINSTALL
