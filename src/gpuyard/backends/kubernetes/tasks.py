"""Which task a pod of an Indexed Job runs. No I/O.

Kubernetes tells a pod only its index, which counts from 0. The chart's webhook turns that into the
task's id and text, so that no image needs a shell or a wrapper.
"""

from bisect import bisect_right
from functools import lru_cache
from typing import Any

from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.annotations import Versioned
from gpuyard.clients.kube.objects import Metadata
from gpuyard.model.arrays import TASK_ID_VARIABLE, TASK_VARIABLE, TaskIds, parse_array
from gpuyard.model.errors import InvalidField

TASKS = "gpuyard.io/tasks"
ATTEMPT_VARIABLE = "GPUYARD_ATTEMPT"
# The Job controller writes these on a pod. The first is a label too.
INDEX = "batch.kubernetes.io/job-completion-index"
FAILURES = "batch.kubernetes.io/job-index-failure-count"
_IGNORED_FAILURES = "batch.kubernetes.io/job-index-ignored-failure-count"
_parsed = lru_cache(64)(parse_array)


class TaskMap(Versioned, frozen=True, kw_only=True):
    # The ids, as `--array` takes them. None for one job that has retries.
    array: str | None = None
    # The ConfigMaps with the tasks' texts by index, each with the first index in it.
    texts: tuple[tuple[int, str], ...] = ()

    @classmethod
    def of(cls, meta: Metadata) -> "TaskMap":
        return annotations.decode(TASKS, meta.annotations.get(TASKS, ""), cls)

    @property
    def ids(self) -> TaskIds:
        return _parsed(self.array or "0")

    @property
    def needs_webhook(self) -> bool:
        return bool(self.texts) or self.ids.id_at(len(self.ids) - 1) != len(self.ids) - 1

    def template_variables(self) -> list[dict[str, Any]]:
        """Return the variables of the Job's template.

        Where the index is not the task, they name a key that does not exist, so a pod that the
        webhook has not seen cannot start.
        """
        source: dict[str, Any] = {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX}']"}}
        if self.needs_webhook:
            source = {"configMapKeyRef": {"name": "set-by-gpuyards-webhook", "key": "task"}}
        names = (TASK_ID_VARIABLE, TASK_VARIABLE) if self.array else ()
        return [{"name": name, "valueFrom": source} for name in names]

    def variables(self, meta: Metadata) -> list[dict[str, Any]]:
        """Return the variables of one pod."""
        attempt = {"name": ATTEMPT_VARIABLE, "value": str(attempt_of(meta))}
        if not self.array:
            return [attempt]
        if (index := index_of(meta)) >= len(self.ids):
            raise InvalidField(f"metadata.annotations[{INDEX}]", "is past the last task")
        task_id = str(self.ids.id_at(index))
        text: dict[str, Any] = {"value": task_id}
        if self.texts:
            _, name = self.texts[bisect_right(self.texts, index, key=lambda x: x[0]) - 1]
            text = {"valueFrom": {"configMapKeyRef": {"name": name, "key": str(index)}}}
        return [
            {"name": TASK_ID_VARIABLE, "value": task_id},
            {"name": TASK_VARIABLE, **text},
            attempt,
        ]


def count_of(meta: Metadata, key: str) -> int:
    text = meta.annotations.get(key, "")
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def index_of(meta: Metadata) -> int:
    return count_of(meta, INDEX)


def attempt_of(meta: Metadata) -> int:
    return 1 + count_of(meta, FAILURES) + count_of(meta, _IGNORED_FAILURES)
