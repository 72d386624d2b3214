"""One journal under many logs: what it costs, and what its damage and failures cost."""

import errno
from contextlib import suppress
from itertools import count, product
from random import Random

import pytest
from msgpack import unpackb

from broker.ranges import Ranges
from broker.storage import journal
from broker.storage.entry import Checkpoint
from broker.storage.errors import Damaged, NewerFormat
from broker.storage.files import FORMAT_VERSION, preamble
from broker.storage.journal_files import DOUBTED, INDEX, JOURNAL_MAGIC, frames, load_index
from broker.storage.manifest import Manifest
from broker.storage.memory_store import MemoryStore
from broker.storage.store import remove_replica
from tests.simulator.disk import PowerCut, SimulatedDisk
from tests.unit.storage.harness import (
    EVERYTHING,
    Node,
    Replica,
    content,
    entry,
    flip,
    numbers_of,
    overwrite,
)

FIRST_FILE = "journal/0000000001.journal"


@pytest.fixture
def node(simulated):
    return Node(simulated, segment_bytes_max=1 << 20).start()


def founded(node, number):
    return [Replica(node, path=f"replicas/{at}").found() for at in range(number)]


def spans(node):
    data = content(node.disk, FIRST_FILE)
    return [(start, end) for start, end, _ in frames(data[16:24], data)]


def after_restart(node, replicas):
    """Each one's last index, or None if it is damaged."""
    node.disk.power_cut()
    node.start()
    found = []
    for replica in replicas:
        try:
            found.append(replica.open().log.last_index)
        except Damaged:
            found.append(None)
    return found


def test_every_logs_changes_share_one_write_one_sync_and_one_job(node, simulated):
    replicas = founded(node, 200)
    before = simulated.calls, simulated.syncs, node.jobs
    for replica in replicas:
        replica.log.append([entry(1), entry(2)])
        replica.log.set_vote(2, "b")
        replica.log.truncate(2)
    node.settle()
    for replica in replicas:
        replica.log.rest()
    node.settle()
    assert (simulated.calls - 2, simulated.syncs - 1, node.jobs - 1) == before
    assert {(it.log.durable_index, it.log.durable_term) for it in replicas} == {(1, 2)}
    assert simulated.paths() == [FIRST_FILE, INDEX]
    assert after_restart(node, replicas) == [1] * 200
    assert {(it.log.term, it.log.vote) for it in replicas} == {(2, "b")}


def test_a_large_batch_is_written_once(node, simulated):
    (replica,) = founded(node, 1)
    large = entry(1)._replace(payload=b"large" * 20_000)
    replica.log.append([large])
    node.settle()
    written = [large, *replica.append(1)]
    holders = [path for path in simulated.paths() if large.payload in content(simulated, path)]
    assert holders == replica.files(".segment")
    assert after_restart(node, [replica]) == [2] and replica.entries() == written


def test_a_replica_whose_directory_is_gone_does_not_come_back_as_it_once_was(node):
    (replica,) = founded(node, 1)
    replica.append(1)
    replica.write(1)
    remove_replica(node.disk, replica.path)
    assert node.start().replay.paths == []


def test_a_rollover_can_be_cut_anywhere():
    for calls in count():
        disk = SimulatedDisk(Random(calls))
        node = Node(disk).start()
        replicas = founded(node, 3)
        written = [replica.append(3) for replica in replicas]
        replicas[0].close()
        node.journal._file_bytes_max = 2000
        disk.interrupt_after(calls)
        try:
            node.idle()
        except PowerCut:
            is_done = False
        else:
            is_done = True
        after_restart(node, replicas)
        assert [replica.entries() for replica in replicas] == written
        if is_done:
            break
    assert calls > 40 and FIRST_FILE not in disk.paths()


@pytest.mark.parametrize("fault", ["cut", "zeros", "flip"])
def test_a_torn_last_frame_is_trimmed(node, simulated, fault):
    replicas = founded(node, 2)
    for replica in replicas:
        replica.append(2)
    start, end = spans(node)[-1]
    match fault:
        case "cut":
            simulated.cut_short(FIRST_FILE, end - 1)
        case "zeros":
            overwrite(simulated, FIRST_FILE, start, bytes(30))
        case "flip":
            flip(simulated, FIRST_FILE, end - 5)
    assert after_restart(node, replicas) == [2, 1]
    replicas[0].append(1)
    assert after_restart(node, replicas) == [3, 1]


