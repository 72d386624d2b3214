"""The `mini_broker` fixture.

pytest loads this module in every project that has the package installed. So it imports the broker
only when a test asks for it, and stands outside `broker`, a name that such a project may use too.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from broker.testing import Broker


@pytest.fixture(scope="session")
def _mini_broker_for_the_run() -> Iterator["Broker"]:
    from broker.testing import start

    with start() as broker:
        yield broker


@pytest.fixture
def mini_broker(_mini_broker_for_the_run: "Broker") -> Iterator["Broker"]:
    """A running broker with an empty vhost. It has `url`, `amqp_url` and `http_url`."""
    with _mini_broker_for_the_run.empty_vhost() as broker:
        yield broker
