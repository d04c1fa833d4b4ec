"""What a process passes to its children and cannot raise for them: its session, for short."""

import os
import pwd
import resource
import zlib
from contextlib import suppress

from gpuyard.system.sysfs import read_text

_LIMITS = ("NOFILE", "MEMLOCK", "STACK", "CORE", "NPROC", "AS", "DATA", "CPU", "FSIZE")
_NAMESPACES = ("mnt", "net", "pid", "user")
_PACKAGE_FILE = f"{os.path.dirname(os.path.dirname(__file__))}/__init__.py"


def limits() -> dict[str, tuple[int, int]]:
    """Return the soft and hard resource limits that a job inherits, by name."""
    return {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name}")) for name in _LIMITS}


def lift_soft_limits() -> None:
    """Free a helper of the soft limits of whoever started it. Each job is given its own."""
    for name, (_, hard) in limits().items():
        if name not in ("STACK", "CORE"):
            with suppress(OSError, ValueError):
                resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (hard, hard))


def groups() -> tuple[int, ...]:
    return tuple(sorted({os.getegid(), *os.getgroups()}))


def account_groups() -> list[int]:
    """Return the groups that a new login of this user would have."""
    with suppress(KeyError):
        account = pwd.getpwuid(os.geteuid())
        return os.getgrouplist(account.pw_name, account.pw_gid)
    return []


def installation() -> tuple[str, int, int] | None:
    """Identify the files that gpuyard is installed as now. None if they are gone."""
    with suppress(OSError):
        found = os.stat(_PACKAGE_FILE)
        return _PACKAGE_FILE, found.st_ino, found.st_mtime_ns
    return None


# The files that this process was loaded from, which an upgrade may replace while it runs.
LOADED_FROM = installation()


def key(*further: object) -> str:
    """Return a short name that two processes share if either could start the other's jobs."""
    namespaces = []
    for kind in _NAMESPACES:
        with suppress(OSError):
            namespaces.append(os.readlink(f"/proc/self/ns/{kind}"))
    facts = (
        os.getegid(),
        groups(),
        [hard for _, hard in limits().values()],
        os.getpriority(os.PRIO_PROCESS, 0),
        namespaces,
        read_text("/proc/self/cgroup"),
        LOADED_FROM,
        further,
    )
    return f"{zlib.crc32(ascii(facts).encode()):08x}"
