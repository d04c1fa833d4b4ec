import os
import shutil

import pytest

from tests.web.ledgers import Books
from tests.web.scene import busy_host, write_host


@pytest.fixture
def books(cli):
    return Books()


@pytest.fixture
def busy(cli, tmp_path):
    cli.env["GPUYARD_SIMULATE"] = snapshot = write_host(tmp_path / "host.json")
    return busy_host(snapshot)


@pytest.fixture(scope="module")
def island(tmp_path_factory):
    if os.geteuid() or not shutil.which("chromium"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root and chromium")
    from tests.web.browser import open_island

    with open_island(tmp_path_factory.mktemp("island")) as opened:
        yield opened
