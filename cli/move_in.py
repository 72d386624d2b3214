"""Moves a queue's messages here from another broker, which hears an ack only after our confirm."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from broker.client import Client, PublishError
from broker.protocol.message import MOVED_ROUTE, Message, decode_route, encode_route
from broker.protocol.properties import join_properties, split_properties
from broker.protocol.tables import decode_value, encode_table, join_table, split_table

from .amqp import Amqp, Received, RemoteError
from .moving import ORIGINAL_EXCHANGE, Move

_PREFETCH = 2000
_BATCH_MESSAGES = _PREFETCH // 2
_BATCH_BYTES = 4 << 20
_GETS_AT_ONCE = 50
_QUIET_S = 0.2
_QUIET_SPELLS_MAX = 25
# These count deliveries that were made there, which start again from none here.
_COUNTS = (b"x-delivery-count", b"x-acquired-count")


async def move_in(amqp: Amqp, client: Client, move: Move, stop: asyncio.Event) -> None:
    """One pass, over as many messages as are ready when it begins."""
    await _count(amqp, move)
    if not move.left:
        return
    await client.call("queue.check_intake", name=move.name)
    # The last consumer to leave an auto-delete queue would take its other messages with it.
    if (await client.queue(move.name).show())["auto_delete"]:
        wanted = move.moved + move.left
        while move.moved < wanted and not stop.is_set() and (batch := await _get(amqp, move)):
            _ack(amqp, await _store(amqp, client, move, batch))
    else:
        await _consume(amqp, client, move, stop)
    await _count(amqp, move)


async def _count(amqp: Amqp, move: Move) -> None:
    counts = await amqp.call("queue.declare", queue=move.name, passive=True)
    move.left, move.consumers = counts["messages"], counts["consumers"]


async def _get(amqp: Amqp, move: Move) -> list[Received]:
    batch, size = list[Received](), 0
    while len(batch) < _GETS_AT_ONCE and size < _BATCH_BYTES:
        amqp.send("basic.get", queue=move.name)
        if (received := await amqp.receive()).message is None:
            break
        batch.append(received)
        size += len(received.message[2])
    return batch


async def _consume(amqp: Amqp, client: Client, move: Move, stop: asyncio.Event) -> None:
    """A quorum queue takes back whatever is on its way to a consumer that cancels, out of order
    and at the cost of an attempt. So the last acks wait until after the cancel: the prefetch
    window is then full, and nothing is on its way."""
    prefetch = min(_PREFETCH, move.left)
    wanted = move.left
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
            stored += await _store(amqp, client, move, batch)
            if stop.is_set():
                wanted = min(wanted, acked + prefetch)
            if (count := min(len(stored), wanted - prefetch - acked)) > 0:
                _ack(amqp, [stored.popleft() for _ in range(count)])
                acked += count
        amqp.send("basic.cancel", tag=tag)
        while (rest := await _next_batch(amqp))[-1].message:
            stored += await _store(amqp, client, move, rest)
        stored += await _store(amqp, client, move, rest[:-1])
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


async def _store(amqp: Amqp, client: Client, move: Move, batch: Sequence[Received]) -> list[int]:
    """Returns their tags, to be acked. If some are refused, it acks the others and raises."""
    route = encode_route("", move.name)
    messages = [_addressed(each.message, route, move) for each in batch if each.message]
    tags = [each.method.fields["tag"] for each in batch]
    try:
        await client._publish_encoded(messages)
    except PublishError as error:
        failed = set(error.positions)
        for position, tag in enumerate(tags):
            if position not in failed:
                amqp.send("basic.ack", tag=tag)
        move.advance(len(tags) - len(failed))
        raise
    move.advance(len(tags))
    return tags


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
        if field := headers.pop(ORIGINAL_EXCHANGE.encode(), None):  # It has been here before.
            route = encode_route(str(decode_value(field)), decode_route(route)[1])
        table = join_table(headers)
    fields["headers"] = table + encode_table({MOVED_ROUTE: route})
    return to_queue, join_properties(fields), body
