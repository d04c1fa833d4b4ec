"""What waiting costs, and how soon a waiter starts once there is room."""

import os
import signal
import tempfile
import time
from pathlib import Path
from statistics import median

import gpuyard
from tests.support.cli import Cli, eventually

ROUNDS = 11
WAITERS = 1000
IDLE_SECONDS = 30
SETTLE_SECONDS = 0.5
EVERYTHING = gpuyard.Gpus(count="all")


class Relay:
    """A chain of jobs that each hold every device, so that a queue behind them never drains."""

    def __init__(self, yard: gpuyard.Yard, cli: Cli) -> None:
        self.yard, self.cli = yard, cli
        self.holder = yard.run(["sleep", "3600"], gpus=EVERYTHING, priority=1).name
        self.handovers = 0

    def hand_over_ms(self, flags: list[str], *, kill_keeper: bool) -> float:
        """Return the time from the holder's death until the next job has read the clock."""
        self.handovers += 1
        name = f"next-{self.handovers}"
        script = f"date +%s.%N > {name}; exec sleep 3600"
        self.cli.start(
            "run", *flags, "--gpus=all", "--priority=1", "--name", name, "sh", "-c", script
        )
        eventually(lambda: name in {status.name for status in self.yard.ps()})
        pid = self.yard.get(self.holder).pid
        assert pid
        time.sleep(SETTLE_SECONDS)
        if kill_keeper:
            (keeper,) = self.cli.helpers("yard-keeper")
            os.kill(keeper, signal.SIGKILL)
        died = time.time()
        os.kill(pid, signal.SIGKILL)
        time.sleep(SETTLE_SECONDS)
        clock = self.cli.folder / name
        started = float(eventually(lambda: clock.exists() and clock.read_text()))
        self.holder = name
        return (started - died) * 1000

    def report(self, title: str, flags: list[str], *, kill_keeper: bool = False) -> None:
        times_ms = [self.hand_over_ms(flags, kill_keeper=kill_keeper) for _ in range(ROUNDS)]
        print(
            f"{title}: median {median(times_ms):.0f} ms, most {max(times_ms):.0f} ms (target 200)"
        )


def cpu_seconds(pids: list[int]) -> float:
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


def report_cost(cli: Cli, state: Path) -> None:
    roles = "supervisor", "keeper", "parent", "standby"
    pids = [pid for role in roles for pid in cli.helpers(f"yard-{role}")]
    time.sleep(2)
    before_seconds = cpu_seconds(pids)
    time.sleep(IDLE_SECONDS)
    busy_percent = 100 * (cpu_seconds(pids) - before_seconds) / IDLE_SECONDS
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
    disk_bytes = sum(path.stat().st_size for path in state.rglob("*") if path.is_file())
    print(
        f"{WAITERS} waiting: {len(pids)} processes, {pages * os.sysconf('SC_PAGESIZE') >> 20} MiB "
        f"resident (target 200), {disk_bytes >> 20} MiB of files, {busy_percent:.2f}% of a core"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        state = Path(name, "state")
        os.environ |= {"GPUYARD_HOME": str(state), "GPUYARD_SIMULATE": "dgx-h100"}
        cli, yard = Cli(Path(name), dict(os.environ)), gpuyard.Yard()
        try:
            relay = Relay(yard, cli)
            relay.report("Start of a waiter in the foreground", [])
            relay.report("Start of a detached waiter", ["-d"])
            relay.report("The same, after the holder's keeper is killed", ["-d"], kill_keeper=True)
            start = time.perf_counter()
            for at in range(WAITERS):
                yard.run(["true"], gpus=gpuyard.Gpus(memory=f"{1024 + at}Mi"))
            print(f"Submitting {WAITERS} different requests: {time.perf_counter() - start:.0f} s")
            report_cost(cli, state)
            relay.report(f"Start of a detached waiter ahead of those {WAITERS}", ["-d"])
        finally:
            cli.clean_up()


if __name__ == "__main__":
    main()
