"""The administrator's rules for a shared server. No setting or variable changes them."""

import os
import stat
from functools import lru_cache

from msgspec import Struct

from gpuyard.model.errors import InvalidField, InvalidInput, StateError, quote
from gpuyard.model.units import format_duration, parse_bytes, parse_duration
from gpuyard.system.procfs import user_name

RULES_FILE = "rules.toml"
# Version 2 only added `allow_overbook`, so version 1 reads as it is.
RULES_VERSION = 2
_NO_LIMIT = "none"


class Allowance(Struct, frozen=True, kw_only=True):
    """What one user may have at once. None is no limit."""

    devices: int | None = None
    memory_bytes: int | None = None
    default_seconds: float | None = None
    most_seconds: float | None = None
    may_overbook: bool = True

    @property
    def is_capped(self) -> bool:
        return self.devices is not None or self.memory_bytes is not None

    def time_limit_seconds(self, asked_seconds: float | None) -> float | None:
        if asked_seconds is None:
            return min(filter(None, (self.default_seconds, self.most_seconds)), default=None)
        if self.most_seconds and asked_seconds > self.most_seconds:
            problem = f"is more than the {format_duration(self.most_seconds)} that you may have"
            raise InvalidField("time_limit", problem, "Lower it, or ask the administrator.")
        return asked_seconds


class _Terms(Struct, frozen=True, kw_only=True):
    max_devices: str | None = None
    max_memory: str | None = None
    default_time_limit: str | None = None
    max_time_limit: str | None = None
    allow_overbook: bool | None = None

    def __post_init__(self) -> None:
        self.over(self)

    def over(self, general: "_Terms") -> Allowance:
        def given(field: str) -> str | None:
            text: str | None = getattr(self, field)
            text = getattr(general, field) if text is None else text
            return None if text is None or text.strip().lower() == _NO_LIMIT else text

        def seconds(field: str) -> float | None:
            return None if (text := given(field)) is None else parse_duration(text, field)

        own = self.allow_overbook
        allows_overbook = general.allow_overbook if own is None else own
        devices, memory = given("max_devices"), given("max_memory")
        if devices is not None and not (devices.isdecimal() and len(devices) < 10):
            remedy = f'Use a whole number, or "{_NO_LIMIT}".'
            raise InvalidField("max_devices", f"{quote(devices)} is not possible", remedy)
        return Allowance(
            devices=None if devices is None else int(devices),
            memory_bytes=None if memory is None else parse_bytes(memory, "max_memory"),
            default_seconds=seconds("default_time_limit"),
            most_seconds=seconds("max_time_limit"),
            may_overbook=allows_overbook is not False,
        )


class Rules(_Terms, frozen=True, kw_only=True):
    version: int = RULES_VERSION
    # By name or uid.
    users: dict[str, _Terms] = {}

    def of(self, uid: int) -> Allowance:
        own = self.users and (self.users.get(user_name(uid)) or self.users.get(str(uid)))
        return (own or self).over(self)


NO_RULES = Rules()


def is_administrator(uid: int, state_root: str) -> bool:
    return uid in (0, os.stat(state_root).st_uid)


def read_rules(state_root: str) -> Rules | None:
    """Read the rules, if there are any. A file that cannot be trusted or read is an error."""
    path = f"{state_root}/{RULES_FILE}"
    if not os.path.lexists(path):
        return None
    try:
        link, found = os.lstat(path), os.stat(path)
        is_sealed = stat.S_ISREG(found.st_mode) and not found.st_mode & 0o022
        if not (is_sealed and all(is_administrator(x.st_uid, state_root) for x in (link, found))):
            raise StateError(
                f"{path} is not a file that only the administrator can write",
                "Have it owned by root with mode 644, or removed.",
            )
        return _parsed(path, (found.st_ino, found.st_size, found.st_ctime_ns))
    except OSError as error:
        raise StateError(f"cannot read {path}: {error.strerror}") from None
    except InvalidInput as error:
        raise StateError(error.cause, f"{error.remedy} That is for the administrator.") from None


@lru_cache(1)
def _parsed(path: str, edition: tuple[int, ...]) -> Rules:
    from gpuyard.inputs import schema, toml_reader
    from gpuyard.inputs.text import read_file

    root = toml_reader.parse(read_file(path), path, example='max_memory = "120Gi"')
    with schema.locating(root, path):
        schema.check_version(root, RULES_VERSION)
        return schema.build(Rules, root)
