"""The files of a job or a task, by Slurm's filename patterns."""

import os
import re
from collections.abc import Mapping

_VARIABLE_OF = {
    "A": "SLURM_ARRAY_JOB_ID",
    "a": "SLURM_ARRAY_TASK_ID",
    "j": "SLURM_JOB_ID",
    "N": "SLURMD_NODENAME",
    "n": "SLURM_NODEID",
    "s": "SLURM_STEP_ID",
    "t": "SLURM_PROCID",
    "u": "SLURM_JOB_USER",
    "x": "SLURM_JOB_NAME",
}
# What Slurm writes for %a outside an array.
_NO_TASK = "4294967294"
_WIDEST = 10


def expand(pattern: str, env: Mapping[str, str]) -> str:
    """Return the path that a pattern stands for in the job or task that has these variables."""
    if "\\" in pattern:
        return pattern.replace("\\", "")
    job_id = env["SLURM_JOB_ID"]
    parts = {"A": job_id, "a": _NO_TASK, "s": "batch"}
    parts |= {letter: env[name] for letter, name in _VARIABLE_OF.items() if name in env}
    parts |= {"%": "%", "b": parts["a"][-1], "J": job_id}
    if "SLURM_STEP_ID" in env:
        parts["J"] = f"{job_id}.{parts['s']}"

    def replaced(match: re.Match[str]) -> str:
        text = parts.get(match[2], match[0])
        is_number = text.isdecimal() and match[2] not in "Nux"
        return text.zfill(min(int(match[1] or 0), _WIDEST)) if is_number else text

    return re.sub(r"%([0-9]{0,4})(.)", replaced, pattern)


def open_for_output(path: str, *, truncates: bool) -> int:
    """Open a file that several processes may write to, and make its folder."""
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if truncates else 0)
    return os.open(path, flags, 0o666)
