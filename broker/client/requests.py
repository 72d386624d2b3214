"""The caller's side of RPC. All of a client's calls share one direct reply-to route."""

import asyncio
import copy
import secrets
from contextlib import suppress
from typing import NamedTuple

from broker.client.connection import Connection, Numbering
from broker.client.errors import ConnectionFailed, HandlerFailed, NoReply
from broker.client.link import Link, Party
from broker.client.message import Message, Properties, encode_properties
from broker.client.publisher import Owner, Publisher, error_for
from broker.protocol.errors import BrokerError, Unavailable
from broker.protocol.message import REPLY_TO, Delivery, Outcome
from broker.protocol.message import Message as Encoded
from broker.protocol.properties import join_properties, split_properties

ERROR_HEADER = "x-error"  # Marks a reply that reports a failure, and holds its text.
_OWN_PROPERTIES = frozenset(("correlation_id", "reply_to", "expiration"))


class _Call(NamedTuple):
    reply: asyncio.Future[Message]
    deadline: float


class Requests(Party, Owner):
    """The calls that await a reply. A call's number is its position as the publisher knows it."""

    def __init__(self, link: Link, publisher: Publisher) -> None:
        self._link = link
        self._publisher = publisher
        self._prefix = secrets.token_hex(6)  # A server may rely on ids being unique.
        self._taken = 0
        self._calls: dict[int, _Call] = {}
        self._listening_on: Connection | None = None
        self._attempts: dict[Connection, asyncio.Task[BrokerError | None]] = {}

    async def request(
        self, route: bytes, body: bytes, properties: Properties, timeout_s: float | None
    ) -> Message:
        if clash := _OWN_PROPERTIES.intersection(properties):
            raise TypeError(f"a request sets its own {min(clash)}")
        loop, left_s = self._link.loop, timeout_s
        deadline = loop.time() + (timeout_s or float("inf"))
        if self._listening_on is None or self._listening_on.error:
            try:
                with self._link.receiving():
                    async with self._link.within(timeout_s):
                        await self._link.repeat(self._listen)
            except Unavailable as error:
                self._link.check()
                raise NoReply(f"the request was not sent: {error}") from None
            left_s = timeout_s and max(0.001, deadline - loop.time())
        number = self._taken
        own: Properties = {
            "persistent": False,  # Its caller is waiting, and would not outwait a restart.
            **properties,
            "reply_to": REPLY_TO,
            "correlation_id": f"{self._prefix}-{number}",
            "expiration": None if left_s is None else int(left_s * 1000),
        }
        message = (route, encode_properties(own), body)
        self._taken += 1
        call = self._calls[number] = _Call(loop.create_future(), deadline)
        self._publisher.add(message, self, number, True, left_s)
        timer = None if left_s is None else loop.call_later(left_s, self._expire, number, timeout_s)
        try:
            reply = await call.reply
        finally:
            del self._calls[number]
            if timer is not None:
                timer.cancel()
        if (failure := reply.headers.get(ERROR_HEADER)) is not None:
            raise HandlerFailed(str(failure))
        return reply

    async def _listen(self, connection: Connection) -> None:
        """A connection takes one such consumer, so its request outlives a caller who leaves."""
        if self._listening_on is connection:
            return
        attempt = self._attempts.get(connection)
        if attempt is None:
            attempt = self._attempts[connection] = self._link.spawn(self._subscribe(connection))
        await asyncio.wait([attempt])
        if attempt.cancelled():
            raise ConnectionFailed("the client is closed")
        if error := attempt.result():
            raise copy.copy(error)

    async def _subscribe(self, connection: Connection) -> BrokerError | None:
        id = connection.new_id()
        connection.sinks[id] = self
        try:
            await connection.request("consume", id, REPLY_TO, {"auto_ack": True})
            self._listening_on = connection
        except BrokerError as error:
            connection.sinks.pop(id, None)
            return error
        finally:
            del self._attempts[connection]
        return None

    def _expire(self, number: int, timeout_s: float | None) -> None:
        self._fail(number, NoReply(f"no reply within {timeout_s:g} s"))

    def _fail(self, number: int, error: BrokerError) -> None:
        if (call := self._calls.get(number)) and not call.reply.done():
            call.reply.set_exception(error)

    # What the link tells it.

    def needs_messaging(self) -> bool:
        return bool(self._calls)

    async def restore(self, connection: Connection) -> None:
        """Replies follow the client to its next node, and resent requests need the route too."""
        if self._calls:
            await self._listen(connection)

    def on_failed(self, error: BrokerError) -> None:
        for number in self._calls:
            self._fail(number, copy.copy(error))

    # What the publisher tells it.

    def on_outcome(self, start: int, stop: int, outcome: int, reason: str) -> None:
        """A request whose fate is unknown may still be answered."""
        if outcome == Outcome.REFUSED:
            for number in range(start, stop):
                if (call := self._calls.get(number)) and self._link.loop.time() < call.deadline:
                    self._fail(number, error_for(outcome, reason))

    def after_waiting(self, messages: list[Encoded], waited_s: float) -> list[Encoded]:
        """A TTL starts in the queue, so it is cut to end at the deadline all the same."""
        shortened = []
        for route, properties, body in messages:
            parts = split_properties(properties)
            if ttl_ms := parts.get("expiration"):
                parts["expiration"] = b"%d" % max(0, int(ttl_ms) - waited_s * 1000)
            shortened.append((route, join_properties(parts), body))
        return shortened

    # What the connection tells it.

    def on_delivery(self, numbering: Numbering, delivery: Delivery) -> None:
        for encoded in delivery.messages:
            reply = Message._delivered(None, 0, encoded, False)
            with suppress(BrokerError, ValueError):  # It answers nothing that was asked here.
                prefix, _, number = (reply.correlation_id or "").partition("-")
                call = self._calls.get(int(number)) if prefix == self._prefix else None
                if call and not call.reply.done():
                    call.reply.set_result(reply)

    def on_ended(self, error: BrokerError) -> None:
        """Only its connection ends it, and the next one listens again."""
