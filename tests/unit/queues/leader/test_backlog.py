"""Which messages stay: acks, requeues, rejects, purges and a limit that refuses."""

import pytest

from broker.protocol.message import Settlement
from broker.queues import wire
from broker.queues.leader.backlog import ACK_WAIT_S
from broker.ranges import Ranges
from tests.unit.queues.leader.driver import Driver


def holding_a(bodies="a", **settings):
    q = Driver(**settings)
    q.consume("x1", prefetch=1)
    q.fill(bodies)
    assert q.said() == ["x1: a"]
    return q


def test_an_ack_is_answered_after_its_commit():
    q = holding_a()
    q.ack("x1", "a")
    q.wait(ACK_WAIT_S)
    assert (q.proposed, q.syncs[-1], q.said()) == (["Remove"], True, [])
    q.commit()
    assert (q.queued, q.said()) == ("", ["x: settled"])


def test_an_ack_shares_the_entry_of_a_publish_that_comes_soon():
    q = holding_a()
    q.ack("x1", "a")
    q.publish("b")
    q.wait(ACK_WAIT_S)
    assert q.proposed == ["Enqueue"]
    q.commit()
    assert q.queued == "b" and "x: settled" in q.said()


def test_a_requeued_message_goes_out_ahead_of_newer_ones():
    q = holding_a("ab")
    q.settle("x1", Settlement.REQUEUE, "a")
    assert q.said() == []
    q.commit()
    assert q.said() == ["x1: a again", "x: settled"]


def test_requeues_use_up_the_delivery_limit_and_releases_do_not():
    q = holding_a(delivery_limit=1, dead_letter_exchange="dead")
    for how in Settlement.RELEASE, Settlement.RELEASE, Settlement.REQUEUE:
        q.settle("x1", how, "a")
        q.commit()
        assert "x1: a again" in q.said()
    q.settle("x1", Settlement.REQUEUE, "a")
    q.commit()
    assert (q.queued, q.dead_letters) == ("", "a")


@pytest.mark.parametrize(("exchange", "dead_letters"), [("dead", "a"), ("", "a"), (None, "")])
def test_a_rejected_message_is_dead_lettered_if_there_is_an_exchange(exchange, dead_letters):
    q = holding_a(dead_letter_exchange=exchange)
    q.settle("x1", Settlement.REJECT, "a")
    q.commit()
    assert (q.queued, q.dead_letters, q.said()) == ("", dead_letters, ["x: settled"])


def test_a_purge_spares_what_consumers_hold():
    q = holding_a("abc")
    q.leader.backlog.purge(7, q.numbers("abc"), Ranges())
    q.commit()
    assert (q.queued, q.state.purges) == ("a", {7: 2})


def test_a_limit_that_refuses_does_not_count_what_consumers_hold():
    q = holding_a(length_max=2, overflow="reject-publish")
    q.publish("bcd")
    q.commit()
    assert (q.queued, q.said()) == ("abc", ["p: confirmed 4, refused [4]"])


def test_a_queue_whose_dead_letters_are_stuck_counts_them_and_refuses():
    q = Driver(length_max=2, dead_letter_exchange="dead")
    q.fill("abc")
    q.consume("x1", prefetch=1)
    assert q.said() == ["x1: b"]
    q.letters_are_stuck = True
    q.publish("d")
    q.commit()
    assert (q.queued, q.dead_letters, q.said()) == ("bc", "a", ["p: confirmed 4, refused [4]"])


@pytest.mark.parametrize("is_acked_first", [True, False])
def test_a_message_that_an_earlier_holder_acks_does_not_go_out_again(is_acked_first):
    q = holding_a()
    steps = [lambda: q.tell("x1", wire.Close), lambda: q.ack("y1", "a")]
    for step in reversed(steps) if is_acked_first else steps:
        step()
    q.attach("x2")
    q.commit(after_s=ACK_WAIT_S)
    assert (q.queued, q.said()) == ("", ["x2: attached", "y: settled"])
