"""What holds for containers wherever they run."""

from collections.abc import Iterator

import msgspec

from gpuyard.access.edits import RESERVED_VARIABLES, refuse_variables
from gpuyard.access.injection import RUNTIME_VARIABLES
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.containers import Container, parse_restart
from gpuyard.model.errors import InvalidField
from gpuyard.model.parts import OWN_FOLDER, parse_ports
from gpuyard.model.requests import Role
from gpuyard.model.workloads import Workload, changed_fields

SCRIPT_PATH = f"{OWN_FOLDER}/script"


def other_runtime(workload: Workload) -> str | None:
    """Return the runtime that it names, unless that is a GPU vendor's.

    gpuyard decides itself whether a vendor's runtime gives the devices.
    """
    is_vendors = any(row.has_runtime(workload.runtime) for row in VENDORS.values())
    return None if is_vendors else workload.runtime


def needs_default_shm(workload: Workload) -> bool:
    """Whether its /dev/shm would be an engine's 64 MiB, in which NCCL and DataLoaders fail."""
    has_gpus = any(each.gpus and each.gpus.count != 0 for _, each, _ in workload.members())
    return has_gpus and not (workload.shm_size or workload.host_ipc)


def check_common(workload: Workload) -> None:
    _check_encoding(workload)
    for name in workload.sysctls:
        if workload.host_network if name.startswith("net.") else workload.host_ipc:
            raise InvalidField(f"sysctls.{name}", "would change the host", "Leave it out.")
    for field, container, role in workload.members():
        try:
            refuse_variables(container, RESERVED_VARIABLES | RUNTIME_VARIABLES)
            _check_encoding(container)
            for error in _faults(container, role, workload):
                raise error
        except InvalidField as error:
            raise error.under(field) from None


def _check_encoding(part: Workload | Container) -> None:
    for field, value in changed_fields(part).items():
        try:
            msgspec.json.encode(None if field.endswith("containers") else value)
        except UnicodeEncodeError:
            problem = "is not UTF-8, which a container needs"
            raise InvalidField(field, problem, "Encode it so.") from None


def _faults(container: Container, role: Role, workload: Workload) -> Iterator[InvalidField]:
    if role == "sidecar" and parse_restart(container.restart or "always")[0] != "always":
        yield InvalidField("restart", "a sidecar always restarts", "Leave it out.")
    if not container.image:
        yield InvalidField("image", "is missing", "Name one, or run it as a local process.")
    if container.working_dir and not container.working_dir.startswith("/"):
        yield InvalidField("working_dir", "is relative", "In a container, write a full path.")
    if container.group and not (container.user or workload.user):
        yield InvalidField("group", "needs a user", "Give one too.")
    if workload.group and not (container.user or workload.user):
        yield InvalidField("user", "is needed, since the workload has a group", "Give one.")
    if container.ports and workload.network == "none":
        yield InvalidField("ports", "cannot be published without a network", "Leave them out.")
    for at, text in enumerate(container.ports if workload.host_network else ()):
        ports = parse_ports(text, "")
        if any(each.address or each.host_port not in (None, each.container_port) for each in ports):
            yield InvalidField(f"ports[{at}]", "cannot be mapped on the host's network", "Drop it.")