@pytest.mark.parametrize("at_rest", [False, True])
def test_a_flipped_bit_anywhere_costs_only_the_replica_in_that_frame(node, simulated, at_rest):
    replicas = founded(node, 3)
    for replica in replicas * 2:
        replica.append(1, size=0)
    if at_rest:
        node.idle()
    image, damaged = simulated.copy(), spans(node)[: None if at_rest else -1]
    for number, (start, end) in enumerate(damaged):
        for offset in range(start, end, 7):
            simulated.restore(image)
            flip(simulated, FIRST_FILE, offset)
            expected = [None if at == number % 3 else 2 for at in range(3)]
            assert after_restart(node, replicas) == expected


def test_a_long_bad_stretch_costs_only_those_in_it_and_the_verdict_outlives_the_file(node):
    replicas = founded(node, 4)
    for replica in replicas:
        replica.append(1)
    replicas[3].append(20)
    (start, _), (_, end) = spans(node)[5:7]
    overwrite(node.disk, FIRST_FILE, start, bytes(end - start))
    assert after_restart(node, replicas) == [1, None, None, 21]
    node.idle()
    assert [path for path in node.disk.paths() if FIRST_FILE in path] == [FIRST_FILE + ".damaged-1"]
    assert after_restart(node, replicas) == [1, None, None, 21]


def test_a_salvage_takes_what_the_journal_still_has(node):
    (replica,) = founded(node, 1)
    written = replica.append(4)
    replica.log.set_vote(3, "c")
    node.settle()
    flip(node.disk, FIRST_FILE, spans(node)[2][0] + 40)
    assert after_restart(node, [replica]) == [None]
    entries = replica.salvage().entries()
    assert [entries[0], *entries[2:]] == [written[0], *written[2:]] and entries[1].size == 0
    replica.append(1, term=3)
    assert after_restart(node, [replica]) == [5] and replica.log.vote == "c"


@pytest.mark.parametrize("lost", [[FIRST_FILE], [FIRST_FILE, INDEX]])
def test_no_replica_is_trusted_once_the_journal_is_lost(node, simulated, lost):
    replicas = [Replica(node, path=f"replicas/{at}").create() for at in range(2)]
    replicas[0].append(1)
    for path in lost:
        simulated.delete(path)
    for _ in range(2):
        assert after_restart(node, replicas) == [None, None]
        node.idle()
    replicas[1].salvage().append(1)
    assert after_restart(node, replicas) == [None, 1]


def test_the_index_is_not_needed_to_find_the_frames(node, simulated):
    replicas = founded(node, 1)
    replicas[0].append(2)
    flip(simulated, INDEX, 40)
    assert after_restart(node, replicas) == [2]


def test_a_newer_journal_is_refused(node, simulated):
    overwrite(simulated, FIRST_FILE, 0, preamble(JOURNAL_MAGIC, FORMAT_VERSION + 1))
    with pytest.raises(NewerFormat):
        node.start()


def test_a_scrub_replaces_a_damaged_file_from_memory(node, simulated):
    replicas, found = founded(node, 1), []
    replicas[0].append(3)
    node.journal.scrub(found.append)
    node.settle()
    flip(simulated, FIRST_FILE, spans(node)[1][0] + 40)
    node.journal.scrub(found.append)
    node.idle()
    assert found == [None, FIRST_FILE] and after_restart(node, replicas) == [3]


def test_a_full_disk_fails_only_the_logs_in_that_frame_and_loses_nothing_reported(node, simulated):
    one, other = founded(node, 2)
    written = one.append(1) + one.append(2, sync=False)
    simulated.fail_next("write", errno.ENOSPC)
    node.journal._ahead_bytes = 0
    one.append(1)
    assert (one.failures[0].errno, other.failures, node.fatal) == (errno.ENOSPC, [], [])
    other.append(1)
    one.failures.clear()
    one.close()
    assert one.open().log.cached(1, 9, EVERYTHING) == written
    one.append(1)
    assert after_restart(node, [one, other]) == [4, 1]


