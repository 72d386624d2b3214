"""Dialling on the real event loop, which the simulator does not imitate this closely."""

import asyncio
import socket
import time

import pytest
import uvloop

from broker.config import Config
from broker.peers.dialler import Dialler
from broker.peers.links import Links
from broker.turn import Turn


@pytest.mark.parametrize("turns", range(1, 10))
def test_a_dial_may_be_cancelled_in_any_turn_of_the_loop(turns):
    """A node that stops, or a dial that times out, does so at whatever moment."""
    errors = []

    async def dial_and_cancel(port):
        asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
        dialler = Dialler(["secret"], None, tls_optional=False)
        links = Links("a", Config(), dialler, None, None, Turn(time.time))
        dial = asyncio.create_task(links.dial(f"127.0.0.1:{port}", introduce=None, on_open=None))
        for _ in range(turns):
            await asyncio.sleep(0)
        dial.cancel()
        with pytest.raises(asyncio.CancelledError):
            await dial

    with socket.create_server(("127.0.0.1", 0)) as listener:
        uvloop.run(dial_and_cancel(listener.getsockname()[1]))
    assert errors == []
