"""The systemd units that resume each member's queue and servers at boot.

Any command of a user's resumes that user's jobs, so the units only run `ps` for each of them.
Root runs no code of gpuyard's, and reads nothing that a member has written.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from gpuyard.model.errors import StateError, quote
from gpuyard.node.user_folder import ACTIVE
from gpuyard.system.systemd import RESUMING_FOLDER

_FOLDER = "/etc/systemd/system"
_NAME = "gpuyard-resume"
# What a unit can hold as it is, without any of systemd's or the shell's kinds of quoting.
_PLAIN_PATH = r"[\w./+@-]+"
# A member can choose the name of a folder in `users`, but not its owner. No queued job starts
# while this unit runs, so that the queue keeps its order whichever member is resumed first.
_FOR_ALL = """\
[Unit]
Description=Resume the gpuyard jobs of each member
RequiresMountsFor={state}

[Service]
RuntimeDirectory={resuming}
RuntimeMaxSec=3min
ExecStart=/bin/sh -c "find {state}/users -mindepth 1 -maxdepth 1 -type d \
-printf '{name}@%%U.service ' | xargs -r systemctl start"

[Install]
WantedBy=multi-user.target
"""
# The jobs stay in this unit, so it sets no limit. Each gets back those that it was submitted with.
_FOR_ONE = """\
[Unit]
Description=The gpuyard jobs of user %i that were resumed at boot
After=remote-fs.target nss-user-lookup.target network-online.target docker.service
After=dbus.service nvidia-persistenced.service nvidia-fabricmanager.service
Wants=network-online.target
ConditionDirectoryNotEmpty={state}/users/%i/{active}

[Service]
Type=oneshot
RemainAfterExit=yes
User=%i
Environment=GPUYARD_HOME={state}
ExecStart={python} -P -m gpuyard ps --on local --format json
StandardOutput=null
OOMPolicy=continue
TasksMax=infinity
LimitMEMLOCK=infinity
LimitNOFILE=1048576
"""


def install(state_folder: str, sysroot: str | None) -> str:
    """Write and enable the units, and return the path of the one that starts the others."""
    root = (sysroot or "").rstrip("/")
    if not os.path.isdir(f"{root}/run/systemd/system"):
        remedy = "Have each member run `gpuyard ps` at boot, as with cron's @reboot."
        raise StateError("--boot needs systemd, which this host does not run", remedy)
    paths = {"state": os.path.abspath(state_folder), "python": sys.executable}
    for path in paths.values():
        if not re.fullmatch(_PLAIN_PATH, path, re.ASCII):
            remedy = "Use a path of letters, digits and . / + @ _ - only."
            raise StateError(f"{quote(path)} cannot be named in a unit", remedy)
    folder = Path(root + _FOLDER)
    try:
        (wants := folder / "multi-user.target.wants").mkdir(parents=True, exist_ok=True)
        for name, text in ((f"{_NAME}@.service", _FOR_ONE), (f"{_NAME}.service", _FOR_ALL)):
            (folder / name).write_text(
                text.format(name=_NAME, active=ACTIVE, resuming=RESUMING_FOLDER, **paths)
            )
        with suppress(FileExistsError):
            (wants / name).symlink_to(f"{_FOLDER}/{name}")
    except OSError as error:
        remedy = "Run this with sudo."
        raise StateError(f"cannot write to {folder}: {error.strerror}", remedy) from None
    return str(folder / name)
