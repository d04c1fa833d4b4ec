"""Start-up time and memory against `gpustack-runtime detect`, interleaved in one run.

python -m benchmarks.startup GPUYARD GPUSTACK_RUNTIME
"""

import os
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from tests.support import nvml

ROUNDS = 21


def measure(command: list[str], env: dict[str, str]) -> tuple[float, float]:
    """Return the seconds and the peak MiB."""
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    start = perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, env, file_actions=quiet), 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return perf_counter() - start, usage.ru_maxrss / 1024


def compare(title: str, commands: list[tuple[list[str], float]], env: dict[str, str]) -> None:
    """Print each command against the first, which is the peer, with its target ratio."""
    rounds = [[measure(command, env) for command, _ in commands] for _ in range(ROUNDS + 1)][1:]
    print(f"{title}: medians of {ROUNDS} rounds")
    for at, (command, target) in enumerate(commands):
        seconds = median(each[at][0] for each in rounds)
        ratio = median(each[at][0] / each[0][0] for each in rounds)
        peak_mib = max(each[at][1] for each in rounds)
        words = " ".join([Path(command[0]).name, *command[1:]])
        verdict = f"{ratio:.2f}x (target {target}x)" if at else ""
        print(f"  {words:44} {seconds * 1000:5.0f} ms {peak_mib:5.1f} MiB  {verdict}")


def main(gpuyard: str, peer: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env = {"PATH": os.defpath, "HOME": name, "GPUYARD_HOME": f"{name}/state"}
        devices = [gpuyard, "devices", "--format", "json"]
        run = ["run", "--", "true"]
        compare(
            "This host",
            [
                ([peer, "detect"], 1),
                (devices, 0.2),
                ([gpuyard, "--simulate", "dgx-h100", *run], 0.4),
            ],
            env,
        )
        cards = [nvml.card(at, capability=(9, 0), architecture=9) for at in range(8)]
        nvml.write_state(folder / "nvml.txt", cards)
        env |= {
            "LD_LIBRARY_PATH": str(nvml.build(folder)),
            "NVML_STANDIN": f"{name}/nvml.txt",
            "GPUSTACK_RUNTIME_DETECT_NO_PCI_CHECK": "1",
        }
        compare(
            "Eight cards on the stand-in driver, with a ledger",
            [([peer, "detect"], 1), (devices, 0.2), ([gpuyard, *run], 0.4)],
            env,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
