"""The log of the pod that `apply` replaced, which its node drops with it.

The newest part goes into a Secret that the new pod owns, so any client can read it, and it goes
with the workload. A log may hold anything, and more people can read a ConfigMap.
"""

import base64
import io
from collections.abc import Iterable

from msgspec import field

from gpuyard.backends.kubernetes.naming import WORKLOAD, Json
from gpuyard.clients.kube.objects import Object

# One line more is asked for, which shows whether any are dropped.
MOST_LINES = 5000
# Half of what a Secret can hold.
_MOST_BYTES = 512 << 10
_DROPPED = b"[gpuyard: earlier output was dropped here]\n"


class Stored(Object, kw_only=True):
    data: dict[str, bytes] = field(default_factory=dict)

    def log(self, tail: int | None) -> bytes:
        whole = self.data.get("log", b"")
        return whole if tail is None else _last_lines(whole, tail)


def secret_name(pod_name: str) -> str:
    """Return a name that no other workload's object has, since a pod's name has no dot."""
    return f"{pod_name}.previous-log"


def manifest(pod_name: str, chunks: Iterable[bytes]) -> Json:
    """Return the Secret that holds the end of that output."""
    whole = b""
    for chunk in chunks:
        whole = (whole + chunk)[-_MOST_BYTES - 1 :]
    kept = _last_lines(whole, MOST_LINES)[-_MOST_BYTES:]
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": secret_name(pod_name), "labels": {WORKLOAD: pod_name}},
        "data": {"log": base64.b64encode(_DROPPED * (kept != whole) + kept).decode()},
    }


def _last_lines(text: bytes, count: int) -> bytes:
    # Only a newline ends a line: a progress bar's carriage returns do not.
    lines = io.BytesIO(text).readlines()
    return b"".join(lines[max(len(lines) - count, 0) :])
