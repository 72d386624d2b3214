"""The client's way to the cluster: one connection at a time, replaced when it ends.

A link is up, reconnecting, or failed. Failure is final, and everything that waits on the link
hears of it.
"""

import asyncio
import copy
import logging
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from broker import __version__
from broker.client.connection import Connection
from broker.client.errors import ConnectionFailed, ConnectionLost
from broker.client.url import Address, Destination
from broker.protocol.errors import (
    AccessRefused,
    BrokerError,
    NotAllowed,
    ProtocolError,
    Unavailable,
)
from broker.protocol.native import CLIENT_ID_BYTES

logger = logging.getLogger("broker.client")
T = TypeVar("T")

_PAUSE_MIN_S = 0.05
_PAUSE_MAX_S = 1.0
# A connection that ends sooner than this, having achieved nothing, did not end the outage.
_STABLE_S = 2.0
_UNREADY_HEARTBEATS_MAX = 3


class Patience:
    """Pauses that double up to a limit, until a deadline."""

    def __init__(self, timeout_s: float | None) -> None:
        self._loop = asyncio.get_running_loop()
        self.deadline = None if timeout_s is None else self._loop.time() + timeout_s
        self._pause_s = 0.0

    async def pause(self) -> bool:
        """Wait before the next attempt (not at all before the first). False if time is up."""
        pause_s = self._pause_s
        self._pause_s = min(max(2 * pause_s, _PAUSE_MIN_S), _PAUSE_MAX_S)
        if self.deadline is not None:
            pause_s = min(pause_s, self.deadline - self._loop.time())
        await asyncio.sleep(pause_s)
        return self.deadline is None or self._loop.time() < self.deadline


class Party:
    """A part of the client whose state outlives a connection."""

    def needs_messaging(self) -> bool:
        """Whether only a node that is in service will do."""
        return False

    async def restore(self, connection: Connection) -> None:
        """Prepare a new connection before anything else uses it."""

    def on_connected(self, connection: Connection) -> None:
        """The connection is now the link's."""

    def on_failed(self, error: BrokerError) -> None:
        """There will be no more connections."""


