"""A link's messages stay in order, however many turns of the loop they take."""

import asyncio
from itertools import count
from unittest.mock import Mock

from broker.peers.peer import Peer
from broker.protocol.frames import encode_frame
from broker.turn import Turn


def test_a_long_read_is_spread_over_turns_while_the_socket_rests():
    async def scene():
        peer, seen = Peer(["secret"], Mock(), Mock(), Turn(count().__next__)), []
        transport = Mock(is_closing=lambda: False)
        peer.connection_made(transport)
        peer.opened, peer.hello = True, Mock(id="b")
        peer.handlers = {1: lambda _, number: seen.append(number)}
        peer.data_received(b"".join(encode_frame([(1, number) for number in range(200)])))
        assert 0 < len(seen) < 200
        assert (transport.pause_reading.call_count, transport.resume_reading.call_count) == (1, 0)
        peer.data_received(b"".join(encode_frame([(1, 200)])))  # As TLS may, from its buffer.
        for _ in range(10):
            await asyncio.sleep(0)
        assert seen == list(range(201))
        assert transport.resume_reading.call_count == transport.pause_reading.call_count

    asyncio.run(scene())
