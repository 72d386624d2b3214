"""What a change of definitions makes the nodes say to each other."""

import asyncio

from pamqp.commands import Queue

from broker.peers import wire
from broker.replication import messages
from tests.simulator.cluster import story


def overhear(cluster):
    """A list that gains (group, kind, fields) for each replication message."""
    heard = []
    for name in cluster.names:
        links = cluster[name].node.links

        def send(node, message, send=links.send):
            if message[0] == wire.REPLICATE.number:
                heard.append((message[1], message[2][0], message[2][3:]))
            send(node, message)

        links.send = send
    return heard


@story(seeds=3)
async def test_a_change_of_the_catalog_takes_one_append_to_each_follower(cluster):
    await cluster.declare("work", type="classic")
    amqp = await cluster.amqp("b")
    await asyncio.sleep(3)
    heard = overhear(cluster)
    for key in "0123456789":
        await amqp.call(Queue.Bind(queue="work", exchange="amq.topic", routing_key=key))
        indexes = {cluster[name].node.metadata.catalog_state.index for name in cluster.names}
        assert len(indexes) == 1
    appends = [fields[-1] for _, kind, fields in heard if kind == messages.Append.kind]
    assert sum(map(len, appends)) == 2 * 10
    assert appends.count([]) <= 4  # The leader's tick may share its commit index.


@story(seeds=3)
async def test_a_founder_that_starts_after_its_leader_is_not_probed_in_vain(cluster):
    cluster["b"].disk.latency_s = cluster["c"].disk.latency_s = (0.01, 0.02)
    heard = overhear(cluster)
    await cluster.declare("work", type="quorum", node="a")
    await cluster.settled("work")
    kinds = [kind for group, kind, _ in heard if group == cluster.queue_id("work")]
    assert messages.PreVote.kind in kinds
    assert messages.Rejected.kind not in kinds
