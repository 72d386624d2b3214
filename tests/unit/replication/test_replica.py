"""What every role shares: terms, rosters, applying, retirement and forced recovery."""

from dataclasses import replace

import pytest

from broker.replication.messages import Append, Campaign, Rejected, Retire
from broker.replication.reign import reign_of
from broker.replication.replica import APPLY_COMMAND_BYTES_MAX, APPLY_ENTRIES_MAX, Unsound
from broker.replication.roster import FOUNDER, Rule
from broker.storage.entry import COMMAND, CONFIG, Entry
from tests.unit.replication.driver import Driver, roster


def hear_roster(a, members, term, after, commit=0):
    entry = Entry(after[0] + 1, term, CONFIG, 0, 0, members.encode(), b"")
    a.hear("b", Append, *after, commit, True, [entry], term=term)


def test_a_later_term_deposes_a_leader():
    a = Driver()
    a.establish()
    a.hear("b", Rejected, 0, 0, term=2)
    assert (a.replica.leader, a.log.term, a.log.vote, a.events) == (None, 2, None, ["deposed"])


def test_a_stale_leader_is_rejected_and_changes_nothing():
    a = Driver(terms=[1, 2])
    a.hear_append("b", term=1, after=(1, 1), terms=[1], commit=2)
    assert a.said() == ["b: rejected 0, try 0"]
    assert (a.log.terms, a.replica.commit_index) == ([1, 2], 0)


def test_a_stale_leader_that_a_later_term_removed_is_retired():
    a = Driver(terms=[1], eager=True)
    hear_roster(a, roster("ab"), term=2, after=(1, 1), commit=2)
    a.hear_append("c", term=1, after=(1, 1))
    assert a.said(to="c") == ["c: retire"]


def test_a_newcomer_that_has_yet_to_learn_the_roster_retires_no_leader():
    a = Driver(roster(""), eager=True)
    a.hear_append("b", term=2, after=(0, 0), terms=[1, 2], commit=2)
    a.hear_append("c", term=1, after=(1, 1))
    assert a.said(to="c") == ["c: rejected 0, try 0"]


def test_a_roster_holds_from_its_append_until_it_is_overwritten():
    a = Driver(terms=[1])
    hear_roster(a, roster("abcd"), term=1, after=(1, 1))
    assert a.replica.roster == roster("abcd")
    a.hear_append("c", term=2, after=(1, 1), terms=[2])
    assert a.replica.roster == roster("abc")


@pytest.mark.parametrize(
    ("term", "replica_id", "events"), [(2, FOUNDER, ["retired"]), (1, FOUNDER, []), (2, 7, [])]
)
def test_a_replica_retires_only_if_a_current_leader_names_it(term, replica_id, events):
    a = Driver(terms=[1, 2])
    a.hear("b", Retire, 5, replica_id, term=term)
    assert a.events == events


def test_only_its_own_leader_can_have_a_replica_stand():
    a = Driver(terms=[1])
    a.hear_append("b", term=1, after=(1, 1))
    a.hear("c", Campaign)
    assert a.log.term == 1
    a.hear("b", Campaign)
    assert (a.log.term, a.log.vote) == (2, "a")


def test_a_long_replay_yields_between_slices():
    count = APPLY_ENTRIES_MAX + 10
    a = Driver(terms=[1] * count)
    a.hear_append("b", term=1, after=(count, 1), commit=count)
    assert len(a.machine.applied) == APPLY_ENTRIES_MAX
    a.wait()
    assert len(a.machine.applied) == count


def test_entries_that_a_snapshot_overtook_are_not_applied():
    a = Driver(terms=[1, 1], eager=True)
    a.log.is_cached, read = False, list(a.log.entries)
    a.log.read_entries = lambda start, stop, bytes_max, done: a.log.when_durable(lambda: done(read))
    a.hear_append("b", term=1, after=(2, 1), commit=2)
    a.hear_snapshot("b", term=1, index=9)
    a.log.sync()
    assert (a.machine.applied, a.replica.applied_index) == (["snapshot"], 9)


def test_an_entry_that_cannot_be_applied_makes_the_replica_unsound():
    a = Driver(terms=[1], eager=True)
    a.machine.apply = lambda entry: 1 / 0
    with pytest.raises(Unsound, match="entry 1 cannot be applied"):
        a.hear_append("b", term=1, after=(1, 1), commit=1)
    assert a.replica.applied_index == 0


def test_a_mirror_leads_its_epoch_once_that_is_on_disk_and_only_if_it_is_the_latest():
    a = Driver(roster(rule=Rule.MIRROR), terms=[1])
    a.replica.lead_epoch(2, {})
    a.hear_append("b", term=3, after=(1, 1))
    a.replica.lead_epoch(3, {})
    a.log.sync()
    assert not a.replica.leader
    a.replica.lead_epoch(4, {})
    assert not a.replica.leader
    a.log.sync()
    assert a.replica.leader.term == 4


def test_a_forced_replica_commits_its_log_alone():
    a = Driver(terms=[1])
    a.replica.force_sole(incarnation=7, epoch=3)
    a.log.sync()
    a.log.sync()
    assert a.replica.roster == replace(roster("a"), incarnation=7)
    assert a.machine.applied == ["1.1"] and a.replica.leader.term > 3


def test_a_forced_replica_retires_those_that_it_gave_up_only_once_the_repair_is_on_disk():
    a = Driver(terms=[1])
    a.replica.force_sole(incarnation=1)
    a.hear_append("b", term=100_000, after=(1, 1), terms=[100_000])
    assert a.said() == []
    a.log.sync()
    a.log.sync()
    a.hear_append("b", term=100_000, after=(1, 1), terms=[100_000])
    assert a.said() == ["b: retire"]
    assert a.replica.leader and max(a.log.terms) < 1000


def test_a_replica_that_was_given_up_takes_nothing_from_a_later_incarnation_but_its_retirement():
    a = Driver(terms=[1, 50])
    a.hear_append("b", term=reign_of(1, 60), after=(2, 50), terms=[60])
    a.hear("b", Retire, 1, 7, term=reign_of(1, 2))
    assert (a.log.term, a.log.terms, a.said(), a.events) == (50, [1, 50], [], [])
    a.hear("b", Retire, 1, FOUNDER, term=reign_of(1, 2))
    assert a.events == ["retired"]


def test_large_commands_are_applied_a_few_at_a_time():
    a = Driver()
    command = bytes(APPLY_COMMAND_BYTES_MAX // 2 + 1)
    entries = [Entry(index, 1, COMMAND, 0, 0, command, b"") for index in (1, 2, 3)]
    a.hear("b", Append, 0, 0, 3, True, entries, term=1)
    a.replica.apply_committed()
    assert len(a.machine.applied) == 2
    a.wait()
    assert len(a.machine.applied) == 3
