"""`srun` inside a batch job: a step, whose tasks are processes on this host."""

import errno
import os
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from gpuyard.model.errors import InvalidInput
from gpuyard.slurm import processes, values
from gpuyard.slurm.batch import STEPS_VARIABLE
from gpuyard.slurm.options import SRUN, Setting, Settings, merged
from gpuyard.slurm.streams import expand, open_for_output
from gpuyard.slurm.values import count_of, text_of
from gpuyard.system import libc

_RETRY_SECONDS = 0.2
# A step takes these options from its job.
_INHERITED = ("gpus-per-task", "gpu-bind", "open-mode")


class _Step(NamedTuple):
    tasks: int
    # The job's GPUs that it holds, counted from 0, and how many of them each task sees.
    gpus: Sequence[int]
    gpus_per_task: int | None = None
    tasks_per_gpu: int = 0


def main(words: Sequence[str]) -> NoReturn:
    libc.set_process_name(processes.STEP_NAME)
    env = processes.inherited_env()
    given, command = SRUN.parse(words)
    settings = _checked(given, env)
    if not command:
        raise InvalidInput("no command is given")
    passes_all, named = values.exports(settings.get("export"), env)
    if not passes_all:
        raise settings["export"].error("a step gets the whole environment", "Begin it with ALL.")
    step = _allocated(settings, env)
    env |= named | _step_variables(step, settings, env)
    if folder := text_of(settings, "chdir"):
        os.chdir(folder)
    children = processes.Children()
    envs = [env | _task_variables(step, rank, env) for rank in range(step.tasks)]
    tasks = [
        children.start(command, own, **streams)
        for own, streams in zip(envs, _streams(settings, envs), strict=True)
    ]
    kills = "kill-on-bad-exit" in settings and text_of(settings, "kill-on-bad-exit") != "0"
    processes.end_as(_wait(tasks, children, kills_on_failure=kills))


def _checked(given: Sequence[Setting], env: Mapping[str, str]) -> Settings:
    variables = {name: f"SLURM_{name.upper().replace('-', '_')}" for name in _INHERITED}
    settings = merged([Setting(name, env.get(x, ""), x) for name, x in variables.items()], given)
    for refusal in SRUN.refusals(settings):
        raise refusal
    for note in SRUN.notes(settings):
        processes.say(f"srun: {note}")
    values.check_one_node(settings)
    values.choice_of(settings, "mpi", "none")
    return settings


def _allocated(settings: Settings, env: Mapping[str, str]) -> _Step:
    """Return once the step has its part of the job. One that asks for all of it never waits."""
    job_tasks = int(env["SLURM_TASKS_PER_NODE"])
    job_gpus = int(env.get("SLURM_GPUS_ON_NODE", 0))
    tasks = count_of(settings, "ntasks") or count_of(settings, "ntasks-per-node")
    tasks = tasks or int(env.get("SLURM_NTASKS", job_tasks))
    per_task = None
    if "gpus-per-task" in settings:
        per_task = values.gpu_count(settings["gpus-per-task"]).number
    total = values.total_gpus(settings)
    gpus = total.number if total else job_gpus if per_task is None else per_task * tasks
    if gpus > job_gpus:
        raise InvalidInput(f"the step asks for {gpus} GPUs, and the job has {job_gpus}")
    if (per_task or 0) * tasks > gpus:
        raise settings["gpus-per-task"].error(f"needs more than the step's {gpus} GPUs")
    held: Sequence[int] = range(gpus)
    if "overlap" not in settings:
        if tasks < job_tasks:
            _take("task", tasks, job_tasks, env)
        if gpus < job_gpus:
            held = _take("gpu", gpus, job_gpus, env)
    if values.is_unbound(settings):
        return _Step(tasks, held)
    return _Step(tasks, held, per_task, int(env.get("SLURM_NTASKS_PER_GPU", 0)))


def _take(kind: str, wanted: int, among: int, env: Mapping[str, str]) -> list[int]:
    """Wait until so many of the job's tasks or GPUs are free, and hold them until we exit."""
    while True:
        held: dict[int, int] = {}
        for number in range(among):
            if len(held) < wanted and (fd := _claim(kind, number, env)) is not None:
                held[number] = fd
        if len(held) == wanted:
            return list(held)
        for fd in held.values():
            os.close(fd)
        time.sleep(_RETRY_SECONDS)


