"""pika's declarations, unchanged, in a vhost whose default type is quorum."""

import pytest

from tests.interop.clients import Inbox
from tests.processes.api import Api, path


@pytest.fixture(scope="module")
def vhost(shared_cluster):
    shared_cluster.call("vhost.add", name="quorum-by-default", default_queue_type="quorum")
    yield "quorum-by-default"
    shared_cluster.call("vhost.delete", name="quorum-by-default")


@pytest.fixture
def channel(connect, vhost):
    return connect(virtual_host=vhost).channel()


@pytest.fixture
def type_of(shared_cluster, vhost):
    return lambda queue: Api(shared_cluster.nodes[0]).get(path("queues", vhost, queue))["type"]


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, "classic"),
        ({"durable": True}, "quorum"),
        ({"exclusive": True}, "classic"),
        ({"durable": True, "exclusive": True}, "classic"),
        ({"durable": True, "auto_delete": True}, "classic"),
        ({"queue": ""}, "classic"),
        ({"queue": "", "durable": True}, "classic"),
    ],
    ids=str,
)
def test_only_a_lasting_queue_takes_the_default(channel, type_of, name, options, kind):
    queue = channel.queue_declare(**{"queue": name} | options).method.queue
    assert type_of(queue) == kind
    channel.basic_publish("", queue, b"hello")
    assert Inbox(channel, queue).bodies(1) == [b"hello"]


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_an_omitted_type_matches_the_existing_queue(channel, type_of, name, kind):
    channel.queue_declare(name, durable=True, arguments={"x-queue-type": kind})
    channel.confirm_delivery()
    channel.basic_publish("", name, b"kept")
    assert channel.queue_declare(name, durable=True).method.message_count == 1
    assert type_of(name) == kind
