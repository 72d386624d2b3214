"""Handing messages out, and what the log must say first."""

from broker.protocol.message import Settlement
from broker.queues import wire
from broker.queues.leader.dispatcher import HORIZON_MIN
from tests.unit.queues.leader.driver import Driver


def test_a_message_goes_out_only_once_the_log_says_that_it_may_have_been_seen():
    q = Driver()
    q.consume("x1", subscribed=False)
    q.fill("a")
    q.tell("x1", wire.Get)
    assert (q.proposed, q.said()) == (["Seen"], [])
    q.commit()
    assert q.said() == ["x1: a"]


def test_a_message_goes_only_to_a_node_that_the_log_lists():
    q = Driver()
    q.consume("x1", prefetch=1)
    q.fill("ab")
    q.attach("y1")
    assert q.said() == ["x1: a", "y1: attached"]
    q.commit()
    assert q.said() == ["y1: b"]


def test_a_publish_to_a_waiting_consumer_takes_one_commit():
    q = Driver()
    q.consume("x1")
    q.fill("a")
    assert (q.said(), len(q.syncs)) == (["x1: a"], 2)  # The other entry lists the consumer.


def test_the_horizon_stays_near_the_front_of_a_backlog():
    q = Driver()
    q.fill("a" * 100)
    q.consume("x1", prefetch=1)
    assert len(q.state.seen) == 2 + HORIZON_MIN


def test_an_auto_acked_message_is_gone_before_it_leaves():
    q = Driver()
    q.fill("a")
    q.attach("x1", auto_ack=True)
    assert q.said() == ["x1: attached"]
    q.commit()
    assert (q.said(), q.queued) == (["x1: a"], "")


def test_a_get_takes_one_message_or_is_told_that_there_is_none():
    q = Driver()
    q.fill("ab")
    q.consume("x1", subscribed=False)
    for answer in "a", "b", "nothing":
        q.tell("x1", wire.Get)
        q.commit()
        assert q.said() == [f"x1: {answer}"]


def test_a_message_on_its_last_attempt_travels_alone():
    q = Driver(delivery_limit=1)
    q.consume("x1")
    q.fill("ab")
    q.said()
    q.settle("x1", Settlement.REQUEUE, "ab")
    q.commit()
    assert q.said() == ["x1: a again", "x: settled"]
    q.ack("x1", "a")
    assert q.said() == ["x1: b again"]


def test_a_run_stops_at_the_horizon():
    q = Driver()
    q.fill("a" * 100)
    q.consume("x1", prefetch=1)
    q.said()
    q.tell("x1", wire.Credit, 0, 0, 100)
    assert q.said() == ["x1: " + ", ".join("a" * (1 + HORIZON_MIN))]


def test_the_next_leader_flags_all_that_may_have_been_seen_and_nothing_else():
    q = Driver()
    q.consume("x1")
    q.fill("a")
    q.tell("x1", wire.Close)
    q.fill("b")
    q = q.fail_over()
    q.consume("y1")
    assert q.said() == ["y1: a again", "y1: b"]
