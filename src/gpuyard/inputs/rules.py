"""The administrator's rules for a shared server. No setting or variable changes them."""

import math
import os
import stat
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache

from msgspec import Struct

from gpuyard.model.errors import InvalidField, InvalidInput, StateError, quote
from gpuyard.model.units import format_duration, parse_bytes, parse_duration
from gpuyard.system.procfs import user_name

RULES_FILE = "rules.toml"
# Later versions only added keys, so earlier ones read as they are.
RULES_VERSION = 3
_NO_LIMIT = "none"
_LEAST_WEIGHT, _MOST_WEIGHT = 0.001, 1000


class Allowance(Struct, frozen=True, kw_only=True):
    """What one user may have. None is no limit."""

    devices: int | None = None
    memory_bytes: int | None = None
    default_seconds: float | None = None
    most_seconds: float | None = None
    may_overbook: bool = True
    # Their use is divided by it.
    weight: float = 1
    max_priority: int | None = None
    max_queued: int | None = None
    idle_seconds: float | None = None

    @property
    def is_capped(self) -> bool:
        return self.devices is not None or self.memory_bytes is not None

    def time_limit_seconds(self, asked_seconds: float | None) -> float | None:
        """Return the limit of a workload that asks for this one. Infinity asks for none."""
        if asked_seconds is None:
            return min(filter(None, (self.default_seconds, self.most_seconds)), default=None)
        if self.most_seconds and asked_seconds > self.most_seconds:
            problem = f"is more than the {format_duration(self.most_seconds)} that you may have"
            raise InvalidField("time_limit", problem, "Lower it, or ask the administrator.")
        return None if asked_seconds == math.inf else asked_seconds


class _Terms(Struct, frozen=True, kw_only=True):
    max_devices: str | None = None
    max_memory: str | None = None
    default_time_limit: str | None = None
    max_time_limit: str | None = None
    allow_overbook: bool | None = None
    weight: float | None = None
    max_priority: str | None = None
    max_queued: str | None = None
    idle_limit: str | None = None

    def __post_init__(self) -> None:
        for key in _FIELDS:
            self.value(key)

    def value(self, key: str) -> float | None:
        """Return a key's value as a number: higher is more generous, and infinity is no limit."""
        given: str | float | None = getattr(self, key)
        if isinstance(given, str):
            return _number(key, given)
        if key == "weight" and given is not None and not _LEAST_WEIGHT <= given <= _MOST_WEIGHT:
            remedy = f"Use a number from {_LEAST_WEIGHT} to {_MOST_WEIGHT}. The default is 1."
            raise InvalidField(key, f"{given:g} is not possible", remedy)
        return given


# The field of `Allowance` for each key.
_FIELDS = {
    "max_devices": "devices",
    "max_memory": "memory_bytes",
    "default_time_limit": "default_seconds",
    "max_time_limit": "most_seconds",
    "allow_overbook": "may_overbook",
    "weight": "weight",
    "max_priority": "max_priority",
    "max_queued": "max_queued",
    "idle_limit": "idle_seconds",
}


@lru_cache(256)
def _number(key: str, text: str) -> float:
    if text.strip().lower() == _NO_LIMIT:
        return math.inf
    if key == "max_memory":
        return parse_bytes(text, key)
    if key.endswith("_limit"):
        return parse_duration(text, key)
    digits = text.removeprefix("-") if key == "max_priority" else text
    if not (digits.isdecimal() and len(digits) < 10):
        remedy = f'Use a whole number, or "{_NO_LIMIT}".'
        raise InvalidField(key, f"{quote(text)} is not possible", remedy)
    return int(text)


class Rules(_Terms, frozen=True, kw_only=True):
    version: int = RULES_VERSION
    # By name or uid.
    users: dict[str, _Terms] = {}
    # By name or gid.
    groups: dict[str, _Terms] = {}

    def of(self, uid: int) -> Allowance:
        if self is NO_RULES:
            return _ANYTHING
        names = (user_name(uid), str(uid)) if self.users else ()
        minute = int(time.monotonic() // 60)
        return self.of_member(names, groups_of(uid, minute) if self.groups else ())

    def of_member(self, names: Sequence[str], groups: Iterable[str]) -> Allowance:
        """Return the allowance of a user who goes by these names and is in these groups.

        Each key comes from their own table, else their most generous group's, else the top.
        """
        own = [self.users[name] for name in names if name in self.users][:1]
        levels = own, [self.groups[name] for name in groups if name in self.groups], [self]
        values = {}
        for key, field in _FIELDS.items():
            for level in levels:
                if given := [x for terms in level if (x := terms.value(key)) is not None]:
                    values[field] = None if max(given) == math.inf else max(given)
                    break
        return Allowance(**values)  # type: ignore[arg-type]


NO_RULES = Rules()
_ANYTHING = Allowance()


@lru_cache(256)
def groups_of(uid: int, minute: int) -> tuple[str, ...]:
    """Return the gids and names of a user's groups. The answer may come over a network."""
    import grp
    import pwd

    try:
        user = pwd.getpwuid(uid)
    except (KeyError, OverflowError):
        return ()
    found = []
    for gid in os.getgrouplist(user.pw_name, user.pw_gid):
        found.append(str(gid))
        with suppress(KeyError):
            found.append(grp.getgrgid(gid).gr_name)
    return tuple(found)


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
    return parse_rules(path)


def parse_rules(path: str) -> Rules:
    """Read a file of rules, whoever owns it."""
    from gpuyard.inputs import schema, toml_reader
    from gpuyard.inputs.text import read_file

    root = toml_reader.parse(read_file(path), path, example='max_memory = "120Gi"')
    with schema.locating(root, path):
        schema.check_version(root, RULES_VERSION)
        return schema.build(Rules, root)
