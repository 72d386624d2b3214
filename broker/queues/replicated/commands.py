"""The facts that a queue's log holds: (kind, *fields). These numbers are part of the disk format.

Sets of messages are `Ranges.bounds`. Times are the leader's, in milliseconds since 1970.
"""

from typing import Final

# Only in format 1: an ENQUEUE with one origin and its numbers in place of the parts, and no acks.
ENQUEUE_ONE: Final = 0
SETTLE: Final = 1  # messages: acked or dropped
RETURN: Final = 2  # messages: each has used a delivery attempt
SEEN: Final = 3  # messages: may be delivered from now on
DEAD_LETTER: Final = 4  # messages, reason, time: moved to the outbox
MOVED: Final = 5  # Only in format 1: messages that left the outbox, messages that go to its back
LOSE: Final = 6  # messages whose bodies no remaining replica holds
# nodes with consumers, the active consumer, whether there has been one, nodes that are away
CONSUMERS: Final = 7
FORGET: Final = 8  # producers
POSTPONE: Final = 9  # messages, the time before which they are not to be delivered
FORGET_IDS: Final = 10  # time: empty the deduplication window, if nothing came since then
PERSIST: Final = 11  # The transient messages are persistent from now on.
DELIVERED: Final = 12  # letter numbers: left the outbox
PURGE: Final = 13  # token, messages, letter numbers: removed, and counted under the token
TOMBSTONE: Final = 14  # If the outbox is empty, the queue has ended, and takes nothing more.
# messages acked, time, parts, body sizes, marks, limit, whether already seen, columns.
# See producers.py, marks.py, admission.py and columns.py.
ENQUEUE: Final = 15
