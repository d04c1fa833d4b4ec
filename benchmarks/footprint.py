"""Processor time at start-up, and memory for each running job, against the last release.

Both versions run from folders of their own, on this environment's dependencies.
"""

import os
import resource
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median

from gpuyard.system import procfs
from gpuyard.system.libc import adopt_orphans
from tests.support.cli import Cli, eventually
from tests.upgrade.installation import RELEASE, Installation

ROUNDS = 31
COMMANDS = "run -- true", "run -d -- true", "ps", "devices"
JOB_COUNTS = 1, 8, 50
TARGET_RATIO, TARGET_MIB = 1.05, 5


def command_line(folder: Path, *, is_release: bool) -> Cli:
    installation = Installation(folder / "site-packages")
    if is_release:
        installation.install_release()
    else:
        installation.install_current()
    env = {
        "PATH": os.defpath,
        "GPUYARD_HOME": str(folder / "state"),
        "HOME": str(folder),
        "GPUYARD_SIMULATE": "dgx-h100",
        "DOCKER_HOST": f"unix://{folder}/no-engine",
        "CONTAINER_HOST": f"unix://{folder}/no-engine",
        "KUBECONFIG": str(folder / "no-kubeconfig"),
    }
    return Cli(folder, env | installation.env)


def wait_for_descendants() -> None:
    with suppress(ChildProcessError):
        while True:
            os.wait()


def tree_seconds(cli: Cli, command: str) -> float:
    """Return the processor time of a command and of every process that comes of it."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    cli(*command.split())
    wait_for_descendants()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def report_start_up(current: Cli, release: Cli) -> None:
    print(f"Processor time of the whole process tree: medians of {ROUNDS} rounds")
    for command in COMMANDS:
        rounds = []
        for at in range(ROUNDS + 1):
            order = (current, release) if at % 2 else (release, current)
            seconds = {cli: tree_seconds(cli, command) for cli in order}
            rounds.append((seconds[current], seconds[release]))
        del rounds[0]  # It compiled the modules.
        now_ms, then_ms = (1000 * median(column) for column in zip(*rounds, strict=True))
        ratio = median(now / then for now, then in rounds)
        print(
            f"  {command:16} {now_ms:4.0f} ms, {RELEASE} {then_ms:4.0f} ms: "
            f"{ratio:.2f}x (target {TARGET_RATIO}x)"
        )


def own_mib() -> float:
    """Return the proportional memory (PSS) of all our descendants but the jobs themselves."""
    table, pids, total_kib = procfs.all_processes(), [os.getpid()], 0
    for pid in pids:
        for child in (each for each in table if each.parent == pid and not each.exited):
            pids.append(child.pid)
            if child.name != "sleep":
                rollup = Path(f"/proc/{child.pid}/smaps_rollup").read_text()
                total_kib += int(rollup.split("\nPss:")[1].split()[0])
    return total_kib / 1024


def mib_per_job(cli: Cli, counts: tuple[int, ...], *, detached: bool) -> list[float]:
    """Return the memory for each job at each number of running jobs."""
    figures, names = [], []
    try:
        for count in counts:
            while len(names) < count:
                names.append(f"job-{len(names)}")
                job = "--name", names[-1], "--gpu-memory", "1Gi", "--", "sleep", "1d"
                if detached:
                    cli("run", "-d", *job)
                else:
                    cli.start("run", *job, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            eventually(lambda: cli.states() == dict.fromkeys(names, "running"))
            figures.append(own_mib() / count)
    finally:
        cli.clean_up()
        wait_for_descendants()
    cli("rm", "--ended")
    return figures


def report_memory(current: Cli, release: Cli) -> None:
    print(f"Proportional memory of gpuyard's processes for each job (target {TARGET_MIB} MiB)")
    for title, counts in (("detached", JOB_COUNTS), ("in the foreground", (1,))):
        columns = [
            mib_per_job(cli, counts, detached=title == "detached") for cli in (current, release)
        ]
        for count, now_mib, then_mib in zip(counts, *columns, strict=True):
            print(f"  {count:2} {title:18} {now_mib:5.1f} MiB, {RELEASE} {then_mib:5.1f} MiB")


def main() -> None:
    sys.stdout.reconfigure(line_buffering=True)
    adopt_orphans()
    with tempfile.TemporaryDirectory() as name:
        current = command_line(Path(name, "current"), is_release=False)
        release = command_line(Path(name, "release"), is_release=True)
        report_start_up(current, release)
        report_memory(current, release)


if __name__ == "__main__":
    main()
