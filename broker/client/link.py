"""The client's way to the cluster: one connection at a time, replaced when it ends.

It reconnects for as long as it is open. While the nodes refuse its login it has a `failure`, which
calls raise at once, since waiting would not help them. Only closing is final.
"""

import asyncio
import copy
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from types import EllipsisType
from typing import Any, TypeVar
from weakref import WeakSet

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
# A call's limit in seconds. None is no limit, and `...` is the client's own.
Timeout = float | None | EllipsisType

_PAUSE_MIN_S = 0.05
_PAUSE_MAX_S = 1.0
_PAUSE_REFUSED_S = 5.0
# A connection that ends sooner than this, having achieved nothing, did not end the outage.
_STABLE_S = 2.0
_UNREADY_HEARTBEATS_MAX = 3


class Pauses:
    """Pauses between attempts, which double up to a limit. There is none before the first."""

    def __init__(self) -> None:
        self._pause_s = 0.0

    async def pause(self) -> None:
        pause_s = self._pause_s
        self._pause_s = min(max(2 * pause_s, _PAUSE_MIN_S), _PAUSE_MAX_S)
        await asyncio.sleep(pause_s)


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not timeout > 0:
        raise ValueError("timeout must be a positive number of seconds, or None")
    return timeout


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
        """The client has closed, or has been refused. Whatever waits must end."""


class Link:
    """Keeps a connection to some node, and lets calls wait for one."""

    def __init__(self, destination: Destination, timeout_s: float | None, name: str | None) -> None:
        self.loop = asyncio.get_running_loop()
        self.timeout_s = timeout_s
        self.parties: list[Party] = []
        self.failure: BrokerError | None = None
        # Publishes numbered below this have been written to some connection.
        self.sent_below = 0
        self.sockets = WeakSet[Connection]()  # Those that are still logging in, too.
        self._destination = destination
        self._properties = {"product": "mini-broker client", "version": __version__}
        if name is not None:
            self._properties["connection_name"] = name
        self._opened_at = self.loop.time()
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

    def keep_trying(self) -> None:
        """In place of `open`, for a link that is wanted even if no node answers now."""
        self.spawn(self._maintain(None))

    def check(self) -> None:
        if self.failure is not None:
            raise copy.copy(self.failure)

    def seconds(self, timeout: Timeout) -> float | None:
        return self.timeout_s if timeout is ... else checked_timeout(timeout)

    def farewell_s(self) -> float | None:
        """How long to wait when leaving: the timeout, less what an outage has used of it."""
        if self.timeout_s is None or self.connection:
            return self.timeout_s
        return max(0.001, self.timeout_s - (self.loop.time() - self._lost_at()))

    @asynccontextmanager
    async def within(self, timeout_s: float | None) -> AsyncIterator[None]:
        """Interrupts the block after this long, and raises what it was waiting for."""
        try:
            async with asyncio.timeout(timeout_s):
                yield
        except TimeoutError:
            raise self.overdue(timeout_s) from None

    def overdue(self, timeout_s: float | None) -> Unavailable:
        """Why something has not happened in this time."""
        if (connection := self.connection) is None:
            return ConnectionFailed(f"no node can be reached: {self._explain()}")
        return Unavailable(f"no answer from {connection.address} within {timeout_s:g} s")

    async def connected(self, wait_s: float | None = None) -> Connection:
        """Waits out a reconnection, or that much of it."""
        self.check()
        while (connection := self.connection) is None:
            self._changed.clear()
            async with self.within(wait_s):
                await self._changed.wait()
            self.check()
        return connection

    async def repeat(
        self, attempt: Callable[[Connection], Awaitable[T]], wait_s: float | None = None
    ) -> T:
        """Run `attempt`, again on the next connection whenever it loses one."""
        while True:
            try:
                return await attempt(await self.connected(wait_s))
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

    async def _maintain(self, connection: Connection | None) -> None:
        pauses = Pauses()
        while True:
            if connection is not None:
                connected_at = self.loop.time()
                await connection.ended.wait()
                logger.info("lost the connection to %s: %s", connection.address, connection.error)
                self._reasons = {connection.address: str(connection.error)}
                if connection.made_progress or self.loop.time() - connected_at > _STABLE_S:
                    pauses = Pauses()
                if isinstance(connection.error, ProtocolError):  # A resend would break it again.
                    await self._bear_refusal(connection.error)
            connection = await self._reconnect(pauses)
            if self._epoch:
                logger.info("reconnected to %s", connection.address)
            self._adopt(connection)

    async def _reconnect(self, pauses: Pauses) -> Connection:
        has_warned = False
        while True:
            await pauses.pause()
            try:
                if connection := await self._dial():
                    return connection
            except BrokerError as error:
                await self._bear_refusal(error)
            except Exception as error:
                logger.exception("reconnection failed")
                await self._bear_refusal(ConnectionFailed(f"reconnection failed: {error!r}"))
            else:
                self.failure = None
                if not has_warned:
                    logger.warning("no node can be reached, still trying: %s", self._explain())
                    has_warned = True

    async def _bear_refusal(self, error: BrokerError) -> None:
        """An operator may yet restore the user or the vhost, so the link tries again, slowly."""
        if str(error) != str(self.failure):
            logger.warning("%s", error)
        self._fail(error)
        await asyncio.sleep(_PAUSE_REFUSED_S)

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
            "properties": self._properties,
        }
        connection = Connection(address)
        self.sockets.add(connection)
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
        self.failure = None
        self._connection = connection
        connection.on_unready = self._on_unready
        for party in self.parties:
            party.on_connected(connection)
        self._changed.set()

    def _fail(self, error: BrokerError) -> None:
        self.failure = error
        self._changed.set()
        for party in self.parties:
            party.on_failed(error)

    def _lost_at(self) -> float:
        return self._opened_at if self._connection is None else self._connection.ended_at

    def _explain(self) -> str:
        return "; ".join(f"{address}: {reason}" for address, reason in self._reasons.items())
