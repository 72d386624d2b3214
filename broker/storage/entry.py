"""What a replica stores."""

from typing import NamedTuple

COMMAND = 0
CONFIG = 1
GAP = 2  # Stands in for an entry that a salvage could not read.

# A message number is its term and then a count, so no two leaders ever use the same one.
NUMBER_BITS = 40
NO_NUMBER = 1 << 63  # Above every message's, in a group's first eight million terms.


class Entry(NamedTuple):
    """One step of a replicated log.

    The payload holds `size` messages numbered from `first`, or is empty, with both 0. Numbers
    rise with the index and are never reused, so a number names one body wherever it is found.
    """

    index: int  # type: ignore[assignment]  # Hides tuple.index, which nobody needs here.
    term: int
    kind: int
    first: int
    size: int
    command: bytes
    payload: bytes


class Bodies(NamedTuple):
    """`size` packed messages numbered from `first`, apart from the entry that brought them."""

    first: int
    size: int
    payload: bytes


class Checkpoint(NamedTuple):
    """The group's configuration and its state machine, once the entry at `index` is applied."""

    index: int  # type: ignore[assignment]
    term: int
    config: bytes
    state: bytes
