"""Before anything is booked: the engine, the workload as it will run there, and its images."""

import os
from collections.abc import Collection, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from gpuyard.access.extra_nodes import extra_nodes
from gpuyard.access.host_files import owning_groups
from gpuyard.access.injection import InjectionMethod, container_edits
from gpuyard.access.shares import Share
from gpuyard.clients.engine.api import Api
from gpuyard.clients.engine.discovery import Engine, find_engine
from gpuyard.executors.caller import Caller
from gpuyard.executors.containers import needs_default_shm, other_runtime
from gpuyard.executors.engine import images, validate
from gpuyard.executors.engine.plan import EnginePlan, Identity, Target, plan
from gpuyard.executors.interface import Granted, JobSpec, Streams
from gpuyard.hardware.vendors import vendors_of
from gpuyard.images.names import full_name
from gpuyard.inputs.settings import Settings
from gpuyard.inputs.text import read_file
from gpuyard.model.containers import Container
from gpuyard.model.errors import EngineError, InvalidField
from gpuyard.model.parts import parse_security_option
from gpuyard.model.requests import NO_GPUS
from gpuyard.model.units import parse_bytes
from gpuyard.model.workloads import Workload


def spec_for(
    wanted_engine: str,
    settings: Settings,
    env: Mapping[str, str],
    workload: Workload,
    caller: Caller,
    streams: Streams,
) -> JobSpec:
    """Return the job's spec, which holds nothing of the caller's environment unasked."""
    engine = find_engine(wanted_engine, {**caller.env, **env})

    def resolved(containers: Sequence[Container]) -> list[Container]:
        return [_resolved(each, caller, settings.registry, engine) for each in containers]

    workload = replace(
        workload,
        containers=resolved(workload.containers),
        init_containers=resolved(workload.init_containers),
    )
    folders = settings.cdi_folders
    if not folders and (settings.sysroot or not settings.simulate):
        folders = tuple((settings.sysroot or "").rstrip("/") + f for f in engine.cdi_folders)
    target = Target(
        engine=engine,
        injection=InjectionMethod(
            cdi_folders=folders if engine.cdi_folders else (),
            runtimes=() if other_runtime(workload) else engine.runtimes,
            method=settings.device_access,
            sysroot=settings.sysroot,
            vendors=settings.vendors,
            device_variables=settings.device_variables,
        ),
        bind_address=settings.bind_address or "",
        log_bytes=parse_bytes(settings.log_size, "log_size"),
        stdin=streams.stdin,
        tty=streams.tty,
    )
    if settings.mirror:
        from gpuyard.executors.engine.mirror import prepared

        workload, target = prepared(settings, workload, target)
    validate.check(workload, engine, sees_host_paths=not settings.mirror)
    for field, container, _ in workload.members():
        try:
            extra_nodes(container.device_nodes, settings.sysroot, vendors_of(settings.vendors))
        except InvalidField as error:
            raise error.under(field) from None
    inherited = (mount["Target"] for mount in (target.mirror or {}).get("mounts", ()))
    if needs_default_shm(workload) and "/dev/shm" not in inherited:
        # What the kernel gives a host's own. It is a limit, and takes no memory until it is used.
        half_of_memory_bytes = os.sysconf("SC_PHYS_PAGES") // 2 * os.sysconf("SC_PAGE_SIZE")
        target = replace(target, default_shm_bytes=half_of_memory_bytes)
    return JobSpec(workload, replace(caller, env={}), msgspec.to_builtins(target), engine.name)


def _resolved(
    container: Container, caller: Caller, registry: str | None, engine: Engine
) -> Container:
    def full_path(path: str) -> str:
        return os.path.abspath(os.path.join(caller.working_dir, os.path.expanduser(path)))

    def with_profile(option: str) -> str:
        name, value = parse_security_option(option, "security_options")
        if name != "seccomp" or value in ("unconfined", "builtin"):
            return option
        content = read_file(path := full_path(value))
        return f"seccomp={content if engine.dialect.takes_seccomp_content else path}"

    passed = {name: caller.env[name] for name in container.pass_env if name in caller.env}
    return replace(
        container,
        image=container.image and full_name(container.image, registry),
        env=passed | dict(container.env),
        security_options=tuple(map(with_profile, container.security_options)),
        mounts=tuple(
            replace(mount, host_path=mount.host_path and full_path(mount.host_path))
            for mount in container.mounts
        ),
    )


