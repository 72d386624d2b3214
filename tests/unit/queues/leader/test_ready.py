"""The order in which ready messages go out."""

from tests.unit.queues.leader.driver import Driver


def test_higher_priorities_go_first_up_to_the_queues_highest_and_each_in_order():
    q = Driver(priority_max=5)
    for body, priority in zip("abcde", [None, 1, 5, 9, 1], strict=True):
        q.fill(body, priority=priority)
    q.consume("x1")
    assert q.said() == ["x1: c, d, b, e, a"]
