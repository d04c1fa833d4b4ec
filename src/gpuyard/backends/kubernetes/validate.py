"""What a pod cannot honour is refused by name, before anything is made."""

from collections.abc import Iterator

from gpuyard.access.extra_nodes import is_gpu_node
from gpuyard.backends.kubernetes.security import security_context
from gpuyard.executors.containers import check_common
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.containers import Container, parse_restart
from gpuyard.model.errors import InvalidField, quote
from gpuyard.model.parts import parse_device_node, parse_ports
from gpuyard.model.requests import Role
from gpuyard.model.workloads import Workload

LOOPBACK = ("127.0.0.1", "::1")
_LEAVE_OUT = "Leave it out."
_NO_ORDER = "a cluster starts no pod after another", "Run `gpuyard wait NAME &&` before it."
# The fields that only this host's queue can honour, each with why and a remedy.
HOST_ONLY = {
    "priority": ("a cluster orders pods by its own classes", "Use --queue."),
    "preemptible": ("a cluster preempts by its own classes", "Use --queue."),
    "warn_signal": ("a kubelet sends a pod only SIGTERM", "Handle that, within --grace."),
    "after": _NO_ORDER,
    "after_any": _NO_ORDER,
    "on_end": ("nothing of gpuyard's watches a pod end", "Run it after `gpuyard wait NAME`."),
    "output": ("a node keeps its pods' logs itself", "Run: gpuyard logs -f NAME > FILE"),
}


def check(workload: Workload) -> None:
    check_common(workload)
    for field, (problem, remedy) in HOST_ONLY.items():
        if getattr(workload, field):
            raise InvalidField(field, problem, remedy)
    policy, most_restarts = parse_restart(workload.main.restart or workload.restart)
    if most_restarts:
        raise InvalidField("restart", "Kubernetes counts no restarts of a pod", "Use --retries.")
    if policy != "no" and (workload.array or workload.tasks):
        raise InvalidField("restart", "a Job gives each attempt a new pod", "Use --retries.")
    if workload.network:
        raise InvalidField("network", "a pod has the cluster's, or the host's", _LEAVE_OUT)
    for error in _account_faults(workload):
        raise error
    for field, container, role in workload.members():
        for error in (*_faults(container, role, workload), *_account_faults(container)):
            raise error.under(field)


def _account_faults(owner: Workload | Container) -> Iterator[InvalidField]:
    named = [("user", owner.user), ("group", owner.group)]
    for field, name in (*named, *(("extra_groups", each) for each in owner.extra_groups)):
        if name and name != "root" and not name.isdecimal():
            yield InvalidField(
                field, f"Kubernetes cannot look {quote(name)} up", "Give its number."
            )


def _access_faults(container: Container, workload: Workload) -> Iterator[InvalidField]:
    for at, text in enumerate(container.device_nodes):
        if not is_gpu_node(parse_device_node(text, "").host_path, VENDORS):
            problem = f"a pod gets {quote(text)} only from a device plugin"
            yield InvalidField(f"device_nodes[{at}]", problem, "Ask for it in cluster_resources.")
    if container.init and not workload.share_pid and len(list(workload.members())) > 1:
        problem = "in a pod, it would let all containers see each other's processes"
        yield InvalidField("init", problem, "Add share_pid: true, or leave it out.")
    try:
        security_context(container)
    except InvalidField as error:
        yield error


def _faults(container: Container, role: Role, workload: Workload) -> Iterator[InvalidField]:
    if container.ulimits:
        yield InvalidField("ulimits", "Kubernetes leaves them to each node's runtime", _LEAVE_OUT)
    yield from _access_faults(container, workload)
    policy = parse_restart(workload.main.restart or workload.restart)
    own = parse_restart(container.restart or workload.restart)
    if (role == "main" and own != policy) or (
        role == "init" and container.restart and own != policy
    ):
        yield InvalidField("restart", "a pod has one policy", "Give it to the workload.")
    if own[1]:
        yield InvalidField("restart", "Kubernetes counts no restarts of a pod", "Use on-failure.")
    if any(
        set(each.extra_groups) < set(container.extra_groups) for _, each, _ in workload.members()
    ):
        yield InvalidField("extra_groups", "a pod has one set", "Give them to the workload.")
    for at, mount in enumerate(container.mounts):
        if mount.relabel:
            yield InvalidField(f"mounts[{at}].relabel", "Kubernetes cannot honour this", _LEAVE_OUT)
        if mount.host_path and not mount.host_path.startswith("/"):
            problem = (
                f"{quote(mount.host_path)} is on this machine, and a pod sees its node's files"
            )
            yield InvalidField(f"mounts[{at}].host_path", problem, "Write a full path on the node.")
    for at, text in enumerate(container.ports):
        if any(
            port.address not in ("", "0.0.0.0", "::", *LOOPBACK) for port in parse_ports(text, "")
        ):
            yield InvalidField(
                f"ports[{at}]", "a Service has an address of its own", "Leave it out."
            )
    for name in ("readiness", "liveness"):
        if (given := getattr(container, name)) and given.host and not workload.host_network:
            yield InvalidField(f"{name}.host", "a kubelet checks a pod's own address", _LEAVE_OUT)
