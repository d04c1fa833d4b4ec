"""A job's own folder, as far as an executor needs it."""

import os
from contextlib import suppress

from gpuyard.model.errors import StateError

# Where an executor describes what it has made outside the folder, with its own name under the key
# "engine". The file outlives a removed job until `Executor.remove` has succeeded.
LEFTOVERS = "deployment.json"
# What a detached job reads as its stdin.
STDIN = "stdin"


class JobFolder:
    """`path` is for opening files, and `shown_path` for messages."""

    def __init__(self, name: str, path: str, shown_path: str) -> None:
        self.name, self.path, self.shown_path = name, path, shown_path

    @property
    def origin(self) -> "JobFolder":
        """The folder that has what it was submitted with: a task's array's, or else its own."""
        return self

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.path}/{name}")

    def write(self, name: str, data: bytes, *, sync: bool = False) -> None:
        """Replace a file in one step, so that no reader finds half of it."""
        draft = f"{name}.{os.urandom(4).hex()}"
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        try:
            with open(os.open(f"{self.path}/{draft}", flags, 0o600), "wb") as file:
                file.write(data)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError:
            self.drop(draft)
            raise
        os.rename(f"{self.path}/{draft}", f"{self.path}/{name}")

    def drop(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self.path}/{name}")

    def damaged(self, name: str, error: Exception) -> StateError:
        return StateError(
            f"{self.shown_path}/{name} is damaged: {error}", f"Remove it: gpuyard rm {self.name}"
        )
