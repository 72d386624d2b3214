"""Who holds what across a broken link or a change of leader: claims, evictions, late settles."""

import pytest

from broker.protocol.errors import Unavailable
from broker.protocol.message import Settlement
from broker.queues import wire
from broker.queues.leader.attendance import EVICTION_S, NOTICE_POLL_S
from broker.queues.leader.backlog import ACK_WAIT_S
from tests.unit.queues.leader.driver import Driver


def x_holds_a(**terms):
    q = Driver(keeps_deliveries=True)
    q.consume("x1", prefetch=1, **terms)
    q.fill("a")
    assert q.said() == ["x1: a"]
    return q


def y_holds_a_that_x_was_evicted_from():
    q = x_holds_a()
    q.consume("y1")
    q.link("x", up=False)
    q.commit(after_s=EVICTION_S)
    assert q.said() == ["y1: a again"]
    return q


def test_a_closed_consumers_messages_go_to_another_and_a_detached_one_keeps_them():
    q = x_holds_a()
    q.consume("y1")
    q.tell("x1", wire.Detach)
    assert q.said() == ["x1: detached"]
    q.tell("x1", wire.Close)
    assert q.said() == ["y1: a again"]


def test_a_new_leader_serves_nobody_until_the_claims_are_in():
    q = x_holds_a().fail_over()
    q.attach("y1")
    q.fill("b")
    assert q.said() == ["x: recall"]
    with pytest.raises(Unavailable):
        q.leader.delete(if_unused=True, if_empty=False, done=print)
    q.claim("x1", held="a", prefetch=1)
    q.commit()
    assert q.said() == ["x1: attached", "y1: attached", "y1: b"]


def test_one_claim_does_not_free_what_another_node_has_yet_to_claim():
    q = x_holds_a()
    q.consume("y1")
    q = q.fail_over()
    q.claim("y1", held="")
    q.commit()
    assert q.said() == ["x: recall", "y: recall", "y1: attached"]


def test_a_newcomer_cannot_take_exclusive_use_from_a_consumer_that_has_yet_to_claim():
    q = x_holds_a(exclusive=True).fail_over()
    q.attach("y1", exclusive=True)
    q.claim("x1", held="a", exclusive=True)
    assert q.said() == ["x: recall", "x1: attached", "y1: queue 'q' in exclusive use"]


def test_what_nobody_claims_is_flagged_as_redelivered():
    q = x_holds_a().fail_over()
    q.attach("y1")
    q.commit(after_s=EVICTION_S)
    assert q.said() == ["x: recall", "y1: attached", "y1: a again"]


def test_a_node_that_claims_in_time_keeps_its_deliveries_and_is_sent_nothing_meanwhile():
    q = Driver()
    q.consume("x1")
    q.fill("a")
    q.link("x", up=False)
    q.fill("b")
    q.link("x", up=True)
    assert q.said() == ["x1: a", "x: recall"]
    q.claim("x1", held="a")
    q.commit(after_s=2 * EVICTION_S)
    assert q.said() == ["x1: attached", "x1: b"]
    assert q.leader.consumers.nodes == ("x",)


def test_a_node_is_not_evicted_while_it_may_not_know_that_it_is_cut_off():
    q = x_holds_a()
    q.consume("y1")
    q.unaware.add("x")
    q.link("x", up=False)
    q.commit(after_s=2 * EVICTION_S)
    assert q.said() == []
    q.unaware.clear()
    q.commit(after_s=NOTICE_POLL_S)
    assert q.said() == ["y1: a again"]


def test_an_evicted_node_cannot_claim_what_another_holds():
    q = y_holds_a_that_x_was_evicted_from()
    q.link("x", up=True)
    q.claim("x1", held="a")
    assert q.said() == ["x: recall", "x1: attached without a"]


def test_nor_can_it_by_claiming_first_from_a_new_leader():
    q = y_holds_a_that_x_was_evicted_from().fail_over()
    q.claim("x1", held="a")
    q.claim("y1", held="a")
    assert q.said() == ["y: recall", "y1: attached", "x1: attached without a"]


@pytest.mark.parametrize("fails_over", [False, True])
def test_an_evicted_consumers_reject_does_not_take_what_another_holds(fails_over):
    q = y_holds_a_that_x_was_evicted_from()
    q = q.fail_over() if fails_over else q
    q.settle("x1", Settlement.REJECT, "a")
    if fails_over:
        q.claim("y1", held="a")
    q.commit()
    assert q.queued == "a" and "x: settled" in q.said()


def test_an_evicted_consumers_ack_stands():
    q = y_holds_a_that_x_was_evicted_from()
    q.ack("x1", "a")
    q.tell("y1", wire.Close)
    q.consume("y2")
    q.commit(after_s=ACK_WAIT_S)
    assert (q.queued, q.said()) == ("", ["x: settled"])


def test_a_message_that_was_never_delivered_cannot_be_settled():
    q = Driver()
    q.fill("ab")
    q.ack("x1", "a")
    q.settle("x1", Settlement.REJECT, "b")
    q.commit(after_s=ACK_WAIT_S)
    assert q.queued == "ab"
