"""Moves a queue's messages here from another broker, which hears an ack only after our confirm."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from broker.client import BrokerError, Client, PublishError
from broker.protocol.message import MOVED_ROUTE, Message, decode_route, encode_route
from broker.protocol.properties import join_properties, split_properties
from broker.protocol.tables import decode_value, encode_table, join_table, split_table

from .amqp import Amqp, Received, RemoteError
from .moving import MOVED_PREFIX, ORIGINAL_EXCHANGE, Move

_PREFETCH = 2000
_BATCH_MESSAGES = _PREFETCH // 2
_BATCH_BYTES = 4 << 20
_GETS_AT_ONCE = 50
_QUIET_S = 0.2
_QUIET_SPELLS_MAX = 25
_FULL = "the queue here is full"
# These count deliveries that were made there, which start again from none here.
_COUNTS = (b"x-delivery-count", b"x-acquired-count")


class QueueFull(BrokerError):
    """It is safe to try again, since nothing more is taken from the source until there is room."""


@dataclass
class _Room:
    """What the queue here can take. A message that it refuses goes back to its source at the cost
    of an attempt, and could be overtaken, so the move stops before it."""

    messages: int
    bytes: int
    message_bytes_max: int  # Even when it is empty.
    delivery_limit: int | None

    def surely_fits(self, count: int) -> bool:
        """AMQP does not tell a message's size until the message has been taken."""
        return count * self.message_bytes_max <= self.bytes

    def is_short_of(self, size: int) -> bool:
        return self.bytes < min(max(1, size), self.message_bytes_max)

    @property
    def risks_a_message(self) -> bool:
        """Whether the next one may not fit, and has no attempt left with which to go back."""
        return self.delivery_limit == 0 and not self.surely_fits(1)

    def take(self, size: int) -> bool:
        self.messages -= 1
        self.bytes -= size
        return size <= self.message_bytes_max and self.messages >= 0 and self.bytes >= 0


async def move_in(amqp: Amqp, client: Client, move: Move, stop: asyncio.Event) -> None:
    """One pass, over as many messages as are ready when it begins."""
    await _count(amqp, move)
    intake = await client.call("queue.check_intake", name=move.name, is_idle=not move.left)
    if not move.left:
        return
    room = _Room(**intake)
    wanted = min(move.left, room.messages)
    if wanted <= 0 or room.is_short_of(move.misfit_bytes):
        raise QueueFull(_FULL)
    if room.risks_a_message:
        raise QueueFull(
            "the queue here may be too full for a message that could not go back: "
            "raise its delivery-limit on both brokers"
        )
    store = partial(_store, amqp, client, move, room)
    # Where a message has only one attempt, a failure must find as few as possible on their way.
    # And all that are on their way go back with one that does not fit, which they can afford once.
    goes_singly = room.delivery_limit == 0 or (
        not room.surely_fits(wanted) and (move.misfit_bytes > 0 or room.delivery_limit == 1)
    )
    # The last consumer to leave an auto-delete queue takes its other messages with it.
    if await _may_be_auto_delete(amqp, move) or goes_singly:
        goal, at_once = move.moved + wanted, 1 if goes_singly else _GETS_AT_ONCE
        # One that went back may be the next at any time, and must not be sent back again.
        while not (stop.is_set() or room.risks_a_message or room.is_short_of(move.misfit_bytes)):
            if not (batch := await _get(amqp, move, min(at_once, goal - move.moved))):
                break
            _ack(amqp, await store(batch))
    else:
        await _consume(amqp, move, wanted, store, stop)
    await _count(amqp, move)


async def _may_be_auto_delete(amqp: Amqp, move: Move) -> bool:
    """AMQP has no way to ask. Only a refusal that names the flag proves that it is not set."""
    if move.is_auto_delete is None:
        refusal = await amqp.refusal_of(
            "queue.declare", queue=move.name, durable=True, auto_delete=True
        )
        move.is_auto_delete = "inequivalent arg 'auto_delete'" not in refusal
    return move.is_auto_delete


async def _count(amqp: Amqp, move: Move) -> None:
    counts = await amqp.call("queue.declare", queue=move.name, passive=True)
    move.left, move.consumers = counts["messages"], counts["consumers"]


async def _get(amqp: Amqp, move: Move, count: int) -> list[Received]:
    batch, size = list[Received](), 0
    while len(batch) < count and size < _BATCH_BYTES:
        amqp.send("basic.get", queue=move.name)
        if (received := await amqp.receive()).message is None:
            break
        batch.append(received)
        size += len(received.message[2])
    return batch


