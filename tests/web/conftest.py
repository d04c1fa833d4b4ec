import pytest

from tests.web.ledgers import Books


@pytest.fixture
def books(cli):
    return Books()
