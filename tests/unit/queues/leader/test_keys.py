"""Order by key: one message of a key at a time."""

from broker.protocol.message import Settlement
from broker.queues import wire
from tests.unit.queues.leader.driver import Driver


def holding_a_with_b_behind():
    q = Driver()
    q.consume("x1")
    q.fill("ab", headers={"x-order-key": "one"})
    q.fill("c", headers={"x-order-key": "two"})
    assert q.said() == ["x1: a", "x1: c"]
    return q


def test_a_key_moves_on_only_once_the_ack_has_committed():
    q = holding_a_with_b_behind()
    q.ack("x1", "a")
    assert q.said() == []
    q.commit()
    assert q.said() == ["x1: b", "x: settled"]


def test_a_requeued_message_is_still_the_first_of_its_key():
    q = holding_a_with_b_behind()
    q.settle("x1", Settlement.REQUEUE, "a")
    q.commit()
    assert q.said() == ["x1: a again", "x: settled"]


def test_the_next_leader_keeps_the_line_and_does_not_flag_what_stood_behind():
    q = holding_a_with_b_behind().fail_over()
    q.claim("x1", held="ac")
    assert q.said() == ["x: recall", "x1: attached"]
    q.ack("x1", "a")
    q.commit()
    assert q.said() == ["x1: b", "x: settled"]


def test_a_get_waits_for_the_removals_before_it_and_for_no_later_one():
    q = Driver()
    q.consume("x1", subscribed=False)
    q.consume("y1", subscribed=False)
    q.fill("ab", headers={"x-order-key": "one"})
    q.fill("cd", headers={"x-order-key": "two"})
    q.tell("x1", wire.Get)
    q.tell("y1", wire.Get)
    q.commit()
    assert q.said() == ["x1: a", "y1: c"]
    q.ack("x1", "a")
    q.tell("x1", wire.Get)
    assert q.said() == []
    q.ack("y1", "c")
    q.commit()
    assert q.said() == ["x1: b", "x: settled", "y: settled"]
