"""Makes a backup of a running cluster, by reading each queue in turn. It delivers nothing."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from broker.backup.definitions import of_queue
from broker.backup.file import Begin, Encoder, End, LateQueue, Messages
from broker.protocol.errors import NotFound

Perform = Callable[..., Awaitable[Any]]  # Takes an operation's name, and its arguments.

_CATCH_UPS_MAX = 10
_GONE = -1


@dataclass
class Saved:
    """What a backup holds so far."""

    queues: int = 0  # With messages.
    messages: int = 0
    warnings: list[str] = field(default_factory=list)


async def save(perform: Perform, saved: Saved) -> AsyncIterator[bytes]:
    """Yields the file. It raises if any durable queue cannot be read."""
    encoder = Encoder()
    definitions = await perform("definitions.export")
    known = {(row["vhost"], row["name"]) for row in definitions["queues"]}
    vhosts = {row["name"] for row in definitions["vhosts"]}
    began = Begin(
        secrets.token_bytes(16), int(time.time() * 1000), json.dumps(definitions).encode()
    )
    yield encoder.encode(began)
    cursors: dict[int, _Cursor] = {}
    # A message may die, or be redriven, out of a queue that is yet to be read and into one that
    # has been. So each further round takes the dead letters that have arrived. None can have been
    # missed once a round finds that no letter has left any queue since the round before.
    for number in range(1 + _CATCH_UPS_MAX):
        is_still = True
        for queue_id, vhost, name in await perform("backup.list"):
            if vhost not in vhosts:  # All of its messages came after the backup began.
                continue
            if name.startswith("amq."):
                if number == 0:
                    saved.warnings.append(
                        f"left out the server-named queue {name!r} in vhost {vhost!r}"
                    )
                continue
            cursor = cursors.setdefault(queue_id, _Cursor(queue_id))
            letters_left = cursor.letters_left
            letters_only = number > 0 or (vhost, name) not in known
            async for count, chunk in cursor.read(perform, letters_only):
                if (vhost, name) not in known:
                    try:
                        late = of_queue(await perform("definitions.export"), (vhost, name))
                    except NotFound:  # It has been deleted since.
                        continue
                    known.add((vhost, name))
                    yield encoder.encode(LateQueue(json.dumps(late).encode()))
                saved.queues += not cursor.has_messages
                cursor.has_messages = True
                saved.messages += count
                yield encoder.encode(Messages(vhost, name, count, chunk))
            is_still &= cursor.letters_left == letters_left
        if is_still:
            break
    else:
        saved.warnings.append(
            "dead letters never stopped moving, so one that kept changing queues may be missing"
        )
    yield encoder.encode(End())


@dataclass
class _Cursor:
    """How far one queue has been read."""

    queue_id: int
    incarnation: int | None = None  # The one whose numbers `start` counts in.
    start: int = 0
    letters_left: int | None = None
    has_messages: bool = False

    async def read(self, perform: Perform, letters_only: bool) -> AsyncIterator[tuple[int, bytes]]:
        stop = None
        while stop is None or self.start < stop:
            place = {"id": self.queue_id, "incarnation": self.incarnation, "start": self.start}
            try:
                step = await perform("backup.read", **place, stop=stop, letters_only=letters_only)
            except NotFound:  # It has been deleted, but letters may have left it first.
                self.letters_left = _GONE
                return
            self.incarnation, self.start, stop, self.letters_left, chunks = step
            for count, chunk in chunks:
                yield count, chunk
