"""The leader's stream to one follower: probing, the window, reading back and snapshots."""

from broker.replication.messages import PreVote, Rejected, SnapshotMore
from broker.replication.progress import APPEND_BYTES_MAX, SNAPSHOT_PIECE_BYTES, WINDOW_BYTES
from tests.unit.replication.driver import Driver, roster

PAIR = roster("ab")


def test_a_feed_probes_back_to_where_the_logs_agree_and_streams_from_there():
    a = Driver(PAIR, terms=[1, 1, 1])
    a.lead()
    assert a.said() == ["b: append [] after 3, commit 0"]
    a.hear("b", Rejected, 3, 1)
    assert a.said() == ["b: append [] after 1, commit 0"]
    a.hear("b", Rejected, 3, 0)  # Not an answer to the probe that is out.
    assert a.said() == []
    a.hear_accepted("b", 1)
    assert a.said()[0] == "b: append [2, 3, 4] after 1, commit 0"


def test_the_entries_of_one_turn_share_an_append_which_waits_for_no_disk():
    a = Driver(PAIR)
    leader = a.establish()
    leader.propose(b"x")
    leader.propose(b"y")
    assert a.said() == ["b: append [2, 3] after 1, commit 1"]


def test_a_silent_follower_is_sent_one_window_and_more_as_it_answers():
    a, payload = Driver(PAIR), bytes(APPEND_BYTES_MAX)
    leader = a.establish()
    for _ in range(20):
        leader.propose(b"x", payload=payload, size=1)
    assert len(a.said()) == WINDOW_BYTES // APPEND_BYTES_MAX
    a.hear_accepted("b", 3)
    assert len(a.said()) == 2


def test_nothing_is_sent_while_a_link_is_down_and_a_new_link_starts_with_a_probe():
    a = Driver()
    leader = a.establish()
    a.link("b", up=False)
    leader.propose(b"x")
    assert a.said(to="b") == []
    a.link("b", up=True)
    assert a.said() == ["b: append [] after 2, commit 1"]


def reading_for_b():
    a = Driver(terms=[1, 1])
    a.lead()
    a.log.is_cached = False
    a.hear("b", Rejected, 2, 0)
    a.said()
    a.hear_accepted("b", 0)
    assert a.said() == []
    return a


def test_entries_that_have_left_the_cache_are_read_from_disk():
    a = reading_for_b()
    a.log.sync()
    assert a.said() == ["b: append [1, 2, 3] after 0, commit 0"]


def test_a_read_that_outlasts_its_link_is_dropped():
    a = reading_for_b()
    a.link("b", up=False)
    a.log.sync()
    assert a.said() == []


def test_a_read_that_an_acknowledgement_overtakes_is_made_again():
    a = Driver(terms=[1, 1, 1, 1])
    a.lead()
    a.log.is_cached = False
    a.hear("b", PreVote, 1, 1)  # It was slow to come, and the last leader has fed "b" since.
    assert a.said(to="b") == ["b: append [] after 4, commit 0", "b: append [] after 1, commit 0"]
    a.hear_accepted("b", 2)  # The first probe matched, and its disk is catching up.
    a.hear_accepted("b", 4)
    a.log.sync()
    a.log.sync()
    assert a.said(to="b") == ["b: append [5] after 4, commit 0"]


def test_a_read_that_outlasts_its_term_is_dropped():
    a = reading_for_b()
    a.replica.step_down()
    a.log.sync()
    assert a.said(to="b") == ["b: resign"]


def test_a_follower_behind_the_start_of_the_log_gets_a_snapshot_and_then_the_rest():
    a = Driver(PAIR, checkpoint_index=5)
    a.machine.applied = ["x" * SNAPSHOT_PIECE_BYTES]
    a.lead()
    a.said()
    a.hear("b", Rejected, 5, 0)
    assert a.said() == ["b: snapshot at 5, from byte 0"]
    a.hear_accepted("b", 0)  # From before the snapshot.
    a.hear("b", SnapshotMore, 5, SNAPSHOT_PIECE_BYTES)
    assert a.said() == [f"b: snapshot at 5, from byte {SNAPSHOT_PIECE_BYTES}"]
    a.hear_accepted("b", 5)
    assert a.said()[0] == "b: append [6] after 5, commit 5"


def test_a_seeker_hears_of_its_leader_before_a_snapshot_is_made_for_it():
    """It seeks until it does, and each time the making of the snapshot would start again."""
    a = Driver(PAIR, checkpoint_index=5)
    a.offload = lambda job, done: a.later(3, lambda: done(job()))
    a.lead()
    a.said()
    a.hear("b", PreVote, 2, 1)
    assert a.said() == ["b: append [] after 6, commit 5"]
    a.hear("b", Rejected, 6, 2)
    a.wait(3)
    assert a.said() == ["b: snapshot at 5, from byte 0"]
