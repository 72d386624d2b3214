"""Which message each delivery tag stands for, kept as runs so that a batch costs one record."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Generic, TypeVar

from broker.listeners.amqp.errors import AmqpError, Reply
from broker.listeners.amqp.frames import TagSpan
from broker.ranges import Ranges

Owner = TypeVar("Owner")


@dataclass(slots=True)
class _Run(Generic[Owner]):
    owner: Owner
    stop: int
    offset: int  # A tag plus this is the message's number in its queue.
    unsettled: int


class DeliveryTags(Generic[Owner]):
    """A tag is issued, then taken when the client names it, then redeemed for its message.

    The last two are apart because a transaction can hand a taken tag back.
    """

    def __init__(self) -> None:
        self._next = 1
        self._outstanding = Ranges()
        self._starts: list[int] = []
        self._runs: list[_Run[Owner]] = []

    def skip(self, count: int) -> int:
        """Use up tags that will never be settled. Returns the first."""
        self._next += count
        return self._next - count

    def issue(self, owner: Owner, first_number: int, count: int) -> int:
        """Give tags to consecutive messages. Returns the first."""
        start = self.skip(count)
        offset = first_number - start
        self._outstanding.add(start, self._next)
        last = self._runs[-1] if self._runs else None
        if last and last.owner is owner and last.stop == start and last.offset == offset:
            last.stop = self._next
            last.unsettled += count
        else:
            self._starts.append(start)
            self._runs.append(_Run(owner, self._next, offset, count))
        return start

    def take(self, spans: list[TagSpan], taken: Ranges) -> None:
        """Move tags to `taken`. Raises at an unknown one, having moved those before it."""
        outstanding = self._outstanding
        for start, stop, multiple in spans:
            if multiple and not start:
                start, stop = 0, self._next
            elif len(known := outstanding.between(start, stop)) != stop - start:
                unknown = (Ranges.span(start, stop) - known).first
                if unknown > start:
                    self.take([(start, unknown, multiple)], taken)
                raise AmqpError(Reply.PRECONDITION_FAILED, f"unknown delivery tag {unknown}")
            if multiple:
                taken |= outstanding.between(0, stop)
                outstanding.remove(0, stop)
            else:
                taken.add(start, stop)
                outstanding.remove(start, stop)

    def hand_back(self, tags: Ranges) -> None:
        self._outstanding |= tags

    def redeem(self, tags: Ranges) -> dict[Owner, Ranges]:
        """Forget taken tags, and return the message numbers that they stood for."""
        numbers: dict[Owner, Ranges] = {}
        for start, stop in tags.runs():
            at = bisect_right(self._starts, start) - 1
            while start < stop:
                run = self._runs[at]
                end = min(stop, run.stop)
                if run.owner not in numbers:
                    numbers[run.owner] = Ranges()
                numbers[run.owner].add(start + run.offset, end + run.offset)
                run.unsettled -= end - start
                if run.unsettled:
                    at += 1
                else:
                    del self._starts[at], self._runs[at]
                start = end
        return numbers
