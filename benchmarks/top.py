"""The CPU time of `gpuyard top` against nvitop's, side by side on one stand-in driver.

python -m benchmarks.top GPUYARD NVITOP

Both run in a pseudo-terminal of 120x40 at an interval of 2 s, and all their processes count.
Each workload is a real process, which the driver lists.
"""

import os
import random
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from gpuyard.system import procfs
from tests.support import nvml
from tests.support.cli import Cli
from tests.support.sysfs import Sysfs
from tests.support.terminal import Window

CARDS = 8
INTERVAL_SECONDS = 2
WARM_UP_SECONDS = 5
MEASURED_SECONDS = 30


def family(window: Window) -> list[int]:
    pid = window.process.pid
    return [pid, *(each.pid for each in procfs.descendants([pid], procfs.all_processes()))]


def cpu_seconds(window: Window) -> float:
    total = 0.0
    for pid in family(window):
        total += time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid makes it.
        reaped_ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
        total += sum(map(int, reaped_ticks)) / os.sysconf("SC_CLK_TCK")
    return total


def resident_mib(window: Window) -> float:
    pages = (int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in family(window))
    return sum(pages) * os.sysconf("SC_PAGESIZE") / nvml.MIB


def write_readings(path: Path, pids: list[int]) -> None:
    """Write new readings. Only gpuyard sees them change: nvitop starts the driver once."""
    cards = []
    for at in range(CARDS):
        listed = [(pid, random.randrange(500, 2000)) for pid in pids[at::CARDS]]
        readings = {
            "compute": nvml.processes(*listed),
            "graphics": nvml.processes(),
            "utilization": random.randrange(101),
            "milliwatts": random.randrange(100_000, 700_000),
            "limit_milliwatts": 700_000,
        }
        cards.append(nvml.card(at, used_mib=sum(mib for _, mib in listed), **readings))
    nvml.write_state(path, cards)


def watch(windows: list[Window], seconds: float, state: Path, pids: list[int]) -> None:
    for _ in range(int(seconds)):
        write_readings(state, pids)
        until = time.monotonic() + 1
        while time.monotonic() < until:
            for window in windows:
                window.read(0.05)


def compare(commands: dict[str, list[str]], env: dict[str, str], pids: list[int]) -> None:
    state = Path(env["NVML_STANDIN"])
    with ExitStack() as opened:
        windows = [opened.enter_context(Window(x, env, 120, 40)) for x in commands.values()]
        watch(windows, WARM_UP_SECONDS, state, pids)
        for name, window in zip(commands, windows, strict=True):
            if window.process.poll() is not None or b"30C" not in window.output:
                sys.exit(f"{name} shows no card: {window.output[-500:]!r}")
        before = [(cpu_seconds(window), len(window.output)) for window in windows]
        began = time.monotonic()
        watch(windows, MEASURED_SECONDS, state, pids)
        seconds = time.monotonic() - began
        used = [cpu_seconds(x) - start for x, (start, _) in zip(windows, before, strict=True)]
        print(f"{CARDS} cards, {len(pids)} workloads: {used[1] / used[0]:.2f}x (target 1x)")
        for name, window, spent, (start, sent) in zip(commands, windows, used, before, strict=True):
            rate = (len(window.output) - sent) / seconds
            print(
                f"  {name:12} {spent / seconds:6.2%} of a core, "
                f"{rate:5.0f} B/s, {resident_mib(window):3.0f} MiB; "
                f"{start:.2f} s of CPU in its first {WARM_UP_SECONDS} s"
            )


def main(gpuyard: str, nvitop: str) -> None:
    interval = ["--interval", str(INTERVAL_SECONDS)]
    commands = {
        "nvitop": [nvitop, "--monitor", *interval],
        "gpuyard top": [gpuyard, "top", *interval],
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sysfs = Sysfs(folder / "root")
        env = {
            "PATH": os.defpath,
            "LANG": "C.UTF-8",
            "HOME": name,
            "GPUYARD_HOME": f"{name}/state",
            "GPUYARD_SYSROOT": str(sysfs.root),
            "LD_LIBRARY_PATH": str(nvml.build(folder)),
            "NVML_STANDIN": f"{name}/nvml.txt",
        }
        cli, pids = Cli(folder, env, [gpuyard]), []
        write_readings(folder / "nvml.txt", pids)
        try:
            for count in (0, 8, 100):
                for at in range(len(pids), count):
                    share = "--device", at % CARDS, "--gpu-memory", "4Gi"
                    cli("run", "-d", "--name", f"job-{at}", *share, "--", "sleep", "3600")
                pids = [status["pid"] for status in cli.json("ps")]
                for pid in (x for x in pids if not (sysfs.root / f"proc/{x}").exists()):
                    sysfs.process(pid, "sleep", os.getuid(), open_file="/dev/nvidia0")
                compare(commands, env, pids)
        finally:
            cli.clean_up()


if __name__ == "__main__":
    main(*sys.argv[1:])
