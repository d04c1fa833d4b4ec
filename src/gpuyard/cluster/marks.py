"""What an agent writes on its Node, and the record of it by which all can be taken off again."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct, field

from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.annotations import DEVICES, HOLDERS, Versioned
from gpuyard.clients.kube.api import MERGE_PATCH, Api
from gpuyard.clients.kube.objects import Node, quantity, segment
from gpuyard.model.errors import InvalidField

WRITTEN = "gpuyard.io/written"
# On each node whose cards an agent serves, with its mode.
AGENT_LABEL = "gpuyard.io/agent"
_OWN_PREFIX = "gpuyard.io/"


class Marks(Struct, frozen=True, kw_only=True):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    resources: dict[str, int] = {}


class _Written(Versioned, frozen=True, kw_only=True):
    labels: dict[str, str] = field(default_factory=dict)
    # Only those whose keys are not gpuyard's.
    annotations: dict[str, str] = field(default_factory=dict)
    resources: tuple[str, ...] = ()


class Patch(Struct, kw_only=True):
    """A change of a Node. None removes a key."""

    labels: dict[str, str | None]
    annotations: dict[str, str | None]
    resources: dict[str, int | None]

    def is_shown_by(self, node: Node) -> bool:
        meta, listed = node.metadata, node.status.allocatable
        return (
            all(meta.labels.get(key) == value for key, value in self.labels.items())
            and all(meta.annotations.get(key) == value for key, value in self.annotations.items())
            and all(quantity(listed.get(key, "")) == n for key, n in self.resources.items())
        )

    def send(self, api: Api, node_name: str) -> None:
        """Send it through the status, since the right to patch a node would cover its taints."""
        amounts = {key: None if n is None else str(n) for key, n in self.resources.items()}
        body: dict[str, Any] = {
            "metadata": {"labels": self.labels, "annotations": self.annotations},
            "status": {"capacity": amounts, "allocatable": amounts},
        }
        path = f"/api/v1/nodes/{segment(node_name)}/status"
        api.call("PATCH", path, body, content_type=MERGE_PATCH)


class Marker:
    """Keeps a Node's marks as they should be, and leaves alone a value that another has set.

    A vendor's labeller may still run, and an operator may correct a label by hand.
    """

    def __init__(self, node: Node) -> None:
        written = _Written(version=annotations.VERSION)
        with suppress(InvalidField, KeyError):
            written = annotations.decode(WRITTEN, node.metadata.annotations[WRITTEN], _Written)
        # All that was ever written, since the watch may show the Node from before our last patch.
        self._labels = set(written.labels.items())
        self._annotations = set(written.annotations.items())
        self._resources = set(written.resources)

    def patch(self, node: Node, wanted: Marks) -> Patch:
        """Return the patch that leaves these marks on the node, and no earlier one."""
        own = {k: v for k, v in wanted.annotations.items() if k.startswith(_OWN_PREFIX)}
        shared = {k: v for k, v in wanted.annotations.items() if k not in own}
        labels = _unless_taken(wanted.labels, node.metadata.labels, self._labels)
        notes = _unless_taken(shared, node.metadata.annotations, self._annotations)
        self._resources.update(wanted.resources)
        written = _Written(
            version=annotations.VERSION,
            labels={key: value for key, value in labels.items() if value is not None},
            annotations={key: value for key, value in notes.items() if value is not None},
            resources=tuple(sorted(wanted.resources)),
        )
        record = {WRITTEN: annotations.encode(written)} if own else {}
        return Patch(
            labels=labels,
            annotations=dict.fromkeys((DEVICES, HOLDERS, WRITTEN)) | notes | own | record,
            resources={name: wanted.resources.get(name) for name in self._resources},
        )


def _unless_taken(
    wanted: Mapping[str, str], present: Mapping[str, str], written: set[tuple[str, str]]
) -> dict[str, str | None]:
    """Return the changes to those keys that are free or ours, and add them to `written`."""
    ours = {k for k, v in present.items() if (k, v) in written or k.startswith(AGENT_LABEL)}
    changes = {key: value for key, value in wanted.items() if key in ours or key not in present}
    written.update(changes.items())
    return dict.fromkeys(ours) | changes
