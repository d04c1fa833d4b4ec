"""What has lately gone wrong in keepers and supervisors, which have no terminal to say it on."""

import glob
import os
import time
from contextlib import suppress
from datetime import datetime

from gpuyard.doctor.findings import Finding, Findings, Host
from gpuyard.ledger.folder import StateFolder
from gpuyard.node.user_folder import HELPER_LOG

_RECENT_SECONDS = 7 * 86400
# Twice what a helper lets its log grow to. Root also reads logs that others can write.
_MOST_BYTES = 1 << 19


def check_log(host: Host) -> Findings:
    """Report the last failure in each log that the caller may read, which for root is all."""
    users = f"{StateFolder(host.settings).path}/users"
    paths = sorted(glob.glob(f"{glob.escape(users)}/*/{HELPER_LOG}"))
    found = {path: failures for path in paths if (failures := _recent_failures(path))}
    for path, failures in found.items():
        count = "1 failure" if len(failures) == 1 else f"{len(failures)} failures"
        message = f"{count} in the last week; the latest: {failures[-1]}"
        yield Finding("helpers", "warning", message, f"Read {path}, and delete it once mended.")
    if not found:
        yield Finding("helpers", "ok", "no keeper or supervisor has logged a failure this week")


def _recent_failures(path: str) -> list[str]:
    """Return the lines that begin with a recent time. The others belong to tracebacks."""
    failures = []
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(OSError), open(os.open(path, flags), "rb") as file:
        for line in (file.read(_MOST_BYTES) or b"").decode(errors="replace").splitlines():
            with suppress(ValueError):
                logged_at = datetime.fromisoformat(line.partition(" ")[0]).timestamp()
                if time.time() - logged_at < _RECENT_SECONDS:
                    failures.append(line)
    return failures
