"""Reigns: how two leaders of one group are ranked, even if a repair lies between them.

A repair gives up replicas that may be alive elsewhere, and may hold any number of elections there.
So terms alone cannot rank a repaired group above them. Each repair starts a new *incarnation* of
the group instead. Replicas of different incarnations take nothing from each other, and those of the
lower one are retired.

A *reign* is an incarnation and a term in one number, which orders by the incarnation first. For a
group that was never repaired it equals the term.
"""

from broker.storage.entry import NUMBER_BITS

# A message's number holds its term above these bits, so no term is wider than the rest.
_TERM_BITS = 64 - NUMBER_BITS
TERM_MAX = (1 << _TERM_BITS) - 1


def reign_of(incarnation: int, term: int) -> int:
    return incarnation << _TERM_BITS | term


def split_reign(reign: int) -> tuple[int, int]:
    """The incarnation and the term."""
    return divmod(reign, 1 << _TERM_BITS)


def incarnation_of(reign: int) -> int:
    return reign >> _TERM_BITS
