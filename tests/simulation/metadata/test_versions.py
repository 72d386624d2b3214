"""A later release can join this one. Nodes whose peer protocols differ say what to do."""

import asyncio
from collections import namedtuple

import pytest

from broker import __version__
from broker.catalog import commands
from broker.control.admission import Admission
from broker.node import Node
from broker.peers import peer
from broker.peers.calls import Call
from broker.protocol.errors import BrokerError
from tests.simulation.steps.messages import drain, numbered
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


def grown(record, **changes):
    """The same with one more field."""
    fields = record._asdict() | changes | {"novelty": {"any": "thing"}}
    return type("Grown", (namedtuple("Fields", fields), type(record)), {})(**fields)


@story()
async def test_a_later_release_joins_and_leads_a_queue(cluster, monkeypatch):
    introduce, own_report = Admission.introduce, Node._own_report

    def later_hello(self):
        hello = introduce(self)
        return grown(hello, release="9.0") if hello.name == "d" else hello

    def later_report(self):
        is_later = self.metadata.identity.name == "d"
        return grown(own_report(self)) if is_later else own_report(self)

    monkeypatch.setattr(Admission, "introduce", later_hello)
    monkeypatch.setattr(Node, "_own_report", later_report)
    await cluster.join("d")
    await cluster.ready()
    later, earlier = cluster["d"].node, cluster["a"].node
    link = later.links.peers[earlier.id]
    later.links.broadcast((99, "a new kind of message"))
    with pytest.raises(BrokerError, match="no call 'novel'"):
        await later.calls.call(earlier.id, Call("novel")())
    assert later.links.peers[earlier.id] is link
    assert later.links.release_of(earlier.id) == __version__

    queue = await (await cluster.client("a")).declare_queue("q", type="quorum", node="d")
    await queue.publish_many(numbered(10))
    assert await drain(queue) == numbered(10)
    nodes = (await cluster.call("status", via="a"))["nodes"]
    assert [node["version"] for node in nodes] == [*[__version__] * 3, "9.0"]


@pytest.mark.parametrize("node_type", ["disc", "ram"])
@story()
async def test_a_node_stops_rather_than_pass_over_a_change_that_it_does_not_know(
    cluster, monkeypatch, node_type
):
    await cluster.join("d", node_type=node_type)
    catalog = cluster["d"].node.metadata.catalog
    apply = catalog.apply

    def apply_as_an_earlier_release(index, command):
        is_unknown = command[0] == commands.AddVhost.kind
        return apply(index, ("novel",) if is_unknown else command)

    monkeypatch.setattr(catalog, "apply", apply_as_an_earlier_release)
    cluster.expect_traceback("UnknownKind")
    await cluster.call("vhost.add", via="a", name="shop")
    await cluster.until(lambda: not cluster["d"].is_up)
    assert "upgrade this node" in cluster["d"].exit_reason

    await cluster.start("d")
    await cluster.ready()
    assert "shop" in cluster["d"].node.metadata.catalog.vhosts
