"""The kernel.json by which Jupyter starts a kernel."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpuyard.model.checks import check_name
from gpuyard.model.errors import InvalidInput, quote

_LAUNCHER = str(Path(__file__).with_name("kernel.py"))
_PRINT_SPEC = "import json, ipykernel.kernelspec as k; print(json.dumps(k.get_kernel_dict()))"
_MARK = "gpuyard"


def command_for(python: str | None) -> list[str]:
    """Return the kernel's command in that Python, or in the one on PATH."""
    found = shutil.which(python) if python else shutil.which("python") or shutil.which("python3")
    if not found:
        raise InvalidInput(f"{quote(python or 'python')} is no program", "Name one with --python.")
    # Not its real path, which would lead out of a virtual environment.
    return [os.path.abspath(found), _LAUNCHER, "-f", "{connection_file}"]


def _plain_spec(python: str) -> dict[str, Any]:
    """Return the spec that this Python's ipykernel gives itself, with its abilities."""
    result = subprocess.run([python, "-c", _PRINT_SPEC], capture_output=True, check=False)
    if result.returncode or not result.stdout.rstrip().endswith(b"}"):
        remedy = f"Run `{python} -m pip install ipykernel`, or name another with --python."
        raise InvalidInput(f"{python} cannot import ipykernel", remedy)
    spec: dict[str, Any] = json.loads(result.stdout.splitlines()[-1])
    return spec


def name_for(request: str) -> str:
    return "-".join([_MARK, *re.findall(r"[a-z0-9]+", request.lower())])[:63]


def install(
    argv: Sequence[str], *, python: str, name: str, display_name: str, prefix: str | None
) -> Path:
    """Write a kernel's folder and return it. Only a kernel of gpuyard's is replaced."""
    folder = _data_folder(prefix).absolute() / "kernels" / check_name(name, "--name").lower()
    path = folder / "kernel.json"
    if path.exists() and f'"{_MARK}"'.encode() not in path.read_bytes():
        remedy = f"Choose another --name, or run: jupyter kernelspec remove {folder.name}"
        raise InvalidInput(f"{folder} has a kernel that is not gpuyard's", remedy)
    spec = _plain_spec(python) | {"argv": argv, "display_name": display_name}
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(spec, indent=1) + "\n")
    return folder


def _data_folder(prefix: str | None) -> Path:
    if prefix:
        return Path(prefix, "share/jupyter")
    if folder := os.environ.get("JUPYTER_DATA_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "jupyter")
