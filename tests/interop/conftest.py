"""Stock clients against real nodes. Tests share one cluster unless they stop or reshape it."""

import uuid
from contextlib import ExitStack

import pytest

from tests.interop.clients import Wire, pika_connection
from tests.processes.conftest import (  # noqa: F401
    bytecode_cache,
    cluster,
    shared_cluster,
    start_cluster,
)


@pytest.fixture(scope="session")
def ports(shared_cluster):  # noqa: F811
    return [node.amqp_port for node in shared_cluster.nodes]


@pytest.fixture
def name():
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture
def connect(ports):
    """`connect(node_index)` is a pika connection that ends with the test."""
    with ExitStack() as stack:
        yield lambda at=0, **options: stack.enter_context(pika_connection(ports[at], **options))


@pytest.fixture
def channel(connect):
    return connect().channel()


@pytest.fixture
def wire(ports):
    """A bare connection with channel 1 open."""
    with Wire(ports[0]) as opened:
        opened.open()
        yield opened
