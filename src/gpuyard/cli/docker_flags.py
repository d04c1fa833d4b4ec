"""Docker's notations for sizes, mounts and the image, as `docker run` lines have them."""

import os
import re
from typing import Any

from gpuyard.backends import runs_containers
from gpuyard.model.containers import is_image_name
from gpuyard.model.errors import InvalidField, quote, suggest
from gpuyard.model.parts import Mount
from gpuyard.model.units import MIB

# A local job refuses each of these, so a first word that is no program here is an image.
_CONTAINER_OPTIONS = (
    *("entrypoint", "volume", "mount", "tmpfs", "publish", "shm_size", "user", "group_add", "init"),
    *("read_only", "cap_add", "cap_drop", "privileged", "sysctl", "runtime", "security_opt"),
)
# A local job accepts these, though few people give them to one.
_DOCKER_HABITS = ("interactive", "tty", "network", "ipc")
# Docker Desktop's, which mean nothing on Linux.
_CONSISTENCIES = ("cached", "delegated", "consistent")
_MOUNT_KEYS = {
    **{key: key for key in ("type", "source", "target", "readonly", "tmpfs-size", "consistency")},
    "src": "source",
    "dst": "target",
    "destination": "target",
    "ro": "readonly",
}
_MOUNT_EXAMPLE = "Write type=bind,source=/data,target=/data[,readonly]."


def binary_size(text: str | None) -> str | None:
    """Rewrite a size in gpuyard's notation. To Docker, 16G, 16g and 16GB are all 16 GiB.

    A bare number is bytes. One too small for that to be meant is left for the model to refuse.
    """
    match = re.fullmatch(r"([0-9.]{1,30}) ?(?:([kmgt])i?b?)?", text or "", re.IGNORECASE)
    if match and match[2]:
        return f"{match[1]}{match[2].upper()}i"
    return f"{text}B" if match and match[1].isdecimal() and int(match[1]) >= MIB else text


def fields_of(text: str) -> list[str]:
    """Split the value of --mount or --gpus, which is a line of CSV."""
    import csv

    return [field.strip() for field in next(csv.reader([text.replace("\n", " ")]), [])]


def volume_mount(text: str, at: int) -> Mount:
    """Read a --volume. A source that is no path names a volume that the engine keeps."""
    source, path, *modes = text.split(":") if ":" in text else ("", text)
    options = set(",".join(modes).split(",")) - {""}
    if len(modes) > 1 or options - {"ro", "rw", "z", "Z", *_CONSISTENCIES}:
        raise InvalidField("volume", f"{quote(text)} is no mount", "Write SOURCE:PATH[:ro].")
    is_path = source.startswith((".", "~")) or "/" in source
    # An empty folder that cannot be written is never what was meant.
    is_new = is_path and "ro" not in options and not os.path.lexists(os.path.expanduser(source))
    return _mount(
        "volume",
        path=path,
        volume=None if source else f"volume-{at}",
        host_path=source if is_path else None,
        engine_volume=None if is_path else source or None,
        read_only="ro" in options,
        relabel=bool(options & {"z", "Z"}),
        create=is_new,
    )


def long_mount(text: str, at: int) -> Mount:
    """Read a --mount."""
    given = {}
    for key, equals, value in (field.partition("=") for field in fields_of(text)):
        if key.lower() not in _MOUNT_KEYS:
            problem = f"the key {quote(key)} is not supported"
            raise InvalidField("mount", problem, suggest(key, _MOUNT_KEYS))
        given[_MOUNT_KEYS[key.lower()]] = value if equals else "true"
    kind, source = given.get("type", "volume"), given.get("source")
    read_only = {"true": True, "1": True, "false": False, "0": False}.get(
        given.get("readonly", "false").lower()
    )
    is_complete = {"bind": bool(source), "volume": True, "tmpfs": not source}.get(kind)
    if not (is_complete and given.get("target")) or read_only is None:
        raise InvalidField("mount", f"{quote(text)} is no mount", _MOUNT_EXAMPLE)
    return _mount(
        "mount",
        path=given["target"],
        volume=f"mount-{at}" if kind == "volume" and not source else None,
        host_path=source if kind == "bind" else None,
        engine_volume=source or None if kind == "volume" else None,
        tmpfs=kind == "tmpfs",
        size=binary_size(given.get("tmpfs-size")),
        read_only=read_only,
    )


def tmpfs_mount(text: str) -> Mount:
    """Read a --tmpfs. It is always writable by all, and may hold programs."""
    path, _, rest = text.partition(":")
    options = dict(each.partition("=")[::2] for each in rest.split(",") if each)
    if options.keys() - {"size", "rw", "exec", "nosuid", "nodev"}:
        raise InvalidField("tmpfs", f"{quote(text)} is not supported", "Write PATH[:size=1g].")
    return _mount("tmpfs", path=path, tmpfs=True, size=binary_size(options.get("size")))


def _mount(flag: str, **fields: Any) -> Mount:
    try:
        return Mount(**fields)
    except InvalidField as error:
        raise error.under(flag) from None


def with_positional_image(flags: dict[str, Any], *, on: str | None) -> dict[str, Any]:
    """Take the first word as the image, as `docker run` does, where it cannot be a command.

    The caller has checked that no `--` precedes it.
    """
    word, *rest = flags["command"] or ("",)
    if flags["image"] or not is_image_name(word) or _is_here(word, flags):
        return flags
    if on and not runs_containers(on):
        return flags
    needs_image = bool(on) or any(
        flags[name] not in (None, False, ()) for name in _CONTAINER_OPTIONS
    )
    needs_image |= flags["pull"] != "missing"
    needs_image |= any(each.startswith("/") or "=" in each for each in flags["devices"])
    # A misspelt program must not be pulled from a registry, so a bare name is not enough.
    first, slash, _ = word.partition("/")
    is_plain_image = ":" in word or (slash and "." in first and not os.path.isdir(first))
    if needs_image or is_plain_image or any(flags[name] for name in _DOCKER_HABITS):
        return flags | {"image": word, "command": tuple(rest[rest[:1] == ["--"] :])}
    return flags


def _is_here(program: str, flags: dict[str, Any]) -> bool:
    if "/" in program:
        return os.path.isfile(os.path.join(flags["workdir"] or "", program))
    import shutil  # It brings three compression libraries.

    paths = [each.removeprefix("PATH=") for each in flags["env"] if each.startswith("PATH=")]
    return any(shutil.which(program, path=path) for path in (*paths, None))
