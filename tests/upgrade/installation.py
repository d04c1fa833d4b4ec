"""A folder that holds the released gpuyard or today's, with this environment's dependencies."""

import io
import platform
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RELEASE = "1eb0c40"
_REPOSITORY = Path(__file__).parents[2]


def _git(*arguments):
    # A checkout that belongs to another user, as in many a CI container, is still ours to read.
    command = ["git", "-c", f"safe.directory={_REPOSITORY}", "-C", _REPOSITORY, *arguments]
    return subprocess.run(command, capture_output=True, check=True).stdout


def has_release():
    """Return whether the history has the release. A shallow clone or an archive does not."""
    try:
        _git("cat-file", "-e", f"{RELEASE}^{{commit}}")
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


def export_release(folder, *paths):
    with tarfile.open(fileobj=io.BytesIO(_git("archive", RELEASE, *paths))) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)


def _compile_helper(source):
    build = runpy.run_path(f"{source}/hatch_build.py")
    Path(source, build["OUTPUT"]).mkdir()
    compiler = sys.executable, "-m", "ziglang", "cc", "-target", f"{platform.machine()}-linux-none"
    files = "-o", f"{build['OUTPUT']}/helper", "native/helper.c"
    subprocess.run([*compiler, *build["HELPER_FLAGS"].split(), *files], cwd=source, check=True)


class Installation:
    """The environment's `gpuyard` command runs this one if it is given `env`."""

    def __init__(self, folder):
        self._package = Path(folder, "gpuyard")
        self.env = {"PYTHONPATH": str(folder)}

    def install_release(self, *, with_helper=False):
        """Install the release without its limiter. Only containers need the native helper."""
        with tempfile.TemporaryDirectory() as source:
            export_release(source, "src/gpuyard", "native", "hatch_build.py")
            if with_helper:
                _compile_helper(source)
            self._replace_with(Path(source, "src/gpuyard"))

    def install_current(self):
        self._replace_with(_REPOSITORY / "src/gpuyard")

    def _replace_with(self, package):
        """Delete the old files and write new ones, as pip does."""
        shutil.rmtree(self._package, ignore_errors=True)
        shutil.copytree(package, self._package)
        (self._package / "__init__.py").touch()
