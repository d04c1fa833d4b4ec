"""Hosts whose vendors' libraries are stand-ins, found and loaded by the real code.

A vendor's module here has:

- `SOURCE`, a C file of this folder, and `FLAGS` for compiling it;
- `PATH`, where the vendor installs the library;
- `state(cards)`, the stand-in's keys for a list of `Card`s. Among them are "count", and for each
  card "N.name", "N.memory" and "N.celsius";
- `nodes(cards)`, the paths under /dev that the driver would make, as a list of the shared ones and
  a list for each card;
- optionally `files(cards)`, the text by path of other files that the driver would make;
- `LISTS_PROCESSES`, and `LOST`: the value of "N.memory" for a card that no longer answers.

In place of the first three, NVIDIA and AMD have `install(host, cards, keys)`.
"""

import os
import shutil
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

from gpuyard.hardware.detection import end_forkservers
from tests.support.compiler import compile_library

MIB = 1 << 20


@dataclass
class Card:
    """In gpuyard's units. Its vendor's module turns them into the driver's."""

    index: int
    pci_address: str
    name: str = "Model 7"
    memory_bytes: int = 32768 * MIB
    used_bytes: int = 0
    utilization_percent: int = 0
    celsius: int = 41
    watts: int = 87
    # Each a pid and its bytes.
    processes: tuple[tuple[int, int], ...] = ()
    is_faulty: bool = False


def cards(count, first_bus=0x1A, **values):
    return [Card(at, f"0000:{first_bus + at:02x}:00.0", **values) for at in range(count)]


def module_of(vendor):
    return import_module(f"{__name__}.{vendor}")


def compile_standin(folder, vendor, flags=()):
    module = module_of(vendor)
    library, source = folder / Path(module.PATH).name, Path(__file__).with_name(module.SOURCE)
    compile_library(library, source, "-Wall", "-Werror", *module.FLAGS, *flags)
    return library


def write_keys(path, keys):
    """A value of None is left out, which makes that query unsupported."""
    lines = (
        f"{key} {' '.join(map(str, value)) if isinstance(value, tuple) else value}\n"
        for key, value in keys.items()
        if value is not None
    )
    draft = path.with_suffix(".new")
    draft.write_bytes(os.fsencode("".join(lines)))
    draft.replace(path)


class StandinHost:
    def __init__(self, cli, sysfs, driver, library_of):
        self.cli, self.sysfs, self.driver, self._library_of = cli, sysfs, driver, library_of
        cli.env |= {"GPUYARD_SYSROOT": str(sysfs.root), "STANDIN_FOLDER": str(cli.folder)}

    def install(self, vendor, cards, keys=None, *, flags=()):
        """`keys` win over those of the cards. Call again to change them. Gives the command line."""
        module = module_of(vendor)
        if hasattr(module, "SOURCE"):
            library = self.sysfs.root / module.PATH.lstrip("/")
            library.parent.mkdir(parents=True, exist_ok=True)
            library.unlink(missing_ok=True)
            shutil.copy(self._library_of(vendor, tuple(flags)), library)
            write_keys(self.cli.folder / f"{vendor}.txt", module.state(cards) | (keys or {}))
        else:
            module.install(self, cards, keys or {})
        shared, own = module.nodes(cards)
        for node in (*shared, *(node for of_card in own for node in of_card)):
            path = self.sysfs.root / node.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        if hasattr(module, "files"):
            self.sysfs.write("", **module.files(cards))
        return self.cli


@pytest.fixture(scope="session")
def standin_library(tmp_path_factory):
    return cache(
        lambda vendor, flags: compile_standin(tmp_path_factory.mktemp(vendor), vendor, flags)
    )


@pytest.fixture
def vendor_host(bare_cli, sysfs, driver, standin_library):
    yield StandinHost(bare_cli, sysfs, driver, standin_library)
    end_forkservers()
