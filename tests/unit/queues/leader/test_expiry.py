"""Messages whose time to live runs out."""

from dataclasses import replace

from broker.protocol.message import Settlement
from tests.unit.queues.leader.driver import Driver


def test_a_message_expires_on_time_wherever_in_the_queue_it_is():
    q = Driver(message_ttl_ms=5000, dead_letter_exchange="dead")
    q.fill("a")
    q.fill("b", expiration="1000")
    q.commit(after_s=0.99)
    assert q.queued == "ab"
    q.commit(after_s=0.02)
    assert (q.queued, q.dead_letters) == ("a", "b")
    q.commit(after_s=4)
    assert q.dead_letters == "ab"


def test_a_ttl_of_zero_means_now_or_never():
    q = Driver(message_ttl_ms=0)
    q.consume("x1", prefetch=1)
    q.fill("ab")
    q.commit(after_s=0.01)
    assert (q.said(), q.queued) == (["x1: a"], "a")


def test_a_held_message_expires_only_when_it_comes_back():
    q = Driver(message_ttl_ms=1000)
    q.consume("x1")
    q.fill("a")
    q.commit(after_s=5)
    assert q.queued == "a"
    q.settle("x1", Settlement.RELEASE, "a")
    q.commit()
    assert (q.said(), q.queued) == (["x1: a", "x: settled"], "")


def test_a_new_ttl_applies_to_the_messages_already_there():
    q = Driver()
    q.fill("a")
    q.wait(2)
    q.settings = replace(q.settings, message_ttl_ms=1000)
    q.leader.on_settings_changed()
    q.commit()
    assert q.queued == ""


def test_the_next_leader_keeps_the_deadline():
    q = Driver(message_ttl_ms=1000)
    q.fill("a")
    q.wait(0.9)
    q = q.fail_over()
    q.commit(after_s=0.11)
    assert q.queued == ""
