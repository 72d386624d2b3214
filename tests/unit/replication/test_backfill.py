"""Fetching the bodies that a snapshot leaves out."""

from broker.ranges import Ranges
from broker.replication.backfill import ANSWER_TIMEOUT_S, RETRY_S
from broker.replication.messages import Fetch, Fetched
from broker.storage.entry import Bodies
from tests.unit.replication.driver import Driver


def lacking_three_bodies(fetch=True):
    a = Driver(terms=[1])
    a.hear_snapshot("c", term=1, index=9, live=[10, 11, 12])
    a.log.sync()
    assert a.said()[-1] == "c: accepted 9, missing 3"
    a.hear_append("c", term=1, after=(9, 1), fetch=fetch)
    return a


def fetches(a):
    return [line for line in a.said() if "fetch" in line]


def test_bodies_are_asked_of_the_leader_and_count_once_they_are_on_disk():
    a = lacking_three_bodies()
    assert fetches(a) == ["c: fetch #1 [10, 11, 12]"]
    a.hear("c", Fetched, 1, [(10, 2, b"xy")])
    assert (a.said(), a.replica.backfill.missing_count) == ([], 3)
    a.log.sync()
    assert a.said() == ["c: accepted 9, missing 1", "c: fetch #2 [12]"]


def test_nothing_is_fetched_until_the_leader_allows_it():
    a = lacking_three_bodies(fetch=False)
    a.wait(60)
    assert fetches(a) == []


def test_a_body_that_was_settled_meanwhile_is_not_missing():
    a = lacking_three_bodies()
    a.machine.live = Ranges.of([12])
    assert list(a.replica.backfill.missing) == [12]


def test_another_member_is_asked_if_the_first_lacks_them():
    a = lacking_three_bodies()
    a.said()
    a.hear("c", Fetched, 1, [])
    a.wait(RETRY_S)
    assert fetches(a) == ["b: fetch #2 [10, 11, 12]"]


def test_another_member_is_asked_at_once_if_the_link_breaks():
    a = lacking_three_bodies()
    a.said()
    a.link("c", up=False)
    assert fetches(a) == ["b: fetch #2 [10, 11, 12]"]


def test_a_slow_member_is_not_asked_for_a_second_piece_and_its_late_answer_counts():
    a = lacking_three_bodies()
    a.said()
    a.wait(ANSWER_TIMEOUT_S)
    assert fetches(a) == ["c: fetch #1 []", "b: fetch #2 [10, 11, 12]"]
    a.wait(ANSWER_TIMEOUT_S)
    assert fetches(a) == ["c: fetch #1 []", "b: fetch #2 []"]
    a.hear("c", Fetched, 1, [(10, 3, b"xyz")])
    a.log.sync()
    assert a.replica.backfill.missing_count == 0


def test_an_answer_to_another_request_is_ignored():
    a = lacking_three_bodies()
    a.hear("c", Fetched, 7, [(10, 3, b"xyz")])
    assert a.log.bodies == []


def test_any_replica_serves_what_it_holds():
    a = Driver()
    a.log.bodies = [Bodies(10, 1, b"x"), Bodies(11, 1, b"y")]
    a.hear("b", Fetch, 4, 1000, (11, 13))
    a.log.sync()
    assert a.said() == ["b: bodies #4 [11]"]
