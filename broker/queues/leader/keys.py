"""Order by key: only the oldest message of a key may go out, until its removal is committed."""

from array import array

from broker.queues.replicated.state import QueueState
from broker.queues.replicated.table import split_by_page
from broker.ranges import Ranges

STEPS_PER_SLICE = 8192
_NUMBER_BYTES = 8


class Keys:
    """Each key has a line: its messages' numbers, oldest first. A message costs nothing while it
    waits there, so a stuck key slows no other. One that leaves from the middle is skipped later."""

    def __init__(self, state: QueueState) -> None:
        self._state = state
        self._lines: dict[int, bytearray] = {}
        self._unsorted = Ranges()  # In no line yet.
        self._shortened = array("Q")  # Keys that have lost a message.
        self.behind = Ranges()  # Waiting, and not known to be first.

    @property
    def is_busy(self) -> bool:
        return bool(self._unsorted.bounds or self._shortened)

    def hold(self, numbers: Ranges) -> Ranges:
        """Keep those of these newcomers that have a key, and return them."""
        keyed = numbers & self._state.keyed
        self._unsorted |= keyed
        self.behind |= keyed
        return keyed

    def of(self, numbers: Ranges) -> "array[int]":
        """The keys of queued messages. Take them before the messages go."""
        keys = array("Q")
        for key, start, stop in split_by_page(numbers & self._state.keyed):
            page = self._state.table.pages[key]
            keys += page.keys[start - page.start : stop - page.start]
        return keys

    def seconds(self, keys: "array[int]") -> Ranges:
        """The messages that are second in these lines."""
        lines = filter(None, map(self._lines.get, keys))
        return Ranges.of(sorted(_at(line, 1) for line in lines if len(line) > _NUMBER_BYTES))

    def on_gone(self, keys: "array[int]") -> None:
        self._shortened.extend(dict.fromkeys(keys))

    def work(self) -> Ranges:
        """One slice, while `is_busy`. Returns the messages that are no longer behind another."""
        firsts: list[int] = []
        self._move_up(firsts)
        self._sort(firsts)
        freed = Ranges.of(sorted(firsts)) & self.behind
        self.behind -= freed
        return freed

    def _move_up(self, firsts: list[int]) -> None:
        queued = self._state.queued
        shortened = self._shortened
        steps = STEPS_PER_SLICE
        while shortened and steps:
            steps -= 1
            if (line := self._lines.get(shortened[-1])) is None:
                shortened.pop()
            elif not line:
                del self._lines[shortened.pop()]
            elif (first := _at(line, 0)) not in queued:
                del line[:_NUMBER_BYTES]
            elif len(line) > _NUMBER_BYTES and _at(line, 1) not in queued:
                line[: 2 * _NUMBER_BYTES] = line[:_NUMBER_BYTES]  # Or a stuck key's would grow.
            else:
                firsts.append(first)
                shortened.pop()

    def _sort(self, firsts: list[int]) -> None:
        numbers = self._unsorted.head(STEPS_PER_SLICE)
        lines = self._lines
        self._unsorted -= numbers
        numbers &= self._state.keyed
        for number, key in zip(numbers, self.of(numbers), strict=True):
            if key in lines:
                lines[key] += number.to_bytes(_NUMBER_BYTES)
            else:
                lines[key] = bytearray(number.to_bytes(_NUMBER_BYTES))
                firsts.append(number)


def _at(line: bytearray, place: int) -> int:
    return int.from_bytes(line[place * _NUMBER_BYTES : (place + 1) * _NUMBER_BYTES])