class Link:
    def __init__(self, destination: Destination, timeout_s: float | None) -> None:
        self.loop = asyncio.get_running_loop()
        self.timeout_s = timeout_s
        self.parties: list[Party] = []
        self.failure: BrokerError | None = None
        # Publishes numbered below this have been written to some connection.
        self.sent_below = 0
        self._destination = destination
        self._addresses = list(destination.addresses)
        self._client_id = secrets.token_bytes(CLIENT_ID_BYTES)
        self._epoch = 0
        self._connection: Connection | None = None
        self._changed = asyncio.Event()
        self._receivers = 0
        self._scout: asyncio.Task[None] | None = None
        self._reasons: dict[Address, str] = {}
        self._tasks: dict[asyncio.Task[Any], None] = {}

    @property
    def connection(self) -> Connection | None:
        connection = self._connection
        return connection if connection is not None and connection.error is None else None

    async def open(self) -> None:
        """Try each address once."""
        try:
            async with asyncio.timeout(self.timeout_s):
                connection = await self._dial()
        except TimeoutError:
            connection = None
        if connection is None:
            raise ConnectionFailed(f"cannot connect to {self._explain()}")
        self._adopt(connection)
        self.spawn(self._maintain(connection))

    def check(self) -> None:
        if self.failure is not None:
            raise copy.copy(self.failure)

    async def connected(self) -> Connection:
        """Waits out a reconnection. Raises once the link has failed."""
        while True:
            self.check()
            if connection := self.connection:
                return connection
            self._changed.clear()
            await self._changed.wait()

    async def repeat(self, attempt: Callable[[Connection], Awaitable[T]]) -> T:
        """Run `attempt`, again on the next connection whenever it loses one."""
        while True:
            try:
                return await attempt(await self.connected())
            except ConnectionLost:
                continue

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Within this, reconnection passes over nodes that are out of service."""
        self._receivers += 1
        try:
            yield
        finally:
            self._receivers -= 1

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """The link keeps the task alive, and cancels it on closing."""
        task = self.loop.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    async def close(self) -> None:
        self._fail(ConnectionFailed("the client is closed"))
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        if connection := self.connection:
            await connection.close()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _maintain(self, connection: Connection) -> None:
        patience = None
        try:
            while True:
                connected_at = self.loop.time()
                await connection.ended.wait()
                if isinstance(connection.error, ProtocolError):
                    raise connection.error
                logger.info("lost the connection to %s: %s", connection.address, connection.error)
                self._reasons = {connection.address: str(connection.error)}
                stable = connection.made_progress or self.loop.time() - connected_at > _STABLE_S
                if patience is None or stable:
                    patience = Patience(self.timeout_s)
                connection = await self._reconnect(patience)
                logger.info("reconnected to %s", connection.address)
                self._adopt(connection)
        except BrokerError as error:
            logger.warning("%s", error)
            self._fail(error)
        except Exception as error:
            logger.exception("reconnection failed")
            self._fail(ConnectionFailed(f"reconnection failed: {error!r}"))

    async def _reconnect(self, patience: Patience) -> Connection:
        try:
            async with asyncio.timeout_at(patience.deadline):
                while await patience.pause():
                    if connection := await self._dial():
                        return connection
        except TimeoutError:
            pass
        raise ConnectionFailed(f"gave up after {self.timeout_s:g} s on {self._explain()}")

    async def _dial(self) -> Connection | None:
        """One round of the addresses. A node that is not ready is taken only as a last resort."""
        refusal = None
        attempts = [(address, len(self._addresses) > 1) for address in self._addresses]
        for address, choosy in attempts:
            # The address tried last goes to the back, so that the next round starts elsewhere.
            self._addresses.remove(address)
            self._addresses.append(address)
            self._reasons.setdefault(address, "no answer")
            try:
                if connection := await self._attempt(address, choosy):
                    return connection
                attempts.append((address, False))
            except AccessRefused:
                raise
            except BrokerError as error:
                self._reasons[address] = str(error)
                if isinstance(error, NotAllowed):
                    refusal = error
        if refusal is not None:
            raise refusal
        return None

    def _on_unready(self, connection: Connection) -> None:
        stuck = connection.unready_heartbeats >= _UNREADY_HEARTBEATS_MAX and self._needs_messaging()
        if stuck and self.failure is None and (self._scout is None or self._scout.done()):
            self._scout = self.spawn(self._leave_for_better(connection))

    async def _leave_for_better(self, connection: Connection) -> None:
        """Leave a node that is cut off, but only for a ready one: each move costs redeliveries."""
        for address in [each for each in self._addresses if each != connection.address]:
            with suppress(BrokerError):
                other = await self._log_in(address, messaging=False)
                await other.close()
                if other.ready and not connection.ready:
                    connection.abort(Unavailable(f"the node is not ready, and {address} is"))
                    return

    def _needs_messaging(self) -> bool:
        return self._receivers > 0 or any(party.needs_messaging() for party in self.parties)

    async def _log_in(self, address: Address, *, messaging: bool) -> Connection:
        destination = self._destination
        hello = {
            "user": destination.user,
            "password": destination.password,
            "vhost": destination.vhost,
            "client_id": self._client_id,
            "epoch": self._epoch,
            "resent_below": self.sent_below,
            "messaging": messaging,
            "properties": {"product": "mini-broker client", "version": __version__},
        }
        connection = Connection(address)
        await connection.open(destination.tls, hello)
        return connection

    async def _attempt(self, address: Address, choosy: bool) -> Connection | None:
        connection = await self._log_in(address, messaging=self._needs_messaging())
        try:
            if choosy and not connection.ready:
                await connection.close()
                return None
            for party in self.parties:
                await party.restore(connection)
        except BaseException:
            connection.abort(ConnectionLost("the connection could not be restored"))
            raise
        return connection

    def _adopt(self, connection: Connection) -> None:
        self._epoch += 1
        self._connection = connection
        connection.on_blocked = _log_blocked
        connection.on_unready = self._on_unready
        if connection.blocked:
            _log_blocked(connection.blocked)
        for party in self.parties:
            party.on_connected(connection)
        self._changed.set()

    def _fail(self, error: BrokerError) -> None:
        if self.failure is None:
            self.failure = error
            self._changed.set()
            for party in self.parties:
                party.on_failed(error)

    def _explain(self) -> str:
        return "; ".join(f"{address}: {reason}" for address, reason in self._reasons.items())


def _log_blocked(reason: str) -> None:
    if reason:
        logger.warning("the broker is holding publishes: %s", reason)
    else:
        logger.info("the broker is taking publishes again")
