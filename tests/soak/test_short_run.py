import subprocess
import sys
from pathlib import Path

OPTIONS = "--seed 1 --workloads 80 --upset-seconds 2 --seconds 120 --rounds 0"


def test_kills_and_shutdowns_lose_nothing(tmp_path, monkeypatch):
    """The run is a process of its own, since it signals every descendant that it has."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = sys.executable, "-m", "tests.soak", "--no-engine", "--no-full-disk", *OPTIONS.split()
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as run:
        try:
            assert run.wait() == 0
        finally:
            run.terminate()
