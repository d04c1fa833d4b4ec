"""Makes the folder that runs `gpuyard selftest` on a host with no network: `make gpu-kit`."""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHONS = "3.11", "3.12"
MOST_MIB = 30


def run_module(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, check=True)


def gather_wheels(folder: Path) -> None:
    """Build gpuyard's wheel, and download what it needs for each Python and this processor."""
    run_module("hatchling", "build", "--target", "wheel", "--directory", folder)
    (own,) = folder.glob("*.whl")
    # pip takes only the very tags that it is given.
    tags = "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))
    platforms = [f"--platform={tag}_{platform.machine()}" for tag in tags]
    for version in PYTHONS:
        run_module(
            *("pip", "download", "--quiet", "--disable-pip-version-check", "--only-binary=:all:"),
            *(f"--python-version={version}", *platforms, "--constraint=constraints.txt"),
            *("--dest", folder, own),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="its wheels/ and run.py are replaced")
    kit = parser.parse_args().folder.resolve()
    with tempfile.TemporaryDirectory() as name:
        gather_wheels(Path(name))
        size_mib = sum(path.stat().st_size for path in Path(name).iterdir()) / (1 << 20)
        if size_mib >= MOST_MIB:
            sys.exit(f"The wheels take {size_mib:.1f} MiB, and a kit must be under {MOST_MIB}.")
        (kit / "wheels").mkdir(parents=True, exist_ok=True)
        for path in kit.glob("wheels/*.whl"):
            path.unlink()
        for path in Path(name).iterdir():
            shutil.copy(path, kit / "wheels")
    shutil.copy(ROOT / "tools/gpu-kit-run.py", kit / "run.py")
    print(f"{kit} has {size_mib:.1f} MiB. Copy it to the host, and there: python3 run.py")


if __name__ == "__main__":
    main()
