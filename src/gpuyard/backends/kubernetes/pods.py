"""Making, finding, following and removing the workloads of one namespace."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec

from gpuyard.backends.kubernetes import previous_log
from gpuyard.backends.kubernetes.claims import Claim
from gpuyard.backends.kubernetes.naming import JOB, STOPPED, WORKLOAD, Json, api_version, collection
from gpuyard.backends.kubernetes.status import OwnPod, status_of
from gpuyard.clients.kube.api import MERGE_PATCH, Api
from gpuyard.clients.kube.objects import Object, segment
from gpuyard.model.errors import ClusterError, GpuyardError, InvalidField
from gpuyard.model.statuses import Status

T = TypeVar("T", bound=Object)
# A field selector of the pods that have not ended.
LIVE = "status.phase!=Succeeded,status.phase!=Failed"
_RETRY_SECONDS = 1
_log = logging.getLogger(__name__)
# Beyond the grace period, before a node is taken not to answer.
PATIENCE_SECONDS = 60


class _Event(Object, kw_only=True):
    reason: str = ""
    message: str = ""
    last_timestamp: str | None = None


class Pods:
    def __init__(self, api: Api, namespace: str) -> None:
        self.api, self.namespace = api, namespace

    def path(self, kind: str, name: str = "") -> str:
        return collection(kind, self.namespace) + f"/{segment(name)}" * bool(name)

    def get(self, kind: str, name: str, shape: type[T]) -> T | None:
        try:
            return self.api.get(self.path(kind, name), shape)
        except ClusterError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        return None

    def listed(self, kind: str, shape: type[T], labels: str, fields: str = "") -> list[T]:
        found: list[T] = []
        query = {"labelSelector": labels, "fieldSelector": fields}
        self.api.list_into(self.path(kind), query, shape, found.append)
        return found

    def find(self, name: str) -> OwnPod | None:
        """Return the pod of that name, whoever made it."""
        return self.get("Pod", name, OwnPod)

    def has_job(self, name: str | None = None) -> bool:
        """Whether a workload of that name, or any, is a Job. One who may read no Job has none."""
        try:
            return bool(self.listed("Job", Object, f"{WORKLOAD}={name}" if name else WORKLOAD))
        except ClusterError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
        return False

    def claims(self, pods: Sequence[OwnPod], selector: str) -> dict[str, Claim]:
        has_any = any(pod.spec.resource_claims for pod in pods)
        found = self.listed("ResourceClaim", Claim, selector) if has_any else ()
        return {claim.metadata.name: claim for claim in found}

    def statuses(self) -> list[Status]:
        """Return the status of every pod that is a workload, from one listing of each kind.

        A pod with a damaged note is left out.
        """
        pods = self.listed("Pod", OwnPod, f"{WORKLOAD},!{JOB}")
        claims, found = self.claims(pods, WORKLOAD), []
        for pod in pods:
            with suppress(InvalidField):
                found.append(status_of(pod, pod.note(), claims))
        return found

    def status(self, pod: OwnPod) -> Status:
        """Return its status, with the events that alone tell of a failed mount or check."""
        selector = f"{WORKLOAD}={pod.metadata.labels.get(WORKLOAD, '')}"
        status = status_of(pod, pod.note(), self.claims([pod], selector))
        if status.state != "starting" or status.message:
            return status
        message = self.latest_warning(pod, "reason!=FailedScheduling")
        return msgspec.structs.replace(status, message=message)

    def latest_warning(self, about: Object, selector: str) -> str:
        events: list[_Event] = []
        with suppress(ClusterError):
            fields = f"involvedObject.uid={about.metadata.uid},type=Warning,{selector}"
            events = self.listed("Event", _Event, "", fields)
        latest = max(events, key=lambda each: each.last_timestamp or "", default=None)
        return f"{latest.reason}: {latest.message}" if latest else ""

    def follow(self, pod: OwnPod, seconds: float = math.inf) -> Iterator[OwnPod | None]:
        """Yield the pod, then each later state until the time is up, or None once it is gone."""
        deadline, uid, name = time.monotonic() + seconds, pod.metadata.uid, pod.metadata.name
        query, version = {"fieldSelector": f"metadata.name={name}"}, pod.metadata.resource_version
        yield pod
        while (left_seconds := deadline - time.monotonic()) > 0:
            try:
                if not version:
                    listed: list[OwnPod] = []
                    version = self.api.list_into(self.path("Pod"), query, OwnPod, listed.append)
                    yield (found := next((x for x in listed if x.metadata.uid == uid), None))
                    if found is None:
                        return
                for change, found in self.api.watch(
                    self.path("Pod"), query, OwnPod, version, left_seconds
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
                if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                    raise
                if version and error.status != HTTPStatus.GONE:
                    _log.warning("gpuyard: %s; trying again", error.cause)
                version = ""
                time.sleep(
                    0 if error.status == HTTPStatus.GONE else min(_RETRY_SECONDS, left_seconds)
                )

    def check(self, manifests: Sequence[Json], *, replacing: bool) -> None:
        """Raise what the server would refuse, before anything runs or is stopped."""
        for manifest in manifests:
            try:
                self.api.call(
                    "POST", self.path(manifest["kind"]), manifest, query={"dryRun": "All"}
                )
            except ClusterError as error:
                if error.status == HTTPStatus.CONFLICT and manifest["kind"] != "Pod":
                    self._check_is_ours(manifest)
                elif not (
                    replacing
                    and (error.status == HTTPStatus.CONFLICT or "exceeded quota" in error.cause)
                ):
                    raise

    def as_admitted(self, manifest: Json) -> OwnPod | None:
        """Return the pod as webhooks would leave it, or None if a full quota hides that."""
        unnamed = manifest["metadata"] | {"name": "", "generateName": "gpuyard-"}
        path = f"{self.path('Pod')}?dryRun=All"
        try:
            return self.api.create(path, manifest | {"metadata": unnamed}, OwnPod)
        except ClusterError as error:
            if "exceeded quota" not in error.cause:
                raise
        return None

    def _check_is_ours(self, manifest: Json) -> None:
        kind, meta = manifest["kind"], manifest["metadata"]
        found = self.api.get(self.path(kind, meta["name"]), Object)
        if found.metadata.labels.get(WORKLOAD) != meta["labels"][WORKLOAD]:
            problem = (
                f"the {kind} {self.namespace}/{meta['name']} exists, and is not this workload's"
            )
            raise InvalidField("name", problem, "Choose another name.")

    def create(self, manifests: Sequence[Json]) -> OwnPod:
        """Create the pod first, so that the rest is owned from its start and goes with it."""
        pod = self.api.create(self.path("Pod"), manifests[0], OwnPod)
        try:
            self.complete(pod, manifests[1:])
        except BaseException:
            with suppress(GpuyardError):
                self.remove(pod, 1)
            raise
        return pod

    def complete(self, owner: Object, dependents: Sequence[Json], owner_kind: str = "Pod") -> None:
        """Make what is missing. An earlier pod's object may still be waiting to be collected."""
        reference = {
            "apiVersion": api_version(owner_kind),
            "kind": owner_kind,
            "name": owner.metadata.name,
            "uid": owner.metadata.uid,
        }
        deadline = time.monotonic() + PATIENCE_SECONDS
        for each in dependents:
            kind, name = each["kind"], each["metadata"]["name"]
            body = each | {"metadata": each["metadata"] | {"ownerReferences": [reference]}}
            while True:
                try:
                    self.api.call("POST", self.path(kind), body)
                    break
                except ClusterError as error:
                    if error.status != HTTPStatus.CONFLICT or time.monotonic() > deadline:
                        raise
                found = self.get(kind, name, Object)
                if found and owner.metadata.uid in found.metadata.owner_uids:
                    break
                if found:
                    self._check_is_ours(each)
                    self.delete_object(kind, found)
                    time.sleep(0.1)

    def replaced_log(self, pod: OwnPod, tail: int | None) -> bytes | None:
        """Return the log of the pod that this one replaced, if that was kept."""
        found = self.get("Secret", previous_log.secret_name(pod.metadata.name), previous_log.Stored)
        return found.log(tail) if found and _is_part_of(found, pod) else None

    def delete_object(self, kind: str, found: Object, **options: Any) -> None:
        try:
            body = {"preconditions": {"uid": found.metadata.uid}, **options}
            self.api.call("DELETE", self.path(kind, found.metadata.name), body)
        except ClusterError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise

    def stop(self, pod: OwnPod, why: str) -> None:
        """End the pod and keep its logs, by giving it a deadline that has passed."""
        change = {
            "metadata": {"uid": pod.metadata.uid, "annotations": {STOPPED: why}},
            "spec": {"activeDeadlineSeconds": 1},
        }
        self.api.call("PATCH", pod.path, change, content_type=MERGE_PATCH)

    def delete(self, pod: OwnPod, grace_seconds: int | None = None) -> None:
        self.delete_object("Pod", pod, gracePeriodSeconds=grace_seconds)

    def until(self, pod: OwnPod, *, is_gone: bool) -> None:
        seconds = pod.spec.termination_grace_period_seconds + PATIENCE_SECONDS
        if not any(x is None or (x.has_ended and not is_gone) for x in self.follow(pod, seconds)):
            cause = f"the pod {pod.title} is still there after {seconds} s"
            raise GpuyardError(cause, "It goes once its node answers and its finalizers are done.")

    def remove(self, pod: OwnPod, grace_seconds: int | None = None) -> None:
        """Delete the pod, and return when nothing of it is left."""
        self.delete(pod, grace_seconds)
        self.until(pod, is_gone=True)
        with suppress(InvalidField):
            saved_log = "Secret", previous_log.secret_name(pod.metadata.name)
            self.remove_dependents(pod, (*pod.note().dependents, saved_log))

    def remove_dependents(self, owner: Object, named: Sequence[tuple[str, str]]) -> None:
        """Delete these objects now. The garbage collector would come to them in its own time."""
        for kind, name in named:
            with suppress(ClusterError):
                found = self.get(kind, name, Object)
                if found and _is_part_of(found, owner):
                    self.delete_object(kind, found)


def _is_part_of(found: Object, owner: Object) -> bool:
    """Return whether the object belongs to that pod or Job.

    What kubectl made from a dry run has no owner.
    """
    if owners := found.metadata.owner_uids:
        return owner.metadata.uid in owners
    return found.metadata.labels.get(WORKLOAD) == owner.metadata.name
