"""Looking at a container's program before it starts."""

import base64
import io
import os
import tarfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import IO, Any

import msgspec

from gpuyard.access import loading
from gpuyard.access.shares import Share
from gpuyard.clients.engine.api import Api, Stream, Unreachable
from gpuyard.executors.engine.group import EngineContainer
from gpuyard.model.errors import EngineError

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MOST_LINKS = 16
_SILENCE_SECONDS = 30


def limiter_obstacle(api: Api, member: EngineContainer, share: Share) -> str:
    """Return why the limiter will not load in this container, or ""."""
    config = api.call("GET", f"{member.path}/json")["Config"]
    env = dict(text.partition("=")[::2] for text in config.get("Env") or ())
    command = [*(config.get("Entrypoint") or ()), *(config.get("Cmd") or ())]
    files = loading.Files(
        open=partial(open_in_container, api, member.path),
        search_path=env.get("PATH", _DEFAULT_PATH),
        working_dir=config.get("WorkingDir") or "/",
        variables=tuple(share.variables(in_container=True)),
    )
    return loading.obstacle(command or ["sh"], files)


class _Body(io.RawIOBase):
    def __init__(self, api: Api, stream: Stream) -> None:
        self._api, self._stream, self._rest = api, stream, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if (data := self._rest or self._stream.read(_SILENCE_SECONDS)) is None:
            raise Unreachable(self._api.address, "does not answer", "It seems hung; restart it.")
        count = min(len(data), len(buffer))
        buffer[:count], self._rest = data[:count], data[count:]
        return count


@contextmanager
def open_in_container(api: Api, container_path: str, path: str) -> Iterator[tuple[int, IO[bytes]]]:
    """Yield a file's mode and content. `container_path` is the container's in the engine's API."""
    for _ in range(_MOST_LINKS):
        try:
            stream = api.open("GET", f"{container_path}/archive", {"path": os.path.normpath(path)})
        except EngineError as error:
            if error.status is None:
                raise
            break
        with closing(stream):
            try:
                archive = tarfile.open(fileobj=_Body(api, stream), mode="r|")  # noqa: SIM115
                entry = archive.next()
                if entry and entry.isfile() and (file := archive.extractfile(entry)):
                    yield entry.mode, file
                    return
            except tarfile.TarError:
                break
            if not (entry and entry.issym()):
                break
            path = _link_target(stream) or os.path.join(os.path.dirname(path), entry.linkname)
    raise FileNotFoundError(path)


def _link_target(stream: Stream) -> str:
    """Return the path that results once every link on the way is followed inside the container."""
    described = stream.headers.get("x-docker-container-path-stat", "")
    facts = msgspec.json.decode(base64.b64decode(described, b"-_") or b"{}")
    return str(facts.get("linkTarget") or "")
