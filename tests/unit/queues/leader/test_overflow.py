"""Which messages a queue drops to get back within its limits."""

import pytest

from tests.unit.queues.leader.driver import Driver

LIMITS = pytest.mark.parametrize("limit", ["length_max", "bytes_max"])


@LIMITS
def test_the_oldest_are_dropped(limit):
    q = Driver(dead_letter_exchange="dead", **{limit: 2})
    q.fill("abcde")
    assert (q.dead_letters, q.queued) == ("abc", "de")


@LIMITS
@pytest.mark.parametrize(("auto_ack", "queued"), [(False, "ade"), (True, "de")])
def test_what_a_consumer_takes_is_neither_counted_nor_dropped(limit, auto_ack, queued):
    q = Driver(**{limit: 2})
    q.consume("x1", prefetch=1, auto_ack=auto_ack)
    q.fill("abcde")
    assert (q.said(), q.queued) == (["x1: a"], queued)
