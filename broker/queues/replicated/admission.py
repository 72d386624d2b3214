"""Which messages of a batch a queue takes: not repeats, and none that it has no room for."""

from collections.abc import Sequence
from typing import NamedTuple

from broker.queues.replicated.dedup import DIGEST_BYTES, NO_ID, RecentIds
from broker.ranges import Ranges

_UNLIMITED = 1 << 64


class Limit(NamedTuple):
    """How full the queue may get, counting what consumers held when the leader logged this."""

    messages: int | None
    body_bytes: int | None
    dead_letters: bool
    # Whether all after one that does not fit are refused too. Format 1 lacks it.
    keeps_order: bool = False

    def room(self, messages: int, body_bytes: int) -> tuple[int, int]:
        """What is left in a queue that holds this much."""
        return (
            _UNLIMITED if self.messages is None else self.messages - messages,
            _UNLIMITED if self.body_bytes is None else self.body_bytes - body_bytes,
        )


NO_LIMIT = Limit(None, None, dead_letters=False)


def screen(
    sizes: Sequence[int],
    answered: Ranges,
    ids: bytes,
    recent: RecentIds,
    room: tuple[int, int],
    keeps_order: bool,
) -> tuple[Ranges, Ranges]:
    """The positions of the repeats, and of those that do not fit, whose ids stay unused.
    Those at the `answered` positions were judged when they first came."""
    repeats = Ranges()
    excess = Ranges()
    messages_left, bytes_left = room
    for at, size in enumerate(sizes):
        if answered and at in answered:
            continue
        fits = messages_left > 0 and size <= bytes_left
        digest = ids[at * DIGEST_BYTES : (at + 1) * DIGEST_BYTES]
        if digest and digest != NO_ID and recent.is_repeat(digest, fits):
            repeats.add(at, at + 1)
        elif fits:
            messages_left -= 1
            bytes_left -= size
        else:
            excess.add(at, at + 1)
            if keeps_order:
                messages_left = 0
    return repeats, excess
