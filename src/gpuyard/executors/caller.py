"""What a job inherits from the process that submitted it."""

import os
import re
import resource
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.access.inheritance import (
    MEMORY_NODES_VARIABLE,
    UNPINNED_VARIABLE,
    without_parents_choices,
)
from gpuyard.model.errors import CannotStart
from gpuyard.model.units import parse_ranges
from gpuyard.system import session

_CPU_RANGES = r"[0-9]{1,4}(-[0-9]{1,4})?(,[0-9]{1,4}(-[0-9]{1,4})?)*"


class Caller(Struct, frozen=True, kw_only=True):
    """What a child of the submitting process would inherit, kept for a job that starts later."""

    env: dict[str, str]
    working_dir: str
    umask: int
    soft_limits: dict[str, int]
    hard_limits: dict[str, int] = {}
    groups: tuple[int, ...] = ()
    cpus: tuple[int, ...]
    niceness: int
    # It runs in a job with --pin-cpus or --bind-memory, which a new job has to undo.
    was_pinned: bool = False
    was_memory_bound: bool = False

    @classmethod
    def current(cls, env: Mapping[str, str] | None = None) -> "Caller":
        try:
            working_dir = os.getcwd()
        except FileNotFoundError:
            raise CannotStart("the current folder no longer exists", "Change to one.") from None
        limits = session.limits()
        return cls(
            env=dict(os.environ if env is None else env),
            working_dir=working_dir,
            umask=_umask(),
            soft_limits={name: soft for name, (soft, _) in limits.items()},
            hard_limits={name: hard for name, (_, hard) in limits.items()},
            groups=session.groups(),
            cpus=tuple(sorted(os.sched_getaffinity(0))),
            niceness=os.getpriority(os.PRIO_PROCESS, 0),
        )

    def without_parents_choices(self) -> "Caller":
        """Return the caller as it would be if gpuyard had chosen nothing for the job it runs in."""
        unpinned = self.env.get(UNPINNED_VARIABLE, "")
        was_pinned = bool(re.fullmatch(_CPU_RANGES, unpinned))
        return replace(
            self,
            env=without_parents_choices(self.env),
            cpus=tuple(parse_ranges(unpinned)) if was_pinned else self.cpus,
            was_pinned=was_pinned,
            was_memory_bound=MEMORY_NODES_VARIABLE in self.env,
        )

    def lacking_here(self) -> str:
        """Name what this process could not give a job of that caller's, or return nothing."""
        if os.getpriority(os.PRIO_PROCESS, 0) > max(self.niceness, 0):
            return "niceness"
        for name, (_, hard) in session.limits().items():
            # Some limits follow the size of the RAM, and differ a little from boot to boot.
            if _amount(hard) < _amount(self.soft_limits.get(name, 0)) / 2:
                return f"limit {name}"
        missing = set(self.groups) - set(session.groups())
        # A group that the user has been taken out of is nobody's to give.
        return "groups" if missing and missing.intersection(session.account_groups()) else ""


def _amount(limit: int) -> float:
    return float("inf") if limit == resource.RLIM_INFINITY else limit


def _umask() -> int:
    # os.umask can only read it by changing it, which other threads would see.
    with open("/proc/self/status", "rb") as status:
        return next((int(row.split()[1], 8) for row in status if row.startswith(b"Umask:")), 0o022)