def _claim(kind: str, number: int, env: Mapping[str, str]) -> int | None:
    """Bind an abstract socket, which the kernel frees however this process ends."""
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0gpuyard-srun-{env['GPUYARD_WORKLOAD_ID']}-{kind}-{number}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return None
        return claim.detach()


def _next_step_id(env: Mapping[str, str]) -> int:
    """Count the job's steps by the size of a file in memory, which its first process holds."""
    fd = os.open(env[STEPS_VARIABLE], os.O_WRONLY | os.O_APPEND)
    os.write(fd, b".")
    return os.lseek(fd, 0, os.SEEK_CUR) - 1


def _step_variables(step: _Step, settings: Settings, env: Mapping[str, str]) -> dict[str, str]:
    counts = "NTASKS", "NPROCS", "STEP_NUM_TASKS", "TASKS_PER_NODE", "STEP_TASKS_PER_NODE"
    own = dict.fromkeys((f"SLURM_{name}" for name in counts), str(step.tasks))
    own |= dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), str(_next_step_id(env)))
    own |= {
        "SLURM_STEP_NODELIST": env["SLURM_JOB_NODELIST"],
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_GTIDS": ",".join(map(str, range(step.tasks))),
        "SLURM_LAUNCH_NODE_IPADDR": "127.0.0.1",
    }
    for name in ("cpus-per-task", "ntasks-per-node"):
        if number := count_of(settings, name):
            own[f"SLURM_{name.upper().replace('-', '_')}"] = str(number)
    if "SLURM_GPUS_ON_NODE" in env:
        own["SLURM_GPUS_ON_NODE"] = str(len(step.gpus))
    return own


def _task_variables(step: _Step, rank: int, env: Mapping[str, str]) -> dict[str, str]:
    own = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(rank))
    seen = step.gpus
    if step.gpus_per_task is not None:
        seen = seen[rank * step.gpus_per_task :][: step.gpus_per_task]
    elif step.tasks_per_gpu and seen:
        seen = [seen[rank // step.tasks_per_gpu % len(seen)]]
    granted = list(filter(None, env.get("GPUYARD_DEVICES", "").split(",")))
    return own if len(seen) == len(granted) else own | _narrowed(env, seen)


def _narrowed(env: Mapping[str, str], seen: Sequence[int]) -> dict[str, str]:
    """Return the device variables that leave a task only these of the job's GPUs."""
    from gpuyard.hardware.vendors import VENDORS

    names: set[str] = set()
    for row in VENDORS.values():
        # Ordinals count among the selector's devices, so only one of the two is narrowed.
        names.update(row.ordinal_variables or (row.selector_variable, *row.selector_aliases))
    lists = {name: env[name].split(",") for name in names if env.get(name)}
    return {
        name: ",".join(word for at, word in enumerate(words) if at in seen)
        for name, words in lists.items()
    }


def _streams(settings: Settings, envs: Sequence[Mapping[str, str]]) -> list[dict[str, int]]:
    """Open every task's files before any starts, since tasks may share one that is truncated."""
    truncates = values.choice_of(settings, "open-mode", "append", "truncate") != "append"
    output = text_of(settings, "output")
    patterns = {"stdout": output, "stderr": text_of(settings, "error") or output}
    return [
        {
            stream: open_for_output(expand(pattern, env), truncates=truncates)
            for stream, pattern in patterns.items()
            if pattern
        }
        | ({"stdin": subprocess.DEVNULL} if rank else {})
        for rank, env in enumerate(envs)
    ]


def _wait(
    tasks: Sequence[subprocess.Popen[bytes]],
    children: processes.Children,
    *,
    kills_on_failure: bool,
) -> int:
    """Return the worst of the tasks' ends, apart from those that we caused."""
    while None in (ends := [task.poll() for task in tasks]):
        if kills_on_failure and any(ends):
            for task in tasks:
                task.kill()
                task.wait()
            break
        if received := children.next_signal():
            for task in tasks:
                task.send_signal(received)
    return max((end or 0 for end in ends), key=lambda end: 128 - end if end < 0 else end)
