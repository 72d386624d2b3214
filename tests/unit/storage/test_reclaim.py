"""Disk use follows live data."""

from broker.ranges import Ranges
from broker.storage.entry import Checkpoint
from broker.storage.reclaim import KEPT_SEGMENTS_MAX, SMALL_ARCHIVES_MAX
from tests.unit.storage.harness import (
    EVERYTHING,
    SEGMENT_BYTES,
    Replica,
    bodies,
    entry,
    numbers_of,
)


def fill(replica, count, size=2):
    start = replica.log.last_index + 1
    written = [entry(index, size=size) for index in range(start, start + count)]
    replica.log.append(written)
    replica.settle()
    return written


def test_an_emptied_queue_has_no_segment(replica):
    fill(replica, 40)
    replica.checkpoint(Ranges())
    assert replica.files(".segment") == []
    assert (replica.open().log.first_index, replica.log.term_at(40)) == (41, 1)


def test_one_old_message_does_not_pin_the_log(replica):
    held = Ranges.of([fill(replica, 1)[0].first + 1])
    for _ in range(25):
        fill(replica, 30)
        replica.checkpoint(held, seal=False)
        assert replica.used_bytes() < 3 * SEGMENT_BYTES
    replica.checkpoint(held)
    assert replica.used_bytes() < 1000
    assert replica.open().held == replica.readable(held) == held


def test_dead_segments_go_wherever_they_lie_and_full_ones_are_not_copied(replica):
    written = fill(replica, 70)
    before = replica.files(".segment")
    live = numbers_of(written[:14] + written[-14:])
    replica.checkpoint(live)
    assert replica.files(".segment") == [before[0], before[-1]]
    assert replica.readable(live) == live


def test_scattered_survivors_are_gathered_over_several_jobs(simulated):
    replica = Replica(simulated).create()
    live = Ranges.of(each.first + 4 for each in fill(replica, 400, size=9))
    jobs = replica.log.jobs_done
    replica.checkpoint(live)
    assert replica.log.jobs_done - jobs > 5
    assert replica.used_bytes() < 3 * 100 * len(live)
    assert replica.open().readable(live) == live

    settled = replica.files(".segment")
    replica.checkpoint(live)
    assert replica.files(".segment") == settled


def test_a_segment_of_commands_is_not_kept_for_one_message(simulated):
    replica = Replica(simulated).create()
    live = numbers_of(fill(replica, 1, size=1))
    fill(replica, 50, size=0)
    replica.checkpoint(live)
    assert replica.used_bytes() < 1000
    assert replica.readable(live) == live


def test_a_trickle_of_messages_does_not_leave_a_file_each(simulated):
    replica, live = Replica(simulated).create(), Ranges()
    for _ in range(40):
        live |= numbers_of(fill(replica, 1, size=1))
        replica.checkpoint(live)
    full = replica.used_bytes() // (SEGMENT_BYTES // 4)
    assert len(replica.files(".segment")) <= full + SMALL_ARCHIVES_MAX
    assert replica.readable(live) == live


def test_entries_stay_readable_for_a_follower_that_lags_but_not_without_limit(simulated):
    replica = Replica(simulated).create()
    written = fill(replica, 100)
    replica.checkpoint(Ranges(), keep_from=50)
    assert 1 < replica.open().log.first_index <= 50
    assert replica.ask(replica.log.read_entries, 50, 101, EVERYTHING) == written[49:]
    assert replica.ask(replica.log.read_entries, 1, 101, EVERYTHING) == []

    fill(replica, 1000)
    replica.checkpoint(Ranges(), keep_from=50)
    assert len(replica.files(".segment")) == KEPT_SEGMENTS_MAX


def test_entries_after_the_checkpoint_are_never_reclaimed(replica):
    written = fill(replica, 60)
    replica.checkpoint(Ranges(), index=20)
    assert replica.open().entries()[-40:] == written[20:]


def test_a_snapshot_stops_a_rewrite_that_would_drop_its_messages(simulated):
    replica = Replica(simulated).create()
    written = fill(replica, 40, size=9)
    sparse = Ranges.of(each.first for each in written)
    replica.log.checkpoint(40, b"", bytes, sparse, len, 41, True, lambda: None)
    replica.turn(2)
    held = replica.ask(replica.log.install, Checkpoint(50, 1, b"", b""))
    assert replica.readable(held) == held == numbers_of(written)


def test_fetched_bodies_share_files_and_go_when_dead(replica):
    (tail,) = replica.files(".segment")
    for first in range(100, 120):
        replica.ask(replica.log.add_bodies, [bodies(first, 1)])
    assert len(set(replica.files(".segment")) - {tail}) == 1
    assert replica.open().held == Ranges.span(100, 120)
    replica.checkpoint(Ranges())
    assert replica.files(".segment") == []


def test_rewriting_leaves_the_last_free_space_alone(simulated):
    replica = Replica(simulated).create()
    live = Ranges.of(each.first for each in fill(replica, 20, size=9))
    before = replica.files(".segment")
    simulated.capacity = simulated.used_bytes() + SEGMENT_BYTES
    replica.checkpoint(live)
    assert replica.files(".segment") == before
