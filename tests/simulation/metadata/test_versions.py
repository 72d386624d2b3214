"""Nodes whose peer protocols differ refuse each other, and say what to do."""

import asyncio

from broker.peers import peer
from tests.simulation.steps.raw import frame
from tests.simulator.cluster import story


@story(nodes=1)
async def test_a_node_tells_a_dialler_of_another_version_why_it_is_refused(cluster):
    reader, writer = await asyncio.open_connection("a", 7670)
    writer.write(b"MBPEER\x00\x01" + frame(bytes(16)))
    assert peer.refusal_of_version(1).encode() in await reader.read()
    assert "peer protocol 2, and this one 1" in peer.refusal_of_version(1)
    writer.close()


@story(nodes=1, started=False)
async def test_a_node_that_dials_release_0_1_names_the_upgrade_step(cluster):
    class Old(asyncio.Protocol):
        def connection_made(self, transport):
            transport.write(frame("closing", "protocol_error", "version 2 is not supported"))

    await cluster.loop.create_server(Old, "0.0.0.0", 7670)
    await cluster.start("a", peers=(), join="client:7670")
    await cluster.until(lambda: "upgrade them all" in cluster["a"].node.backend.unready_reason())
