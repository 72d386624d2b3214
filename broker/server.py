"""A node together with the sockets that it listens on."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from random import Random

from broker.config import Config, ConfigError, join_address
from broker.listeners.amqp.connection import AmqpConnection
from broker.listeners.entrance import Admit
from broker.listeners.native.connection import NativeConnection
from broker.listeners.sockets import SocketLimit
from broker.node.node import Node
from broker.storage.disk import Disk

logger = logging.getLogger("broker.node")

# Every client of a failed node arrives at once.
_ACCEPT_BACKLOG = 1024


class Server:
    """Signals, logging, the event loop and the disk belong to whoever runs it."""

    def __init__(
        self,
        config: Config,
        disk: Disk,
        *,
        random: Random | None = None,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self.config = config
        self.node = Node(config, disk, random=random, wall_clock=wall_clock)
        self._listeners: list[asyncio.Server] = []
        self._stop_http: Callable[[], Awaitable[None]] | None = None

    async def start(self) -> None:
        """Raises ConfigError, StorageError or BrokerError, and then leaves nothing running."""
        tls = self.config.server_tls()
        self._sockets = SocketLimit(tls, self.config.handshake_timeout_s)
        self.config.peer_tls()  # A bad tls_ca fails here, not at the first dial.
        await self.node.open()
        try:
            await self._listen("port", self.config.port, partial(NativeConnection, self.node))
            if self.config.amqp_port:
                await self._listen(
                    "amqp_port", self.config.amqp_port, partial(AmqpConnection, self.node)
                )
            if self.config.http_port:
                await self._listen_http()
        except ConfigError:
            await self.stop()
            raise
        self.node.start()
        logger.info(
            "%s listens on %s: port %d, AMQP port %s, HTTP port %s, TLS %s",
            self.node.name,
            self.config.host,
            self.config.port,
            self.config.amqp_port or "off",
            self.config.http_port or "off",
            "on" if tls else "off",
        )

    async def stop(self) -> None:
        # The listeners outlast the node: while it hands over, peers may have to dial it.
        try:
            await self.node.stop()
        finally:
            for listener in self._listeners:
                listener.close()
            self._listeners.clear()
            self._sockets.close()
            if self._stop_http:
                await self._stop_http()

    async def _listen_http(self) -> None:
        from broker.listeners.http.app import start_http  # aiohttp is slow to import.

        runner, admit = await start_http(self.node)
        self._stop_http = runner.cleanup
        await self._listen("http_port", self.config.http_port, admit)

    async def _listen(self, setting: str, port: int, admit: Admit) -> None:
        factory = self._sockets.guard(admit, for_peers_too=setting == "port")
        try:
            listener = await asyncio.get_running_loop().create_server(
                factory, self.config.host, port, backlog=_ACCEPT_BACKLOG
            )
        except OSError as error:
            # The loop's own text for a failed bind repeats the address.
            from_resolver = isinstance(error, socket.gaierror) or not error.errno
            cause = str(error) if from_resolver else os.strerror(error.errno or 0)
            address = join_address(self.config.host, port)
            raise ConfigError(f"cannot listen on {address} ({setting}): {cause}") from error
        self._listeners.append(listener)
