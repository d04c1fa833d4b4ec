"""Giving each pod of an array's Job its task's id and text, and its attempt."""

from typing import Any

from gpuyard.backends.kubernetes.tasks import TaskMap
from gpuyard.cluster.scheduler.patches import (
    Asked,
    Patch,
    Review,
    Verdict,
    answer,
    appending,
    path_of,
)


def review(given: Review) -> dict[str, Any]:
    return answer(given, _variables)


def _variables(asked: Asked) -> Verdict:
    pod = asked.pod()
    wanted = TaskMap.of(pod.metadata).variables(pod.metadata)
    patches: list[Patch] = []
    for place, container, _ in pod.members():
        path, names = f"{path_of(place)}/env", [each.name for each in container.env]
        for variable in wanted:
            if variable["name"] in names:
                at = names.index(variable["name"])
                patches.append({"op": "replace", "path": f"{path}/{at}", "value": variable})
            else:
                patches.append(appending(path, variable, is_first=not names))
                names.append(variable["name"])
    return patches, []
