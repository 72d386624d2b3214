"""The asyncio client behind a blocking one, of which each process has its own."""

import os
import threading
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakSet

from broker.client.bridge import Bridge
from broker.client.context import Context
from broker.client.errors import ConnectionFailed
from broker.client.link import Link
from broker.client.url import Destination
from broker.protocol.errors import BrokerError

INHERITED = "it belongs to the process that this one was forked from"
# Lets a child's first health check find it connected. A call then waits by its own timeout.
_FIRST_USE_WAIT_S = 0.25


class Running(NamedTuple):
    bridge: Bridge
    context: Context


class Twin:
    """A forked child lets go of its parent's connection at once, and makes its own at first use."""

    def __init__(self, destination: Destination, timeout_s: float | None, name: str | None) -> None:
        self._settings = destination, timeout_s, name
        self._lock = threading.Lock()
        self.is_closed = False
        self._running: Running | None = self._start(must_connect=True)
        _all.add(self)

    def running(self) -> Running:
        if (running := self._running) is None:
            with self._lock:
                if self.is_closed:
                    raise ConnectionFailed("the client is closed")
                # A child that starts during an outage must recover from it, as its parent would.
                running = self._running = self._running or self._start(must_connect=False)
        return running

    def mark_closed(self) -> Running | None:
        """Returns what is left to close in this process."""
        with self._lock:
            self.is_closed = True
            return self._running

    def _start(self, must_connect: bool) -> Running:
        async def open() -> Context:
            context = Context(Link(*self._settings))
            if must_connect:
                await context.link.open()
            else:
                context.link.keep_trying()
                with suppress(BrokerError):
                    await context.link.connected(_FIRST_USE_WAIT_S)
            return context

        bridge = Bridge()
        try:
            return Running(bridge, bridge.run(open()))
        except BaseException:
            bridge.close()
            raise

    def _disown(self) -> None:
        self._lock = threading.Lock()
        if self._running is not None:
            bridge, context = self._running
            self._running = None
            bridge.disown()
            context.link.failure = ConnectionFailed(INHERITED)
            for connection in context.link.sockets:
                connection.disown()


_all = WeakSet[Twin]()


def _after_fork() -> None:
    for twin in _all:
        twin._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