async def _consume(
    amqp: Amqp,
    move: Move,
    wanted: int,
    store: Callable[[Sequence[Received]], Awaitable[list[int]]],
    stop: asyncio.Event,
) -> None:
    """A quorum queue takes back whatever is on its way to a consumer that cancels, out of order
    and at the cost of an attempt. So the last acks wait until after the cancel: the prefetch
    window is then full, and nothing is on its way."""
    prefetch = min(_PREFETCH, wanted)
    stored = deque[int]()  # The tags that have yet to be acked.
    acked = quiet_spells = 0
    await amqp.call("basic.qos", count=prefetch)
    tag = (await amqp.call("basic.consume", queue=move.name))["tag"]
    try:
        while acked + len(stored) < wanted and quiet_spells < _QUIET_SPELLS_MAX:
            batch = None
            with suppress(TimeoutError):
                async with asyncio.timeout(_QUIET_S):
                    batch = await _next_batch(amqp)
            if batch is None:  # Others have had the rest, or one is its single active consumer.
                await _count(amqp, move)
                quiet_spells += 1 if move.left and not stop.is_set() else _QUIET_SPELLS_MAX
                continue
            quiet_spells = 0
            stored += await store(batch)
            if stop.is_set():
                wanted = min(wanted, acked + prefetch)
            if (count := min(len(stored), wanted - prefetch - acked)) > 0:
                _ack(amqp, [stored.popleft() for _ in range(count)])
                acked += count
        amqp.send("basic.cancel", tag=tag)
        while (rest := await _next_batch(amqp))[-1].message:
            stored += await store(rest)
        stored += await store(rest[:-1])
    finally:
        _ack(amqp, stored)


def _ack(amqp: Amqp, tags: Sequence[int]) -> None:
    """These are the oldest that the channel holds."""
    if tags:
        amqp.send("basic.ack", tag=tags[-1], multiple=True)


async def _next_batch(amqp: Amqp) -> list[Received]:
    """Waits only for its first message. After a cancel, the last batch ends with the answer."""
    batch, size = list[Received](), 0
    while not batch or (amqp.has_received and len(batch) < _BATCH_MESSAGES and size < _BATCH_BYTES):
        batch.append(received := await amqp.receive())
        if received.method.name == "basic.cancel":
            raise RemoteError("the queue was deleted there, or its node has failed")
        if received.message is None:
            break
        size += len(received.message[2])
    return batch


async def _store(
    amqp: Amqp, client: Client, move: Move, room: _Room, batch: Sequence[Received]
) -> list[int]:
    """Returns their tags, to be acked. Unless all are stored, it acks those that are and raises."""
    route, tags = encode_route("", move.name), [each.method.fields["tag"] for each in batch]
    given = [each.message for each in batch if each.message]
    fitting = takewhile(lambda message: room.take(len(message[2])), given)
    messages = [_addressed(message, route, move) for message in fitting]
    failed, failure = set[int](), None
    try:
        await client._publish_encoded(messages)
    except PublishError as error:
        failed, failure = set(error.positions), error
    move.advance(len(messages) - len(failed))
    if failure is None and len(messages) == len(batch):
        return tags
    for position, tag in enumerate(tags[: len(messages)]):
        if position not in failed:
            amqp.send("basic.ack", tag=tag)
    if failure:
        raise failure
    move.misfit_bytes = max(move.misfit_bytes, len(given[len(messages)][2]))
    if move.misfit_bytes > room.message_bytes_max:
        raise ValueError("its next message is too large for the queue here")
    raise QueueFull(_FULL)


def _addressed(message: Message, to_queue: bytes, move: Move) -> Message:
    """For its queue alone, with the route that it is to keep."""
    route, properties, body = message
    fields = split_properties(properties)
    move.with_own_ttl += "expiration" in fields
    table = fields.get("headers", b"")
    if b"x-" in table:
        headers = split_table(table)
        for name in _COUNTS:
            headers.pop(name, None)
        has_been_here = decode_route(route)[0].startswith(MOVED_PREFIX)
        if has_been_here and (field := headers.pop(ORIGINAL_EXCHANGE.encode(), None)):
            route = encode_route(str(decode_value(field)), decode_route(route)[1])
        table = join_table(headers)
    fields["headers"] = table + encode_table({MOVED_ROUTE: route})
    return to_queue, join_properties(fields), body
