"""A replica's ticks: applying in bursts, checkpoints, a stalled disk, and falling asleep."""

from broker.replication.upkeep import DISK_STALL_S, TICK_S, UNAPPLIED_ENTRIES_MAX
from tests.unit.replication.driver import CHECKPOINT_BYTES, Driver, roster


def test_a_follower_applies_at_the_next_tick_or_once_it_has_enough():
    a = Driver()
    a.hear_append("b", term=1, after=(0, 0), terms=[1], commit=1)
    assert a.replica.applied_index == 0
    a.wait(TICK_S)
    assert a.replica.applied_index == 1
    a.hear_append("b", term=1, after=(1, 1), terms=[1] * UNAPPLIED_ENTRIES_MAX, commit=99)
    assert a.replica.applied_index == 1 + UNAPPLIED_ENTRIES_MAX


def test_a_leader_shares_its_last_commit_and_then_has_no_timer():
    a = Driver(roster("ab"))
    a.establish().propose(b"x")
    a.said()
    a.log.sync()
    a.hear_accepted("b", 2)
    a.wait(60)
    assert a.said() == ["b: append [] after 2, commit 2"]
    assert not a.has_timers


def test_a_disk_is_stalled_while_it_has_work_and_finishes_none():
    a = Driver()
    a.establish().propose(b"x")
    a.wait(DISK_STALL_S)
    assert not a.replica.upkeep.disk_stalled
    a.wait(1)
    assert a.replica.upkeep.disk_stalled and "changed" in a.events
    a.log.sync()
    a.wait(TICK_S)
    assert not a.replica.upkeep.disk_stalled


def test_a_checkpoint_waits_for_enough_to_gain_and_keeps_what_a_follower_needs():
    a = Driver()
    leader = a.establish()
    a.link("c", up=True)  # It is probed, and so is sent nothing after entry 1.
    leader.propose(b"x")
    a.log.sync()
    a.hear_accepted("b", 2)
    a.wait(TICK_S)
    assert a.log.checkpoint_index == 0
    a.machine.freed_bytes += CHECKPOINT_BYTES
    a.wait(TICK_S)
    assert (a.log.checkpoint_index, a.log.kept_from) == (2, 2)


def test_only_an_eager_group_checkpoints_a_small_change_when_it_falls_idle():
    for eager, checkpoint_index in (True, 1), (False, 0):
        a = Driver(eager=eager)
        a.establish()
        a.wait(60)
        assert a.log.checkpoint_index == checkpoint_index
