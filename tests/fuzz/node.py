"""A simulated node to talk nonsense to, and a bystander who must not notice."""

import asyncio
import json
from unittest.mock import patch

from broker.admin import perform
from broker.client import connect
from tests.simulation.steps.accounts import http_session
from tests.simulator.cluster import PASSWORD, USER, simulate

NATIVE_PORT, AMQP_PORT = 7670, 5672
# Long enough for the node to answer.
PAUSE_S = 0.03


class Line(asyncio.Protocol):
    """The test's end of a connection."""

    def __init__(self):
        self.heard = b""
        self.closed = False

    @classmethod
    async def to(cls, port):
        return (await asyncio.get_running_loop().create_connection(cls, "a", port))[1]

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.heard += data

    def connection_lost(self, error):
        self.closed = True

    async def say(self, pieces, edits):
        """Some pieces arrive in two halves, and some without waiting for an answer."""
        for piece in pieces:
            if self.closed:
                return
            if edits.one_in(8):
                at = edits.below(len(piece) + 1)
                self.transport.write(piece[:at])
                await asyncio.sleep(PAUSE_S)
                piece = piece[at:]
            self.transport.write(piece)
            if not edits.one_in(8):
                await asyncio.sleep(PAUSE_S)


def beside_a_bystander(talk, *, trusted):
    """Run `await talk(cluster, look)`, which returns its Line. Returns what the node said on it.

    `await look()` has the bystander list what is there, which must be fit for the HTTP API.
    The simulator itself fails the run on a traceback, an escaped exception or a spinning loop.
    """
    lines = []

    async def tell(cluster):
        node = cluster["a"].node
        await cluster.call("vhost.add", name="aside")
        everything = dict.fromkeys(("configure", "write", "read"), ".*")
        await cluster.call("permission.set", user=USER, vhost="aside", **everything)
        async with await connect(f"broker://{USER}:{PASSWORD}@a/aside") as bystander:
            queue = await bystander.declare_queue("kept")
            await queue.publish(b"before")

            async def look():
                json.dumps(await bystander.call("definitions.export"))
                for listing in ("connection.list", "channel.list"):
                    session = http_session(node, "")
                    json.dumps(await perform(node.backend.admin, session, listing, {}))

            sessions, version = list(node.sessions), node.metadata.catalog.version
            with patch.object(node.sessions, "open", wraps=node.sessions.open) as logins:
                lines.append(line := await talk(cluster, look))
                if not trusted:
                    await cluster.until(lambda: line.closed, "the node to hang up", within_s=15)
                    assert (logins.call_count, node.metadata.catalog.version) == (0, version)
            line.transport.close()
            await cluster.until(lambda: list(node.sessions) == sessions, "only the bystander")
            await queue.publish(b"after")
            assert (await queue.show())["messages"] == 2
        if trusted:
            await cluster.restart("a")  # What it stored must not trip it up either.
            await cluster.call("queue.list")
        assert not cluster.logged("ERROR fenced")

    simulate(tell, seed=1, nodes=1, amqp_port=AMQP_PORT)
    return lines[0].heard
