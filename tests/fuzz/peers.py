"""The peer handshake, from either end, by a party that may or may not hold the secret."""

import asyncio
import hmac
from contextlib import suppress
from unittest.mock import patch

import msgpack

from broker.peers import wire
from broker.protocol.errors import BrokerError
from broker.protocol.frames import PEER_PREAMBLE, FrameReader
from tests.fuzz.clients import ONLY_IN_MSGPACK, native_frame
from tests.fuzz.edits import Edits
from tests.fuzz.node import NATIVE_PORT, PAUSE_S, Line, beside_a_bystander

NONCE = bytes(range(16))
HELLO = msgpack.packb(wire.Hello("id", "z", "z:7670", "disc", 1, "", [], True))


def peer(data):
    """A link may open only on the exact proof. Returns whether it opened."""
    edits, opened = Edits(data, ONLY_IN_MSGPACK), []
    node_dials = edits.one_in(2)
    flaw = edits.pick([None, None, "secret", "role", "nonce", "echo"])

    def on_open(link):
        opened.append(link)
        link.close()  # From here on a peer is trusted not to lie.

    async def be_dialled(cluster, links):
        async def dial():
            with suppress(BrokerError):
                await links.dial("client:1", cluster["a"].node.links.admission.introduce, on_open)

        line = Line()
        await cluster.loop.create_server(lambda: line, port=1)
        cluster["a"].host.spawn(dial())
        await cluster.until(lambda: line.heard)
        return line

    def heard(line):
        return list(FrameReader(1 << 20).feed(line.heard.removeprefix(PEER_PREAMBLE)))

    async def say(line, value):
        piece = native_frame(edits.of_value(value) if edits.one_in(4) else value)
        await line.say([piece := edits.of_bytes(piece) if edits.one_in(4) else piece], edits)
        await asyncio.sleep(PAUSE_S)
        return piece

    async def talk(cluster, look):
        links = cluster["a"].node.links
        with patch.object(links, "_consider", on_open):
            if node_dials:
                line = await be_dialled(cluster, links)
            else:
                line = await Line.to(NATIVE_PORT)
                line.transport.write(PEER_PREAMBLE)
            said = await say(line, NONCE)
            answers = heard(line)
            theirs = answers[0] if answers and isinstance(answers[0], bytes) else b""
            if flaw == "nonce":
                theirs = NONCE
            nonces = theirs + NONCE if node_dials else NONCE + theirs
            role = bytes([node_dials == (flaw == "role")])
            secret = "another" if flaw == "secret" else cluster["a"].settings["cluster_secret"]
            proof = hmac.digest(secret.encode(), role + nonces + HELLO, "sha256")
            echo = flaw == "echo" and answers[-1:]
            said += await say(line, echo[0] if echo else [HELLO, proof])
            said += await say(line, wire.EXPELLED())
        if opened:
            assert not flaw and all(part in said for part in (NONCE, HELLO, proof))
        elif not node_dials:
            assert all(isinstance(each, bytes | str) for each in heard(line)), "it sent its hello"
        assert not links.peers
        await look()
        return line

    beside_a_bystander(talk, trusted=False)
    return bool(opened)
