"""Peek and redrive, at the queue's leader. Each call is safe to repeat with the next leader."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from broker.protocol.errors import Unavailable
from broker.protocol.message import Message
from broker.queues.envelopes import without_bcc
from broker.queues.jobs.host import JobHost, claimed_backlog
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


class Found(NamedTuple):
    redrivable: Sequence[int]
    skipped: int
    # The numbers that are still to be looked at, and how many waiting messages have them.
    start: int
    stop: int
    remaining: int


async def peek(host: JobHost, position: int, count: int) -> list[Peeked]:
    backlog = claimed_backlog(host)
    groups = []
    for state, numbers in backlog.waiting.in_order():
        if position < len(numbers):
            groups.append((state, wanted := numbers.after(position).head(count)))
            if not (count := count - len(wanted)):
                break
        position = max(0, position - len(numbers))
    peeked = list[Peeked]()
    room = PEEK_BYTES_MAX
    for state, wanted in groups:
        while wanted and (found := await host.read(wanted)):
            for number, message in found.items():
                (shown,) = without_bcc([message])
                peeked.append(Peeked(shown, number in backlog.dispatcher.redelivered, state))
                if (room := room - sum(map(len, message))) <= 0:
                    return peeked
            wanted.remove(0, max(found) + 1)
    return peeked


async def find_dead(host: JobHost, start: int, stop: int | None, count: int) -> Found:
    """Up to `count` waiting messages, numbered from `start`, that have a queue to go back to.
    What arrives after the first call is left alone, or one that died again would come round."""
    waiting = claimed_backlog(host).waiting
    if stop is None:
        stop = host.state.queued.last + 1 if host.state.queued else 0
    found = await host.read(waiting.between(start, stop, MESSAGES_MAX)[0])
    redrivable = Ranges()
    skipped = 0
    routes = host.routes
    for number, message in found.items():
        if len(redrivable) == count:
            break
        start = number + 1
        if routes.origin_of(message):
            redrivable.add(number, number + 1)
        else:
            skipped += 1
    return Found(redrivable.bounds, skipped, start, stop, waiting.between(start, stop, 0)[1])


async def redrive(host: JobHost, bounds: Sequence[int]) -> int:
    """Returns how many of these have left. From the commit on they arrive whoever leads."""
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
