"""The part of the state folder that is one user's alone."""

import os
import weakref
from contextlib import suppress

from gpuyard.ledger.folder import StateFolder
from gpuyard.model.errors import StateError
from gpuyard.system.failures import state_errors

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
WORKLOADS, GARBAGE = "workloads", "debris"
# Indexes of the jobs that have not ended, and of those among them that have started.
ACTIVE, STARTED = "active", "started"
# The ends that dependants have yet to hear of, and the hooks that have yet to run.
NEWS, HOOKS = "news", "hooks"
# What went wrong in the user's keepers and supervisors.
HELPER_LOG = "helpers.log"


class UserFolder:
    """`path` is for opening files, and `shown_path` for messages and for other programs."""

    def __init__(self, folder: StateFolder) -> None:
        with state_errors(folder.root):
            self.shown_path = f"{folder.make_folder('users', sticky=True)}/{os.geteuid()}"
            with suppress(FileExistsError):
                os.mkdir(self.shown_path, 0o700)
            self.fd = os.open(self.shown_path, FOLDER_FLAGS)
            weakref.finalize(self, os.close, self.fd)
            found = os.fstat(self.fd)
            if found.st_uid != os.geteuid() or found.st_mode & 0o022:
                raise StateError(
                    f"{self.shown_path} is not yours alone, so nothing in it is trusted",
                    "Have an administrator move it away.",
                )
            # Through the descriptor, so that nobody can swap the folder after that check.
            self.path = f"/proc/self/fd/{self.fd}"
            for name in {WORKLOADS, GARBAGE, ACTIVE, STARTED, NEWS, HOOKS} - {*os.listdir(self.fd)}:
                os.makedirs(f"{self.path}/{name}", 0o700, exist_ok=True)

    @property
    def is_deleted(self) -> bool:
        return not os.path.isdir(f"{self.path}/{WORKLOADS}")
