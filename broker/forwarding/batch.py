"""The messages that go to one queue together, and how its answer gets back to their publishers."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

from broker.protocol.message import Message, pack_messages
from broker.protocol.sharing import share
from broker.queues.marks import Mark
from broker.queues.wire import BATCH_BYTES_MAX, BATCH_MESSAGES_ENOUGH
from broker.ranges import Ranges

_body = itemgetter(2)


Packed = tuple[Sequence[int], bytes]  # The sizes of the bodies, and the payload.


def pack(messages: Sequence[Message]) -> Packed:
    return list(map(len, map(_body, messages))), share(pack_messages(messages))


class Verdict(NamedTuple):
    """For a batch that was not simply confirmed. Numbers not named here are."""

    refused: Ranges
    unknown: Ranges
    reason: str
    queue_is_gone: bool = False


class Run:
    """A publisher's messages [start, stop), which all go to the same queues."""

    __slots__ = ("awaited", "done", "homes", "size_bytes", "start", "stop", "trouble")

    def __init__(
        self,
        start: int,
        stop: int,
        size_bytes: int,
        queues: int,
        mandatory: bool,
        done: "Callable[[list[Run]], None]",
    ) -> None:
        self.start = start
        self.stop = stop
        self.size_bytes = size_bytes
        self.awaited = queues
        self.done = done
        # Counts down for each queue that turns out to be deleted, and at zero it is refused as
        # unroutable. Only a mandatory publish may be, so any other starts one higher.
        self.homes = queues if mandatory else queues + 1
        self.trouble: Verdict | None = None  # In the publisher's numbers.

    def note(self, verdict: Verdict, first: int) -> None:
        """`first` is its first number in the batch that the verdict is for."""
        if verdict.queue_is_gone:  # As if it had been deleted just before the publish.
            self.homes -= 1
            refused = Ranges.span(self.start, 0 if self.homes else self.stop)
            unknown = Ranges()
        else:
            offset = self.start - first
            refused = verdict.refused.between(first, self.stop - offset).shifted(offset)
            unknown = verdict.unknown.between(first, self.stop - offset).shifted(offset)
        if refused or unknown:
            if before := self.trouble:
                refused = refused | before.refused
                unknown = unknown | before.unknown
            self.trouble = Verdict(refused, unknown, verdict.reason)


class Batch:
    """It takes more messages until it is sealed, which gives it a payload in their place."""

    __slots__ = (
        "bounds",
        "is_held",
        "marks",
        "messages",
        "on_finished",
        "payload",
        "queued_at",
        "queued_wall_ms",
        "released_at",
        "runs",
        "size_bytes",
        "sizes",
        "was_sent",
    )

    def __init__(self, now: float) -> None:
        self.runs: list[tuple[Run, int]] = []  # Each with its first number in the chain.
        self.bounds: list[int] = []
        self.messages: list[Message] = []
        self.marks: list[tuple[int, Mark]] = []
        self.sizes: Sequence[int] = ()
        self.payload = b""
        self.size_bytes = 0
        self.queued_at = self.released_at = now
        self.queued_wall_ms = 0
        self.was_sent = self.is_held = False  # See pacing.py for the second.
        self.on_finished: Callable[[], None] | None = None

    def add(self, run: Run, first: int, messages: Sequence[Message], mark: Mark) -> bool:
        """Returns whether it is full."""
        bounds = self.bounds
        marks = self.marks
        count = len(messages)
        if bounds and bounds[-1] == first:
            bounds[-1] += count
        else:
            bounds += (first, first + count)
        if marks and marks[-1][1] == mark:
            marks[-1] = marks[-1][0] + count, mark
        else:
            marks.append((count, mark))
        self.runs.append((run, first))
        self.messages += messages
        self.size_bytes += run.size_bytes
        return self.size_bytes >= BATCH_BYTES_MAX or len(self.messages) >= BATCH_MESSAGES_ENOUGH

    def seal(self, packed: Packed | None = None) -> None:
        self.sizes, self.payload = packed or pack(self.messages)
        self.messages = []

    def finish(self, verdict: Verdict | None = None) -> None:
        """Each publisher hears once of all its runs that no other queue has yet to answer."""
        if self.on_finished:
            self.on_finished()
        ended: dict[Callable[[list[Run]], None], list[Run]] = {}
        for run, first in self.runs:
            if verdict:
                run.note(verdict, first)
            run.awaited -= 1
            if not run.awaited:
                ended.setdefault(run.done, []).append(run)
        for done, runs in ended.items():
            done(runs)
