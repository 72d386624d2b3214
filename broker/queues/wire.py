"""What a client's node and a queue's leader say to each other: (kind, *fields).

Every message is addressed to one term, and is dropped in any other. After a change of leader or
a broken link the client's node starts again with CLAIM, and repeats what was unanswered.
"""

from typing import Final, NamedTuple

# To the leader.
# origin, numbers, the number below which they may have been sent before, body sizes, marks, payload
PUBLISH: Final = 0
FORGET: Final = 1  # producer
CLAIM: Final = 2  # (terms, messages held) of each consumer; replaces all that the node had
ATTACH: Final = 3  # terms
DETACH: Final = 4  # consumer id: deliver no more, and leave it what it holds
CLOSE: Final = 5  # consumer id: release what it holds, and forget it
SETTLE: Final = 6  # serial, consumer id, how (not an ack), messages, None or a requeue's delay
CREDIT: Final = 7  # consumer id, bytes written out, messages done with (auto-ack), prefetch
GET: Final = 8  # consumer id
POSTPONE: Final = 9  # serial, messages, delay: an unanswered requeue, again, ahead of a CLAIM
ACK: Final = 10  # serial, (consumer id, messages) of each consumer

# From the leader.
PUBLISHED: Final = 20  # producer, epoch, the batch's last number, numbers refused, those unknown
RESEND: Final = 21  # producer, epoch
RECALL: Final = 22  # Send CLAIM, even with nothing to claim.
ATTACHED: Final = 23  # consumer id, None or (error code, text), messages no longer its own
DETACHED: Final = 24  # consumer id, whether the queue has its tombstone
SETTLED: Final = 25  # serial
DELIVER: Final = 26  # consumer id, bytes delivered, messages still ready, deliveries


class Terms(NamedTuple):
    """What a consumer asks for. One that is not `subscribed` receives only through GET."""

    id: int
    subscribed: bool
    prefetch: int
    auto_ack: bool
    exclusive: bool
    priority: int
    properties_bytes_max: int = 0  # What its protocol can carry, or 0 for anything.
