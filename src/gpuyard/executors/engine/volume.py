"""The workload's one volume: scratch space, inline files and the helper.

Containers get its parts as bind mounts from where the engine keeps it. That works on every
engine, under a read-only root, and where gpuyard and the engine see different files.
"""

import io
import time
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from gpuyard.access.loader_cache import CACHE_PATH, HELPER_SOURCE
from gpuyard.executors.containers import SCRIPT_PATH
from gpuyard.executors.engine.group import HELPER_PATH
from gpuyard.model.containers import Container
from gpuyard.model.errors import CannotStart
from gpuyard.model.parts import OWN_FOLDER, Mount
from gpuyard.model.workloads import Workload

MOUNT_PATH = f"{OWN_FOLDER}/volume"
# Stands in a plan for the volume's place, which the engine only says once it exists.
PLACE = "$VOLUME"


class Item(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A file with `text`, one whose content `archive` is given, or else a folder."""

    name: str
    mode: int
    text: str | None = None
    uid: int = 0


class Bind(Struct, frozen=True):
    item: Item
    path: str
    read_only: bool = True


HELPER = Bind(Item(name="helper", mode=0o555), HELPER_PATH)


def cache_bind(container_name: str) -> Bind:
    """Return the mount of the loader's cache, for a container whose root is read-only."""
    return Bind(Item(name=f"loader-cache-{container_name}", mode=0o444), CACHE_PATH)


def binds_of(container: Container, workload: Workload) -> Iterator[Bind]:
    if container.readiness or container.liveness:
        yield HELPER
    if container.script:
        script = Item(name=f"script-{container.name}", mode=0o555, text=container.script_text())
        yield Bind(script, SCRIPT_PATH)
    for at, file in enumerate(container.files):
        name = f"file-{at}-{container.name}"
        user = container.user or workload.user or ""
        uid = int(user) if user.isdecimal() else 0
        yield Bind(Item(name=name, mode=int(file.mode, 8), text=file.content, uid=uid), file.path)
    for mount in container.mounts:
        if mount.volume:
            yield from _scratch(mount, workload)


def _scratch(mount: Mount, workload: Workload) -> Iterator[Bind]:
    """Yield a scratch volume's mounts. Each subpath is a folder apart, mounted inside its parent.

    If it lay in its parent, a container could swap it for a link, and so mount the host's files.
    """
    mounts = (each for _, container, _ in workload.members() for each in container.mounts)
    subpaths = sorted({each.subpath or "" for each in mounts if each.volume == mount.volume})
    own = f"{mount.subpath}/" if mount.subpath else ""
    for at, subpath in enumerate(subpaths):
        if f"{subpath}/".startswith(own):
            inner = f"{subpath}/".removeprefix(own).strip("/")
            name = f"scratch-{at}-{mount.volume}"
            path = f"{mount.path}/{inner}".rstrip("/")
            yield Bind(Item(name=name, mode=0o777), path, mount.read_only)


def items_of(workload: Workload, *, with_helper: bool) -> tuple[Item, ...]:
    items = [HELPER.item] if with_helper else []
    for _, container, _ in workload.members():
        binds = list(binds_of(container, workload))
        items += [bind.item for bind in binds]
        # Nothing can make a place for a mount inside a folder that is already read-only.
        for outer in (bind for bind in binds if bind.item.mode == 0o777 and bind.item.text is None):
            for inner in (bind for bind in binds if bind.path.startswith(f"{outer.path}/")):
                parts = inner.path.removeprefix(f"{outer.path}/").split("/")
                folders = range(1, len(parts) + (inner.item.text is None))
                names = ["/".join([outer.item.name, *parts[:end]]) for end in folders]
                items += [Item(name=name, mode=0o777) for name in names]
                if inner.item.text is not None:
                    items.append(
                        Item(name="/".join([outer.item.name, *parts]), mode=0o644, text="")
                    )
    return tuple(dict.fromkeys(items))


def archive(items: Iterable[Item], contents: Mapping[str, bytes]) -> bytes:
    """Pack the items as tar. `contents` has the binary ones' bytes, by name."""
    import tarfile

    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for item in items:
            data = contents.get(item.name, (item.text or "").encode())
            entry = tarfile.TarInfo(item.name)
            entry.mode, entry.size, entry.mtime = item.mode, len(data), int(time.time())
            entry.uid = item.uid
            if item.text is None and item.name not in contents:
                entry.type = tarfile.DIRTYPE
            tar.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def read_helper() -> bytes:
    try:
        with open(HELPER_SOURCE, "rb") as file:
            return file.read()
    except OSError:
        raise CannotStart(
            "this gpuyard lacks the helper that GPUs, checks and several containers need",
            "Reinstall it with pip, on x86-64 or AArch64.",
        ) from None
