"""A workload as a pod and the objects that it owns. No I/O."""

import base64
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.access.injection import NO_RUNTIME_DEVICES
from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.device_requests import Asked, request_of
from gpuyard.backends.kubernetes.naming import (
    HOSTNAME_LABEL,
    QUEUE_LABEL,
    WORKLOAD,
    Json,
    Note,
    api_version,
    dns_label,
)
from gpuyard.backends.kubernetes.security import security_context
from gpuyard.backends.kubernetes.validate import LOOPBACK
from gpuyard.executors.containers import SCRIPT_PATH, needs_default_shm, other_runtime
from gpuyard.model.containers import Container, parse_restart
from gpuyard.model.errors import InvalidField
from gpuyard.model.parts import Check, File, Port, parse_millicores, parse_ports
from gpuyard.model.requests import NO_GPUS, Role
from gpuyard.model.secrets import masked
from gpuyard.model.units import parse_bytes
from gpuyard.model.workloads import Workload

_RESTART = {"no": "Never", "on-failure": "OnFailure", "always": "Always"}
_PULL = {"missing": "IfNotPresent", "always": "Always", "never": "Never"}
_NO_DEVICES = Asked(env={**NO_RUNTIME_DEVICES, "GPUYARD_DEVICES": "", "GPUYARD_MEMORY_BYTES": ""})
_EAGER_SECONDS, _FOR_EVER = 2, 1_000_000
# All of an object's annotations may have 256 KiB.
_MOST_DESCRIBED_CHARACTERS = 64_000
_MOST_DESCRIBED_TASKS = 10


class Setting(Struct, frozen=True, kw_only=True):
    """The facts that a pod takes from outside its workload."""

    name: str
    namespace: str
    owner: str
    digest: str
    grace_seconds: float
    asked: Mapping[str, Asked]
    # By container: the caller's variables that it names.
    passed: Mapping[str, Mapping[str, str]]
    node: str | None = None
    hostname: str = ""
    node_selector: Mapping[str, str] = {}
    queue: str | None = None
    service_type: str = "ClusterIP"
    # A registry, a user and a password.
    login: tuple[str, str, str] | None = None
    # The pod will get a /dev/shm from gpuyard's own.
    inherits_shm: bool = False
    stdin: bool = False
    tty: bool = False


def _given(**fields: object) -> Json:
    """Return the fields that are not empty, leaving the rest to Kubernetes. A 0 is not empty."""
    return {
        key: value for key, value in fields.items() if value or (value == 0 and value is not False)
    }


