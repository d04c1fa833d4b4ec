"""What a developer needs to know of the host to read a failure."""

import json
import os
import platform
import re
import shlex
import subprocess
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuyard import __version__
from gpuyard.access.shares import NATIVE_FOLDER
from gpuyard.inputs.settings import Settings
from gpuyard.model import secrets
from gpuyard.model.errors import InvalidInput

_VARIABLE_PREFIXES = "CUDA_", "NVIDIA_", "NCCL_", "PYTORCH_", "XLA_", "JAX_", "CUPY_", "LD_"
_SETTINGS = "context_memory", "share_check_seconds", "driver_timeout_seconds"
# These sections hold no serial number and no process.
_SMI_SECTIONS = "MEMORY,UTILIZATION,ECC,TEMPERATURE,POWER,CLOCK,COMPUTE,PERFORMANCE"
_COMMAND_SECONDS = 15


def of_host(settings: Settings) -> dict[str, Any]:
    variables = {key: os.environ[key] for key in os.environ if key.startswith(_VARIABLE_PREFIXES)}
    limiters = sorted(Path(NATIVE_FOLDER).glob("*.so"))
    facts = {
        "gpuyard": __version__,
        "limiter_crc32": {path.name: zlib.crc32(path.read_bytes()) for path in limiters},
        "python": platform.python_version(),
        "kernel": platform.release(),
        "machine": platform.machine(),
        "libc": " ".join(platform.libc_ver()),
        "cpus": len(os.sched_getaffinity(0)),
        "load": os.getloadavg(),
        "is_root": os.geteuid() == 0,
        "variables": secrets.masked(variables),
        "settings": {name: getattr(settings, name) for name in _SETTINGS},
    }
    with suppress(OSError):
        facts["kernel_module"] = Path("/proc/driver/nvidia/version").read_text().split("  ")[:2]
    return facts


def of_frameworks(python: str) -> dict[str, Any]:
    """Return that Python's version, its GPU packages, and why each framework cannot be used."""
    script = Path(__file__).with_name("jobs") / "versions.py"
    try:
        result = subprocess.run([python, script], capture_output=True, timeout=60, check=True)
        facts: dict[str, Any] = json.loads(result.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        said = getattr(error, "stderr", None) or b""
        why = said.decode(errors="replace").strip().rpartition("\n")[2] or str(error)
        remedy = "Name a Python of 3.10 or later with --python or TORCH_PYTHON."
        raise InvalidInput(f"{python} does not run the frameworks' jobs: {why}", remedy) from None
    return facts


def card_state() -> str:
    """Return the cards' memory, modes, clocks, throttling and fabric, in nvidia-smi's words."""
    fabric = ["nvidia-smi", "--query-gpu=index,fabric.state,fabric.status", "--format=csv"]
    return output_of(["nvidia-smi", "-q", "-d", _SMI_SECTIONS]) + output_of(fabric)


def driver_errors() -> str:
    """Return the kernel log's Xid lines, in which the driver reports a card's faults."""
    lines = re.findall(r".*NVRM: Xid.*\n", output_of(["dmesg"]))
    return re.sub(r" pid=[^,\n]*, name=[^,\n]*,", "", "".join(lines))


def output_of(command: Sequence[str]) -> str:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_COMMAND_SECONDS,
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{shlex.join(command)}: {error}\n"
