"""The Linux calls that supervision needs and the standard library lacks."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress

from gpuyard.system.sysfs import read_text

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_M_ARENA_MAX = -8
_AF_UNIX, _SOCK_SEQPACKET = 1, 5
_MPOL_DEFAULT, _MPOL_BIND = 0, 2
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
_MEMFD_CREATE, _MFD_CLOEXEC = {"x86_64": 319, "aarch64": 279}, 1
# Where /proc/PID/stat has arg_start and arg_end, counted from the field after the name.
_ARGUMENT_BOUNDS = slice(45, 47)
_LIBC, _PAIR = ctypes.CDLL(None, use_errno=True), ctypes.c_int * 2


def _prctl(option: int, value: object) -> None:
    zero = ctypes.c_ulong(0)
    _LIBC.prctl(option, value, zero, zero, zero)


def adopt_orphans() -> None:
    """Make descendants whose parent dies our children, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def signal_on_parent_death(signal_number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal_number))


def set_process_name(name: str) -> None:
    _prctl(_PR_SET_NAME, name.encode())


def set_command_line(title: str) -> None:
    """Stop a forked process from matching a `pkill -f` that is meant for its parent."""
    fields = (read_text("/proc/self/stat") or "").rpartition(")")[2].split()
    with suppress(OSError, ValueError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        start, end = map(int, fields[_ARGUMENT_BOUNDS])
        if 0 < start < end:
            memory.seek(start)
            memory.write(title.encode()[: end - start - 1].ljust(end - start, b"\0"))


def use_one_heap() -> None:
    """Have all threads allocate from one heap.

    glibc gives each its own, which keeps what was freed. Under Python's lock that gains no speed.
    """
    with suppress(AttributeError):  # Other C libraries have one heap, and no such call.
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def bind_memory(numa_nodes: Sequence[int]) -> bool:
    """Bind this process and all that it starts to NUMA nodes. False if the kernel refuses."""
    words = max(numa_nodes) // 64 + 1
    mask = sum(1 << node for node in set(numa_nodes)).to_bytes(8 * words, "little")
    # The kernel reads one bit fewer than it is told.
    return _set_memory_policy(_MPOL_BIND, mask, 64 * words + 1)


def unbind_memory() -> None:
    """Let this process, and all that it starts, take memory from any NUMA node again."""
    _set_memory_policy(_MPOL_DEFAULT, None, 0)


def _set_memory_policy(mode: int, mask: bytes | None, bits: int) -> bool:
    number = _SET_MEMPOLICY.get(os.uname().machine, -1)
    arguments = ctypes.c_long(mode), mask, ctypes.c_ulong(bits)
    return bool(_LIBC.syscall(ctypes.c_long(number), *arguments) == 0)


def memory_file(name: str) -> int:
    """Open a file that lives only in memory.

    conda's Pythons are built for a glibc without this call, and so have no `os.memfd_create`.
    """
    if number := _MEMFD_CREATE.get(os.uname().machine):
        fd = _LIBC.syscall(ctypes.c_long(number), name.encode(), ctypes.c_uint(_MFD_CLOEXEC))
    else:
        fd = _LIBC.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(fd)


def socket_pair() -> tuple[int, int]:
    """Return two connected sockets that keep messages apart. `socket` is slow to import."""
    fds = _PAIR()
    if _LIBC.socketpair(_AF_UNIX, _SOCK_SEQPACKET | os.O_CLOEXEC, 0, fds):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fds[0], fds[1]