def test_any_other_failure_stops_the_journal_for_good(node, simulated):
    one, other = founded(node, 2)
    simulated.fail_next_sync()
    one.append(1)
    calls = simulated.calls
    other.append(1)
    node.idle()
    assert [error.errno for error in node.fatal] == [errno.EIO] and simulated.calls == calls
    assert (one.log.durable_index, other.log.durable_index) == (0, 0)


@pytest.mark.parametrize("durable", [True, False])
def test_volatile_entries_are_reported_and_read_without_the_disk(node, simulated, durable):
    replica = Replica(node).found(durable)
    before = simulated.calls, node.jobs
    written = replica.append(50, sync=False)
    replica.log.release(50, 51, 1 << 60)
    assert replica.log.durable_index == 50 and replica.entries() == written
    assert replica.readable(numbers_of(written)) == numbers_of(written)
    assert (simulated.calls, node.jobs) == before


def test_volatile_messages_that_were_consumed_are_never_written(node, simulated):
    replica = Replica(node).found()
    written = replica.append(1) + replica.append(20, sync=False)
    replica.checkpoint(numbers_of([written[0], written[-1]]))
    written += replica.append(1, sync=False) + replica.append(1)
    stored = b"".join(content(simulated, path) for path in simulated.paths())
    assert [it.index for it in written if it.payload in stored] == [1, 21, 22, 23]
    assert after_restart(node, [replica]) == [23]


def test_a_log_that_is_not_durable_lives_and_ends_in_memory(node, simulated):
    before = simulated.calls, node.jobs
    replica = Replica(node).found(durable=False)
    written = replica.append(20)
    replica.log.set_vote(2, None)
    replica.log.truncate(20)
    replica.checkpoint(numbers_of(written[:1]))
    assert replica.readable(numbers_of(written)) == numbers_of(written[:1])
    assert replica.log.held_bytes < 1000
    replica.close()
    assert (simulated.calls, node.jobs) == before


@pytest.mark.parametrize("durable", [True, False])
def test_the_largest_holder_spills_when_memory_is_short(node, durable, monkeypatch):
    monkeypatch.setattr(journal, "HELD_BYTES_MAX", 20_000)
    large, small = (Replica(node, path=f"replicas/{at}").found(durable) for at in range(2))
    small.append(2, sync=False)
    written = large.append(10, sync=False)
    if not durable:
        large.checkpoint(numbers_of(written[1:]), index=5, keep_from=4)
    written += large.append(100, sync=False)
    assert large.log.held_bytes < 20_000 and node.disk.list_directory("replicas") == ["0"]
    assert large.readable(numbers_of(written[1:])) == numbers_of(written[1:])
    assert large.entries() == written[large.log.first_index - 1 :]


@pytest.mark.parametrize("size", [0, 9])
def test_volatile_entries_wait_once_the_disk_is_far_behind(node, monkeypatch, size):
    monkeypatch.setattr(journal, "HELD_BYTES_MAX", 100_000)
    replica = Replica(node).found(durable=False)
    stalled = []
    monkeypatch.setattr(node, "run", lambda *job: stalled.append(job))
    replica.append(900, size=size)
    assert stalled and replica.log.durable_index < 400
    monkeypatch.undo()
    node.run(*stalled[0])
    node.settle()
    assert replica.log.durable_index == 900
    replica.checkpoint(Ranges())
    assert replica.files(".segment") == []


def test_a_read_from_memory_does_not_overtake_one_from_the_disk(node):
    replica, answers = Replica(node).found(), []
    written = replica.write(1) + replica.append(1, sync=False)
    for each in written:
        replica.log.read_bodies(numbers_of([each]), 1, answers.extend)
    node.settle()
    assert [each.first for each in answers] == [each.first for each in written]


@pytest.mark.parametrize("path", [INDEX, FIRST_FILE])
def test_one_failed_read_at_a_start_costs_nothing(node, simulated, path):
    replicas = founded(node, 1)
    replicas[0].append(2)
    simulated.fail_next("read", path=path)
    assert after_restart(node, replicas) == [2]


