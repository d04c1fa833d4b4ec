"""From the flags of `run` to a workload, and from its fields back to the flags."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gpuyard.cli.device_flags import Look, gpu_request
from gpuyard.cli.docker_flags import binary_size, long_mount, tmpfs_mount, volume_mount
from gpuyard.model.containers import Container
from gpuyard.model.errors import InvalidField, InvalidInput, quote
from gpuyard.model.parts import Mount
from gpuyard.model.requests import Gpus
from gpuyard.model.workloads import Workload

# Where a workload's field is not spelt like the flag that sets it.
_FLAG_OF_FIELD = {
    "gpus.count": "--gpus",
    "gpus.memory": "--gpu-memory",
    "gpus.compute": "--gpu-compute",
    "gpus.devices": "--device",
    "gpus.include": "--include-device",
    "working_dir": "--workdir",
    "device_nodes": "--device",
    "security_options": "--security-opt",
    "ports": "--publish",
    "grace_seconds": "--grace",
    "labels": "--label",
    "annotations": "--annotation",
    "sysctls": "--sysctl",
    "ulimits": "--ulimit",
    "extra_groups": "--group-add",
    "group": "--user",
    "read_only_root": "--read-only",
    "tasks": "--each",
    "args": "the command",
    "command": "the command",
}
# gpuyard adds the groups that own the granted nodes by number, and an image may lack these names.
_GPU_GROUPS = ("video", "render")
_DEFAULT_NETWORKS = (None, "host", "bridge", "default")


@contextmanager
def naming_flags(flags: dict[str, Any] | None = None) -> Iterator[None]:
    """Name a mistake by its flag. `flags` tell which one a mount came from."""
    try:
        yield
    except InvalidField as error:
        field = re.split(r"(?<!^gpus)[.\[]", error.field.removeprefix("containers[0]."))[0]
        if field in ("home", "sysroot"):
            raise InvalidInput(f"the setting {error.cause}", error.remedy) from None
        flag = _FLAG_OF_FIELD.get(field, f"--{field.removeprefix('gpus.').replace('_', '-')}")
        if field == "mounts" and flags:
            flag = " or ".join(f"--{name}" for name in ("volume", "mount", "tmpfs") if flags[name])
        raise InvalidInput(f"{flag}: {error.problem}", error.remedy) from None


def number(text: str | None) -> Any:
    """Convert an integer. Other text passes through, for `Gpus` to accept or refuse by name."""
    return int(text) if text and re.fullmatch(r"[-+]?[0-9]{1,20}", text) else text


def _refuse_lookalike_count(text: str) -> None:
    """Refuse a list of devices or a fraction, which other tools take here, with our own form."""
    if re.fullmatch(r"[0-9]+(,[0-9]+)+", text):
        ids = text.split(",")
        remedy = f"Write: --gpus {len(ids)} {' '.join(f'--device {each}' for each in ids)}"
    elif re.fullmatch(r"0?\.[0-9]+", text) and float(text):
        remedy = f"For a part of one, write: --gpu-memory {float(text) * 100:g}%"
    else:
        return
    raise InvalidField("gpus.count", f"{quote(text)} is not a number of devices", remedy)


def _gpus(flags: dict[str, Any]) -> Gpus:
    given = {field: flags[field] for field in Gpus.__struct_fields__}
    _refuse_lookalike_count(given["count"])
    given["count"] = number(given["count"].lower())
    given["compute"] = number(given["compute"] and given["compute"].removesuffix("%"))
    try:
        return Gpus(**given)
    except InvalidField as error:
        raise error.under("gpus") from None


def pairs(assignments: Sequence[str], field: str) -> dict[str, str]:
    for assignment in assignments:
        if assignment.startswith("=") or not assignment:
            raise InvalidField(field, f"{quote(assignment)} has no name", "Write NAME=VALUE.")
    return dict(assignment.partition("=")[::2] for assignment in assignments)


def environment(assignments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return the values given, and the bare names, whose values are the caller's."""
    assigned = pairs(assignments, "env")
    is_bare = {each.partition("=")[0]: "=" not in each for each in assignments}
    given = {name: value for name, value in assigned.items() if not is_bare[name]}
    return given, [name for name in assigned if is_bare[name]]


def _env_files(paths: Sequence[str]) -> Iterator[str]:
    for path in paths:
        from gpuyard.inputs.env_file import read_env_file

        for name, value in read_env_file(path).items():
            yield name if value is None else f"{name}={value}"


def _mounts(flags: dict[str, Any]) -> list[Mount]:
    return [
        *(volume_mount(text, at) for at, text in enumerate(flags["volume"])),
        *(long_mount(text, at) for at, text in enumerate(flags["mount"])),
        *map(tmpfs_mount, flags["tmpfs"]),
    ]


def workload_of(flags: dict[str, Any], look: Look) -> Workload:
    env, passed = environment([*_env_files(flags["env_file"]), *flags["env"]])
    request, env = gpu_request(flags, env, look)
    gpus = _gpus(flags | request)
    needless_groups = _GPU_GROUPS if flags["image"] and gpus.count != 0 else ()
    entrypoint = [flags["entrypoint"]] if flags["entrypoint"] else []
    # As with `docker run`, the words follow the image's entrypoint.
    follows = bool(entrypoint or (flags["image"] and flags["entrypoint"] is None))
    user, _, group = (flags["user"] or "").partition(":")
    container = Container(
        image=flags["image"],
        command=entrypoint if follows else flags["command"],
        args=flags["command"] if follows else (),
        working_dir=flags["workdir"],
        env=env,
        pass_env=passed,
        gpus=gpus,
        pull=flags["pull"],
        mounts=_mounts(flags),
        ports=flags["publish"],
        cpus=flags["cpus"],
        memory=binary_size(flags["memory_limit"]),
        ulimits=pairs(flags["ulimit"], "ulimits"),
        user=user or None,
        group=group or None,
        extra_groups=[name for name in flags["group_add"] if name not in needless_groups],
        read_only_root=flags["read_only"],
        cap_add=flags["cap_add"],
        cap_drop=flags["cap_drop"],
        privileged=flags["privileged"],
        device_nodes=[each for each in flags["devices"] if each.startswith("/")],
        security_options=flags["security_opt"],
        init=flags["init"],
    )
    return Workload(
        name=flags["name"],
        containers=[container],
        labels=pairs(flags["label"], "labels"),
        annotations=pairs(flags["annotation"], "annotations"),
        priority=flags["priority"],
        grace_seconds=flags["grace"],
        time_limit=flags["time_limit"],
        restart=flags["restart"],
        shm_size=binary_size(flags["shm_size"]),
        host_network=flags["network"] == "host",
        network=None if flags["network"] in _DEFAULT_NETWORKS else flags["network"],
        runtime=flags["runtime"],
        host_ipc=flags["ipc"] == "host",
        sysctls=pairs(flags["sysctl"], "sysctls"),
        preemptible=flags["preemptible"],
        warn_signal=flags["warn_signal"],
        after=flags["after"],
        after_any=flags["after_any"],
        retries=flags["retries"],
        array=flags["array"],
        each=flags["each"],
        max_parallel=flags["max_parallel"],
        max_failures=flags["max_failures"],
        on_end=flags["on_end"],
    )
