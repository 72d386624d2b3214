import pytest

from tests.unit.catalog.driver import Driver


@pytest.fixture
def driver():
    return Driver()
