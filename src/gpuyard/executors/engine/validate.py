"""What an engine cannot honour is refused by name, before anything is booked or made."""

import os
from collections.abc import Iterator

from gpuyard.clients.engine.discovery import Engine
from gpuyard.executors.containers import check_common, other_runtime
from gpuyard.model.containers import Container
from gpuyard.model.errors import InvalidField, quote, suggest
from gpuyard.model.parts import parse_millicores
from gpuyard.model.workloads import Workload


def check(workload: Workload, engine: Engine, *, sees_host_paths: bool = True) -> None:
    check_common(workload)
    if (runtime := other_runtime(workload)) and runtime not in engine.runtimes:
        problem = f"{engine.dialect.title} has no runtime {quote(runtime)}"
        raise InvalidField("runtime", problem, suggest(runtime, engine.runtimes))
    for field, container, _ in workload.members():
        for error in _faults(container, workload, engine):
            raise error.under(field)
        for error in _missing_paths(container) if sees_host_paths else ():
            raise error.under(field)


def _faults(container: Container, workload: Workload, engine: Engine) -> Iterator[InvalidField]:
    title = f"{'rootless ' * engine.rootless}{engine.dialect.title} {engine.version}"
    if container.cluster_resources:
        yield InvalidField("cluster_resources", f"{title} has none", "Leave it out.")
    ignored = engine.dialect.ignored_when_rootless if engine.rootless else ()
    for field in (*engine.unenforced, *ignored):
        owner = container.gpus if field.startswith("gpus.") else container
        if getattr(owner, field.removeprefix("gpus."), None):
            yield InvalidField(field, f"{title} cannot honour this", "Leave it out.")
    if container.cpus and parse_millicores(container.cpus) > 1000 * engine.cpus > 0:
        yield InvalidField("cpus", f"this host has only {engine.cpus}", "Ask for fewer.")
    user = container.user or workload.user or "root"
    for at, file in enumerate(container.files):
        if user != "root" and not user.isdecimal() and not int(file.mode, 8) & 0o004:
            problem = f"{user} could not read it, since only a numbered user can be its owner"
            yield InvalidField(f"files[{at}].mode", problem, "Give the user by number.")
    yield from _mount_faults(container, engine, title)


def _mount_faults(container: Container, engine: Engine, title: str) -> Iterator[InvalidField]:
    for at, file in enumerate(container.files):
        if set(engine.dialect.unsafe_in_mounts) & set(file.path):
            yield InvalidField(f"files[{at}].path", f"{title} cannot mount it", "Rename it.")
    for at, mount in enumerate(container.mounts):
        field, source = f"mounts[{at}]", os.path.join(mount.host_path or "", mount.subpath or "")
        unsafe = ":" if mount.relabel or mount.create else engine.dialect.unsafe_in_mounts
        for character in set(unsafe) & set(mount.path + (source if mount.host_path else "")):
            problem = f"{title} cannot mount a path with {quote(character)} in it"
            yield InvalidField(field, problem, "Mount it through a symbolic link.")
        if mount.engine_volume and mount.subpath:
            problem = "is for scratch volumes and host paths"
            yield InvalidField(f"{field}.subpath", problem, "Mount the whole volume.")
        if mount.relabel and not mount.host_path:
            yield InvalidField(f"{field}.relabel", "is for host paths", "Leave it out.")


def _missing_paths(container: Container) -> Iterator[InvalidField]:
    for at, mount in enumerate(container.mounts):
        source = os.path.join(mount.host_path or "", mount.subpath or "")
        if mount.host_path and not mount.create and _is_missing(source.rstrip("/") or "/"):
            problem = f"{quote(source)} does not exist"
            yield InvalidField(f"mounts[{at}].host_path", problem, "Create it.")


def _is_missing(path: str) -> bool:
    """Return whether the path is known to be absent. The engine may reach what we cannot see."""
    try:
        os.stat(path)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False
