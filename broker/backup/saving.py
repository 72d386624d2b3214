"""Makes a backup of a running cluster, by reading each queue in turn. It delivers nothing."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from broker.backup.file import Begin, Encoder, End, Messages
from broker.protocol.errors import NotFound

Perform = Callable[..., Awaitable[Any]]  # Takes an operation's name, and its arguments.

_CATCH_UPS_MAX = 10


@dataclass
class Saved:
    """What a backup holds so far."""

    queues: int = 0  # With messages.
    messages: int = 0


async def save(perform: Perform, saved: Saved) -> AsyncIterator[bytes]:
    """Yields the file. It raises if any durable queue cannot be read."""
    encoder = Encoder()
    definitions = await perform("definitions.export")
    known = {(row["vhost"], row["name"]) for row in definitions["queues"]}
    began = Begin(
        secrets.token_bytes(16), int(time.time() * 1000), json.dumps(definitions).encode()
    )
    yield encoder.encode(began)
    read_up_to: dict[int, int] = {}
    with_messages = set[int]()
    # A message may die, or be redriven, out of a queue that is yet to be read and into one that
    # has been. So each further round takes the dead letters that have arrived, until none has.
    for number in range(1 + _CATCH_UPS_MAX):
        before = saved.messages
        for queue_id, vhost, name in await perform("backup.list"):
            if (vhost, name) not in known:
                continue
            async for count, chunk in _chunks(
                perform, queue_id, read_up_to, letters_only=number > 0
            ):
                with_messages.add(queue_id)
                saved.queues = len(with_messages)
                saved.messages += count
                yield encoder.encode(Messages(vhost, name, count, chunk))
        if number and saved.messages == before:
            break
    yield encoder.encode(End())


async def _chunks(
    perform: Perform, queue_id: int, read_up_to: dict[int, int], letters_only: bool
) -> AsyncIterator[tuple[int, bytes]]:
    start, stop = read_up_to.get(queue_id, 0), None
    while stop is None or start < stop:
        try:
            start, stop, chunks = await perform(
                "backup.read", id=queue_id, start=start, stop=stop, letters_only=letters_only
            )
        except NotFound:  # It has been deleted, and its messages with it.
            return
        read_up_to[queue_id] = start
        for count, chunk in chunks:
            yield count, chunk
