"""From a checked plan to our workload."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from gpuyard.access.edits import RESERVED_VARIABLES
from gpuyard.access.injection import RUNTIME_VARIABLES
from gpuyard.backends.kubernetes.naming import QUEUE_LABEL
from gpuyard.compat.gpustack import envs
from gpuyard.compat.gpustack.deployer import names, plan_fields
from gpuyard.compat.gpustack.deployer.plan_fields import ContainerRestartPolicyEnum as Restart
from gpuyard.compat.gpustack.deployer.resources import (
    Taking,
    is_from_a_plugin,
    limits_of,
    size_text,
)
from gpuyard.model.containers import Container
from gpuyard.model.errors import InvalidField
from gpuyard.model.parts import Check, File, Mount
from gpuyard.model.workloads import Workload

_RESTART = {"Always": "always", "OnFailure": "on-failure", "Never": "no"}
_PULL = {"Always": "always", "IfNotPresent": "missing", "Never": "never"}
_CHECK_TIMES = {name: f"{name}_seconds" for name in ("delay", "interval", "timeout")}
# What people give a device variable to hide every device.
_NO_DEVICES = ("", "-1", "none", "void", "NoDevFiles")
# Our names for fields, and the plan's.
_PLAN_NAMES = {
    **{name: f"execution.{name}" for name in ("command", "args", "working_dir", "privileged")},
    **{f"cap_{name}": f"execution.capabilities.{name}" for name in ("add", "drop")},
    **dict.fromkeys(("readiness", "liveness"), "checks"),
    "script": "execution.command_script",
    "env": "envs",
    "gpus": "resources",
    "cluster_resources": "resources",
    "cpus": "resources.cpu",
    "memory": "resources.memory",
    "restart": "restart_policy",
    "user": "run_as_user",
    "group": "run_as_group",
    "extra_groups": "fs_group",
    "grace_seconds": "termination_grace_period_seconds",
}


def marking_label() -> str:
    """Return the label of compat's workloads. Callers delete any that they list and do not know."""
    return f"{envs.read('DEPLOY_LABEL_PREFIX')}/workload"


def _is_init(container: plan_fields.Container) -> bool:
    return container.profile == plan_fields.ContainerProfileEnum.INIT


def restart_policy_of(container: plan_fields.Container) -> Restart:
    return container.restart_policy or (Restart.NEVER if _is_init(container) else Restart.ALWAYS)


@contextmanager
def _under(parent: str) -> Iterator[None]:
    try:
        yield
    except InvalidField as error:
        raise error.under(parent) from None


@contextmanager
def in_terms_of(plan: plan_fields.PlanFields) -> Iterator[None]:
    """Give a field of our workload that is refused inside the name that it has in the plan."""
    try:
        yield
    except InvalidField as error:
        field, parent = error.field, ""
        if match := re.match(r"(init_)?containers\[(\d+)\]\.", field):
            kinds = enumerate(map(_is_init, plan.containers or ()))
            places = [at for at, is_init in kinds if is_init == bool(match[1])]
            field, parent = field[match.end() :], f"containers[{places[int(match[2])]}]."
        first, dot, rest = field.partition(".")
        field = "resources" if first == "gpus" else _PLAN_NAMES.get(first, first) + dot + rest
        raise InvalidField(parent + field, error.problem, error.remedy) from None


def to_workload(
    plan: plan_fields.PlanFields,
    taking: Taking,
    *,
    in_cluster: bool = False,
    offered: Collection[str] = (),
) -> Workload:
    if not plan.name:
        raise InvalidField("name", "is missing", "Add it.")
    if all(map(_is_init, plan.containers or ())):
        raise InvalidField("containers", "has none whose profile is Run", "Add one.")
    name = names.own_name(plan.name)
    given_labels = (plan.labels or {}) | {marking_label(): name}
    labels = {k: names.label_value(x) if in_cluster else x for k, x in given_labels.items()}
    originals = {labels[key]: value for key, value in given_labels.items()} | {name: plan.name}
    if plan.instance_type and in_cluster:
        labels[QUEUE_LABEL] = f"gpustack-fnv64-{_fnv1a_64(plan.instance_type):016x}"
    members: dict[str, list[Container]] = {"containers": [], "init_containers": []}
    with in_terms_of(plan):
        for each in plan.containers or ():
            field = "init_containers" if _is_init(each) else "containers"
            with _under(f"{field}[{len(members[field])}]"):
                members[field].append(_container(each, plan, taking, in_cluster, offered))
                originals[members[field][-1].name] = each.name
        return Workload(
            name=name,
            namespace=plan.namespace or None,
            labels=labels,
            annotations=names.recording(originals),
            containers=members["containers"],
            init_containers=members["init_containers"],
            grace_seconds=plan.termination_grace_period_seconds,
            shm_size=None if plan.host_ipc else size_text(plan.shm_size),
            host_network=plan.host_network,
            host_ipc=bool(plan.host_ipc),
            share_pid=plan.pid_shared,
            sysctls={each.name: each.value for each in plan.sysctls or ()},
            extra_groups=() if plan.fs_group is None else (str(plan.fs_group),),
        )


def _fnv1a_64(text: str) -> int:
    digest = 0xCBF29CE484222325
    for byte in text.encode(errors="replace"):
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return digest


