"""The one file that the self-test leaves, with nothing in it that names the host or its users.

It is rewritten before each run, so it is whole even if the self-test is killed. It holds:

- `report.txt` and `report.json`: the table.
- `steps/STEP/`: each job's command, calls, raw timings, charges, status and stderr.
- `snapshot.json`, for `--simulate`; `host.json`: versions, and the variables that steer CUDA.
- `nvidia-smi-before.txt` and `nvidia-smi-after.txt`; `xids.txt`: the kernel's Xid lines.
- `doctor.txt`, if no card could be booked.
"""

import io
import os
import tarfile
import time
from collections.abc import Iterable

import msgspec

from gpuyard.hardware.masking import Masks
from gpuyard.hardware.snapshots import snapshot_document
from gpuyard.model.devices import Inventory
from gpuyard.model.text import to_json, valid_unicode

_FOLDER = "gpuyard-selftest"


class Archive:
    """One set of masks serves all its files, so a card has the same stand-in id in each."""

    def __init__(self, path: str, inventory: Inventory) -> None:
        self.path = path
        self._masks = Masks(inventory)
        self._files: dict[str, bytes] = {}
        snapshot = snapshot_document(self._masks.inventory(inventory))
        self._files["snapshot.json"] = msgspec.json.format(to_json(snapshot)) + b"\n"

    def add_text(self, name: str, text: str) -> None:
        self._files[name] = valid_unicode(self._masks.text(text)).encode()

    def add_json(self, name: str, value: object) -> None:
        self._files[name] = msgspec.json.format(self._encoded(value)) + b"\n"

    def add_json_lines(self, name: str, values: Iterable[object]) -> None:
        self._files[name] = b"".join(self._encoded(value) + b"\n" for value in values)

    def _encoded(self, value: object) -> bytes:
        return to_json(self._masks.data(msgspec.to_builtins(value)))

    def save(self) -> None:
        """Replace the file in one step, so that it is whole whenever the self-test is killed."""
        draft = f"{self.path}.part"
        with tarfile.open(draft, "w:gz", compresslevel=6) as archive:
            for name, content in self._files.items():
                member = tarfile.TarInfo(f"{_FOLDER}/{name}")
                member.size, member.mtime = len(content), int(time.time())
                archive.addfile(member, io.BytesIO(content))
        os.replace(draft, self.path)
