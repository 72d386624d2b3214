"""A queue's state, worked out from its messages alone, for a salvage that lost the checkpoint.

Times, delivery attempts and the outbox are gone. So each message arrives afresh, which makes none
expire or come due early, and is flagged as one that may have been delivered.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby

import msgpack

from broker.protocol.message import Message, unpack_messages
from broker.protocol.properties import inspect_properties
from broker.protocol.tables import split_table
from broker.queues.marks import DELAY, Mark, as_queue_reads, delay_ms_of, marks_of
from broker.queues.replicated import commands
from broker.queues.replicated.columns import read_columns
from broker.queues.replicated.producers import Origin
from broker.queues.replicated.state import QueueState
from broker.queues.settings import QueueSettings
from broker.ranges import Ranges
from broker.records import flatten
from broker.storage.entry import COMMAND, NO_NUMBER, Bodies, Entry

_PRODUCER = b""  # Neither a client nor a queue has this id.


def restore_state(
    settings: QueueSettings,
    now_ms: int,
    found: Iterable[Bodies],
    lost_count: int,
    unaccounted: Ranges,
) -> bytes:
    """`found` is in ascending order. Blocking."""
    state = QueueState()
    # A repair is dated in whole seconds, and a later one must see that these came before it.
    arrival_ms = now_ms // 1000 * 1000 - 1

    def apply(first: int, command: commands.Command) -> None:
        state.apply(Entry(0, 0, COMMAND, first, 0, msgpack.packb(flatten(command)), b""))

    for first, size, payload in found:
        messages = unpack_messages(payload)
        sizes = [len(body) for _, _, body in messages]
        marks = _marks(messages, settings)
        parts = [(Origin(_PRODUCER, (0, 0), 0, 0), (1, 1 + size), ())]
        columns = read_columns(payload, marks, now_ms, 0)
        apply(first, commands.Enqueue((), arrival_ms, parts, sizes, marks, None, False, columns))
        apply(0, commands.Forget([_PRODUCER]))
    apply(0, commands.Seen(state.queued.bounds))
    # That count covers what is missing before the log's first message, which must not count again.
    state.lost = lost_count
    state.unaccounted = unaccounted
    state.next_number = NO_NUMBER
    # All that was before it is a gap, and no `Lose` that is in the log already may close that.
    state.has_gaps, state.gap_sum = True, -now_ms
    encode, _ = state.freeze()
    return encode()


def _marks(messages: Sequence[Message], settings: QueueSettings) -> list[tuple[int, Mark]]:
    def mark_of(message: Message) -> Mark:
        traits = inspect_properties(message[1])
        headers = split_table(traits.headers)
        delay = {DELAY: headers.pop(DELAY)} if DELAY in headers else {}
        mark = dict(marks_of(traits, headers))
        # Its header does not say whether it has had its delay, and late is safer than early.
        with suppress(ValueError):  # A moved message may have any value there.
            if delay and delay_ms_of(delay):
                mark["delayed"] = 1
        return as_queue_reads(mark, settings)

    return [(len(list(run)), mark) for mark, run in groupby(messages, mark_of)]
