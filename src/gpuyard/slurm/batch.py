"""`slurm-job`, which starts a batch script with what is known only at its start.

The workload's script is the user's, under a first line that names this program.
"""

import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from gpuyard.slurm import processes
from gpuyard.slurm.streams import expand, open_for_output
from gpuyard.system import libc

PROGRAM, TERMS_VARIABLE = "slurm-job", "GPUYARD_SLURM_TERMS"
# Names an empty file, to which each step adds a byte.
STEPS_VARIABLE = "GPUYARD_SLURM_STEPS"
# The job's own warning, when that is to be passed on to its steps as another signal.
RELAYED_WARNING = signal.SIGUSR1


class Terms(NamedTuple):
    """Stored with the workload as JSON, so a new field needs a default."""

    interpreter: Sequence[str]
    output: str
    error: str | None = None
    input: str | None = None
    # "append", "truncate", or None to truncate at the first attempt only.
    open_mode: str | None = None
    # Whether `gpuyard logs` reads the file of `output`.
    is_logged: bool = True
    array: str | None = None
    step_signal: int | None = None


def task_variables(array: str, task_id: int, array_job_id: str) -> dict[str, str]:
    """Return the variables that differ between an array's tasks. Each has a job id of its own."""
    from gpuyard.model.arrays import parse_array

    job_id = str(int(array_job_id) + 1 + (parse_array(array).position_of(task_id) or 0))
    return {"SLURM_ARRAY_TASK_ID": str(task_id), "SLURM_JOB_ID": job_id, "SLURM_JOBID": job_id}


def main(words: Sequence[str]) -> NoReturn:
    _job_name, stored_path, *arguments = words
    env = processes.inherited_env()
    terms = Terms(**json.loads(env.pop(TERMS_VARIABLE)))
    env |= _variables(terms, env)
    with open(stored_path, "rb") as stored:
        script = stored.read().partition(b"\n")[2]
    stored_fd = int(os.path.basename(stored_path))
    command = [*terms.interpreter, _in_memory(script, stored_fd), *arguments]
    env[STEPS_VARIABLE] = _in_memory(b"", stored_fd - 1)
    _redirect(terms, env)
    if terms.step_signal is None:
        processes.become(command, env)
    _relay_warnings(command, env, terms.step_signal)


def _variables(terms: Terms, env: Mapping[str, str]) -> dict[str, str]:
    own = {"SLURM_TASK_PID": str(os.getpid())}
    if terms.array:
        own |= task_variables(terms.array, int(env["GPUYARD_TASK_ID"]), env["SLURM_ARRAY_JOB_ID"])
    if restarts := int(env["GPUYARD_ATTEMPT"]) - 1:
        own["SLURM_RESTART_COUNT"] = str(restarts)
    if devices := env.get("GPUYARD_DEVICES"):
        own["SLURM_GPUS_ON_NODE"] = str(len(devices.split(",")))
        visible = env.get("CUDA_VISIBLE_DEVICES") or env.get("ROCR_VISIBLE_DEVICES")
        own["SLURM_JOB_GPUS"] = visible or devices
    return own


def _in_memory(data: bytes, fd: int) -> str:
    """Return the path of a file that all of the job's processes can open, and that ends with it."""
    with open(libc.memory_file("slurm"), "wb") as file:
        file.write(data)
        os.dup2(file.fileno(), fd)
    return f"/proc/{os.getpid()}/fd/{fd}"


def _redirect(terms: Terms, env: Mapping[str, str]) -> None:
    if not terms.is_logged:
        print(f"[gpuyard: the output is in {os.path.abspath(expand(terms.output, env))}]")
        sys.stdout.flush()
    if terms.input:
        _move(os.open(expand(terms.input, env), os.O_RDONLY), 0)
    for fd, pattern in ((1, terms.output), (2, terms.error or terms.output)):
        path = expand(pattern, env)
        # Unlike Slurm, no attempt and no task of an array erases what another has written.
        other_task = {**env, "SLURM_ARRAY_TASK_ID": "-", "SLURM_JOB_ID": "-"}
        is_shared = terms.array and path == expand(pattern, other_task)
        is_first = "SLURM_RESTART_COUNT" not in env and not is_shared
        truncates = terms.open_mode == "truncate" if terms.open_mode else is_first
        _move(open_for_output(path, truncates=truncates), fd)


def _move(fd: int, target: int) -> None:
    os.dup2(fd, target)
    os.close(fd)


def _relay_warnings(command: Sequence[str], env: Mapping[str, str], number: int) -> NoReturn:
    """Stay as the script's parent. A warning is for its steps, and would end its shell."""
    from gpuyard.system import procfs

    children = processes.Children()
    script = children.start(command, env)
    while script.poll() is None:
        received = children.next_signal()
        if received == RELAYED_WARNING:
            family = procfs.descendants([os.getpid()], procfs.all_processes())
            steps = [each.pid for each in family if each.name == processes.STEP_NAME]
            processes.send(steps, number)
            if not steps:
                processes.say("no srun step is running to get --signal; B: sends it to the script")
        elif received:
            script.send_signal(received)
    processes.end_as(script.returncode)
