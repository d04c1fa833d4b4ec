"""Fixtures for several Unix users on one ledger."""

import grp
import importlib.util
import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from tests.support.cli import Cli

TEAM = grp.getgrgid(1)
ALICE, BOB, STRANGER, CAROL = 61001, 61002, 61003, 61004


def write_rules(text, home=None):
    path = Path(home or os.environ["GPUYARD_HOME"], "rules.toml")
    path.parent.mkdir(0o700, exist_ok=True)
    path.write_text(text)
    path.chmod(0o644)
    return path


@pytest.fixture(scope="session")
def public_python():
    """A copy of this Python and of gpuyard that any user can run, wherever the originals are."""
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        stdlib = Path(sysconfig.get_path("stdlib"))
        library = home / stdlib.relative_to(sys.base_prefix)
        skipped = shutil.ignore_patterns(
            "site-packages", "test", "config-*", "idlelib", "*.opt-?.pyc"
        )
        shutil.copytree(stdlib, library, ignore=skipped)
        for shared in Path(sys.base_prefix, "lib").glob("libpython*.so*"):
            shutil.copy(shared, home / "lib")
        for package in ("gpuyard", "click", "msgspec", "yaml"):
            (source,) = importlib.util.find_spec(package).submodule_search_locations
            shutil.copytree(source, library / package)
        shutil.copy(os.path.realpath(sys.executable), home / "python")
        for path in (home, *home.rglob("*")):
            path.chmod(0o755)
        yield home


@pytest.fixture
def member(needs_root, public_python, bare_cli):
    with tempfile.TemporaryDirectory() as name:
        server = Path(name)
        server.chmod(0o755)
        bare_cli.env["GPUYARD_HOME"] = str(server / "state")
        bare_cli("setup", "--group", TEAM.gr_name)
        users = []

        def log_in(uid, groups=(TEAM.gr_gid,)):
            (home := server / str(uid)).mkdir(0o700)
            os.chown(home, uid, uid)
            env = {
                "PATH": os.defpath,
                "PYTHONHOME": str(public_python),
                "LD_LIBRARY_PATH": str(public_python / "lib"),
                "GPUYARD_HOME": str(server / "state"),
                "GPUYARD_CONFIG": os.devnull,
                "GPUYARD_SIMULATE": "dgx-h100",
            }
            program = [str(public_python / "python"), "-m", "gpuyard"]
            users.append(
                Cli(home, env, program, user=uid, group=uid, extra_groups=groups, umask=0o077)
            )
            return users[-1]

        yield log_in
        for user in users:
            user.clean_up()
