"""When an entry commits under each rule, and how a leader changes its roster or makes way."""

import pytest

from broker.replication.leader import STALL_S
from broker.replication.messages import Absent, Accepted, PreVote, Rejected
from broker.replication.roster import Member, Rule
from broker.storage.entry import NUMBER_BITS
from tests.unit.replication.driver import Driver, roster


def test_an_entry_commits_on_the_disks_of_a_majority():
    a, results = Driver(roster("abcde")), []
    a.establish().propose(b"x", results.append)
    a.log.sync()
    a.hear_accepted("b", 2)
    assert results == []
    a.hear_accepted("c", 2)
    assert (results, a.machine.applied) == ([1], ["x"])


@pytest.mark.parametrize("voters", ["a", "abc"])
def test_the_leaders_own_copy_counts_only_once_it_is_on_disk(voters):
    a = Driver(roster(voters))
    leader = a.establish()
    leader.propose(b"x")
    a.hear_accepted("b", 2)
    leader.advance_commit()
    assert a.machine.applied == []
    a.log.sync()
    assert a.machine.applied == ["x"]


def test_a_learner_does_not_count():
    a = Driver(roster("abc", learners="d"))
    a.establish().propose(b"x")
    a.log.sync()
    a.hear_accepted("d", 2)
    assert a.machine.applied == []


def test_an_entry_of_an_earlier_term_commits_only_with_one_of_this_term():
    a = Driver(terms=[1])
    a.lead()
    a.log.sync()
    a.hear_accepted("bc", 1)
    assert a.machine.applied == [] and "established" not in a.events
    a.hear_accepted("b", 2)
    assert a.machine.applied == ["1.1"] and "established" in a.events


@pytest.mark.parametrize("last", "abc")
def test_a_master_waits_for_its_own_disk_and_for_every_awaited_mirror(last):
    a = Driver(roster("abcd", rule=Rule.MIRROR))
    a.establish(awaited="bc").propose(b"x")
    for node in sorted("abc", key=lambda node: node == last):
        assert a.machine.applied == []
        a.log.sync() if node == "a" else a.hear_accepted(node, 2)
    assert a.machine.applied == ["x"]


def test_a_new_replica_does_not_stand_in_for_the_mirror_that_is_awaited_on_its_node():
    a = Driver(roster("ab", rule=Rule.MIRROR))
    leader = a.establish(awaited="b")
    leader.change_roster(a.replica.roster.with_member("b", Member(7, True)))
    a.log.sync()
    a.hear("b", Accepted, 2, 0, replica_id=7)
    assert (leader.progress["b"].match_index, a.replica.commit_index) == (2, 1)


def test_a_minimum_of_copies_holds_back_a_sole_voter():
    a = Driver(roster("a", learners="bc", copies_min=2))
    a.establish().propose(b"x")
    a.log.sync()
    assert a.machine.applied == []
    a.hear_accepted("c", 2)
    assert a.machine.applied == ["x"]


@pytest.mark.parametrize(("voters", "syncs"), [("a", False), ("abc", True)])
def test_only_a_sole_replica_may_skip_the_sync(voters, syncs):
    a = Driver(roster(voters))
    a.establish().propose(b"x", sync=False)
    assert a.log.last_append_syncs is syncs


def test_messages_are_numbered_from_their_term():
    a = Driver(terms=[4])
    leader = a.establish()
    leader.propose(b"x", size=3)
    leader.propose(b"y", size=1)
    assert [entry.first - (5 << NUMBER_BITS) for entry in a.log.entries[-2:]] == [0, 3]


def test_a_deposed_leader_proposes_nothing_and_reports_no_successors_entry_as_its_own():
    a, results = Driver(eager=True), []
    leader = a.establish()
    leader.propose(b"x", results.append)
    a.hear_append("b", term=2, after=(1, 1), terms=[2], commit=2)
    leader.propose(b"y")
    assert (results, a.machine.applied, a.log.terms) == ([], ["2.2"], [1, 2])


def test_the_roster_changes_only_after_a_commit_in_this_term_and_one_step_at_a_time():
    a = Driver()
    leader = a.lead()
    for index, members in (1, roster("abc", learners="d")), (2, roster("abcd")):
        with pytest.raises(RuntimeError):
            leader.change_roster(members)
        a.log.sync()
        a.hear_accepted("b", index)
        leader.change_roster(members)
    assert a.replica.roster == roster("abcd")


def test_a_removed_member_stops_counting_at_once_and_is_retired_after_the_commit():
    a = Driver()
    a.establish().change_roster(roster("ab"))
    a.log.sync()
    a.hear_accepted("c", 2)
    a.hear("c", PreVote, 2, 1)
    assert a.said(to="c") == ["c: resign"]
    a.hear_accepted("b", 2)
    assert a.said(to="c") == ["c: retire"]


def test_a_roster_with_one_voter_is_sent_only_once_it_is_on_the_leaders_disk():
    a = Driver(roster("ab"))
    a.establish().change_roster(roster("a", learners="b"))
    assert a.said() == []
    a.log.sync()
    assert a.said() == ["b: append [2] after 1, commit 2"]


@pytest.mark.parametrize(
    ("message", "replica_id"),
    [((Absent,), 1), ((Accepted, 1, 0), 7), ((Rejected, 1, 0), 1)],
    ids=["says so", "has another id", "lacks what it accepted"],
)
def test_a_member_is_absent_if_it(message, replica_id):
    a = Driver()
    leader = a.establish()
    a.hear("b", *message, replica_id=replica_id)
    assert leader.is_stalled("b") and leader.successors() == ["c"]


LOSSES = [lambda a, node: a.link(node, up=False), lambda a, node: a.hear(node, Absent)]


@pytest.mark.parametrize("lose_next", LOSSES)
@pytest.mark.parametrize("lose", LOSSES)
def test_a_leader_steps_down_when_it_loses_its_majority(lose, lose_next):
    a = Driver()
    a.establish()
    lose(a, "b")
    assert a.replica.leader
    lose_next(a, "c")
    assert not a.replica.leader and "deposed" in a.events


def test_a_member_is_stalled_only_while_it_owes_an_answer():
    a = Driver()
    leader = a.establish()
    leader.propose(b"x")
    a.said()
    a.hear_accepted("b", 2)
    a.wait(STALL_S + 0.1)
    assert (leader.is_stalled("b"), leader.is_stalled("c")) == (False, True)


def test_a_successor_has_every_body_and_gets_the_whole_log_before_it_stands():
    a = Driver()
    leader = a.establish()
    a.hear_accepted("b", 1, missing=5)
    assert leader.successors() == ["c"]
    leader.propose(b"x")
    leader.hand_over("c")
    assert a.said(to="c") == ["c: append [2] after 1, commit 1", "c: campaign", "c: resign"]
