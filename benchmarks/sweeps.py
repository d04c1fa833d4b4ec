"""What sweeps and long queues cost, as processor time of the whole process tree.

It needs GNU parallel and task-spooler, which are Debian's packages parallel and task-spooler.
"""

import argparse
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median

from benchmarks.footprint import command_line, wait_for_descendants
from gpuyard.system.libc import adopt_orphans
from gpuyard.system.sysfs import read_text
from tests.soak.faults import family
from tests.support.cli import Cli, eventually

ROUNDS, AT_ONCE = 7, 8
LARGE_ARRAY, SHORT_QUEUE, TURNOVERS = 100_000, 100, 40
SUBMIT = """
import sys, gpuyard
yard = gpuyard.Yard()
for _ in range(int(sys.argv[1])):
    yard.run(sys.argv[2:], gpus=gpuyard.Gpus(count="all"))
"""
# Each job ends when the benchmark says so, and says when it has started.
RELAY = "sh", "-c", "echo >> started; read word < go"


def tree_seconds() -> float:
    """Return the processor time so far of every descendant, living or ended."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    ticks = 0
    for pid in family():
        fields = (read_text(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()
        ticks += sum(map(int, fields[11:15]))
    return ended.ru_utime + ended.ru_stime + ticks / os.sysconf("SC_CLK_TCK")


def cost_ms(work: Callable[[], object], times: int = 1) -> float:
    before = tree_seconds()
    for _ in range(times):
        work()
        time.sleep(0.05 * (times > 1))  # The helpers answer each submission apart.
    return 1000 * (tree_seconds() - before) / times


def python(cli: Cli, *arguments: object) -> None:
    Cli(cli.folder, cli.env, [sys.executable, "-c"])(*arguments)


def report_submission(cli: Cli) -> None:
    cli.hold("blocker", "--gpus", "all")
    cli("run", "-d", "--", "true")
    (cli.folder / "tasks").write_text("".join(f"--seed {at}\n" for at in range(LARGE_ARRAY)))
    forms = (), ("--array", f"1-{LARGE_ARRAY}"), ("--each", "tasks")
    rounds = [
        [cost_ms(lambda form=form: cli("run", "-d", *form, "--", "true"), 2) for form in forms]
        for _ in range(ROUNDS)
    ]
    one, *arrays = (median(column) for column in zip(*rounds, strict=True))
    print(f"Submitting one job: {one:.0f} ms")
    for form, array_ms in zip(forms[1:], arrays, strict=True):
        print(
            f"  {LARGE_ARRAY:,} by {form[0]}: {array_ms:.0f} ms, {array_ms / one:.2f}x (target 2x)"
        )


def report_tasks(cli: Cli, tasks: int) -> None:
    def until_all_have_gone(*command: str) -> float:
        def work() -> None:
            env = cli.env | {"TS_SOCKET": f"{cli.folder}/spooler", "TMPDIR": str(cli.folder)}
            quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
            subprocess.run(command, env=env, cwd=cli.folder, check=True, **quiet)
            wait_for_descendants()

        return cost_ms(work) / tasks

    true = shutil.which("true") or "true"
    loop = f"tsp -S {AT_ONCE}; for _ in $(seq {tasks}); do tsp {true}; done; tsp -w; tsp -K"
    commands = {
        "GNU parallel with a job log": (
            *("sh", "-c", f"seq {tasks} | parallel -j{AT_ONCE} --joblog jobs {true}"),
        ),
        "task-spooler": ("sh", "-c", loop),
        "gpuyard": (*cli.program, "run", "--array", f"1-{tasks}%{AT_ONCE}", "--", true),
    }
    rounds = [[until_all_have_gone(*each) for each in commands.values()] for _ in range(3)]
    *peers, ours = (median(column) for column in zip(*rounds, strict=True))
    print(f"A task of `true`, in {tasks:,} with {AT_ONCE} at once: {ours:.1f} ms")
    for name, peer_ms, target in zip(commands, peers, ("target 1x", "stretch 2x"), strict=False):
        print(f"  {name}: {peer_ms:.1f} ms, so {ours / peer_ms:.2f}x ({target})")


def report_long_queue(cli: Cli, long_queue: int) -> None:
    os.mkfifo(cli.folder / "go")
    (started := cli.folder / "started").touch()

    def turn_over() -> None:
        count = started.stat().st_size
        (cli.folder / "go").write_text("\n")
        eventually(lambda: started.stat().st_size > count)
        time.sleep(0.25)  # Until the keeper has the job.

    figures = []
    for more in (SHORT_QUEUE + 1, long_queue - SHORT_QUEUE):
        submit_ms = cost_ms(lambda more=more: python(cli, SUBMIT, more, *RELAY)) / more
        print(f"Yard.run, {more:,} times: {submit_ms:.1f} ms each")
        submission = cost_ms(lambda: cli("run", "-d", "--gpus", "all", "--", *RELAY), TURNOVERS)
        figures.append((submission, cost_ms(turn_over, TURNOVERS)))
    for what, short, long in zip(("A submission", "A turnover"), *figures, strict=True):
        print(
            f"{what}: {short:.0f} ms with {SHORT_QUEUE} queued, {long:.0f} ms with {long_queue:,}: "
            f"{long / short:.2f}x (target 1.5x)"
        )
    table, data = (cost_ms(lambda x=x: cli("ps", "--format", x), 2) for x in ("table", "json"))
    print(f"ps: {table:.0f} ms, and {data:.0f} ms as JSON: {table / data:.2f}x (target 2x)")


def end_everything() -> None:
    """End this run's processes at once. Stopping ten thousand jobs in turn would take minutes."""
    pids = list(family())
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
    wait_for_descendants()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["submission", "tasks", "queue"])
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--queued", type=int, default=10_000)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    adopt_orphans()
    reports: dict[str, Callable[[Cli], None]] = {
        "submission": report_submission,
        "tasks": lambda cli: report_tasks(cli, options.tasks),
        "queue": lambda cli: report_long_queue(cli, options.queued),
    }
    for name in [options.only] if options.only else reports:
        with tempfile.TemporaryDirectory() as folder:
            cli = command_line(Path(folder), is_release=False)
            try:
                cli("run", "--array", "0-1", "--", "true")  # It compiles the modules.
                wait_for_descendants()
                reports[name](cli)
            finally:
                end_everything()


if __name__ == "__main__":
    main()
