"""Files that hold images: what one holds, and writing one whole or not at all.

An archive is named for its image and platform, as in `gpustack+runner=TAG@linux+amd64.tar`, and
keeps the image's name whatever `--source` was. It is written in a hidden folder and then renamed.
An interrupted save removes that folder, and after SIGKILL the next save of the image does.
"""

import fcntl
import os
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from glob import glob
from typing import TypeVar

import msgspec
from msgspec import Struct, field

from gpuyard.images import references
from gpuyard.images.references import Reference
from gpuyard.model.errors import GpuyardError, InvalidInput

T = TypeVar("T")
PARTIAL_FILE = "partial"
_MOST_DOCUMENT_BYTES = 16 << 20
_OCI_NAME = "org.opencontainers.image.ref.name"


class Stored(Struct, frozen=True, kw_only=True):
    """One image in an archive."""

    path: str
    format: str
    # As the archive spells it.
    key: str
    name: Reference
    platform: str


class _DockerEntry(Struct, rename="pascal"):
    config: str
    repo_tags: list[str] | None = None


class _Descriptor(Struct):
    digest: str
    annotations: dict[str, str] = field(default_factory=dict)

    @property
    def member(self) -> str:
        return f"blobs/{self.digest.replace(':', '/')}"


class _Index(Struct):
    manifests: list[_Descriptor]


class _Manifest(Struct):
    config: _Descriptor


class _Config(Struct):
    os: str
    architecture: str


def file_name(name: Reference, platform: str) -> str:
    """Return an image's own file name, which is legal on the file systems of portable drives."""
    return f"{name}@{platform}.tar".translate(str.maketrans("/:", "+="))


def paths_in(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    # Hidden are unfinished saves, and the twin of each file that macOS leaves on a drive.
    return [os.path.join(path, x) for x in sorted(glob("**/*.tar", root_dir=path, recursive=True))]


def contents(path: str) -> list[Stored]:
    try:
        with tarfile.open(path, "r:") as archive:
            found = list(_named(archive))
    except (tarfile.TarError, KeyError, UnicodeError, msgspec.DecodeError) as error:
        cause = f"{path} is not a whole, uncompressed image archive ({error})"
        raise InvalidInput(cause, "Unpack it, or copy or save it again.") from None
    if not found:
        raise InvalidInput(f"{path} holds no image with a name", "Save it again, by its name.")
    return [
        Stored(
            path=path,
            format=kind,
            key=key,
            # Docker's format spells out what a short name means.
            name=references.parse(
                key.removeprefix("docker.io/library/").removeprefix("docker.io/")
                if kind == "docker"
                else key
            ),
            platform=f"{config.os}/{config.architecture}",
        )
        for kind, key, config in found
    ]


def _named(archive: tarfile.TarFile) -> Iterator[tuple[str, str, _Config]]:
    members = {os.path.normpath(each.name): each for each in archive}

    def read(name: str, kind: type[T]) -> T:
        file = archive.extractfile(members[os.path.normpath(name)])
        return msgspec.json.decode(file.read(_MOST_DOCUMENT_BYTES) if file else b"", type=kind)

    if "manifest.json" in members:
        for entry in read("manifest.json", list[_DockerEntry]):
            yield from (("docker", x, read(entry.config, _Config)) for x in entry.repo_tags or ())
        return
    for each in read("index.json", _Index).manifests:
        # Without a colon it is a bare tag, which names no repository.
        if ":" in (name := each.annotations.get(_OCI_NAME, "")):
            yield "oci", name, read(read(each.member, _Manifest).config.member, _Config)


@contextmanager
def writing(path: str) -> Iterator[str]:
    """Yield a hidden folder, whose `PARTIAL_FILE` becomes `path` if all goes well."""
    parent, name = os.path.split(os.path.abspath(path))
    folder = f"{parent}/.{name}.partial"
    os.makedirs(folder, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GpuyardError(f"another command is writing {path}") from None
        try:
            work = f"{folder}/work"
            shutil.rmtree(work, ignore_errors=True)  # Left by a save that was killed.
            os.mkdir(work)
            yield work
            with open(f"{work}/{PARTIAL_FILE}", "rb") as file:
                os.fsync(file.fileno())
            os.replace(f"{work}/{PARTIAL_FILE}", path)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(lock)
