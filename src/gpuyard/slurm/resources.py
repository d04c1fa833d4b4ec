"""The tasks, GPUs, CPUs and RAM that a job's options come to on one host."""

import math
from typing import NamedTuple

from gpuyard.backends.host.scheduler import host_capacity
from gpuyard.model.errors import InvalidField
from gpuyard.model.requests import Gpus
from gpuyard.slurm import values
from gpuyard.slurm.options import Setting, Settings
from gpuyard.slurm.values import GpuCount, count_of, text_of

_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")


class Resources(NamedTuple):
    tasks: int
    gpus: Gpus
    cpus: int
    memory_mib: int | None


def resources_of(settings: Settings) -> Resources:
    values.check_one_node(settings)
    tasks, counted = _tasks_and_gpus(settings)
    gpu_count = counted.number if counted else 0
    cpus = tasks * (count_of(settings, "cpus-per-task") or 1)
    if per_gpu := count_of(settings, "cpus-per-gpu"):
        _only_one(settings, "cpus-per-task", "cpus-per-gpu")
        cpus = max(cpus, _times_gpus(settings["cpus-per-gpu"], per_gpu, gpu_count))
    cpus = max(cpus, count_of(settings, "mincpus") or 1)
    if exclusive := settings.get("exclusive"):
        if exclusive.value:
            raise exclusive.invalid("honoured here", "Write --exclusive, for every GPU and CPU.")
        cpus = max(cpus, host_capacity().millicores // 1000)
    try:
        gpus = Gpus(
            count="all" if exclusive else gpu_count,
            model=counted and counted.model,
            memory=text_of(settings, "gpu-memory"),
            compute=count_of(settings, "gpu-compute"),
        )
    except InvalidField as error:
        raise error.under("gpus") from None
    return Resources(tasks, gpus, cpus, _memory_mib(settings, cpus, gpu_count))


def _tasks_and_gpus(settings: Settings) -> tuple[int, GpuCount | None]:
    """Work out each of the two from the other, where it is not given."""
    per_node = count_of(settings, "ntasks-per-node")
    tasks, total = count_of(settings, "ntasks") or per_node, values.total_gpus(settings)
    if tasks and per_node and tasks > per_node:
        problem = "is less than --ntasks, and there is one host"
        raise settings["ntasks-per-node"].error(problem, "Make them equal.")
    _only_one(settings, "gpus-per-task", "ntasks-per-gpu")
    if "gpus-per-task" in settings:
        each = values.gpu_count(settings["gpus-per-task"])
        tasks = tasks or (total and each.number and total.number // each.number) or 1
        if total and total.number < tasks * each.number:
            raise each.setting.error(f"needs more than --{total.setting.name}", "Keep one.")
        total = total or each._replace(number=tasks * each.number)
        total = total._replace(model=total.model or each.model)
    elif per_gpu := count_of(settings, "ntasks-per-gpu"):
        setting = settings["ntasks-per-gpu"]
        tasks = tasks or _times_gpus(setting, per_gpu, total.number if total else 0)
        total = total or GpuCount(math.ceil(tasks / per_gpu), None, setting)
    elif not total and (share := settings.get("gpu-memory") or settings.get("gpu-compute")):
        total = GpuCount(1, None, share)
    return tasks or 1, total


def _memory_mib(settings: Settings, cpus: int, gpu_count: int) -> int | None:
    if (setting := _only_one(settings, *_MEMORY_OPTIONS)) is None:
        return None
    if not (size_mib := values.memory_mib(setting)):
        return host_capacity().memory_bytes >> 20
    if setting.name == "mem-per-gpu":
        return _times_gpus(setting, size_mib, gpu_count)
    return size_mib * cpus if setting.name == "mem-per-cpu" else size_mib


def _times_gpus(setting: Setting, amount: int, gpu_count: int) -> int:
    if not gpu_count:
        raise setting.error("no number of GPUs is given", "Add --gpus.")
    return amount * gpu_count


def _only_one(settings: Settings, *names: str) -> Setting | None:
    given = [settings[name] for name in names if name in settings]
    if len(given) > 1:
        raise given[1].error(f"is given beside --{given[0].name}", "Keep one of them.")
    return given[0] if given else None