def test_a_rollover_settles_a_volatile_entry_that_shared_a_frame(node):
    (replica,) = founded(node, 1)
    replica.log.append([entry(1)])
    replica.append(1, sync=False)
    node.journal._file_bytes_max = 100
    node.idle()
    node.journal._file_bytes_max = EVERYTHING
    replica.append(1)
    assert after_restart(node, [replica]) == [3]


def test_no_body_makes_a_torn_frame_pass_for_an_unreadable_one(node, simulated):
    (replica,) = founded(node, 1)
    replica.log.append([entry(1)._replace(payload=b"UNREAD! " * 600)])
    node.settle()
    flip(simulated, FIRST_FILE, spans(node)[-1][0])
    assert after_restart(node, [replica]) == [0]


def test_an_unreadable_last_frame_does_not_pass_for_a_torn_one(node, simulated, monkeypatch):
    (replica,) = founded(node, 1)
    replica.append(20)
    read, (bad, _) = simulated.read, spans(node)[-1]

    def read_around(path, offset, size):
        if path == FIRST_FILE and offset <= bad < offset + size:
            raise OSError(errno.EIO, "Input/output error")
        return read(path, offset, size)

    monkeypatch.setattr(simulated, "read", read_around)
    assert after_restart(node, [replica]) == [None]


def test_a_rollover_that_is_short_of_room_twice_costs_nothing(node, simulated):
    replicas = founded(node, 1)
    replicas[0].append(2)
    node.journal._file_bytes_max = 200
    sync_directory = simulated.sync_directory

    def fail_after_the_rename(path):
        if b"\x92\x94" in content(simulated, INDEX):  # It lists two files.
            raise OSError(errno.ENOSPC, "No space left on device")
        sync_directory(path)

    simulated.sync_directory = fail_after_the_rename
    node.journal.tick()
    node.settle()
    del simulated.sync_directory
    replicas[0].append(1)
    simulated.fail_next("write", errno.ENOSPC)
    node.journal.tick()
    node.settle()
    simulated.process_died()
    node.start()
    assert replicas[0].open().log.last_index == 3


def test_the_index_is_not_needed_just_after_a_rollover(node, simulated):
    replicas = founded(node, 1)
    replicas[0].append(20)
    node.journal._file_bytes_max = 4096
    node.idle()
    assert FIRST_FILE not in simulated.paths()
    simulated.sync_directory("journal")  # Or the power cut might bring the old file back.
    flip(simulated, INDEX, 40)
    assert after_restart(node, replicas) == [20]


def test_replicas_that_come_and_go_without_a_pause_do_not_put_off_a_rollover(node, simulated):
    node.journal._file_bytes_max = 4096
    node.journal._ahead_bytes = 0
    sizes = []

    def churn(error=None):
        assert error is None
        node.journal.forget(f"replicas/{len(sizes)}")
        sizes.append(simulated.used_bytes())
        if len(sizes) < 500:
            manifest = Manifest(node, f"replicas/{len(sizes)}")
            node.journal.found(
                MemoryStore(manifest, Checkpoint(0, 0, b"founders", b""), 4096), churn
            )

    churn()
    node.settle()
    assert len(sizes) == 500 and max(sizes) < 2 * 4096
    assert max(sizes) > 4096 and FIRST_FILE not in simulated.paths()
    assert node.start().replay.paths == []


def test_synced_entries_wait_once_their_own_files_are_far_behind(node, monkeypatch):
    monkeypatch.setattr(journal, "HELD_BYTES_MAX", 100_000)
    (replica,) = founded(node, 1)
    stalled = []
    monkeypatch.setattr(node, "run_first", node.run)
    monkeypatch.setattr(node, "run", lambda *job: stalled.append(job))
    replica.append(900)
    assert stalled and replica.log.durable_index < 400
    monkeypatch.undo()
    node.run(*stalled[0])
    node.settle()
    assert replica.log.durable_index == 900 and after_restart(node, [replica]) == [900]


