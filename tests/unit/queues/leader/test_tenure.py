"""A leader that may have been replaced commits something before it delivers."""

from tests.unit.queues.leader.driver import Driver


def with_b_ready():
    q = Driver()
    q.consume("x1", prefetch=1)
    q.fill("ab")
    assert q.said() == ["x1: a"]
    return q


def test_a_leader_with_no_doubt_delivers_without_a_commit():
    q = with_b_ready()
    q.ack("x1", "a")
    assert q.said() == ["x1: b"]


def test_after_a_standstill_a_commit_comes_first():
    q = with_b_ready()
    q.is_stale = True
    q.ack("x1", "a")
    assert q.said() == []
    q.is_stale = False
    q.commit()
    assert q.said() == ["x1: b"]


def test_each_lost_link_takes_a_commit_that_was_proposed_after_it():
    q = with_b_ready()
    q.link("y", up=False)
    q.ack("x1", "a")
    assert (q.said(), q.proposed) == ([], ["Seen"])
    q.link("z", up=False)
    before = len(q.syncs)
    q.commit()
    assert (q.said(), len(q.syncs)) == (["x1: b"], before + 1)
