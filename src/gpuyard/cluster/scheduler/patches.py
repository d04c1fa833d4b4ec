"""Admission requests and replies, and pieces of JSON patches."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gpuyard.clients.kube.objects import Pod
from gpuyard.model.errors import GpuyardError

Patch = dict[str, object]
# A pod's patches, and the warnings for whoever created it.
Verdict = tuple[Sequence[Patch], Sequence[str]]
_MOST_WARNINGS = 16


class Asked(Struct, rename="camel"):
    uid: str
    operation: str = "CREATE"
    namespace: str = ""
    dry_run: bool = False
    object: Raw = Raw(b"null")
    old_object: Raw = Raw(b"null")

    def pod(self) -> Pod:
        pod = msgspec.json.decode(self.object, type=Pod)
        pod.metadata.namespace = self.namespace or pod.metadata.namespace
        return pod


class Review(Struct):
    request: Asked


def answer(given: Review, judge: Callable[[Asked], Verdict]) -> dict[str, Any]:
    """Return the reply to a review. An error of the judge's refuses the pod."""
    response: dict[str, object] = {"uid": given.request.uid, "allowed": True}
    try:
        patches, warnings = judge(given.request)
        response["warnings"] = [f"gpuyard: {each}" for each in warnings[:_MOST_WARNINGS]]
        if patches:
            response |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(patches)}
    except (GpuyardError, msgspec.DecodeError) as error:
        code = 403 if type(error) is GpuyardError else 400
        response |= {
            "allowed": False,
            "status": {"code": code, "message": str(error).replace("\n", ". ")},
        }
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}


def path_of(place: str) -> str:
    """Turn a place such as spec.containers[0] into a patch's path."""
    return "/" + place.replace(".", "/").replace("[", "/").rstrip("]")


def setting(path: str, value: object) -> Patch:
    return {"op": "add", "path": path, "value": value}


def removing(path: str, key: str) -> Patch:
    return {"op": "remove", "path": f"{path}/{key.replace('~', '~0').replace('/', '~1')}"}


def appending(path: str, item: object, *, is_first: bool) -> Patch:
    return setting(path, [item]) if is_first else setting(f"{path}/-", item)


def requiring(asked: Asked, kind: str, requirement: dict[str, object]) -> Patch:
    """Add a requirement to the pod's node affinity. `kind` is matchFields or matchExpressions."""
    affinity = msgspec.json.decode(asked.object)["spec"].get("affinity") or {}
    of_nodes = affinity["nodeAffinity"] = affinity.get("nodeAffinity") or {}
    key = "requiredDuringSchedulingIgnoredDuringExecution"
    # A node need match only one term, so each gets it. An empty term matches no node.
    terms = [x for x in (of_nodes.get(key) or {}).get("nodeSelectorTerms") or [{}] if x] or [{}]
    narrowed = [term | {kind: [*(term.get(kind) or ()), requirement]} for term in terms]
    of_nodes[key] = {"nodeSelectorTerms": narrowed}
    return setting("/spec/affinity", affinity)
