import os

import pytest

from tests.upgrade.installation import RELEASE, Installation, has_release


@pytest.fixture
def installation(bare_cli, tmp_path):
    """The folder that `cli` runs gpuyard from. It is empty until the test installs something."""
    if not has_release():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the history lacks {RELEASE}")
    installation = Installation(tmp_path / "site-packages")
    bare_cli.env |= installation.env
    bare_cli.env.pop("PYTHONDONTWRITEBYTECODE", None)
    return installation
