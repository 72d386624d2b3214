"""Whose turn it is: prefetch, windows, priorities, exclusive use and the single active consumer."""

import pytest

from broker.queues import wire
from broker.queues.leader import consumers
from tests.unit.queues.leader.driver import Driver


def test_consumers_take_turns():
    q = Driver()
    q.consume("x1")
    q.consume("x2")
    for body in "abc":
        q.fill(body)
    assert q.said() == ["x1: a", "x2: b", "x1: c"]


def test_an_ack_or_a_larger_prefetch_makes_room():
    q = Driver()
    q.consume("x1", prefetch=2)
    q.fill("abcde")
    assert q.said() == ["x1: a, b"]
    q.ack("x1", "a")
    assert q.said() == ["x1: c"]
    q.tell("x1", wire.Credit, 0, 0, 3)
    assert q.said() == ["x1: d"]


def test_a_consumer_that_does_not_read_is_sent_one_window(monkeypatch):
    monkeypatch.setattr(consumers, "WINDOW_BYTES", 1)
    q = Driver()
    q.consume("x1")
    q.fill("ab")
    assert q.said() == ["x1: a"]
    q.tell("x1", wire.Credit, 1000, 0, 0)
    assert q.said() == ["x1: b"]


def test_a_lower_priority_gets_only_what_a_higher_has_no_room_for():
    q = Driver()
    q.consume("x1")
    q.consume("x2", priority=5, prefetch=2)
    q.fill("abc")
    assert q.said() == ["x2: a, b", "x1: c"]


@pytest.mark.parametrize("first_is_exclusive", [True, False])
def test_an_exclusive_consumer_shares_with_nobody(first_is_exclusive):
    q = Driver()
    q.consume("x1", exclusive=first_is_exclusive)
    q.attach("y1", exclusive=not first_is_exclusive)
    assert q.said() == ["y1: queue 'q' in exclusive use"]


def test_the_active_consumer_makes_way_for_a_higher_priority_once_it_holds_nothing():
    q = Driver(single_active_consumer=True)
    q.consume("x1")
    q.fill("a")
    q.consume("x2", priority=5)
    q.fill("b")
    assert q.said() == ["x1: a"]
    q.ack("x1", "a")
    assert q.said() == ["x2: b"]
