"""Turns any bytes into edits of a valid input, so that a seed and a fuzzer can steer alike."""

import struct
from functools import reduce

DEEP = reduce(lambda inner, _: [inner], range(1000), [])
NESTED_TO_THE_LIMIT = reduce(lambda inner, _: {"k": inner}, range(30), {})
AWKWARD = {
    int: [
        0,
        1,
        2,
        3,
        -1,
        255,
        256,
        65535,
        2**31,
        2**32 - 1,
        2**53,
        2**62 - 1,
        2**63 - 1,
        2**64 - 1,
    ],
    bool: [False, True],
    str: [
        *("", "q", "dead", "x", "h", "a", "/", "#", "(", "0", "-1", "9" * 30, "²", "\0", "\r\n"),
        *("é" * 127, "n" * 255, "n" * 256, "\udcff", "amq.rabbitmq.reply-to", "amq.topic"),
        *("amq.rabbitmq.reply-to.x", "quorum", "mirrored", "headers", "all", "nodes", "CC"),
    ],
    bytes: [b"", b"\0\0", b"\xff", b"\x01\xff\x01\xff", b"\x20\0\0\0\0\x03\x01k?", bytes(5000)],
    float: [0.5, float("nan"), float("inf")],
    list: [[], [[]], [None], [0, 2**32], [2**64 - 2, 2**64 - 1], ["q", b"\xff", 7], [{}], DEEP],
    dict: [{}, {"": None}, {b"k": 1}, {"\udcff": "\udcff"}, {"k": DEEP}, NESTED_TO_THE_LIMIT],
    type(None): [None],
}
# What an encoder raises when the wire has no way to say a value.
_UNSAYABLE = (
    *(ValueError, TypeError, LookupError, AttributeError),
    *(OverflowError, RecursionError, struct.error),
)


class Edits:
    """Each choice uses up some of the bytes. Once they are gone, nothing more is changed."""

    def __init__(self, data, extra_values=()):
        self._data = iter(data)
        self._values = [value for values in AWKWARD.values() for value in values]
        self._values += extra_values

    def take(self, count):
        return bytes(next(self._data, 0) for _ in range(count))

    def below(self, limit):
        return int.from_bytes(self.take(1 if limit <= 256 else 3)) % limit

    def pick(self, choices):
        return choices[self.below(len(choices))]

    def one_in(self, count):
        return self.below(count) == count - 1

    def of_bytes(self, data):
        """One change: a bit, a stretch overwritten, added, removed or moved, or a cut."""
        at, size = self.below(len(data) + 1), self.pick([1, 1, 2, 4, 8, 64, 512])
        head, tail = data[:at], data[at:]
        match self.below(8):
            case 1 if tail:
                return head + bytes([tail[0] ^ 1 << self.below(8)]) + tail[1:]
            case 2:
                return head + self.take(min(size, 8)) + tail[min(size, 8) :]
            case 3:
                return head + self.pick([b"\0", b"\xff"]) * size + tail[size:]
            case 4:
                return head + self.take(min(size, 8)) + tail
            case 5:
                return head + tail[size:]
            case 6:
                return head + data[self.below(len(data) + 1) :][:size] + tail[size:]
            case 7:
                return head
        return data

    def of_list(self, items):
        """One item left out, repeated elsewhere, or swapped with another."""
        items = list(items)
        if items:
            one, other = self.below(len(items)), self.below(len(items))
            match self.below(4):
                case 1:
                    del items[one]
                case 2:
                    items.insert(other, items[one])
                case 3:
                    items[one], items[other] = items[other], items[one]
        return items

    def of_value(self, value):
        """A copy with one part, at any depth, replaced: most often by another of its type."""
        if isinstance(value, list | dict) and value and value is not DEEP and not self.one_in(8):
            copy = value.copy()
            key = self.pick(list(value) if isinstance(value, dict) else range(len(value)))
            if self.one_in(12):
                del copy[key]
            else:
                copy[key] = self.of_value(value[key])
            return copy
        if self.one_in(3):
            return self.pick(self._values)
        if isinstance(value, bytes) and self.one_in(2):
            return self.of_bytes(value)
        return self.pick(AWKWARD.get(type(value), self._values))

    def of_encoded(self, value, encode):
        """The bytes of a changed value, or of the value itself if the change cannot be encoded."""
        changed = self.of_value(value)
        try:
            return encode(changed)
        except _UNSAYABLE:
            return encode(value)

    def of_conversation(self, steps, encode):
        """The bytes of each step, after a few changes to their order, values and encoding."""
        steps = list(steps)
        for _ in range(self.below(8)):
            at = self.below(len(steps))
            changed = self.of_value(steps[at])
            try:
                encode(changed)
            except _UNSAYABLE:
                continue
            steps[at] = changed
        pieces = [encode(step) for step in steps]
        for _ in range(self.below(3)):
            pieces = self.of_list(pieces)
        if self.one_in(3):
            at = self.below(len(pieces))
            pieces[at] = self.of_bytes(pieces[at])
        return pieces
