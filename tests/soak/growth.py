"""What must not grow: memory, descriptors, and the cost of a command as history piles up."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

from tests.support.cli import GPUYARD

_MOST_GROWTH_KIB, _MOST_FURTHER_FDS = 2048, 8
_MOST_RATIO = 1.15


class Gauge:
    def __init__(self, pid):
        self.pid, self.samples = pid, []

    def sample(self):
        with suppress(OSError, IndexError):
            status = Path(f"/proc/{self.pid}/status").read_text()
            kib = int(status.split("RssAnon:")[1].split()[0])
            self.samples.append((kib, len(os.listdir(f"/proc/{self.pid}/fd"))))

    def change(self):
        """Return KiB and descriptors in the second quarter and the last. The first warms up."""
        quarter = max(len(self.samples) // 4, 1)
        parts = self.samples[quarter : 2 * quarter] or self.samples, self.samples[-quarter:]
        # A waiter has a descriptor for each holder that it watches, but only while it sleeps.
        return [(median(kib for kib, _ in part), min(fds for _, fds in part)) for part in parts]

    def has_grown(self):
        (kib, fds), (later_kib, later_fds) = self.change()
        return later_kib - kib > _MOST_GROWTH_KIB or later_fds - fds > _MOST_FURTHER_FDS


def history_ratios(home, env, rounds):
    """Return each command's processor and wall time with all the history, over those with a tenth.

    The two take turns, so that a busy machine slows both alike.
    """
    small = home.with_name("tenth")
    records = sorted(next(home.glob("simulated/*/users/*/workloads")).iterdir())
    left_out = {path.name for at, path in enumerate(records) if at % 10}

    def ignored(parent, names):
        return names if parent.endswith("holders") else left_out.intersection(names)

    shutil.copytree(home, small, ignore=ignored)
    ratios = {}
    for command in (["ps"], ["run", "--rm", "true"]):
        pairs = [
            [_cost(command, env | {"GPUYARD_HOME": str(each)}) for each in (home, small)]
            for _ in range(rounds)
        ]
        ratios[command[0]] = [median(a[at] / b[at] for a, b in pairs) for at in (0, 1)]
    return len(records), ratios


def is_slower(ratio):
    return ratio > _MOST_RATIO


def _cost(command, env):
    began, quiet = time.monotonic(), subprocess.DEVNULL
    process = subprocess.Popen([GPUYARD, *command], env=env, stdout=quiet, stderr=quiet)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, command
    return usage.ru_utime + usage.ru_stime, time.monotonic() - began
