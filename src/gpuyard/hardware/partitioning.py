"""Who can make and destroy partitions, and by what means."""

import os
import pwd
import re
import stat
from typing import Protocol

from gpuyard.inputs.settings import Settings
from gpuyard.model.devices import Place
from gpuyard.model.errors import GpuyardError
from gpuyard.system.sysfs import read_text

_CAPABILITY = "/proc/driver/nvidia/capabilities/mig/config"
_CAPABILITY_NODE = "/dev/nvidia-caps/nvidia-cap"


class NotMade(GpuyardError):
    """The driver's refusal to make an instance. Whatever is in that place is someone else's."""


class Maker(Protocol):
    """A maker and destroyer of partitions.

    Its callers take turns. Each step raises a `GpuyardError` with the driver's reason.
    """

    def make_instance(self, card_id: str, place: Place) -> int:
        """Make a GPU instance, and return its id. It is no device yet."""

    def fill_instance(self, card_id: str, gpu_instance_id: int) -> None:
        """Make one partition that has all of it."""

    def destroy_instance(self, card_id: str, gpu_instance_id: int) -> None:
        """Destroy a GPU instance and its partitions. It fails while a program uses one."""


def may_partition(settings: Settings, uid: int) -> bool:
    """Whether the user is root, or can read the node of the driver's mig/config capability."""
    if uid == 0 or settings.simulate:
        return True
    root = (settings.sysroot or "").rstrip("/")
    minor = re.search(r"DeviceFileMinor: (\d+)", read_text(root + _CAPABILITY) or "")
    path = root + (_CAPABILITY_NODE + minor[1] if minor else _CAPABILITY)
    if uid == os.geteuid():
        return os.access(path, os.R_OK, effective_ids=True)
    try:
        node = os.stat(path)
        if node.st_mode & stat.S_IROTH or node.st_uid == uid:
            return True
        user = pwd.getpwuid(uid)
    except (OSError, KeyError):
        return False
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    return bool(node.st_mode & stat.S_IRGRP) and node.st_gid in groups