def test_an_idle_journal_is_not_rolled_over_however_small_its_files(simulated):
    node = Node(simulated, journal_bytes_max=1).start()
    founded(node, 1)[0].append(1)
    node.idle()
    calls = simulated.calls
    node.idle()
    assert simulated.calls == calls


def test_a_frame_that_a_start_has_adopted_is_indexed_once_the_journal_is_idle(node, simulated):
    replicas = founded(node, 1)
    replicas[0].append(2)
    assert after_restart(node, replicas) == [2]
    node.idle()
    flip(simulated, FIRST_FILE, spans(node)[-1][0] + 40)
    assert after_restart(node, replicas) == [None]


def sleep(replica):
    """As when its row holds all of it."""
    replica.close()
    remove_replica(replica.disk, replica.path)
    replica.node.journal.forget(replica.path)
    replica.settle()


def lose_frames(node, start, stop):
    lost = spans(node)[start:stop]
    overwrite(node.disk, FIRST_FILE, lost[0][0], bytes(lost[-1][1] - lost[0][0]))


@pytest.mark.parametrize("at_rest", [False, True])
def test_a_replica_whose_end_was_in_a_bad_stretch_does_not_come_back_as_it_once_was(node, at_rest):
    one, other = founded(node, 2)
    one.append(3)
    sleep(one)
    if at_rest:
        node.idle()
    else:
        other.append(20)
    lose_frames(node, 3, 6)
    assert after_restart(node, [other]) == [0 if at_rest else 20]
    assert node.replay.paths == [other.path]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("count", [1, 2])
def test_a_woken_replica_in_a_bad_stretch_does_not_pass_for_its_earlier_self(node, count, restarts):
    (replica,) = founded(node, 1)
    replica.append(2)
    sleep(replica)
    if restarts:
        node.start()
    replica.found().append(count, term=2)
    node.idle()
    lose_frames(node, 3, None)
    assert after_restart(node, [replica]) == [None]


def test_an_index_that_had_no_room_is_tried_again_but_holds_up_no_stop(node, simulated):
    replicas, closed = founded(node, 1), []
    replicas[0].append(2)
    simulated.fail_next("create", errno.ENOSPC)
    node.idle()
    node.idle()
    flip(simulated, FIRST_FILE, spans(node)[-1][0] + 40)
    assert after_restart(node, replicas) == [None]
    founded(node, 1)[0].close()
    simulated.capacity = simulated.used_bytes()
    node.journal.close(lambda: closed.append(True))
    node.settle()
    assert closed


def begin_a_rollover(node, monkeypatch):
    """It cannot finish, since the jobs that settle the logs never end. Gives the new file."""
    monkeypatch.setattr(node, "run_first", node.run)
    monkeypatch.setattr(node, "run", lambda *_: None)
    node.journal._file_bytes_max = 100
    node.journal.tick()
    node.settle()
    node.journal._file_bytes_max = EVERYTHING
    return node.journal._file


def test_a_bad_stretch_in_the_new_file_does_not_revive_a_replica_of_the_old(node, monkeypatch):
    one, *others = founded(node, 1 + journal.SETTLING_MAX)
    one.append(3)
    new = begin_a_rollover(node, monkeypatch)
    start = new.size
    one.append(1)
    sleep(one)
    end = new.size
    others[0].append(20)
    monkeypatch.undo()
    overwrite(node.disk, new.path, start, bytes(end - start))
    assert after_restart(node, others) == [20, 0, 0]
    assert node.replay.paths == [it.path for it in others]


@pytest.mark.parametrize("lost_count", [1, 3])
def test_a_bad_stretch_in_the_new_file_spares_the_replicas_of_the_old(
    node, monkeypatch, lost_count
):
    replicas = founded(node, 2)
    replicas[0].append(3)
    new = begin_a_rollover(node, monkeypatch)
    replicas[1].append(20 if lost_count > 1 else 1)
    monkeypatch.undo()
    lost = list(frames(new.marker, content(node.disk, new.path)))[:lost_count]
    overwrite(node.disk, new.path, lost[0][0], bytes(lost[-1][1] - lost[0][0]))
    assert after_restart(node, replicas) == [3, None if lost_count > 1 else 1]


