"""What an import does with the cluster that it lands in."""

import json

import pytest

from tests.simulator.cluster import story
from tests.unit.catalog.exports import rabbitmq_hash


async def import_(cluster, document):
    result = await cluster.call("definitions.import", document=json.dumps(document).encode())
    return result["warnings"]


def with_guest(**password):
    grant = {"user": "guest", "vhost": "/", "write": ".*", "read": ".*"}
    return {
        "users": [{"name": "guest", "tags": ["administrator"], **password}],
        "permissions": [grant | {"configure": ".*"}],
        "topic_permissions": [grant | {"exchange": "amq.topic"}],
        "queues": [{"vhost": "/", "name": "q"}],
    }


@pytest.mark.parametrize(
    "password", [{"password": "guest"}, {"password_hash": rabbitmq_hash("guest")}]
)
@story(nodes=1)
async def test_the_default_login_does_not_come_back(cluster, password):
    catalog = cluster["a"].node.metadata.catalog
    [warning] = await import_(cluster, with_guest(**password))
    assert "skipped user 'guest'" in warning
    assert "guest" not in catalog.users and catalog.find_queue("/", "q")

    await cluster.call("user.add", name="guest", password="changed")
    changed = catalog.users["guest"]
    assert await import_(cluster, with_guest(**password)) == [warning]
    assert catalog.users["guest"] == changed and "guest" not in catalog.vhost("/").permissions


@story(nodes=1)
async def test_guest_is_imported_where_that_opens_nothing(cluster):
    assert await import_(cluster, with_guest(password="a secret")) == []
    await cluster.call("user.set_password", name="guest", password="guest")
    assert await import_(cluster, with_guest(password="guest")) == []
