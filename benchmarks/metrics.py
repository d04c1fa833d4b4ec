"""A scrape of 8 cards and 100 running workloads, over HTTP and on the stand-in driver."""

import os
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

from tests.support import nvml
from tests.support.cli import Cli, eventually
from tests.support.metrics import Exporter, get
from tests.support.sysfs import Sysfs

CARDS, WORKLOADS, WAITERS, ROUNDS, SOAK_ROUNDS = 8, 100, 100, 100, 500
SUBMIT = """
import sys, gpuyard
yard, count, memory = gpuyard.Yard(), int(sys.argv[1]), sys.argv[2]
for _ in range(count):
    yard.run(["sleep", "3600"], gpus=gpuyard.Gpus(memory=memory, compute=5))
print(0)
"""


def cpu_ms(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) * 1000 / os.sysconf("SC_CLK_TCK")


def report(title: str, exporter: Exporter) -> None:
    series = len(exporter.scrape().samples)
    times_ms, before_ms = [], cpu_ms(exporter.process.pid)
    for _ in range(ROUNDS):
        began = time.perf_counter()
        get(exporter.port)
        times_ms.append((time.perf_counter() - began) * 1000)
    busy_ms = (cpu_ms(exporter.process.pid) - before_ms) / ROUNDS
    print(
        f"{title}: median {median(times_ms):.0f} ms, 95th percentile "
        f"{quantiles(times_ms, n=20)[-1]:.0f} ms, {busy_ms:.0f} ms of CPU, {series} series"
    )


def footprint(pid: int) -> str:
    time.sleep(0.2)
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    size_mib = pages * os.sysconf("SC_PAGESIZE") / (1 << 20)
    return f"{size_mib:.1f} MiB and {len(os.listdir(f'/proc/{pid}/fd'))} descriptors"


def fill(cli: Cli, sysfs: Sysfs) -> None:
    """Start workloads whose processes the driver lists, so that a scrape has to match them."""
    state = Path(cli.env["NVML_STANDIN"])
    nvml.write_state(state, [nvml.card(at) for at in range(CARDS)])
    cli.python(SUBMIT, WORKLOADS, "6Gi")
    running = eventually(lambda: all(x["pid"] for x in cli.json("ps")) and cli.json("ps"))
    cards = []
    for at in range(CARDS):
        pids = [each["pid"] for each in running if each["grants"][0]["device_label"] == str(at)]
        for pid in pids:
            sysfs.process(pid, "python", 0, open_file="/dev/nvidia0")
        listed = nvml.processes(*((pid, 1024) for pid in pids))
        cards.append(nvml.card(at, used_mib=1024 * len(pids), compute=listed))
    nvml.write_state(state, cards)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sysfs = Sysfs(folder / "root")
        env = {
            "PATH": os.environ["PATH"],
            "GPUYARD_HOME": f"{name}/state",
            "GPUYARD_CONFIG": os.devnull,
            "GPUYARD_SYSROOT": str(sysfs.root),
            "LD_LIBRARY_PATH": str(nvml.build(folder)),
            "NVML_STANDIN": f"{name}/nvml.txt",
        }
        cli = Cli(folder, env)
        try:
            fill(cli, sysfs)
            exporter = Exporter(cli)
            assert exporter.scrape()("workload_memory_used_bytes") == [1 << 30] * WORKLOADS
            report(f"{CARDS} cards and {WORKLOADS} workloads (target 50 ms)", exporter)
            report("With HAMi's names", Exporter(cli, "--hami-names", "current"))
            before = footprint(exporter.process.pid)
            for _ in range(SOAK_ROUNDS):
                get(exporter.port)
            print(f"{before}; {SOAK_ROUNDS} scrapes later, {footprint(exporter.process.pid)}")
            cli.python(SUBMIT, WAITERS, "70Gi")
            report(f"With {WAITERS} more that wait", exporter)
        finally:
            cli.clean_up()


if __name__ == "__main__":
    main()
