"""Install the programs of these tests into a folder: `python -m tests.clients.install FOLDER`.

Each gets only the packages that the tests reach, so nothing is resolved and no CUDA library comes.
"""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from fnmatch import fnmatch
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TORCH = "torch==2.13.0+cpu"
# By folder: a wheel, and the files of it that are unpacked. The rest is a gigabyte of GPU code.
WHEELS = {
    "vllm-old": ("vllm==0.22.1", "*.py", "*/METADATA"),
    "vllm-new": ("vllm==0.36.0", "*.py", "*/METADATA"),
    "triton": ("triton==3.9.0", "*.py", "*.dist-info/*", "*/libtriton.so"),
}
NO_TORCH = (
    f"pip could not install {TORCH}. Set PIP_EXTRA_INDEX_URL to PyTorch's index of CPU builds, "
    "which its installation page names, or PIP_FIND_LINKS to a folder with that wheel."
)


def pip(verb, *arguments, environment=None):
    target = ["--python", environment / "bin/python"] if environment else []
    flags = "--quiet", "--disable-pip-version-check", "--no-deps"
    command = [sys.executable, "-m", "pip", *target, verb, *flags, *arguments]
    subprocess.run(command, check=True)


def install(environment, *requirements):
    pip("install", "--no-compile", *requirements, environment=environment)


def install_training(environment):
    venv.create(environment, symlinks=True)
    try:
        install(environment, TORCH)
    except subprocess.CalledProcessError:
        sys.exit(NO_TORCH)
    install(environment, "-r", HERE / "training.txt")


def install_gpustack(environment, downloads):
    """It runs on this checkout, through the package that users install for it."""
    venv.create(environment, symlinks=True)
    pip("wheel", "--no-build-isolation", "-w", downloads, ROOT / "deploy/gpustack-runtime")
    install(environment, "-r", HERE / "gpustack.txt", *downloads.glob("gpustack_runtime-*.whl"))
    packages = sysconfig.get_path("purelib", "venv", {"base": environment})
    Path(packages, "gpuyard.pth").write_text(f"{ROOT / 'src'}\n")


def unpack(folder, downloads, requirement, *patterns):
    # Triton runs in the lab's image, which has this Python.
    pip("download", "--python-version=3.11", "--only-binary=:all:", "-d", downloads, requirement)
    (path,) = downloads.glob(f"{requirement.replace('==', '-')}-*.whl")
    with zipfile.ZipFile(path) as wheel:
        names = [name for name in wheel.namelist() if any(fnmatch(name, x) for x in patterns)]
        wheel.extractall(folder, names)
    path.unlink()


def main(folder):
    for name in "training", "gpustack", *WHEELS:
        shutil.rmtree(folder / name, ignore_errors=True)
    install_training(folder / "training")
    with tempfile.TemporaryDirectory() as downloads:
        install_gpustack(folder / "gpustack", Path(downloads))
        for name, wanted in WHEELS.items():
            unpack(folder / name, Path(downloads), *wanted)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
