"""Claims: how private ledgers, which cannot read each other, keep off each other's devices.

A claim is a listening socket in the abstract namespace, named after its device and its ledger. It
needs no file and no root, everyone can see it, and the kernel ends it with its last holder.
"""

import os
import re
import zlib
from collections.abc import Iterable
from contextlib import closing, suppress

from gpuyard.inputs.settings import private_folder
from gpuyard.ledger.folder import StateFolder
from gpuyard.model.requests import Grant

_SOCKET_TABLE = "/proc/net/unix"
# An address has room for 107 bytes, and an id may be longer.
_MOST_ID_CHARACTERS = 56


class ClaimClash(Exception):
    """A claim of one device by two ledgers at the same moment. Withdraw, and choose again."""


def claim_key(device_id: str) -> str:
    return device_id[-_MOST_ID_CHARACTERS:]


class Claims:
    """The claims on one host, real or simulated. A shared or named ledger makes and sees none."""

    def __init__(self, folder: StateFolder) -> None:
        self._is_private = folder.root == private_folder()
        self._prefix = f"gpuyard/{_checksum(folder.path.removeprefix(folder.root))}/"
        self._own = f"{os.geteuid()}.{_checksum(folder.root)}"

    def make(self, grants: Iterable[Grant]) -> list[int]:
        """Claim these grants' devices. Each claim lasts while a copy of its descriptor is open."""
        if not self._is_private:
            return []
        import socket

        fds = []
        # A partition that is yet to be made has no id, so its whole card is claimed.
        for device_id in {grant.card_id if grant.place else grant.device_id for grant in grants}:
            name = f"{self._prefix}{self._own}/{os.urandom(4).hex()}/{claim_key(device_id)}"
            with closing(socket.socket(socket.AF_UNIX)) as claim:
                claim.bind(f"\0{name}")
                claim.listen(0)
                fds.append(claim.detach())
        return fds

    def of_others(self) -> dict[str, int]:
        """Return the uid of the other ledger that holds each device, by `claim_key`."""
        if not self._is_private:
            return {}
        table = ""
        with suppress(OSError), open(_SOCKET_TABLE, errors="replace") as file:
            table = file.read()
        pattern = rf"(?m) @({self._prefix}(([0-9]{{1,10}})\.\w+)/\w+/(\S+))$"
        return {
            key: int(uid)
            for name, ledger, uid, key in set(re.findall(pattern, table))
            if ledger != self._own and _stands(name)
        }


def withdraw(fds: Iterable[int]) -> None:
    """End claims now, even where a forked child still has a copy of their descriptors."""
    for fd in fds:
        import socket

        with suppress(OSError), socket.socket(fileno=os.dup(fd)) as claim:
            claim.shutdown(socket.SHUT_RDWR)


def _stands(name: str) -> bool:
    """Whether a claim has not been withdrawn. Nobody accepts, so a full backlog is a yes too."""
    import socket

    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(f"\0{name}")
        except OSError as error:
            return not isinstance(error, ConnectionRefusedError)
    return True


def _checksum(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
