"""Peek, redrive and discard, at the queue's leader. Each call is safe to repeat with the next."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

import msgpack

from broker.protocol.errors import Unavailable
from broker.protocol.message import Message
from broker.queues.envelopes import without_bcc
from broker.queues.filters import Filter
from broker.queues.jobs.host import JobHost, claimed_backlog, require_incarnation
from broker.queues.jobs.scanning import scan
from broker.queues.replicated.outbox import REDRIVE
from broker.ranges import Ranges

# One call stops at this many, or at the message that takes it past this much.
MESSAGES_MAX = 2000
PEEK_BYTES_MAX = 1 << 20
ARRIVAL_POLL_S = 0.005
ARRIVAL_WAIT_S = 1.0


class Peeked(NamedTuple):
    message: Message
    redelivered: bool
    state: str
    position: int
    arrived_ms: int
    due_ms: int | None  # While it is delayed.


class Found(NamedTuple):
    incarnation: int
    redrivable: Sequence[int]
    skipped: Mapping[str, int]  # By the reason.
    # The numbers that are still to be looked at, and how many waiting messages have them.
    start: int
    stop: int
    remaining: int


async def peek(
    host: JobHost, start: int, count: int, wanted: Sequence[Any]
) -> tuple[list[Peeked], int | None]:
    """Those of the next `count` that match, and the position after them, or None at the end."""
    backlog, matches, table = claimed_backlog(host), Filter(*wanted).matches, host.state.table
    groups, position = [], start
    for state, numbers in backlog.waiting.in_order():
        if position < len(numbers):
            groups.append((state, part := numbers.after(position).head(count)))
            if not (count := count - len(part)):
                break
        position = max(0, position - len(numbers))
    peeked = list[Peeked]()
    room = PEEK_BYTES_MAX
    for state, part in groups:
        while part and (found := await host.read(part)):
            for number, message in found.items():
                start += 1
                if number in host.state.queued and matches(message):
                    (shown,) = without_bcc([message])
                    flagged = number in backlog.dispatcher.redelivered
                    due_ms = table.due_ms(number) if state == "delayed" else None
                    peeked.append(
                        Peeked(shown, flagged, state, start - 1, table.arrival_ms(number), due_ms)
                    )
                if (room := room - sum(map(len, message))) <= 0:
                    return peeked, start
            part.remove(0, max(found) + 1)
    return peeked, start if groups else None


async def find_dead(
    host: JobHost, start: int, stop: int | None, count: int, wanted: Sequence[Any]
) -> Found:
    """Up to `count` waiting messages, numbered from `start`, that have a queue to go back to.
    What arrives after the first call is left alone, or one that died again would come round."""
    waiting = claimed_backlog(host).waiting
    if stop is None:
        stop = host.state.queued.last + 1 if host.state.queued else 0
    found = await host.read(waiting.between(start, stop, MESSAGES_MAX)[0])
    redrivable = Ranges()
    skipped = Counter[str]()
    routes, matches = host.routes, Filter(*wanted).matches
    for number, message in found.items():
        if len(redrivable) == count:
            break
        start = number + 1
        if not matches(message):
            continue
        if routes.origin_of(message):
            redrivable.add(number, number + 1)
        else:
            skipped[routes.why_no_origin(message)] += 1
    _, remaining = waiting.between(start, stop, 0)
    return Found(host.incarnation, redrivable.bounds, dict(skipped), start, stop, remaining)


async def redrive(host: JobHost, incarnation: int, bounds: Sequence[int]) -> int:
    """Returns how many of these have left. From the commit on they arrive whoever leads."""
    require_incarnation(host, incarnation)
    backlog = claimed_backlog(host)
    numbers = Ranges(bounds)
    host.run(partial(backlog.remove, backlog.waiting.among(numbers), REDRIVE))
    await host.barrier()
    deadline = host.now() + ARRIVAL_WAIT_S
    while stuck := numbers & host.state.outbox.messages:
        if host.now() > deadline:
            raise Unavailable(
                f"{len(stuck)} messages are waiting for a queue that is full or down, "
                "and will go back by themselves"
            )
        await asyncio.sleep(ARRIVAL_POLL_S)
    return len(numbers - host.state.queued)


async def find_matching(
    host: JobHost, start: int, stop: int | None, wanted: Sequence[Any]
) -> tuple[int, Sequence[int], int, int]:
    """The incarnation, the bounds of the next matches in any state, and the span that is left."""
    found, start, stop = await scan(host, host.state.queued, start, stop)
    matches = Filter(*wanted).matches
    numbers = Ranges.of(number for number in sorted(found) if matches(found[number]))
    return host.incarnation, numbers.bounds, start, stop


async def discard(host: JobHost, incarnation: int, bounds: Sequence[int]) -> int:
    """It takes those that consumers hold too, as a message that crashes them nearly always is.

    Returns how many it took, under this leader or an earlier one.
    """
    require_incarnation(host, incarnation)
    # A repeat names the same messages, and a later discard cannot find them.
    token = int.from_bytes(blake2b(msgpack.packb(bounds), digest_size=8).digest())
    host.run(partial(claimed_backlog(host).discard, token, Ranges(bounds)))
    await host.barrier()
    return host.state.purges.get(token, 0)
