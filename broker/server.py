"""A node together with the sockets that it listens on."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable
from random import Random

from broker.admin.memory import memory_bytes_max
from broker.config import Config, ConfigError, join_address
from broker.hosting.data_directory import erase, open_identity
from broker.listeners.amqp.connection import AmqpConnection
from broker.listeners.entrance import Admit
from broker.listeners.native.connection import NativeConnection
from broker.listeners.sockets import SocketLimit
from broker.metadata.identity import Identity
from broker.node import Node
from broker.sessions.inflow import Inflow, input_bytes_max
from broker.storage.disk import Disk
from broker.tasks import Tasks, stop_if_it_fails
from broker.tls.certificates import Certificates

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
        self._disk = disk
        self._random = random or Random()
        self._wall_clock = wall_clock
        self._inflow = Inflow(input_bytes_max(memory_bytes_max(config)))
        self._tasks = Tasks()
        self._listeners: list[asyncio.Server] = []
        self._certificates: Certificates | None = None
        self._stop_http: Callable[[], Awaitable[None]] | None = None

    async def start(self) -> None:
        """Raises ConfigError, StorageError or BrokerError, and then leaves nothing running."""
        config = self.config
        self._certificates = Certificates(config) if config.tls_cert else None
        self._sockets = SocketLimit(
            self._certificates, config.handshake_timeout_s, tls_optional=config.tls_optional
        )
        # Resolves with the cause if the node cannot go on.
        self.failed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.node = self._make_node(await open_identity(self.config, self._disk, self._random))
        try:
            await self._listen("port", self.config.port, self._admitting(NativeConnection))
            if self.config.amqp_port:
                await self._listen(
                    "amqp_port", self.config.amqp_port, self._admitting(AmqpConnection)
                )
            if self.config.http_port:
                await self._listen_http()
        except ConfigError:
            await self.stop()
            raise
        self.node.start()
        if self._certificates:
            self._tasks.keep(self._certificates.keep)
        logger.info(
            "%s listens on %s: port %d, AMQP port %s, HTTP port %s, TLS %s",
            self.node.name,
            self.config.host,
            self.config.port,
            self.config.amqp_port or "off",
            self.config.http_port or "off",
            "optional" if config.tls_optional else "on" if config.tls_cert else "off",
        )
        if config.tls_optional:
            logger.warning("tls_optional lets plain connections in: unset it after the change-over")
        if config.cluster_secret_previous:
            logger.warning("cluster_secret_previous is still accepted: unset it after the rotation")

    def reload_certificates(self) -> None:
        if self._certificates:
            self._certificates.reload_soon()

    def _make_node(self, identity: Identity) -> Node:
        return Node(
            self.config,
            self._disk,
            identity,
            random=self._random,
            wall_clock=self._wall_clock,
            inflow=self._inflow,
            certificates=self._certificates,
            on_reset=self._on_reset,
            on_fatal=self._on_fatal,
        )

    def _admitting(self, connection: type[NativeConnection | AmqpConnection]) -> Admit:
        return lambda source, deadline: connection(self.node.backend, source, deadline)

    def _on_fatal(self, cause: str) -> None:
        if not self.failed.done():
            self.failed.set_result(cause)

    def _on_reset(self) -> None:
        stop_if_it_fails(self._tasks.spawn(self._reset()), "reset the node", self._on_fatal)

    async def _reset(self) -> None:
        """Come back as a cluster of one, with nothing in it."""
        logger.warning("resetting: erasing all data")
        await self.node.stop_for_reset()
        identity = await erase(self._disk, self._random, self.node.name, was_reset=True)
        self.node = self._make_node(identity)
        self.node.start()

    async def stop(self) -> None:
        # The listeners outlast the node: while it hands over, peers may have to dial it.
        self._tasks.cancel()
        try:
            await self.node.stop("the node is shutting down")
        finally:
            for listener in self._listeners:
                listener.close()
            self._listeners.clear()
            self._sockets.close()
            if self._stop_http:
                await self._stop_http()

    async def _listen_http(self) -> None:
        from broker.listeners.http.app import start_http  # aiohttp is slow to import.

        runner, admit = await start_http(lambda: self.node.backend)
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
