"""Messages that wait for their time: after `x-delay`, or before a retry."""

from broker.protocol.message import Settlement
from tests.unit.queues.leader.driver import Driver


def arrives_after(q, seconds, line):
    q.said()
    q.commit(after_s=seconds - 0.01)
    assert q.said() == []
    q.commit(after_s=0.02)
    assert q.said() == [line]


def test_a_delayed_message_is_never_early_and_holds_up_no_other():
    q = Driver()
    q.consume("x1")
    q.fill("a", headers={"x-delay": 1000})
    q.fill("b")
    assert q.said() == ["x1: b"]
    arrives_after(q, 1, "x1: a")


def test_each_retry_waits_for_its_step_and_the_last_step_repeats():
    q = Driver(backoff_ms=(1000, 3000))
    q.consume("x1")
    q.fill("a")
    for wait_s in 1, 3, 3:
        q.settle("x1", Settlement.REQUEUE, "a")
        q.commit()
        arrives_after(q, wait_s, "x1: a again")


def test_the_next_leader_keeps_a_requeues_own_delay():
    q = Driver()
    q.consume("x1")
    q.fill("a")
    q.settle("x1", Settlement.REQUEUE, "a", delay_ms=5000)
    q.commit()
    q = q.fail_over()
    q.claim("x1", held="")
    arrives_after(q, 5, "x1: a again")


def test_a_short_delay_overtakes_a_long_one_and_does_not_release_it():
    q = Driver()
    q.consume("x1")
    q.fill("a", headers={"x-delay": 3000})
    q.fill("b", headers={"x-delay": 1000})
    arrives_after(q, 1, "x1: b")
    arrives_after(q, 1.99, "x1: a")
