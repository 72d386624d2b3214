"""Bodies that are not in the cache."""

import pytest

from broker.queues.leader.reader import BodiesVanished
from tests.unit.queues.leader.driver import Driver


def uncached(missing=""):
    q = Driver()
    q.fill("ab")
    q.is_cached, q.missing = False, q.numbers(missing)
    q.consume("x1")
    assert q.said() == []
    return q


def test_a_delivery_waits_for_one_read():
    q = uncached()
    q.leader.backlog.advance()
    (finish_read,) = q.reads
    finish_read(q.records)
    assert q.said() == ["x1: a, b"]


def test_a_body_that_is_still_being_fetched_is_neither_read_nor_overtaken():
    assert uncached(missing="a").reads == []


def test_a_live_body_that_the_disk_lacks_is_a_storage_fault():
    with pytest.raises(BodiesVanished):
        uncached().reads[0]([])
