"""Steps of the stories in which a node, or its replica of orders, may be given up for good."""

from contextlib import suppress

from broker.client import BrokerError
from broker.peers import wire
from broker.storage.errors import StorageError


def bystanders(cluster):
    """They lead neither the catalog nor membership, so they do not set an old leader right."""

    def leads(name):
        return any(map(cluster[name].node.directory.leads, (wire.CATALOG, wire.MEMBERSHIP)))

    return "".join(name for name in cluster.names if not leads(name))


def barred(cluster, via):
    return sorted(cluster[via].node.metadata.membership.removed.values())


async def quorum_queue_on(cluster, founder, others):
    alone = {"x-quorum-initial-group-size": 1}
    orders = await cluster.declare("orders", type="quorum", node=founder, arguments=alone)
    for name in others:
        await cluster.call("queue.add_member", name="orders", node=name)
    await cluster.until_shown("orders", leader=founder, synchronised=[founder, *others])
    return orders


async def fence(cluster, name):
    replicas = cluster[name].node.replicas
    replicas.fence(replicas.hosted[cluster.queue_id("orders")], StorageError("a bad block"))


async def try_to_remove(cluster, name, via):
    with suppress(BrokerError):
        await cluster.call("node.remove", via=via, name=name)
