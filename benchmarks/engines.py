"""Containers against each engine's own command line, interleaved in one run.

tools/with-lab --engines python -m benchmarks.engines
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import gpuyard
from tests.support.cli import GPUYARD
from tests.support.engines import ENGINES, IMAGE, Engine, Proxy

ROUNDS = 21
LISTED = 30
# So that what one side leaves running, such as a keeper's start, is not charged to the other.
SETTLE_SECONDS = 0.7
LOG_LINES, LINE_BYTES = 2_000_000, 100
DOCKER = Path(os.environ.get("LAB_TOOLS", "/opt/gpu-lab"), "trixie/usr/bin/docker")


def timed(action) -> float:
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def report_start(engine: Engine, yard: gpuyard.Yard) -> None:
    plain = [DOCKER, "-H", engine.address, "run", "-d", IMAGE, "sleep", "600"]

    def ours() -> None:
        job = yard.run(["sleep", "600"], image=IMAGE, labels={"bench": "1"})
        assert job.status().state == "running"

    rounds = []
    for _ in range(ROUNDS + 1):
        theirs = timed(lambda: subprocess.run(plain, check=True, capture_output=True))
        rounds.append((timed(ours), theirs))
        yard.remove(labels={"bench": None}, force=True)
        engine.clear()
    del rounds[0]
    ours_ms, theirs_ms = (1000 * median(side) for side in zip(*rounds, strict=True))
    ratio = median(a / b for a, b in rounds)
    print(
        f"  create to running: {ours_ms:.0f} ms, docker run -d {theirs_ms:.0f} ms, "
        f"{ratio:.2f}x (target 1.1x)"
    )


def report_listing(engine: Engine, yard: gpuyard.Yard, folder: str) -> None:
    proxy = Proxy(Path(folder, "proxy"), engine.socket)
    os.environ["DOCKER_HOST"] = proxy.address
    for _ in range(LISTED):
        yard.run(["sleep", "600"], image=IMAGE, gpus=gpuyard.Gpus(memory="1Gi"), labels={"a": ""})
    time.sleep(2)
    proxy.requests.clear()
    start = time.perf_counter()
    assert [status.state for status in yard.ps()] == ["running"] * LISTED
    list_ms = 1000 * (time.perf_counter() - start)
    print(f"  listing {LISTED}: {list_ms:.0f} ms, {len(proxy.requests)} engine calls (target 2)")
    start = time.perf_counter()
    yard.remove(labels={"a": None}, force=True)
    print(f"  removing {LISTED}: {time.perf_counter() - start:.1f} s")
    os.environ["DOCKER_HOST"] = engine.address
    proxy.close()


def measure_apart(command: list[str]) -> tuple[float, float]:
    """Measure from a small process, since a child's peak memory starts at its parent's."""
    code = "import os, sys, benchmarks.startup as s; print(*s.measure(sys.argv[1:], os.environ))"
    seconds, peak_mib = subprocess.check_output([sys.executable, "-c", code, *command]).split()
    return float(seconds), float(peak_mib)


def report_log(engine: Engine, yard: gpuyard.Yard) -> None:
    job = yard.run(["sh", "-c", f"yes {'x' * (LINE_BYTES - 1)} | head -n {LOG_LINES}"], image=IMAGE)
    assert job.wait() == 0
    assert sum(map(len, job.logs())) == LOG_LINES * LINE_BYTES
    seconds, peak_mib = measure_apart([GPUYARD, "logs", job.name])
    theirs, _ = measure_apart([str(DOCKER), "logs", job.status().containers[0].id])
    print(
        f"  200 MB log: {peak_mib:.0f} MiB (target 60), {seconds:.1f} s, docker logs {theirs:.1f} s"
    )
    job.remove()


def main() -> None:
    for name in ENGINES:
        engine = Engine(os.environ["GPUYARD_TEST_LAB"], name)
        with tempfile.TemporaryDirectory() as folder:
            os.environ |= {
                "DOCKER_HOST": engine.address,
                "GPUYARD_ENGINE": "docker",
                "GPUYARD_HOME": f"{folder}/state",
                "GPUYARD_SIMULATE": "dgx-h100",
                "GPUYARD_GRACE_SECONDS": "0",
            }
            print(name)
            yard = gpuyard.Yard()
            report_start(engine, yard)
            report_listing(engine, yard, folder)
            report_log(engine, yard)


if __name__ == "__main__":
    main()
