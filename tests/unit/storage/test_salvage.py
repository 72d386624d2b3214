"""A salvage keeps all that can be read, and a copy of what cannot."""

from itertools import count
from random import Random

import pytest

from broker.replication.roster import FOUNDER
from broker.storage.entry import GAP, NUMBER_BITS, Checkpoint, Entry
from broker.storage.errors import Damaged
from broker.storage.manifest import LIVE_RUNS_MAX
from tests.simulator.disk import PowerCut, SimulatedDisk
from tests.unit.storage.harness import PATH, Replica, bodies, content, flip, numbers_of, overwrite


def spoil(replica, spoiled):
    """Flip a bit in one entry's record, and return the file."""
    (path,) = (path for path, data in replica.contents().items() if spoiled.payload in data)
    flip(replica.disk, path, content(replica.disk, path).index(spoiled.payload))
    return path


def empty(index):
    return Entry(index, 1, GAP, 0, 0, b"", b"")


def test_a_bad_entry_becomes_an_empty_one_and_the_file_is_kept(replica, disk):
    written = replica.write(30)
    path = spoil(replica, written[4])
    damaged = content(disk, path)
    written[4] = empty(5)

    assert replica.salvage().entries() == written
    assert replica.held == numbers_of(written)
    assert (replica.log.term, replica.log.vote) == (1, "a")
    assert replica.log.replica_id not in (42, FOUNDER)
    written += replica.write(1)
    assert replica.open().entries() == written
    assert content(disk, f"{path}.damaged-1") == damaged


def test_entries_after_a_missing_segment_are_kept(replica, disk):
    written = replica.write(35)
    disk.remove(replica.files(".segment")[1])
    written[14:28] = map(empty, range(15, 29))
    assert replica.salvage().entries() == written


def test_a_junk_header_costs_no_record(replica, disk):
    written = replica.write(5)
    overwrite(disk, replica.files(".segment")[0], 0, b"junk" * 6)
    assert replica.salvage().entries() == written


def test_bodies_behind_the_checkpoint_are_checked_and_kept(replica):
    written = replica.write(30)
    replica.checkpoint(numbers_of(written))
    spoil(replica, written.pop(3))
    assert replica.salvage().recovered == Checkpoint(30, 1, b"config", b"state 30")
    assert replica.held == replica.readable(replica.held) == numbers_of(written)


def test_a_lost_checkpoint_is_made_again_from_the_bodies(replica, disk):
    written = replica.write(20)
    replica.checkpoint(numbers_of(written))
    later = replica.write(3)
    (path,) = replica.files(".checkpoint")
    flip(disk, path, 40)
    assert replica.salvage().recovered == Checkpoint(19, 1, b"", b"restated")
    assert replica.restated == (numbers_of(written), 0)
    assert replica.entries() == [empty(20), *later]
    assert replica.held == numbers_of(written + later)
    assert disk.exists(f"{path}.damaged-1")


def test_scattered_live_messages_cost_the_manifest_little_and_are_all_restated(replica, disk):
    written = replica.write(400)
    live = numbers_of(written[:100] + written[110:])
    replica.checkpoint(live)
    assert len(replica.log._writer.store.manifest.live[1]) == 2 * LIVE_RUNS_MAX
    flip(disk, replica.files(".checkpoint")[0], 40)
    assert replica.salvage().restated == (live, 0)


def test_a_lost_manifest_is_worked_out_from_the_other_files(replica, disk):
    written = replica.write(20)
    replica.checkpoint(numbers_of(written), index=16)
    written += replica.write(20, term=3)
    disk.remove(f"{PATH}/manifest")
    assert replica.salvage().entries() == written[16:]
    assert (replica.log.term, replica.recovered.index) == (3, 16)
    assert replica.held == numbers_of(written)


def test_segments_alone_are_enough(replica, disk):
    written = replica.write(20)
    for path in replica.files(".checkpoint") + replica.files("manifest"):
        disk.remove(path)
    assert replica.salvage().entries() == written


@pytest.mark.parametrize("spoiled", [4, 13, 20])
def test_a_second_salvage_without_a_manifest_keeps_what_the_first_saved(replica, disk, spoiled):
    written = replica.write(50)
    spoil(replica, written[spoiled])
    written[spoiled] = empty(spoiled + 1)
    assert replica.salvage().entries() == written
    disk.remove(f"{PATH}/manifest")
    assert replica.salvage().entries() == written


def with_a_rewritten_archive_after_a_whole_one(disk):
    replica = Replica(disk).create()
    written = replica.write(28)
    live = numbers_of(written[:14] + written[14::5])
    replica.checkpoint(live)
    assert len(replica.log._writer.store.numbers_held()) == len(live)
    later = replica.write(3)
    for path in replica.files(".checkpoint") + replica.files("manifest"):
        disk.remove(path)
    disk.sync_directory(PATH)
    return replica, live, later


def test_with_segments_alone_a_rewritten_archive_keeps_its_messages(disk):
    replica, live, later = with_a_rewritten_archive_after_a_whole_one(disk)
    assert replica.salvage().restated == (live, 0)
    assert replica.entries() == [*map(empty, range(15, 29)), *later]


def test_archives_alone_give_the_term_so_that_no_number_is_used_again(replica, disk):
    replica.ask(replica.log.add_bodies, [bodies(7 << NUMBER_BITS, 2)])
    disk.remove(f"{PATH}/manifest")
    assert replica.salvage().log.term == 7


def salvages_cut_short(prepare):
    """Yields a replica and what it should hold for each step at which the power can fail."""
    for calls in count():
        disk = SimulatedDisk(Random(calls))
        replica, *expected = prepare(disk)
        disk.interrupt_after(calls)
        try:
            replica.salvage()
            break
        except PowerCut:
            disk.power_cut()
        try:
            replica.open()
        except Damaged:
            replica.salvage()
        yield replica, *expected
    assert calls > 20


@pytest.mark.parametrize("in_journal", [0, 40])
@pytest.mark.parametrize("manifest_lost", [False, True])
def test_an_interrupted_salvage_can_be_run_again(manifest_lost, in_journal):
    def prepare(disk):
        replica = Replica(disk).create()
        written = replica.write(20) + replica.append(in_journal)
        spoil(replica, written[4])
        written[4] = empty(5)
        if manifest_lost:
            disk.delete(f"{PATH}/manifest")
        return replica, written

    for replica, written in salvages_cut_short(prepare):
        assert replica.entries() == written


def test_an_interrupted_salvage_of_entries_that_only_the_journal_has_can_be_run_again():
    def prepare(disk):
        replica = Replica(disk).create()
        written = replica.append(60)
        disk.delete(f"{PATH}/manifest")
        return replica, written

    for replica, written in salvages_cut_short(prepare):
        assert replica.entries() == written


def test_an_interrupted_salvage_of_segments_alone_can_be_run_again():
    for replica, live, later in salvages_cut_short(with_a_rewritten_archive_after_a_whole_one):
        assert replica.restated == (live, 0)
        assert replica.entries() == [*map(empty, range(15, 29)), *later]
        assert replica.readable(live) == live
