"""What the pods of workloads take from our own pod."""

import os
import re
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuyard.backends.kubernetes import contexts
from gpuyard.backends.kubernetes.naming import Json, collection, dns_label
from gpuyard.clients.kube.api import Api
from gpuyard.clients.kube.objects import Object, segment
from gpuyard.executors.mirror.paths import OwnMount, Paths, is_within, kernel_mounts, out_of_reach
from gpuyard.executors.mirror.rules import TOKEN_FOLDER, Rules, check_name, is_token_file
from gpuyard.model.containers import Container
from gpuyard.model.errors import ClusterError, NotFound
from gpuyard.model.parts import Mount
from gpuyard.model.workloads import Workload
from gpuyard.node.context import NodeContext
from gpuyard.system.sysfs import list_names, read_text

_CLAIM = "persistentVolumeClaim"
_NAMESPACED = (_CLAIM, "configMap", "secret")
_SHAREABLE = ("hostPath", "nfs", "image", *_NAMESPACED)
_OTHER_NAMESPACE = "it belongs to another namespace than the workload's"


def _read(api: Api, kind: str, namespace: str, name: str, *absent: int) -> Json | None:
    try:
        found: Json = msgspec.json.decode(
            api.call("GET", f"{collection(kind, namespace)}/{segment(name)}")
        )
    except ClusterError as error:
        if error.status not in absent:
            raise
        return None
    return found


def find(api: Api, given: str | None, usual_namespace: str) -> tuple[Json, Json]:
    """Return our pod, and our container in it. The kubelet's mounts name both."""
    roots = "\n".join(
        x.root for x in kernel_mounts() if x.path in ("/etc/hosts", "/dev/termination-log")
    )
    uid = next(iter(re.findall(r"/([0-9a-f-]{32,36})/(?:etc-hosts|containers/)", roots)), None)
    namespace, _, name = (given or os.uname().nodename).rpartition("/")
    namespace = namespace or read_text(f"{TOKEN_FOLDER}/namespace") or usual_namespace
    pod = _read(api, "Pod", namespace, name, HTTPStatus.NOT_FOUND)
    if not given and uid and not (pod and pod["metadata"]["uid"] == uid):
        # On the host's network, or with a host name of its own.
        listed: list[Object] = []
        api.list_into(collection("Pod", namespace), {}, Object, listed.append)
        names = (each.metadata.name for each in listed if each.metadata.uid == uid)
        pod = next(
            (_read(api, "Pod", namespace, each, HTTPStatus.NOT_FOUND) for each in names), None
        )
    if pod is None:
        raise NotFound(
            f"mirror is on, but gpuyard's own pod, {name}, is not in the namespace {namespace}",
            "Give it as GPUYARD_MIRROR_NAME=NAMESPACE/POD, or turn mirror off.",
        )
    spec = pod["spec"]
    by_name = {x["name"]: x for x in (*spec["containers"], *spec.get("initContainers", ()))}
    wanted = (*re.findall(r"/containers/([^/\n]+)/", roots), "default", *by_name)
    return pod, next(by_name[each] for each in wanted if each in by_name)