def in_doubt(node, lost):
    """Its files are as far as any roll says, and its last change was lost with the journal."""
    replica = Replica(node).create()
    node.idle()
    replica.append(1)
    for path in lost:
        node.disk.delete(path)
    assert after_restart(node, [replica]) == [None]
    return replica


@pytest.mark.parametrize("roll", ["of the next frame", "of a later frame", "of the index"])
@pytest.mark.parametrize("rolls_over", [False, True])
def test_a_doubt_outlives_damage_to_its_record(node, rolls_over, roll):
    replica = in_doubt(node, [FIRST_FILE])
    if rolls_over:
        node.idle()
        assert FIRST_FILE not in node.disk.paths()
    file = node.journal._file
    file.is_damaged = False  # Or a rollover would follow at once.
    founded(node, 1)[0].append(20)
    if roll == "of the index":
        node.idle()
    found = list(frames(file.marker, content(node.disk, file.path)))
    at = max(at for at, it in enumerate(found) if [DOUBTED, replica.path] in unpackb(it[2])[2])
    last = {"of the next frame": at, "of a later frame": at + 1, "of the index": -1}[roll]
    overwrite(node.disk, file.path, found[at][0], bytes(found[last][1] - found[at][0]))
    assert after_restart(node, [replica]) == [None]


def test_a_doubt_outlives_a_tear_in_its_record(node, simulated):
    replica = in_doubt(node, [FIRST_FILE])
    founded(node, 1)
    file = node.journal._file
    ((start, _, _),) = frames(file.marker, content(simulated, FIRST_FILE))
    flip(simulated, FIRST_FILE, start)
    assert after_restart(node, [replica]) == [None]


def test_a_doubt_outlives_damage_to_the_first_frame_of_a_new_journal(node, simulated):
    replica = in_doubt(node, [FIRST_FILE, INDEX])
    flip(simulated, FIRST_FILE, spans(node)[0][0])
    assert after_restart(node, [replica]) == [None]


def test_an_old_file_whose_marker_went_with_the_index_is_not_passed_over(node, monkeypatch):
    replica = Replica(node).create()
    replica.append(3)
    begin_a_rollover(node, monkeypatch)
    monkeypatch.undo()
    overwrite(node.disk, FIRST_FILE, 0, bytes(64))
    flip(node.disk, INDEX, 40)
    for _ in range(3):
        assert after_restart(node, [replica]) == [None]
        node.idle()


@pytest.mark.parametrize("seed", range(8))
def test_a_file_that_is_found_by_its_name_keeps_it_through_a_power_cut(seed):
    for calls in count():
        node = Node(disk := SimulatedDisk(Random(seed)))
        for path in "replicas", "replicas/of-format-1":  # So the first file starts with a frame.
            disk.make_directory(path)
        disk.interrupt_after(calls)
        with suppress(PowerCut):
            node.start()
            break
        disk.process_died()
        replicas = founded(node.start(), 1)
        replicas[0].append(1)
        assert after_restart(node, replicas) == [1]


def fail_reads(patch, disk, prefix):
    read = disk.read

    def read_the_rest(path, offset, size):
        if path.startswith(prefix):
            raise OSError(errno.EIO, "Input/output error")
        return read(path, offset, size)

    patch.setattr(disk, "read", read_the_rest)


def test_an_index_that_one_start_could_not_read_disowns_no_file_later(node, simulated, monkeypatch):
    replicas = founded(node, 1)
    node.journal._file_bytes_max = 1
    simulated.fail_next("rename", errno.ENOSPC, path=INDEX)  # So it does not name the new file.
    node.journal.tick()
    node.settle()
    with monkeypatch.context() as patch:
        fail_reads(patch, simulated, INDEX)
        assert after_restart(node, replicas) == [0] and len(node.replay.files) == 2
    replicas[0].append(2)
    assert after_restart(node, replicas) == [2]


def test_a_start_at_which_every_read_fails_costs_nothing(node, simulated, monkeypatch):
    replicas = founded(node, 1)
    replicas[0].append(2)
    with monkeypatch.context() as patch, suppress(OSError):
        fail_reads(patch, simulated, "")
        node.start()
    assert node.start().replay.paths == [replicas[0].path]
    assert after_restart(node, replicas) == [2]


