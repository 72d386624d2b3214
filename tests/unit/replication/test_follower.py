"""Taking entries and snapshots, and promising only what is on disk."""

import msgpack
import pytest

from broker.replication.messages import Snapshot
from broker.replication.replica import Unsound
from tests.unit.replication.driver import Driver, roster


def test_entries_are_accepted_only_once_they_are_on_disk():
    a = Driver(terms=[1])
    a.hear_append("b", term=1, after=(1, 1), terms=[1, 1])
    assert a.said() == ["b: accepted 1, missing 0"]
    a.log.sync()
    assert a.said() == ["b: accepted 3, missing 0"]


def test_nothing_is_accepted_until_the_leaders_term_is_on_disk():
    a = Driver(terms=[1])
    a.hear_append("b", term=2, after=(1, 1))
    assert a.said() == []
    a.log.sync()
    assert a.said() == ["b: accepted 1, missing 0"]


def test_a_gap_is_rejected_with_the_end_of_the_log():
    a = Driver(terms=[1, 1])
    a.hear_append("b", term=1, after=(5, 1), terms=[1])
    assert a.said() == ["b: rejected 5, try 2"]


def test_a_mismatch_is_rejected_a_whole_term_at_a_time():
    a = Driver(terms=[1, 2, 2, 2])
    a.hear_append("b", term=3, after=(4, 3), terms=[3])
    assert a.said() == ["b: rejected 4, try 1"]
    assert a.log.terms == [1, 2, 2, 2]


def test_a_conflicting_tail_is_replaced():
    a = Driver(terms=[1, 1, 2, 2])
    a.hear_append("b", term=3, after=(1, 1), terms=[1, 3])
    assert a.log.terms == [1, 1, 3]


def test_a_repeated_append_cuts_nothing_off_and_is_answered_again():
    a = Driver(terms=[1, 1, 1])
    for _ in range(2):
        a.hear_append("b", term=1, after=(0, 0), terms=[1])
        assert a.said() == ["b: accepted 1, missing 0"]
    assert a.log.terms == [1, 1, 1]


def test_a_tail_that_the_leader_has_not_matched_is_not_committed():
    a = Driver(terms=[1, 1, 1], eager=True)
    a.hear_append("b", term=2, after=(1, 1), commit=3)
    assert a.machine.applied == ["1.1"]


def test_what_matched_one_leader_is_not_promised_to_the_next():
    a = Driver(terms=[1, 1, 1])
    a.hear_append("b", term=1, after=(3, 1))
    a.hear_append("c", term=2, after=(1, 1))
    a.log.sync()
    assert a.said(to="c") == ["c: accepted 1, missing 0"]


@pytest.mark.parametrize(("after", "terms"), [((1, 1), [2]), ((2, 2), [])])
def test_a_leader_that_contradicts_a_committed_entry_makes_the_replica_unsound(after, terms):
    a = Driver(terms=[1, 1])
    a.hear_append("b", term=1, after=(2, 1), commit=2)
    with pytest.raises(Unsound):
        a.hear_append("c", term=2, after=after, terms=terms)
    assert a.log.terms == [1, 1]


def test_entries_below_the_checkpoint_are_taken_to_match():
    a = Driver(checkpoint_index=3)
    a.hear_append("b", term=1, after=(1, 1), terms=[1, 1, 1])
    a.log.sync()
    assert a.said()[-1] == "b: accepted 4, missing 0"


def test_a_snapshot_comes_in_pieces_and_is_accepted_once_it_is_on_disk():
    a, state = Driver(terms=[1]), msgpack.packb((["snapshot"], []))
    head = Snapshot, 9, 1, roster("abd").encode(), len(state)
    a.hear("b", *head, 0, state[:4])
    a.hear("b", *head, 8, state[8:])
    assert a.said() == ["b: more from byte 4"] * 2
    a.hear("b", *head, 4, state[4:])
    assert (a.machine.applied, a.replica.peers) == (["snapshot"], ["b", "d"])
    assert a.said() == ["b: accepted 0, missing 0"]
    a.log.sync()
    assert a.said() == ["b: accepted 9, missing 0"]


def test_a_snapshot_of_what_the_log_holds_discards_no_later_entry():
    a = Driver(terms=[1, 1, 1], eager=True)
    a.hear_snapshot("b", term=1, index=2)
    assert (a.log.last_index, a.machine.applied) == (3, ["1.1", "2.1"])