class PodMirror:
    """What workloads in `namespace`, or else in the usual one, inherit from our own pod."""

    def __init__(self, ctx: NodeContext, namespace: str | None) -> None:
        place, pods = contexts.current(ctx, None)
        self._ctx, self.api = ctx, pods.api
        self.pod, self.container = find(self.api, ctx.settings.mirror_name, place.namespace)
        self._spec, self._namespace = self.pod["spec"], self.pod["metadata"]["namespace"]
        self._is_near = (namespace or place.namespace) == self._namespace
        self._volumes = {each["name"]: each for each in self._spec.get("volumes", ())}
        given = self.container.get("volumeMounts", ())
        self._paths = Paths(
            mounts=tuple(map(self._own_mount, given)), host_folders=ctx.settings.mirror_host_paths
        )
        self._rules = Rules(ctx.settings, self._paths)
        self._claim_modes: dict[str, list[str]] = {}
        self.withheld: dict[str, str] = {}
        self.env = [
            each
            for each in self.container.get("env", ())
            if self._passes(f"variable {each['name']}", self._variable_obstacle(each))
        ]
        self.mounts = [
            each
            for each, own in zip(given, self._paths.mounts, strict=True)
            if self._passes(f"mount {own.path}", self._mount_obstacle(each, own))
        ]
        self.devices = [
            each
            for each in self.container.get("volumeDevices", ())
            if self._passes(f"device {each['devicePath']}", self._device_obstacle(each))
        ]
        if self.container.get("envFrom"):
            self.withheld["envFrom"] = "its variables could not be told apart"
        security = self._spec.get("securityContext", {})
        groups = (*security.get("supplementalGroups", ()), security.get("fsGroup"))
        self.groups = [each for each in groups if each is not None]
        self.runtime = self._spec.get("runtimeClassName")
        self.pull_secrets = self._spec.get("imagePullSecrets", []) if self._is_near else []

    def _passes(self, title: str, why: str) -> bool:
        if why:
            self.withheld[title] = why
        return not why

    def _own_mount(self, given: Json) -> OwnMount:
        volume = {} if given.get("subPathExpr") else self._volumes[given["name"]]
        subpath, claim = given.get("subPath", ""), volume.get(_CLAIM, {})
        folder = volume.get("hostPath", {}).get("path")
        return OwnMount(
            path=os.path.normpath(given["mountPath"]),
            host_path=folder and os.path.normpath(os.path.join(folder, subpath)),
            volume=claim.get("claimName"),
            subpath=subpath,
            read_only=bool(given.get("readOnly") or claim.get("readOnly")),
        )

    def _variable_obstacle(self, given: Json) -> str:
        source, name = given.get("valueFrom", {}), given["name"]
        if why := self._rules.variable(name, f"{given.get('value')} {os.environ.get(name)}"):
            return why
        if source.keys() - {"secretKeyRef", "configMapKeyRef"}:
            return "it is about gpuyard's own container"
        return _OTHER_NAMESPACE if source and not self._is_near else ""

    def _mount_obstacle(self, given: Json, own: OwnMount) -> str:
        if why := self._rules.mount(own) or self._volume_obstacle(given["name"]):
            return why
        if "secret" in self._volumes[given["name"]]:
            files = (f"{own.path}/{name}" for name in list_names(own.path))
            if not os.access(own.path, os.R_OK) or any(map(is_token_file, files)):
                return "it may hold a service account's token"
        return "it is about gpuyard's own container" if given.get("subPathExpr") else ""

    def _device_obstacle(self, given: Json) -> str:
        path = given["devicePath"]
        return self._rules.device(path, path) or self._volume_obstacle(given["name"])

    def _volume_obstacle(self, name: str) -> str:
        volume = self._volumes[name]
        if volume.keys().isdisjoint(_SHAREABLE):
            return "only gpuyard's own pod has it"
        if not (self._is_near or volume.keys().isdisjoint(_NAMESPACED)):
            return _OTHER_NAMESPACE
        if _CLAIM in volume and "ReadWriteOncePod" in self._modes(volume[_CLAIM]["claimName"]):
            return "its claim is for one pod"
        return ""

    def _modes(self, claim: str) -> list[str]:
        """Return a volume claim's access modes.

        One that we may not read is taken to be for one node.
        """
        if claim not in self._claim_modes:
            kind = "PersistentVolumeClaim"
            found = _read(
                self.api, kind, self._namespace, claim, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND
            )
            self._claim_modes[claim] = found["spec"]["accessModes"] if found else ["ReadWriteOnce"]
        return self._claim_modes[claim]

    def prepared(self, workload: Workload) -> tuple[Workload, str | None]:
        """Return the workload with the node's paths, and our node if its files are only there."""
        check_name(workload)
        used = [self._volumes[each["name"]] for each in (*self.mounts, *self.devices)]
        claims = [each[_CLAIM]["claimName"] for each in used if _CLAIM in each]
        is_tied = any("hostPath" in each for each in used)

        def outside(mount: Mount, field: str) -> Mount:
            nonlocal is_tied
            if not mount.host_path:
                return mount
            path = os.path.abspath(os.path.join(mount.host_path, mount.subpath or ""))
            found = self._paths.outside(path) or OwnMount(path=path)
            mount = replace(mount, read_only=mount.read_only or found.read_only)
            if found.host_path:
                is_tied = True
                return replace(mount, host_path=found.host_path, subpath=None)
            if not (found.volume and self._is_near) or "ReadWriteOncePod" in self._modes(
                found.volume
            ):
                raise out_of_reach(field, path)
            claims.append(found.volume)
            subpath = found.subpath or None
            return replace(mount, host_path=None, engine_volume=found.volume, subpath=subpath)

        def translated(container: Container) -> Container:
            field = f"{workload.field_of(container.name)}.mounts"
            mounts = [
                outside(x, f"{field}[{at}].host_path") for at, x in enumerate(container.mounts)
            ]
            return replace(container, mounts=tuple(mounts))

        changed = replace(
            workload,
            containers=list(map(translated, workload.containers)),
            init_containers=list(map(translated, workload.init_containers)),
        )
        is_tied |= any(not any(x.endswith("Many") for x in self._modes(each)) for each in claims)
        return changed, self._spec.get("nodeName") if is_tied else None

    def add_to(self, pod: Json, node: str | None) -> None:
        """Add what the pod inherits. Whatever the workload sets itself wins."""
        spec = pod["spec"]
        takes_runtime = self.runtime and not spec.get("runtimeClassName")
        if takes_runtime:
            spec["runtimeClassName"] = self.runtime
        used: dict[str, Json] = {}
        for container in (*spec.get("initContainers", ()), *spec["containers"]):
            own = {each["name"] for each in container.get("env", ())}
            env = [*self.env, *(self._no_other_devices(container) if takes_runtime else ())]
            _prepend(container, "env", [each for each in env if each["name"] not in own])
            taken = [each["mountPath"] for each in container.get("volumeMounts", ())]
            free = [x for x in self.mounts if not any(is_within(x["mountPath"], y) for y in taken)]
            _prepend(container, "volumeMounts", [self._renamed(each, used) for each in free])
            _prepend(container, "volumeDevices", [self._renamed(x, used) for x in self.devices])
        # A kubelet never mounts a claim that a pod lists twice.
        claims = {x[_CLAIM]["claimName"]: x for x in used.values() if _CLAIM in x}
        for volume in list(spec.get("volumes", ())):
            if inherited := claims.get(volume.get(_CLAIM, {}).get("claimName")):
                spec["volumes"].remove(volume)
                for container in (*spec.get("initContainers", ()), *spec["containers"]):
                    for each in container.get("volumeMounts", ()):
                        if each["name"] == volume["name"]:
                            each["name"] = inherited["name"]
        _prepend(spec, "volumes", list(used.values()))
        _prepend(spec, "imagePullSecrets", self.pull_secrets)
        if self.groups:
            _prepend(spec.setdefault("securityContext", {}), "supplementalGroups", self.groups)
        if node and node == self._spec.get("nodeName"):
            # Those of the node's own troubles would keep it from ever being evicted.
            given = self._spec.get("tolerations", ())
            kept = [x for x in given if not x.get("key", "").startswith("node.kubernetes.io/")]
            _prepend(spec, "tolerations", kept)

    def _renamed(self, given: Json, used: dict[str, Json]) -> Json:
        name = dns_label(f"mirror-{given['name']}")
        used[name] = self._volumes[given["name"]] | {"name": name}
        changed = given | {"name": name}
        if given.get("mountPropagation") == "Bidirectional":  # That needs privileges.
            changed["mountPropagation"] = "HostToContainer"
        return changed

    def _no_other_devices(self, container: Json) -> Iterator[Json]:
        """Yield variables that hide every device that was not asked for.

        An image may ask the runtime for all, and only a plugin that was asked sets its variable.
        """
        domains = {x.partition("/")[0] for x in container.get("resources", {}).get("limits", ())}
        for row in self._ctx.vendors.values():
            name = row.injection.runtime_variable
            if name and row.resources.count.partition("/")[0] not in domains:
                yield {"name": name, "value": row.injection.runtime_none}


def _prepend(owner: Json, key: str, items: list[Any]) -> None:
    own = owner.get(key, [])
    if new := [each for each in items if each not in own]:
        owner[key] = [*new, *own]
