"""The clusters and namespaces where a user has workloads, so that later commands need no flag."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING
from zlib import crc32

import msgspec
from msgspec import Struct

from gpuyard.model.errors import GpuyardError
from gpuyard.node.context import NodeContext
from gpuyard.system.failures import state_errors
from gpuyard.system.sysfs import list_names

if TYPE_CHECKING:
    from gpuyard.backends.kubernetes.pods import Pods

PLACE_VERSION = 1
# A place that was used this lately may have a pod that a listing just missed.
_FRESH_SECONDS = 10


class Place(Struct, frozen=True, kw_only=True):
    version: int = PLACE_VERSION
    kubeconfigs: tuple[str, ...]
    context: str
    namespace: str
    # It is the context's own namespace, where a bare name is looked for.
    is_usual: bool


def require_libraries() -> None:
    if not find_spec("httpx2"):
        remedy = "In gpuyard's source folder, run: pip install '.[kubernetes]'"
        raise GpuyardError("Kubernetes needs more libraries", remedy)


def current(ctx: NodeContext, namespace: str | None) -> tuple[Place, "Pods"]:
    """Return the place that the kubeconfig names now, and its pods."""
    require_libraries()
    from gpuyard.backends.kubernetes.pods import Pods
    from gpuyard.clients.kube.credentials import connect, find_login, usual_files

    login = find_login(usual_files(), ctx.settings.context)
    namespace = namespace or login.namespace
    place = Place(
        kubeconfigs=login.files,
        context=login.context,
        namespace=namespace,
        is_usual=namespace == login.namespace,
    )
    return place, Pods(connect(login), namespace)


def enter(place: Place) -> "Pods":
    require_libraries()
    from gpuyard.backends.kubernetes.pods import Pods
    from gpuyard.clients.kube.credentials import connect, find_login

    return Pods(connect(find_login(place.kubeconfigs, place.context)), place.namespace)


def _name(place: Place) -> str:
    return f"clusters/{crc32(msgspec.json.encode(place)):08x}.json"


def shown_path(ctx: NodeContext, place: Place) -> str:
    return f"{ctx.user_folder.shown_path}/{_name(place)}"


def remember(ctx: NodeContext, place: Place) -> None:
    path = f"{ctx.user_folder.path}/{_name(place)}"
    with state_errors(ctx.user_folder.shown_path):
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with open(draft := f"{path}.{os.urandom(4).hex()}", "wb") as file:
            file.write(msgspec.json.encode(place))
        os.rename(draft, path)


def forget_if_idle(ctx: NodeContext, place: Place, listed_at: float) -> None:
    """Call when a listing that began then found nothing."""
    path = f"{ctx.user_folder.path}/{_name(place)}"
    with suppress(OSError):
        if os.stat(path).st_mtime < min(listed_at, time.time()) - _FRESH_SECONDS:
            os.unlink(path)


def remembered(ctx: NodeContext) -> Iterator[Place]:
    folder = f"{ctx.user_folder.path}/clusters"
    for name in (name for name in sorted(list_names(folder)) if name.endswith(".json")):
        with suppress(OSError, ValueError), open(f"{folder}/{name}", "rb") as file:
            if (place := msgspec.json.decode(file.read(), type=Place)).version == PLACE_VERSION:
                yield place