def _container(
    given: plan_fields.Container,
    plan: plan_fields.PlanFields,
    taking: Taking,
    in_cluster: bool,
    offered: Collection[str],
) -> Container:
    how = given.execution or plan_fields.ContainerExecution()
    capabilities = how.capabilities or plan_fields.ContainerCapabilities()
    user = plan.run_as_user if how.run_as_user is None else how.run_as_user
    group = plan.run_as_group if how.run_as_group is None else how.run_as_group
    limits = limits_of(given.resources or {}, taking, in_cluster=in_cluster, offered=offered)
    restart = restart_policy_of(given)
    files, mounts = _paths(given)
    # Privilege would open every card of the node, whichever the plugin gave.
    is_confined = in_cluster and is_from_a_plugin(given.resources or {}, taking)
    return Container(
        name=names.own_name(given.name),
        image=_image(given.image),
        pull=_PULL[given.image_pull_policy],
        command=() if how.command_script else how.command or (),
        script=how.command_script or None,
        args=how.args or (),
        working_dir=how.working_dir or None,
        env=_env(given, has_devices=is_confined or bool(limits.get("gpus"))),
        files=files,
        mounts=mounts,
        ports=[_port(each, plan.host_network) for each in given.ports or ()],
        user=None if user is None and group is None else str(user or 0),
        group=None if group is None else str(group),
        read_only_root=how.readonly_rootfs,
        privileged=how.privileged and not is_confined,
        cap_add=capabilities.add or (),
        cap_drop=capabilities.drop or (),
        restart=None if _is_init(given) and restart == Restart.NEVER else _RESTART[restart],
        **limits | _checks(given),
    )


def _image(image: str) -> str:
    if namespace := envs.read("DEPLOY_DEFAULT_CONTAINER_NAMESPACE"):
        return re.sub(r"(^|/)gpustack(?=/[^/]+$)", lambda match: match[1] + namespace, image)
    return image


def _env(given: plan_fields.Container, *, has_devices: bool) -> dict[str, str]:
    """Return its variables, without the deployer's settings and those that gpuyard sets.

    GPUStack copies its own environment into a plan. It leaves out its own settings, but does not
    know gpuyard's, which may hold a registry's password.
    """
    env = {}
    for name, value in {each.name: each.value for each in given.envs or ()}.items():
        is_copied = os.environ.get(name) == value
        if name.startswith(envs.PREFIX + "DEPLOY_") or (is_copied and name.startswith("GPUYARD_")):
            continue
        if name in RESERVED_VARIABLES or name in RUNTIME_VARIABLES:
            if has_devices:
                envs.warn_once(f"a container's {name} is replaced by the devices in its resources")
            if has_devices or is_copied or value in _NO_DEVICES:
                continue
        env[name] = value
    return env


def _paths(given: plan_fields.Container) -> tuple[list[File], list[Mount]]:
    """Return its files and mounts, each once. Callers list a folder for each reason to mount it."""
    files, mounts = [], []
    for at, mount in enumerate(given.mounts or ()):
        with _under(f"mounts[{at}]"):
            mounts.append(
                Mount(
                    path=mount.path,
                    volume=mount.volume or None,
                    host_path=None if mount.volume else mount.path,
                    subpath=mount.subpath if mount.volume else None,
                    read_only=mount.mode == plan_fields.ContainerMountModeEnum.ROX,
                )
            )
    for at, file in enumerate(given.files or ()):
        with _under(f"files[{at}]"):
            if file.content is None:
                is_read_only = file.mode < 0o600
                mounts.append(Mount(path=file.path, host_path=file.path, read_only=is_read_only))
            else:
                files.append(File(path=file.path, content=file.content, mode=f"{file.mode:03o}"))
    return files, list(dict.fromkeys(mounts))


def _port(port: plan_fields.ContainerPort, on_host_network: bool) -> str:
    external = port.internal if on_host_network else port.external or port.internal
    return f"{external}:{port.internal}/{port.protocol.lower()}"


def _checks(given: plan_fields.Container) -> dict[str, Any]:
    found: dict[str, Check] = {}
    for at, check in enumerate(given.checks or ()):
        kind = "liveness" if check.teardown else "readiness"
        if kind in found:
            envs.warn_once(
                "only a container's first check with teardown, and its first without, run"
            )
        with _under(f"checks[{at}]"):
            found.setdefault(kind, _check(check))
    if "liveness" in found:  # It is not Running before that has passed.
        found.setdefault("readiness", replace(found["liveness"], delay_seconds=0))
    return found


def _check(check: plan_fields.ContainerCheck) -> Check:
    renamed = _CHECK_TIMES | {"retries": "retries"}
    fields = {own: getattr(check, name) for name, own in renamed.items() if getattr(check, name)}
    if check.execution:
        fields["exec"] = check.execution.command
    for kind in ("tcp", "http", "https"):
        if probe := getattr(check, kind):
            is_own = probe.host in (None, "", "localhost", "127.0.0.1")
            fields |= {kind: probe.port, "host": None if is_own else probe.host}
            if kind != "tcp":
                path = "/" + (probe.path or "").removeprefix("/")
                fields |= {"path": path, "headers": probe.headers or {}}
    return Check(**fields)