def _folders_to_make(workload: Workload) -> tuple[str, ...]:
    mounts = (mount for _, each, _ in workload.members() for mount in each.mounts if mount.create)
    return tuple(os.path.join(mount.host_path or "", mount.subpath or "") for mount in mounts)


def target_of(spec: JobSpec) -> Target:
    return msgspec.convert(spec.target, Target)


def _always_pulled(spec: JobSpec) -> set[str | None]:
    return {each.image for _, each, _ in spec.workload.members() if each.pull == "always"}


def images_here(spec: JobSpec) -> dict[str, dict[str, str]]:
    """Return the variables of each image that the engine has and need not pull again."""
    api = Api(target_of(spec).engine.address)
    names = {each.image or "" for _, each, _ in spec.workload.members()} - _always_pulled(spec)
    return {name: found for name in names if (found := images.variables(api, name)) is not None}


def images_to_pull(spec: JobSpec, here: Collection[str]) -> list[str]:
    wanted: list[str] = []
    for _, container, _ in spec.workload.members():
        if (image := container.image or "") not in (*here, *wanted):
            if container.pull == "never" and image not in _always_pulled(spec):
                cause = f"the image {image} is not here, and its pull policy is never"
                raise EngineError(cause, "Load or pull it first.", 404)
            wanted.append(image)
    return wanted


def plan_for(spec: JobSpec, granted: Granted) -> EnginePlan:
    target, inventory, edits, obstacles = target_of(spec), granted.inventory, {}, {}
    for _, container, _ in spec.workload.members():
        own = [grant for grant in granted.grants or () if grant.container == container.name]
        gpus = container.gpus or NO_GPUS
        injection = target.injection
        if target.mirror and container.privileged and injection.device_variables == "numbers":
            # Our own container may see only some cards, so its numbers are not the host's.
            injection = replace(injection, device_variables="uuids")
        found = container_edits(own, gpus, inventory, injection, privileged=container.privileged)
        if inventory.simulated:  # Its CPUs and NUMA nodes need not exist here.
            found = replace(
                found,
                cpus=tuple(cpu for cpu in found.cpus if cpu < target.engine.cpus),
                memory_nodes=tuple(node for node in found.memory_nodes if node == 0),
            )
        share = granted.shares.get(container.name)
        if share and (why := _limiter_obstacle(target, share)):
            obstacles[container.name], share = why, None
        nodes = extra_nodes(
            container.device_nodes, injection.sysroot, vendors_of(injection.vendors)
        )
        groups = dict.fromkeys((*found.groups, *owning_groups(x.host_path for x in nodes)))
        edits[container.name] = replace(
            found, share=share, extra_nodes=tuple(nodes), groups=tuple(groups)
        )
    who = Identity(
        id=granted.id,
        name=granted.name,
        grace_seconds=granted.grace_seconds,
        env=granted.identity_env,
    )
    planned = replace(
        plan(spec.workload, who, target, edits),
        obstacles=obstacles,
        folders_to_make=() if target.mirror else _folders_to_make(spec.workload),
        stdin=target.stdin,
        tty=target.tty,
    )
    if target.mirror:
        from gpuyard.executors.engine.mirror import mirrored

        return mirrored(planned, target, edits)
    return planned


def _limiter_obstacle(target: Target, share: Share) -> str:
    why = share.host_obstacle(target.engine.dialect.unsafe_in_mounts)
    if target.mirror and not why:
        from gpuyard.executors.engine.mirror import limiter_obstacle

        return limiter_obstacle(target, share)
    return why