def _literal(text: str) -> str:
    """Escape the text, in which the kubelet would expand $(NAME) and halve $$."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _number(account: str | None) -> int | None:
    return None if account is None else 0 if account == "root" else int(account)


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode(errors="surrogateescape")).decode()


class _Builder:
    def __init__(self, workload: Workload, setting: Setting) -> None:
        self._workload, self._setting = workload, setting
        self.name = dns_label(setting.name)
        self.volumes: dict[str, Json] = {}
        self.dependents: dict[tuple[str, str], Json] = {}
        self.ports: list[Port] = []
        self.file_group: int | None = None
        self._has_shm_volume = bool(workload.shm_size and not workload.host_ipc) or (
            needs_default_shm(workload) and not setting.inherits_shm
        )

    def dependent(self, kind: str, suffix: str, **body: object) -> str:
        name = dns_label(f"{self.name}-{suffix}") if suffix else self.name
        self.dependents[kind, name] = {
            "apiVersion": api_version(kind),
            "kind": kind,
            "metadata": {
                "name": name,
                "namespace": self._setting.namespace,
                "labels": {WORKLOAD: self.name},
            },
            **body,
        }
        return name

    def container(self, container: Container, role: Role) -> Json:
        setting, is_main = self._setting, container is self._workload.main
        asked = setting.asked.get(container.name, _NO_DEVICES)
        limits = _given(
            cpu=container.cpus and f"{parse_millicores(container.cpus)}m",
            memory=container.memory and str(parse_bytes(container.memory, "memory")),
        )
        # Liveness begins, and what follows a sidecar starts, once the startup probe has passed.
        ready = container.readiness
        eager = ready and {"periodSeconds": min(math.ceil(ready.interval_seconds), _EAGER_SECONDS)}
        return _given(
            name=dns_label(container.name),
            image=container.image,
            imagePullPolicy=_PULL[container.pull],
            command=list(map(_literal, container.program(SCRIPT_PATH))),
            args=list(map(_literal, container.args)),
            workingDir=container.working_dir,
            env=list(self._variables(container, asked)),
            ports=self._ports(container),
            resources=_given(
                limits={**container.cluster_resources, **limits, **asked.limits},
                claims=self._claim(container, role, asked),
            ),
            volumeMounts=list(self._mounts(container)),
            securityContext=_given(
                runAsUser=_number(container.user),
                runAsGroup=_number(container.group),
                readOnlyRootFilesystem=container.read_only_root,
                privileged=container.privileged,
                capabilities=_given(
                    add=_capabilities(container.cap_add), drop=_capabilities(container.cap_drop)
                ),
            )
            | security_context(container),
            startupProbe=ready
            and eager
            and _probe(ready) | eager | {"failureThreshold": _FOR_EVER},
            readinessProbe=ready and _probe(ready),
            livenessProbe=container.liveness and _probe(container.liveness),
            restartPolicy=role == "sidecar" and "Always",
            stdin=is_main and setting.stdin,
            stdinOnce=is_main and setting.stdin,
            tty=is_main and setting.tty,
        )

    def _variables(self, container: Container, asked: Asked) -> Iterator[Json]:
        # Passed variables are mostly tokens, and more people can read a pod than a secret.
        if passed := self._setting.passed.get(container.name):
            data = {f"v{at}": _encoded(value) for at, value in enumerate(passed.values())}
            secret = self.dependent("Secret", f"{container.name}-env", data=data)
            for name, key in zip(passed, data, strict=True):
                yield {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
        for name, value in {**asked.env, **container.env}.items():
            yield {"name": name, "value": _literal(value)}

    def _ports(self, container: Container) -> list[Json]:
        own = [port for text in container.ports for port in parse_ports(text, "ports")]
        self.ports += [port for port in own if port.address not in LOOPBACK]
        pairs = dict.fromkeys((port.container_port, port.protocol.upper()) for port in own)
        return [{"containerPort": number, "protocol": protocol} for number, protocol in pairs]

    def _claim(self, container: Container, role: Role, asked: Asked) -> list[Json]:
        """Return its claims.

        An init container that asks for the same as the main one shares its claim.
        """
        main = self._workload.main
        if not asked.claim:
            return []
        owner = dns_label(
            (main if role == "init" and container.gpus == main.gpus else container).name
        )
        name = self.dependent("ResourceClaim", f"{owner}-gpus", spec={"devices": asked.claim})
        return [{"name": name}]

    def _volume(self, name: str, **source: object) -> str:
        name = dns_label(name)
        self.volumes[name] = {"name": name, **source}
        return name

    def _mounts(self, container: Container) -> Iterator[Json]:
        own = dns_label(container.name)
        for at, mount in enumerate(container.mounts):
            subpath = mount.subpath
            if mount.host_path:
                path, subpath = "/".join(filter(None, [mount.host_path, subpath])), None
                name = self._volume(f"host-{own}-{at}", hostPath={"path": path})
            elif mount.tmpfs:
                name = self._volume(f"tmpfs-{own}-{at}", emptyDir=_in_memory(mount.size))
            elif mount.volume:
                name = self._volume(f"scratch-{mount.volume}", emptyDir={})
            else:
                name = self._volume(
                    f"kept-{mount.engine_volume}",
                    persistentVolumeClaim={"claimName": mount.engine_volume},
                )
            yield _given(name=name, mountPath=mount.path, subPath=subpath, readOnly=mount.read_only)
        taken = {mount.path for mount in container.mounts}
        if container.read_only_root and "/tmp" not in taken:
            yield {"name": self._volume(f"tmp-{own}", emptyDir={}), "mountPath": "/tmp"}
        if self._has_shm_volume and "/dev/shm" not in taken:
            memory = _in_memory(self._workload.shm_size)
            yield {"name": self._volume("shm", emptyDir=memory), "mountPath": "/dev/shm"}
        yield from self._files(container)

    def _files(self, container: Container) -> Iterator[Json]:
        files = {
            f"file-{at}": (x.path, x.content, int(x.mode, 8))
            for at, x in enumerate(container.files)
        }
        if container.script:
            files["script"] = SCRIPT_PATH, container.script_text(), 0o555
        if not files:
            return
        source = self.dependent(
            "ConfigMap", f"{container.name}-files", data={key: x[1] for key, x in files.items()}
        )
        items = [{"key": key, "path": key, "mode": mode} for key, (_, _, mode) in files.items()]
        name = self._volume(f"files-{container.name}", configMap={"name": source, "items": items})
        for key, (path, _, _) in files.items():
            yield {"name": name, "mountPath": path, "subPath": key, "readOnly": True}
        # They belong to root, so a private one reaches its user through the pod's group.
        user = _number(container.user or self._workload.user)
        if user and any(map(_is_private, container.files)):
            self.file_group = _number(container.group or self._workload.group) or user


def _in_memory(size: str | None) -> Json:
    """Return a volume in memory.

    Without a size, it may take the pod's limit or the node's memory.
    """
    return _given(medium="Memory", sizeLimit=size and str(parse_bytes(size, "size")))


def _runtime_class(workload: Workload, common: Asked) -> str | None:
    name = other_runtime(workload)
    if name and common.runtime_class not in (None, name):
        problem = f"its GPUs need the RuntimeClass {common.runtime_class}"
        raise InvalidField("runtime", problem, "Leave it out.")
    return name or common.runtime_class


def _is_private(file: File) -> bool:
    return not int(file.mode, 8) & 0o004


def _capabilities(names: Any) -> list[str]:
    return [name.upper().removeprefix("CAP_") for name in names]


def _probe(check: Check) -> Json:
    host = "127.0.0.1" if check.host == "localhost" else check.host
    port = check.http or check.https
    headers = [{"name": name, "value": value} for name, value in check.headers.items()]
    return _given(
        exec=check.exec and {"command": list(map(_literal, check.exec))},
        tcpSocket=check.tcp and _given(port=check.tcp, host=host),
        httpGet=port
        and _given(
            port=port,
            host=host,
            path=check.path,
            scheme=check.https and "HTTPS",
            httpHeaders=headers,
        ),
        initialDelaySeconds=math.ceil(check.delay_seconds) or None,
        periodSeconds=math.ceil(check.interval_seconds),
        timeoutSeconds=math.ceil(check.timeout_seconds),
        failureThreshold=check.retries,
    )


def _for_the_pod(workload: Workload, setting: Setting) -> Asked:
    """Return what is asked for the whole pod. Its containers must agree on the filters."""
    terms = {
        name: (x.annotations, x.runtime_class, x.node_label) for name, x in setting.asked.items()
    }
    for name in (name for name, each in terms.items() if each != next(iter(terms.values()))):
        problem = (
            "differs from another container's in its vendor, model, devices, policy or isolation"
        )
        raise InvalidField(
            f"{workload.field_of(name)}.gpus", problem, "A pod has one set of those."
        )
    return next(iter(setting.asked.values()), Asked())


def _placing(labels: Mapping[str, str], setting: Setting, common: Asked) -> Json:
    """Return the fields that place the pod.

    One that Kueue gates may not name its node, and only a scheduler grants devices.
    """
    is_scheduled = QUEUE_LABEL in labels or any(x.needs_scheduler for x in setting.asked.values())
    selector, affinity = dict(setting.node_selector), None
    if setting.node and is_scheduled:
        selector[HOSTNAME_LABEL] = setting.hostname
    if common.node_label:
        term = {"key": common.node_label[0], "operator": "In", "values": common.node_label[1]}
        required = {"nodeSelectorTerms": [{"matchExpressions": [term]}]}
        affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    tainted = {each.taint for each in setting.asked.values()}
    return _given(
        nodeName=not is_scheduled and setting.node,
        nodeSelector=selector,
        affinity=affinity,
        tolerations=[
            {"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in sorted(tainted)
        ],
    )


def _service(builder: _Builder, namespace: str, kind: str) -> tuple[Port, ...]:
    address = f"{builder.name}.{namespace}.svc"
    ports = dict.fromkeys(
        Port(
            address=address,
            host_port=x.host_port or x.container_port,
            container_port=x.container_port,
            protocol=x.protocol,
        )
        for x in builder.ports
    )
    listed = [
        {
            "name": f"{x.protocol}-{x.host_port}",
            "port": x.host_port,
            "targetPort": x.container_port,
            "protocol": x.protocol.upper(),
        }
        for x in ports
    ]
    if listed:
        spec = {"type": kind, "selector": {WORKLOAD: builder.name}, "ports": listed}
        builder.dependent("Service", "", spec=spec)
    return tuple(ports)


def _pull_secrets(builder: _Builder, login: tuple[str, str, str] | None) -> list[Json]:
    if not login:
        return []
    auths = json.dumps({"auths": {login[0]: {"username": login[1], "password": login[2]}}})
    data = {".dockerconfigjson": _encoded(auths)}
    return [
        {
            "name": builder.dependent(
                "Secret", "pull", type="kubernetes.io/dockerconfigjson", data=data
            )
        }
    ]


def plan(workload: Workload, setting: Setting) -> list[Json]:
    """Return the workload's manifests, the pod first."""
    builder, main, common = (
        _Builder(workload, setting),
        workload.main,
        _for_the_pod(workload, setting),
    )
    built = [(builder.container(each, role), each, role) for _, each, role in workload.members()]
    labels = {
        **workload.labels,
        **({QUEUE_LABEL: setting.queue} if setting.queue else {}),
        WORKLOAD: builder.name,
    }
    groups = dict.fromkeys(map(_number, (*workload.extra_groups, *main.extra_groups)))
    spec = _given(
        # Kubernetes' sidecars are init containers that last.
        initContainers=[body for body, _, role in built if role != "main"],
        containers=[body for body, _, role in built if role == "main"],
        volumes=list(builder.volumes.values()),
        restartPolicy=_RESTART[parse_restart(main.restart or workload.restart)[0]],
        terminationGracePeriodSeconds=max(math.ceil(setting.grace_seconds), 1),
        activeDeadlineSeconds=math.ceil(workload.time_limit_seconds or 0) or None,
        hostNetwork=workload.host_network,
        dnsPolicy=workload.host_network and "ClusterFirstWithHostNet",
        hostIPC=workload.host_ipc,
        # The sandbox is then the first process, and reaps orphans as an init does.
        shareProcessNamespace=workload.share_pid or main.init,
        securityContext=_given(
            runAsUser=_number(workload.user),
            runAsGroup=_number(workload.group),
            supplementalGroups=list(groups),
            fsGroup=builder.file_group,
            fsGroupChangePolicy=builder.file_group and "OnRootMismatch",
            sysctls=[{"name": name, "value": value} for name, value in workload.sysctls.items()],
        ),
        imagePullSecrets=_pull_secrets(builder, setting.login),
        # Under its own name, or a kubelet of 1.34 would not show its devices' health.
        resourceClaims=[
            {"name": name, "resourceClaimName": name}
            for kind, name in builder.dependents
            if kind == "ResourceClaim"
        ],
        runtimeClassName=_runtime_class(workload, common),
        **_placing(labels, setting, common),
    )
    ports, described = (
        _service(builder, setting.namespace, setting.service_type),
        # An array's texts are stored apart, and may be a million.
        replace(workload, tasks=workload.tasks[:_MOST_DESCRIBED_TASKS]).described(),
    )
    asking = [each.gpus for _, each, _ in workload.members() if each.name in setting.asked]
    note = Note(
        version=annotations.VERSION,
        name=setting.name,
        owner=setting.owner,
        digest=setting.digest,
        request="; ".join(request_of(each or NO_GPUS).describe() for each in asking or [None]),
        containers={body["name"]: (each.name, role) for body, each, role in built},
        ports=ports,
        dependents=tuple(builder.dependents),
        hidden=tuple(common.annotations),
        command=tuple(word[:1000] for word in masked([*main.program("(script)"), *main.args])[:50]),
        described=described if len(json.dumps(described)) < _MOST_DESCRIBED_CHARACTERS else None,
    )
    metadata = {
        "name": builder.name,
        "namespace": setting.namespace,
        "labels": labels,
        "annotations": {
            **workload.annotations,
            **common.annotations,
            WORKLOAD: annotations.encode(note),
        },
    }
    spec |= {"automountServiceAccountToken": False, "enableServiceLinks": False}
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec},
        *builder.dependents.values(),
    ]
