"""An array, or a workload with retries, as an Indexed Job. No I/O."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.naming import JOB, WORKLOAD, Json, Note
from gpuyard.backends.kubernetes.tasks import INDEX, TASKS, TaskMap
from gpuyard.model.errors import InvalidField
from gpuyard.model.workloads import Workload

# Every task that may run is a pod, even while it waits.
USUAL_PARALLELISM = 100
# The API's bounds, and the tighter one for a Job of more completions than that.
_MOST_INDEXES, _MOST_IN_A_LARGE_JOB = 100_000, 10_000
_MOST_HOSTNAME_CHARACTERS = 63
# A ConfigMap holds 1 MiB, and its entries cost a little more than their text.
_MOST_MAP_BYTES, _ENTRY_BYTES, _MOST_MAPS = 800_000, 40, 32


def as_job(workload: Workload, manifests: Sequence[Json]) -> list[Json]:
    """Turn a pod and the objects that it would own into a Job and those that it will."""
    pod, *others = manifests
    meta, spec = pod["metadata"], pod["spec"]
    ids = workload.task_ids()
    count, field = len(ids) if ids else 1, "each" if workload.tasks else "array"
    if len(f"{meta['name']}-{count - 1}") > _MOST_HOSTNAME_CHARACTERS:
        problem = "is too long for a Job, whose pods add their index to it"
        raise InvalidField("name", problem, "Choose one of up to 55 characters.")
    texts = dict(_text_maps(workload.tasks, meta))
    tasks = TaskMap(
        version=annotations.VERSION,
        array=",".join(f"{x.start}-{x[-1]}:{x.step}" for x in ids.ranges) if ids else None,
        texts=tuple((first, each["metadata"]["name"]) for first, each in texts.items()),
    )
    dependents = [*map(_for_each_pod, others), *texts.values()]
    note = annotations.decode(WORKLOAD, meta["annotations"][WORKLOAD], Note)
    note = replace(note, dependents=tuple((x["kind"], x["metadata"]["name"]) for x in dependents))
    written = meta["annotations"] | {TASKS: annotations.encode(tasks)}
    brief = annotations.encode(replace(note, dependents=(), described=None))
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        container["env"] = [*container.get("env", ()), *tasks.template_variables()]
    for claim in spec.get("resourceClaims", ()):
        claim["resourceClaimTemplateName"] = claim.pop("resourceClaimName")
    template = {
        "labels": meta["labels"] | {JOB: meta["name"]},
        "annotations": written | {WORKLOAD: brief},
    }
    job = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": meta | {"annotations": written | {WORKLOAD: annotations.encode(note)}},
        "spec": {
            "completionMode": "Indexed",
            "completions": count,
            **_bounds(count, ids.max_parallel if ids else None, workload.max_failures, field),
            "backoffLimitPerIndex": workload.retries,
            # A task that is preempted or drained runs again, and that is none of its retries.
            "podFailurePolicy": {
                "rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]
            },
            "template": {"metadata": template, "spec": spec},
        },
    }
    return [job, *dependents]


def _bounds(count: int, at_once: int | None, max_failures: int | None, field: str) -> Json:
    most = _MOST_INDEXES if count <= _MOST_INDEXES else _MOST_IN_A_LARGE_JOB
    if count > _MOST_INDEXES and (max_failures or count) > most:
        problem = f"a Job of more than {_MOST_INDEXES:,} tasks must bound its failures"
        raise InvalidField(field, problem, f"Add --max-failures, of {most:,} at most.")
    bounds = {"parallelism": min(at_once or USUAL_PARALLELISM, count, most)}
    # The Job ends at one more than this.
    return bounds | ({"maxFailedIndexes": min(max_failures - 1, count)} if max_failures else {})


def _for_each_pod(manifest: Json) -> Json:
    if manifest["kind"] != "ResourceClaim":
        return manifest
    template = {"metadata": {"labels": manifest["metadata"]["labels"]}, "spec": manifest["spec"]}
    return manifest | {"kind": "ResourceClaimTemplate", "spec": template}


def _text_maps(texts: Sequence[str], job: Json) -> Iterator[tuple[int, Json]]:
    """Yield the ConfigMaps of the texts, each with its first index."""
    chunks: dict[int, dict[str, str]] = {}
    room_bytes = 0
    for index, text in enumerate(texts):
        try:
            size_bytes = len(text.encode()) + _ENTRY_BYTES
        except UnicodeEncodeError:
            problem = f"task {index} is not UTF-8, and Kubernetes takes nothing else"
            raise InvalidField("each", problem, "Save the file as UTF-8.") from None
        if size_bytes > room_bytes:
            data = chunks[index] = {}
            room_bytes = _MOST_MAP_BYTES
        data[str(index)] = text
        room_bytes -= size_bytes
    if len(chunks) > _MOST_MAPS:
        problem = "has more text than a cluster should store"
        raise InvalidField("each", problem, "Use --array, and have each task read its own line.")
    for number, (first, data) in enumerate(chunks.items()):
        # No other workload's object has such a name, since a Job's name has no dot.
        meta = {"name": f"{job['name']}.tasks-{number}", "namespace": job["namespace"]}
        labelled = meta | {"labels": {WORKLOAD: job["name"]}}
        yield (
            first,
            {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": labelled,
                "immutable": True,
                "data": data,
            },
        )


def first_pod(job: Json) -> Json:
    """Return a pod such as the Job's controller will make first."""
    template = job["spec"]["template"]
    meta = template["metadata"] | {
        "annotations": template["metadata"]["annotations"] | {INDEX: "0"}
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": template["spec"]}
