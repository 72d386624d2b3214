"""Which waiting messages a queue drops to get back within its limits."""

from bisect import bisect_left
from collections.abc import Callable

from broker.queues.leader.waiting import Waiting
from broker.queues.replicated.state import QueueState
from broker.queues.replicated.table import MESSAGES_PER_SLICE
from broker.queues.settings import QueueSettings
from broker.ranges import Ranges


def excess_of(
    waiting: Waiting, state: QueueState, settings: QueueSettings, elsewhere: Callable[[], Ranges]
) -> Ranges:
    """One slice of them. `elsewhere` gives the queued messages that are not waiting."""
    count = 0 if settings.length_max is None else len(waiting) - settings.length_max
    if settings.bytes_max is not None and state.queued_bytes > settings.bytes_max:
        excess_bytes = state.queued_bytes - state.table.weigh(elsewhere()) - settings.bytes_max
        count = max(count, _count_weighing(waiting, state, excess_bytes))
    return waiting.head(min(count, MESSAGES_PER_SLICE)) if count > 0 else Ranges()


def _count_weighing(waiting: Waiting, state: QueueState, body_bytes: int) -> int:
    """The fewest messages from the front that have this many bytes, by doubling and halving."""

    def is_enough(count: int) -> bool:
        return state.table.weigh(waiting.head(count)) >= body_bytes

    high = 1
    while not is_enough(high):
        if high >= min(len(waiting), MESSAGES_PER_SLICE):
            return high
        high *= 2
    return bisect_left(range(high), True, high // 2, key=is_enough)
