"""Making, finding, following and removing the workloads of one namespace."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from gpuyard.backends.kubernetes import previous_log
from gpuyard.backends.kubernetes.claims import Claim
from gpuyard.backends.kubernetes.manifests import Json
from gpuyard.backends.kubernetes.naming import STOPPED, WORKLOAD, collection
from gpuyard.backends.kubernetes.status import OwnPod, status_of
from gpuyard.clients.kube.api import MERGE_PATCH, Api
from gpuyard.clients.kube.objects import Object, segment
from gpuyard.model.errors import ClusterError, GpuyardError, InvalidField
from gpuyard.model.statuses import Status

_UNAUTHORIZED, _FORBIDDEN, _NOT_FOUND, _CONFLICT, _GONE = 401, 403, 404, 409, 410
_RETRY_SECONDS = 1
_log = logging.getLogger(__name__)
# Beyond the grace period, before a node is taken not to answer.
_PATIENCE_SECONDS = 60


class _Event(Object, kw_only=True):
    reason: str = ""
    message: str = ""
    last_timestamp: str | None = None


class Pods:
    def __init__(self, api: Api, namespace: str) -> None:
        self.api, self.namespace = api, namespace

    def _path(self, kind: str, name: str = "") -> str:
        return collection(kind, self.namespace) + f"/{segment(name)}" * bool(name)

    def find(self, name: str) -> OwnPod | None:
        """Return the pod of that name, whoever made it."""
        try:
            return self.api.get(self._path("Pod", name), OwnPod)
        except ClusterError as error:
            if error.status != _NOT_FOUND:
                raise
        return None

    def _claims(self, pods: Sequence[OwnPod], selector: str) -> dict[str, Claim]:
        found: list[Claim] = []
        if any(pod.spec.resource_claims for pod in pods):
            self.api.list_into(
                self._path("ResourceClaim"), {"labelSelector": selector}, Claim, found.append
            )
        return {claim.metadata.name: claim for claim in found}

    def statuses(self) -> list[Status]:
        """Return every status, from one listing of each kind.

        A pod with a damaged note is left out.
        """
        pods: list[OwnPod] = []
        self.api.list_into(self._path("Pod"), {"labelSelector": WORKLOAD}, OwnPod, pods.append)
        claims, found = self._claims(pods, WORKLOAD), []
        for pod in pods:
            with suppress(InvalidField):
                found.append(status_of(pod, pod.note(), claims))
        return found

    def status(self, pod: OwnPod) -> Status:
        """Return its status, with the events that alone tell of a failed mount or check."""
        status = status_of(pod, pod.note(), self._claims([pod], f"{WORKLOAD}={pod.metadata.name}"))
        if status.state == "starting" and not status.message:
            events: list[_Event] = []
            warnings = "type=Warning,reason!=FailedScheduling"
            query = {"fieldSelector": f"involvedObject.uid={pod.metadata.uid},{warnings}"}
            with suppress(ClusterError):
                self.api.list_into(self._path("Event"), query, _Event, events.append)
            if latest := max(events, key=lambda each: each.last_timestamp or "", default=None):
                return msgspec.structs.replace(status, message=f"{latest.reason}: {latest.message}")
        return status

    def follow(self, pod: OwnPod, seconds: float = math.inf) -> Iterator[OwnPod | None]:
        """Yield the pod, then each later state until the time is up, or None once it is gone."""
        deadline, uid, name = time.monotonic() + seconds, pod.metadata.uid, pod.metadata.name
        query, version = {"fieldSelector": f"metadata.name={name}"}, pod.metadata.resource_version
        yield pod
        while (left_seconds := deadline - time.monotonic()) > 0:
            try:
                if not version:
                    listed: list[OwnPod] = []
                    version = self.api.list_into(self._path("Pod"), query, OwnPod, listed.append)
                    yield (found := next((x for x in listed if x.metadata.uid == uid), None))
                    if found is None:
                        return
                for change, found in self.api.watch(
                    self._path("Pod"), query, OwnPod, version, left_seconds
                ):
                    version = found.metadata.resource_version
                    if change != "BOOKMARK":
                        yield found
                    if change == "DELETED":
                        yield None
                        return
                    if time.monotonic() > deadline:
                        return
            except ClusterError as error:
                if error.status in (_UNAUTHORIZED, _FORBIDDEN):
                    raise
                if version and error.status != _GONE:
                    _log.warning("gpuyard: %s; trying again", error.cause)
                version = ""
                time.sleep(0 if error.status == _GONE else min(_RETRY_SECONDS, left_seconds))

    def check(self, manifests: Sequence[Json], *, replacing: bool) -> None:
        """Raise what the server would refuse, before anything runs or is stopped."""
        for manifest in manifests:
            try:
                self.api.call(
                    "POST", self._path(manifest["kind"]), manifest, query={"dryRun": "All"}
                )
            except ClusterError as error:
                if error.status == _CONFLICT and manifest["kind"] != "Pod":
                    self._check_is_ours(manifest)
                elif not (
                    replacing and (error.status == _CONFLICT or "exceeded quota" in error.cause)
                ):
                    raise

    def _check_is_ours(self, manifest: Json) -> None:
        kind, meta = manifest["kind"], manifest["metadata"]
        found = self.api.get(self._path(kind, meta["name"]), Object)
        if found.metadata.labels.get(WORKLOAD) != meta["labels"][WORKLOAD]:
            problem = (
                f"the {kind} {self.namespace}/{meta['name']} exists, and is not this workload's"
            )
            raise InvalidField("name", problem, "Choose another name.")

    def create(self, manifests: Sequence[Json]) -> OwnPod:
        """Create the pod first, so that the rest is owned from its start and goes with it."""
        pod = self.api.create(self._path("Pod"), manifests[0], OwnPod)
        try:
            self.complete(pod, manifests[1:])
        except BaseException:
            with suppress(GpuyardError):
                self.remove(pod, 1)
            raise
        return pod

    def complete(self, pod: OwnPod, dependents: Sequence[Json]) -> None:
        """Make what is missing. An earlier pod's object may still be waiting to be collected."""
        owner = {
            "apiVersion": "v1",
            "kind": "Pod",
            "name": pod.metadata.name,
            "uid": pod.metadata.uid,
        }
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for each in dependents:
            kind, name = each["kind"], each["metadata"]["name"]
            body = each | {"metadata": each["metadata"] | {"ownerReferences": [owner]}}
            while True:
                try:
                    self.api.call("POST", self._path(kind), body)
                    break
                except ClusterError as error:
                    if error.status != _CONFLICT or time.monotonic() > deadline:
                        raise
                found = self._dependent(kind, name)
                if found and pod.metadata.uid in found.metadata.owner_uids:
                    break
                if found:
                    self._check_is_ours(each)
                    self._delete(kind, found)
                    time.sleep(0.1)

    def _dependent(self, kind: str, name: str) -> Object | None:
        try:
            return self.api.get(self._path(kind, name), Object)
        except ClusterError as error:
            if error.status != _NOT_FOUND:
                raise
        return None

    def replaced_log(self, pod: OwnPod, tail: int | None) -> bytes | None:
        """Return the log of the pod that this one replaced, if that was kept."""
        path = self._path("Secret", previous_log.secret_name(pod.metadata.name))
        try:
            found = self.api.get(path, previous_log.Stored)
        except ClusterError as error:
            if error.status != _NOT_FOUND:
                raise
            return None
        return found.log(tail) if _is_part_of(found, pod) else None

    def _delete(self, kind: str, found: Object, **options: Any) -> None:
        try:
            body = {"preconditions": {"uid": found.metadata.uid}, **options}
            self.api.call("DELETE", self._path(kind, found.metadata.name), body)
        except ClusterError as error:
            if error.status not in (_NOT_FOUND, _CONFLICT):
                raise

    def stop(self, pod: OwnPod, why: str) -> None:
        """End the pod and keep its logs, by giving it a deadline that has passed."""
        change = {
            "metadata": {"uid": pod.metadata.uid, "annotations": {STOPPED: why}},
            "spec": {"activeDeadlineSeconds": 1},
        }
        self.api.call("PATCH", pod.path, change, content_type=MERGE_PATCH)

    def delete(self, pod: OwnPod, grace_seconds: int | None = None) -> None:
        self._delete("Pod", pod, gracePeriodSeconds=grace_seconds)

    def until(self, pod: OwnPod, *, is_gone: bool) -> None:
        seconds = pod.spec.termination_grace_period_seconds + _PATIENCE_SECONDS
        if not any(x is None or (x.has_ended and not is_gone) for x in self.follow(pod, seconds)):
            cause = f"the pod {pod.title} is still there after {seconds} s"
            raise GpuyardError(cause, "It goes once its node answers and its finalizers are done.")

    def remove(self, pod: OwnPod, grace_seconds: int | None = None) -> None:
        """Delete the pod, and return when nothing of it is left."""
        self.delete(pod, grace_seconds)
        self.until(pod, is_gone=True)
        # The garbage collector would come to them too, in its own time.
        with suppress(InvalidField):
            saved_log = "Secret", previous_log.secret_name(pod.metadata.name)
            for kind, name in (*pod.note().dependents, saved_log):
                with suppress(ClusterError):
                    found = self._dependent(kind, name)
                    if found and _is_part_of(found, pod):
                        self._delete(kind, found)


def _is_part_of(found: Object, pod: OwnPod) -> bool:
    """Return whether the object belongs to the pod.

    What kubectl made from a dry run has no owner.
    """
    if owners := found.metadata.owner_uids:
        return pod.metadata.uid in owners
    return found.metadata.labels.get(WORKLOAD) == pod.metadata.name
