"""When a queue ends: auto-delete, `x-expires` and conditional deletes."""

import pytest

from broker.protocol.message import Settlement
from broker.queues import wire
from broker.queues.leader.attendance import AWAY_POLL_S, EVICTION_S
from broker.queues.leader.lifetime import LETTERS_GRACE_S
from tests.unit.queues.leader.driver import Driver


def delete(q, if_unused=False, if_empty=False):
    outcomes = []
    q.leader.delete(if_unused, if_empty, lambda error: outcomes.append(str(error or "deleted")))
    return outcomes


def test_an_auto_delete_queue_ends_with_its_last_consumer_which_is_told_so():
    q = Driver(auto_delete=True)
    q.commit(after_s=60)
    q.consume("x1")
    q.tell("x1", wire.Detach)
    assert (q.has_ended, q.said()) == (False, [])
    q.commit()
    assert (q.has_ended, q.said()) == (True, ["x1: detached, queue ended"])


def test_it_outlasts_a_consumers_node_that_is_only_silent():
    q = Driver(auto_delete=True)
    q.consume("x1")
    q.link("x", up=False)
    q.commit(after_s=10 * EVICTION_S)
    assert not q.has_ended
    q.gone.add("x")
    q.commit(after_s=AWAY_POLL_S)
    assert q.has_ended


def test_nothing_is_confirmed_or_attached_behind_a_tombstone():
    q = Driver()
    outcomes = delete(q, if_empty=True)
    q.publish("a")
    q.attach("x1")
    assert outcomes == []
    q.commit()
    assert (outcomes, q.queued) == (["deleted"], "")
    assert q.said() == ["x1: no queue 'q'", "p: resend"]


def test_the_next_leader_finishes_the_deletion():
    q = Driver()
    delete(q)
    q.commit()
    q = q.fail_over()
    q.publish("a")
    assert (q.has_ended, q.proposed) == (True, [])


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_queue_is_not_empty_from_the_moment_that_a_publish_arrives(is_committed):
    q = Driver()
    (q.fill if is_committed else q.publish)("a")
    assert delete(q, if_empty=True) == ["queue 'q' not empty"]


def test_a_queue_with_a_subscriber_is_in_use():
    q = Driver()
    q.consume("x1")
    assert delete(q, if_unused=True) == ["queue 'q' in use"]


def test_a_dead_letter_that_commits_ahead_of_the_tombstone_keeps_the_queue():
    q = Driver(dead_letter_exchange="dead")
    q.consume("x1")
    q.fill("a")
    q.settle("x1", Settlement.REJECT, "a")
    outcomes = delete(q, if_empty=True)
    q.commit()
    q.commit(after_s=2 * LETTERS_GRACE_S)
    assert outcomes == ["queue 'q' not empty: 1 dead letters are on their way"]
    assert not q.has_ended


def test_a_get_restarts_the_expiry():
    q = Driver(expires_ms=1000)
    q.consume("x1", subscribed=False)
    q.commit(after_s=0.9)
    q.tell("x1", wire.Get)
    q.commit(after_s=0.9)
    assert not q.has_ended
    q.commit(after_s=0.2)
    assert q.has_ended


def test_a_queue_does_not_expire_while_a_node_is_silent():
    q = Driver(expires_ms=1000)
    q.link("x", up=False)
    q.commit(after_s=10)
    assert not q.has_ended
    q.gone.add("x")
    q.commit(after_s=1)
    assert q.has_ended
