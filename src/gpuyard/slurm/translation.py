"""From a batch script and its options to a plain workload."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gpuyard.access.edits import ORDER_ENV, RESERVED_VARIABLES
from gpuyard.executors.process import programs
from gpuyard.model.arrays import TASK_PLACEHOLDER, TaskIds, output_of, parse_array
from gpuyard.model.containers import Container
from gpuyard.model.errors import InvalidField, InvalidInput, NeverFits, NoDevices, quote
from gpuyard.model.signals import parse_warn_signal
from gpuyard.model.workloads import PRIORITY_LIMIT, Workload
from gpuyard.slurm import batch, values
from gpuyard.slurm.options import Setting, Settings
from gpuyard.slurm.resources import Resources, resources_of
from gpuyard.slurm.script import Script
from gpuyard.slurm.streams import expand
from gpuyard.slurm.values import text_of
from gpuyard.system.procfs import user_name

NAME_LABEL = "job-name"
_COMMANDS_FOLDER = os.path.join(os.path.dirname(__file__), "bin")
_DEFAULT_NICE = "100"
# Where --export leaves out ALL, Slurm starts from a fresh login. These stand in for that.
_OF_A_LOGIN = r"HOME|USER|LOGNAME|SHELL|PATH|LANG|LC_\w+|TZ|TMPDIR|XDG_\w+|GPUYARD_\w+"
# A variable that says what an option was given as, by that option.
_ECHOED = {
    **{name: f"SLURM_JOB_{name.upper()}" for name in ("partition", "account", "qos", "dependency")},
    **{
        name: f"SLURM_{name.upper().replace('-', '_')}"
        for name in (
            *("gpus", "gpus-per-node", "gpus-per-task", "gpu-bind", "open-mode"),
            *("cpus-per-task", "cpus-per-gpu", "ntasks-per-node", "ntasks-per-gpu"),
        )
    },
}
_GPU_OPTIONS = ("gpus", "gres", "gpus-per-node", "gpus-per-task", "gpu-memory", "gpu-compute")
# The options that may lie behind a workload's field, the likeliest first.
_OPTIONS_OF_FIELD = {
    "gpus.memory": ("gpu-memory",),
    "gpus.compute": ("gpu-compute",),
    "gpus": (*_GPU_OPTIONS, "ntasks-per-gpu", "exclusive"),
    "cpus": ("cpus-per-task", "cpus-per-gpu", "mincpus", "ntasks", "ntasks-per-node"),
    "memory": ("mem", "mem-per-cpu", "mem-per-gpu"),
    "time_limit": ("time",),
    "warn_signal": ("signal",),
    "priority": ("priority", "nice"),
    "after": ("dependency",),
    "array": ("array",),
    "output": ("output",),
    "env": ("export",),
}


class Translation(NamedTuple):
    workload: Workload
    # What the job inherits of the caller's environment.
    caller_env: dict[str, str]


@contextmanager
def naming_options(settings: Settings) -> Iterator[None]:
    """Name a mistake in a workload by the option and the line that it came from."""

    def behind(field: str) -> Setting | None:
        names = (
            x for start, own in _OPTIONS_OF_FIELD.items() if field.startswith(start) for x in own
        )
        return next((settings[name] for name in names if name in settings), None)

    try:
        yield
    except InvalidField as error:
        if setting := behind(error.field.removeprefix("containers[0].")):
            raise setting.error(error.problem, error.remedy) from None
        raise
    except NeverFits as error:
        if not isinstance(error, NoDevices) and (setting := behind("gpus")):
            raise setting.error(error.cause, error.remedy) from None
        raise


def task_ids(settings: Settings) -> TaskIds | None:
    array = text_of(settings, "array")
    return None if array is None else parse_array(array)


def job_name(script: Script, settings: Settings) -> str:
    name = text_of(settings, "job-name") or script.name
    if re.search(r"[\0-\x1f]", name) or not name.strip():
        raise InvalidInput(f"the job's name {quote(name)} is not plain text", "Give --job-name.")
    return name


def translate(
    script: Script,
    settings: Settings,
    job_id: int,
    caller_env: Mapping[str, str],
    namesakes: Sequence[str],
) -> Translation:
    """Return the job's workload. `namesakes` are the jobs that a singleton waits for."""
    resources, name = resources_of(settings), job_name(script, settings)
    needs = values.dependencies(settings.get("dependency"))
    passes_all, exported = values.exports(settings.get("export"), caller_env)
    inherited = _inherited(caller_env, passes_all=passes_all)
    env = exported | _variables(settings, resources, name, str(job_id))
    search_path = os.get_exec_path(inherited | exported)
    env["PATH"] = os.pathsep.join(dict.fromkeys([_COMMANDS_FOLDER, *search_path]))
    if resources.tasks > 1 and "OMP_NUM_THREADS" not in inherited:
        env.setdefault("OMP_NUM_THREADS", str(resources.cpus // resources.tasks))

    folder = os.path.abspath(text_of(settings, "chdir") or ".")
    if not os.path.isdir(folder):
        raise settings["chdir"].invalid("a folder", "Create it, or name another.")
    interpreter = Container(script=script.text).program("")[:-1]
    programs.check(interpreter, folder, search_path)

    array = text_of(settings, "array")
    if array and needs.is_singleton:
        array = f"{array.partition('%')[0]}%1"
    pattern = text_of(settings, "output") or ("slurm-%A_%a.out" if array else "slurm-%j.out")
    output = _logged_output(os.path.join(folder, ""), pattern, array, env)
    warn_signal, step_signal = _warning(settings.get("signal"))
    values.is_unbound(settings)
    terms = batch.Terms(
        interpreter=interpreter,
        output=pattern,
        error=text_of(settings, "error"),
        input=text_of(settings, "input"),
        open_mode=values.choice_of(settings, "open-mode", "append", "truncate"),
        is_logged=output is not None,
        array=array,
        step_signal=step_signal,
    )
    env[batch.TERMS_VARIABLE] = json.dumps(terms._asdict())
    container = Container(
        script=f"#!{batch.PROGRAM} {name}\n{script.text}",
        args=script.arguments,
        working_dir=folder,
        env=env,
        gpus=resources.gpus,
        cpus=str(resources.cpus),
        memory=f"{resources.memory_mib}Mi" if resources.memory_mib else None,
    )
    comment = text_of(settings, "comment")
    workload = Workload(
        name=str(job_id),
        containers=[container],
        labels={NAME_LABEL: name},
        annotations={"comment": comment} if comment else {},
        priority=_priority(settings),
        time_limit=values.time_limit(settings["time"]) if "time" in settings else None,
        preemptible="requeue" in settings and "no-requeue" not in settings,
        warn_signal=warn_signal,
        after=needs.after,
        after_any=[*needs.after_any, *namesakes],
        array=array,
        output=output,
    )
    return Translation(workload, inherited)


def _inherited(caller_env: Mapping[str, str], *, passes_all: bool) -> dict[str, str]:
    """Leave out what describes a Slurm job that the caller runs in, such as its array's task."""
    is_in_job = "SLURM_JOB_ID" in caller_env

    def is_passed(name: str) -> bool:
        if name.startswith(("SLURM_", "SLURMD_")):
            return not is_in_job
        # The device variables confine the caller, and so the job.
        is_needed = name in RESERVED_VARIABLES or name in ORDER_ENV
        return passes_all or is_needed or bool(re.fullmatch(_OF_A_LOGIN, name))

    return {name: value for name, value in caller_env.items() if is_passed(name)}


def _variables(settings: Settings, resources: Resources, name: str, job_id: str) -> dict[str, str]:
    """Return Slurm's variables, each under the same condition as there."""
    host = os.uname().nodename.partition(".")[0]
    by_names = {
        ("JOB_ID", "JOBID"): job_id,
        ("JOB_NAME",): name,
        ("JOB_USER",): user_name(os.geteuid()),
        ("JOB_UID",): os.geteuid(),
        ("CLUSTER_NAME",): "gpuyard",
        ("SUBMIT_DIR",): os.getcwd(),
        ("SUBMIT_HOST", "JOB_NODELIST", "NODELIST"): host,
        ("JOB_NUM_NODES", "NNODES"): 1,
        ("NODEID", "PROCID", "LOCALID", "GTIDS"): 0,
        ("TASKS_PER_NODE",): resources.tasks,
        ("CPUS_ON_NODE", "JOB_CPUS_PER_NODE"): resources.cpus,
    }
    # Lightning takes SLURM_NTASKS to mean that srun starts the ranks.
    if resources.tasks > 1 or {"ntasks", "ntasks-per-node"} & settings.keys():
        by_names["NTASKS", "NPROCS"] = resources.tasks
    for option, ending in (("mem", "NODE"), ("mem-per-cpu", "CPU"), ("mem-per-gpu", "GPU")):
        if option in settings:
            by_names[(f"MEM_PER_{ending}",)] = values.memory_mib(settings[option])
    if ids := task_ids(settings):
        by_names |= {
            ("ARRAY_JOB_ID",): job_id,
            ("ARRAY_TASK_COUNT",): len(ids),
            ("ARRAY_TASK_MIN",): ids.id_at(0),
            ("ARRAY_TASK_MAX",): ids.id_at(len(ids) - 1),
            ("ARRAY_TASK_STEP",): ids.ranges[0].step if len(ids.ranges) == 1 else 1,
        }
    env = {f"SLURM_{each}": str(value) for names, value in by_names.items() for each in names}
    env |= {x: settings[option].value or "" for option, x in _ECHOED.items() if option in settings}
    return env | {"SLURMD_NODENAME": host, "GPUYARD_SLURM_PYTHON": sys.executable}


def _logged_output(
    folder: str, pattern: str, array: str | None, env: Mapping[str, str]
) -> str | None:
    """Return the pattern as a workload's `output`, for `gpuyard logs`. None if it cannot be one."""
    if array is None:
        return os.path.join(folder, expand(pattern, env))
    ids = parse_array(array)
    output = os.path.join(folder, expand(pattern, {**env, "SLURM_ARRAY_TASK_ID": TASK_PLACEHOLDER}))
    first = {**env, **batch.task_variables(array, ids.id_at(0), env["SLURM_JOB_ID"])}
    is_same = output_of(output, ids.id_at(0)) == os.path.join(folder, expand(pattern, first))
    return output if is_same and TASK_PLACEHOLDER not in os.path.dirname(output) else None


def _warning(setting: Setting | None) -> tuple[str | None, int | None]:
    """Return the workload's `warn_signal`, and the signal that its steps then get."""
    if setting is None:
        return None, None
    name, lead_seconds, is_for_script = values.warning(setting)
    number = parse_warn_signal(name).number
    if is_for_script:
        return f"{name}@{lead_seconds}", None
    return f"{batch.RELAYED_WARNING.name}@{lead_seconds}", number


def _priority(settings: Settings) -> int:
    priority = 0
    for name, sign in (("priority", 1), ("nice", -1)):
        if setting := settings.get(name):
            if not re.fullmatch(r"[-+]?[0-9]{1,10}", text := setting.value or _DEFAULT_NICE):
                raise setting.invalid("a number", "Write a whole number.")
            priority += sign * int(text)
    return max(-PRIORITY_LIMIT, min(priority, PRIORITY_LIMIT))
