"""Lists, reads and removes waiting messages by number, so that they can be copied elsewhere.

No message is delivered, so one whose copy is interrupted has used no attempt. Each call is safe to
repeat with the next leader. A list comes with the incarnation that its numbers belong to.
"""

from collections.abc import Sequence
from functools import partial

from broker.protocol.message import Message
from broker.queues.envelopes import without_bcc
from broker.queues.jobs.host import JobHost, claimed_backlog, require_incarnation
from broker.queues.jobs.scanning import scan
from broker.ranges import Ranges

NUMBERS_MAX = 2000
_DELAYED_MAX = 20_000
_READ_BYTES_MAX = 2 << 20


async def next_waiting(host: JobHost) -> tuple[int, list[int]]:
    """The first of those that are not delayed, in the order in which they would be delivered."""
    numbers = list[int]()
    for state, group in claimed_backlog(host).waiting.in_order():
        if state != "delayed":
            numbers += group.head(NUMBERS_MAX - len(numbers))
    return host.incarnation, numbers


async def list_delayed(host: JobHost, after: int) -> tuple[int, list[tuple[int, int]]]:
    """The next of those with a higher number, each with the milliseconds that it has to wait."""
    pending, now_ms = claimed_backlog(host).waiting.delays.pending, host.wall_ms()
    rows = list[tuple[int, int]]()
    if pending:
        wanted = pending.between(after + 1, max(after, pending.last) + 1).head(_DELAYED_MAX)
        rows = [(number, host.state.table.due_ms(number) - now_ms) for number in wanted]
    return host.incarnation, rows


async def read(host: JobHost, incarnation: int, numbers: Sequence[int]) -> list[Message | None]:
    """For as many of them as fit one reply, the message, or None if it no longer waits."""
    require_incarnation(host, incarnation)
    waiting = claimed_backlog(host).waiting.among(Ranges.of(sorted(numbers)))
    chosen, room = list[int](), _READ_BYTES_MAX
    for number in numbers:
        chosen.append(number)
        if (
            number in waiting
            and (room := room - host.state.table.weigh(Ranges.span(number, number + 1))) < 0
        ):
            break
    wanted, found = Ranges.of(sorted(chosen)) & waiting, dict[int, Message]()
    start, stop = 0, max(chosen, default=0) + 1
    while start < stop:
        part, start, stop = await scan(host, wanted, start, stop)
        found |= part
    for number in Ranges.of(sorted(found)) & host.state.blind:
        (found[number],) = without_bcc([found[number]])
    return list(map(found.get, chosen))


async def remove(host: JobHost, incarnation: int, numbers: Sequence[int]) -> None:
    """Drops those of them that still wait, without dead-lettering them."""
    require_incarnation(host, incarnation)
    backlog = claimed_backlog(host)
    host.run(partial(backlog.remove, backlog.waiting.among(Ranges.of(sorted(numbers)))))
    await host.barrier()
