"""What replicas of one group say to each other: (kind, term, sender's replica id, *fields).

A link delivers in order and loses messages only by going down, which both ends see. So nothing
here is a heartbeat or is repeated on a timer: each side starts afresh when a link comes up.
"""

from typing import Final

# From the leader.
APPEND: Final = 0  # previous index, its term, commit index, whether to fetch bodies, entries
SNAPSHOT: Final = 1  # index, its term, roster, total bytes, offset, piece
RESIGN: Final = 2
CAMPAIGN: Final = 3  # Take over now.
RETIRE: Final = 4  # commit index, the replica id that the committed roster lacks

# To the leader.
ACCEPTED: Final = 5  # highest index that matches and is durable, number of bodies missing
REJECTED: Final = 6  # the previous index that did not match, an index to try instead
SNAPSHOT_MORE: Final = 7  # index, next offset
ABSENT: Final = 8  # Sent by a node that has no working replica of the group.

# Among equals. The term of these never raises the receiver's, except in VOTE and VOTED.
SEEK: Final = 9  # last index, last term. "Who leads?", and a pre-vote for the next term.
PRE_VOTED: Final = 10  # the seeker's term
VOTE: Final = 11  # last index, last term
VOTED: Final = 12
FETCH: Final = 13  # serial, about how many bytes, message numbers
BODIES: Final = 14  # the serial of the fetch, records
