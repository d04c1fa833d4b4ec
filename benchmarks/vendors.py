"""What the eight vendors that a host lacks add to a look at it, and what looking again costs."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from tests.support import nvml
from tests.support.sysfs import Sysfs
from tests.support.vendors import ascend, cards, compile_standin, write_keys

ROUNDS, PCI_FUNCTIONS = 21, 400
# In a fresh process. Each figure is a pair: the time that passed, and the CPU's.
FIRST_LOOK = """
import sys, time, msgspec, gpuyard.inputs.settings
own, spent = sys.argv[1], [0, 0]

def counted(sign, work, *arguments, **options):
    began = time.perf_counter(), time.process_time()
    found = work(*arguments, **options)
    spent[0] += sign * (time.perf_counter() - began[0])
    spent[1] += sign * (time.process_time() - began[1])
    return found

counted(1, __import__, "gpuyard.hardware.vendors")
from gpuyard.hardware import detection
detect_vendor = detection._detect_vendor
detection._detect_vendor = lambda probe, *others: counted(
    -(probe.vendor.name == own), detect_vendor, probe, *others
)
found = counted(1, detection.read_host, gpuyard.inputs.settings.load_settings(), links=False)
assert {card.vendor for card in found.devices} == {own}
print(*spent)
"""
# CPU time, with that of every child.
LOOKS = """
import os, gpuyard.inputs.settings
from gpuyard.hardware import detection
settings = gpuyard.inputs.settings.load_settings()
for looks in 1, 200:
    began = sum(os.times()[:4])
    for _ in range(looks):
        assert detection.read_host(settings, links=False).devices
    detection.end_forkservers()
    print((sum(os.times()[:4]) - began) / looks)
"""


def _host(folder: Path) -> dict[str, str]:
    sysfs = Sysfs(folder / "root")
    for at in range(PCI_FUNCTIONS):
        sysfs.pci(["pci0000:00", f"0000:{at // 8:02x}:00.{at % 8}"], 0x8086, "0880")
    listing = "\n".join(f"{at:04x}\t80862020\t0" for at in range(PCI_FUNCTIONS))
    sysfs.write("proc/bus/pci", devices=listing)
    return {"GPUYARD_CONFIG": os.devnull, "GPUYARD_SYSROOT": str(sysfs.root)}


def _nvidia(folder: Path) -> dict[str, str]:
    nvml.write_state(state := folder / "nvml.txt", [nvml.card(at) for at in range(8)])
    return {"LD_LIBRARY_PATH": str(nvml.build(folder)), "NVML_STANDIN": str(state)}


def _ascend(folder: Path) -> dict[str, str]:
    (library := folder / "root" / ascend.PATH.lstrip("/")).parent.mkdir(parents=True)
    shutil.copy(compile_standin(folder, "ascend"), library)
    write_keys(folder / "ascend.txt", ascend.state(cards(8)))
    return {"STANDIN_FOLDER": str(folder)}


def _milliseconds(env: dict[str, str], *words: str) -> list[float]:
    printed = subprocess.check_output((sys.executable, "-c", *words), env=env)
    return [float(seconds) * 1000 for seconds in printed.split()]


def main() -> None:
    for vendor, install in ("nvidia", _nvidia), ("ascend", _ascend):
        with tempfile.TemporaryDirectory() as name:
            env = _host(Path(name)) | install(Path(name))
            rounds = [_milliseconds(env, FIRST_LOOK, vendor) for _ in range(ROUNDS)]
            first, later = _milliseconds(env, LOOKS)
        passed, cpu = map(median, zip(*rounds, strict=True))
        print(
            f"8 {vendor} cards, {PCI_FUNCTIONS} PCI functions: the other eight vendors add "
            f"{passed:.1f} ms (target 5 ms), {cpu:.1f} ms of CPU. "
            f"A first look takes {first:.0f} ms of CPU, and each later one {later:.1f} ms."
        )


if __name__ == "__main__":
    main()