def test_one_failed_read_of_the_index_does_not_make_damage_pass_for_a_tear(node, simulated):
    replicas = founded(node, 1)
    replicas[0].append(2)
    node.idle()
    flip(simulated, FIRST_FILE, spans(node)[-1][0] + 40)
    simulated.fail_next("read", path=INDEX)
    assert after_restart(node, replicas) == [None]


@pytest.mark.parametrize("fault", ["kill", "power cut", "full disk"])
def test_a_first_journal_that_takes_three_tries_puts_no_replica_in_doubt(fault):
    for seed, (first, second) in enumerate(product(range(30), repeat=2)):
        node = Node(disk := SimulatedDisk(Random(seed)))
        for path in "replicas", "replicas/of-format-1":
            disk.make_directory(path)
        for amount in first, second:
            if fault == "full disk":
                disk.capacity = 4 * amount
            else:
                disk.interrupt_after(amount)
            with suppress(PowerCut, OSError):
                node.start()
            disk.power_cut() if fault == "power cut" else disk.process_died()
        disk.capacity = EVERYTHING
        assert node.start().replay.pending == {}


@pytest.mark.parametrize("has_index", [False, True])
def test_an_unreadable_end_of_the_old_file_does_not_pass_for_a_tear(
    node, simulated, monkeypatch, has_index
):
    replica = Replica(node).create()
    replica.append(1)
    sync_directory, read = simulated.sync_directory, simulated.read

    def fail_after_the_rename(path):
        if b"\x92\x94" in content(simulated, INDEX):  # It lists two files.
            raise OSError(errno.ENOSPC, "No space left on device")
        sync_directory(path)

    def read_the_rest(path, offset, size):
        if (path == FIRST_FILE and offset + size > 4096) or (path == INDEX and not has_index):
            raise OSError(errno.EIO, "Input/output error")
        return read(path, offset, size)

    with monkeypatch.context() as patch:
        if has_index:  # The old file goes on beyond its size in an index that names the new one.
            patch.setattr(simulated, "sync_directory", fail_after_the_rename)
            begin_a_rollover(node, patch)
            replica.append(20)
        else:
            replica.append(20)
            begin_a_rollover(node, patch)
    simulated.process_died()
    with monkeypatch.context() as patch:
        patch.setattr(simulated, "read", read_the_rest)
        node.start()
    assert len(node.replay.files) == 2
    with pytest.raises(Damaged):
        replica.open()
    assert after_restart(node, [replica]) == [21]


@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_an_old_file_that_went_on_beyond_the_index_is_missed(node, simulated, monkeypatch, fault):
    replica = Replica(node).create()
    replica.append(1)
    replica.ask(replica.log.settle)  # So its files are as far as the index will say.
    sync_directory = simulated.sync_directory

    def fail_after_the_rename(path):
        if b"\x92\x94" in content(simulated, INDEX):  # It lists two files.
            raise OSError(errno.ENOSPC, "No space left on device")
        sync_directory(path)

    with monkeypatch.context() as patch:
        patch.setattr(simulated, "sync_directory", fail_after_the_rename)
        begin_a_rollover(node, patch)
        replica.append(3)
    simulated.process_died()
    assert len(load_index(simulated)) == 2
    simulated.delete(FIRST_FILE) if fault == "missing" else simulated.cut_short(FIRST_FILE, 30)
    for _ in range(2):
        assert after_restart(node, [replica]) == [None]
        node.idle()
    replica.salvage().append(1)
    assert after_restart(node, [replica]) == [2]


def test_a_tail_that_the_journal_shows_to_be_damaged_is_left_whole_for_a_salvage(node):
    (replica,) = founded(node, 1)
    batch = [entry(index)._replace(payload=b"%d" % index * 30_000) for index in (1, 2, 3)]
    replica.log.append(batch)
    node.settle()
    written = [*batch, *replica.append(1)]
    (tail,) = replica.files(".segment")
    flip(node.disk, tail, 1000)
    assert after_restart(node, [replica]) == [None]
    assert replica.salvage().entries()[1:] == written[1:]
