"""Torn writes are trimmed. Damage is named and left as it is."""

from random import Random

import pytest

from broker.ranges import Ranges
from broker.storage.errors import Damaged, NewerFormat
from broker.storage.files import FORMAT_VERSION, preamble
from broker.storage.records import encode_header, record_bytes, record_of
from broker.storage.segment import RECORDS_START
from tests.simulator.disk import PowerCut, SimulatedDisk
from tests.unit.storage.harness import PATH, Replica, directly, entry, flip, numbers_of, overwrite


def assert_refused_untouched(replica, path, error=Damaged):
    before = replica.contents()
    with pytest.raises(error) as raised:
        replica.open()
    assert raised.value.path == path and path in str(raised.value)
    assert replica.contents() == before


@pytest.mark.parametrize("fault", ["cut in the header", "cut in the body", "zeros", "junk"])
def test_a_torn_last_write_is_trimmed(replica, disk, fault):
    written = replica.write(5)
    (path,) = replica.files(".segment")
    end = disk.size(path)
    start = end - record_bytes(written[-1])
    match fault:
        case "cut in the header":
            disk.truncate(path, start + 20)
        case "cut in the body":
            disk.truncate(path, end - 1)
        case "zeros":
            overwrite(disk, path, end - 30, bytes(5000))
        case "junk":
            overwrite(disk, path, start, Random(1).randbytes(500))

    assert replica.open().entries() == written[:4]
    assert disk.size(path) == start
    rewritten = replica.write(2, term=2)
    assert replica.open().entries() == written[:4] + rewritten


def test_whole_records_behind_a_hole_in_the_same_write_are_trimmed_too(replica, disk):
    written = replica.write(1)
    (path,) = replica.files(".segment")
    start = disk.size(path)
    with directly():
        replica.log.append([entry(2), entry(3), entry(4)])
        replica.settle()
    overwrite(disk, path, start, bytes(100))
    assert replica.open().entries() == written


def test_a_body_that_imitates_a_record_does_not_make_a_torn_write_damage(replica, disk):
    written = replica.write(1)
    (path,) = replica.files(".segment")
    start = disk.size(path)
    imitation = encode_header(b"12345678", 1 << 20, record_of(entry(3, size=0)))
    with directly():
        replica.log.append([entry(2)._replace(payload=imitation)])
        replica.settle()
    overwrite(disk, path, start, bytes(20))
    assert replica.open().entries() == written


@pytest.mark.parametrize("offset", [0, 9, 20, 50, 65, 200])
def test_a_later_write_proves_that_a_bad_record_is_damage(replica, disk, offset):
    replica.write(2)
    (path,) = replica.files(".segment")
    flip(disk, path, RECORDS_START + offset)
    assert_refused_untouched(replica, path)


@pytest.mark.parametrize("ending", ["rest", "close", "restart and rest"])
def test_once_at_rest_even_the_last_write_is_not_in_doubt(replica, disk, ending):
    replica.write(2)
    if ending == "close":
        replica.close()
    else:
        (replica if ending == "rest" else replica.open()).log.rest()
        replica.settle()
    (path,) = replica.files(".segment")
    flip(disk, path, disk.size(path) - 1)
    assert_refused_untouched(replica, path)


@pytest.mark.parametrize("which", [0, 1, -1])
@pytest.mark.parametrize("fault", ["missing", "empty", "shortened", "junk header", "flipped"])
def test_a_segment_that_lost_synced_data_is_damage(replica, disk, which, fault):
    replica.write(35)
    replica.close()
    path = replica.files(".segment")[which]
    match fault:
        case "missing":
            disk.remove(path)
        case "empty":
            disk.truncate(path, 0)
        case "shortened":
            disk.truncate(path, disk.size(path) - record_bytes(entry(20)))
        case "junk header":
            overwrite(disk, path, 0, b"junk" * 6)
        case "flipped":
            flip(disk, path, disk.size(path) // 2)
    assert_refused_untouched(replica, path)


def test_the_loss_of_the_newest_segment_shows_without_a_clean_stop(replica, disk):
    replica.write(20)
    path = replica.files(".segment")[-1]
    disk.remove(path)
    assert_refused_untouched(replica, path)


def test_a_segment_that_was_never_taken_into_use_is_deleted(replica, disk):
    written = replica.write(3)
    before = replica.files()
    disk.create(f"{PATH}/0000000003.segment")
    assert replica.open().entries() == written
    assert replica.files() == before


@pytest.mark.parametrize("name", [".checkpoint", "manifest"])
@pytest.mark.parametrize("fault", ["missing", "empty", "shortened", "flipped"])
def test_a_bad_checkpoint_or_manifest_is_damage(replica, disk, name, fault):
    replica.checkpoint(numbers_of(replica.write(3)))
    (path,) = replica.files(name)
    match fault:
        case "missing":
            disk.remove(path)
        case "empty":
            disk.truncate(path, 0)
        case "shortened":
            disk.truncate(path, disk.size(path) - 1)
        case "flipped":
            flip(disk, path, disk.size(path) // 2)
    assert_refused_untouched(replica, path)


def test_no_flipped_bit_in_any_file_goes_unnoticed(simulated):
    replica = Replica(simulated).create()
    replica.write(2, size=1)
    replica.close()
    for path in replica.files():
        for offset in range(simulated.size(path)):
            flip(simulated, path, offset)
            assert_refused_untouched(replica, path)
            flip(simulated, path, offset)


@pytest.mark.parametrize("name", [".segment", ".checkpoint", "manifest"])
def test_a_newer_format_is_refused_untouched(replica, disk, name):
    replica.write(3)
    (segment,) = replica.files(".segment")
    overwrite(disk, segment, disk.size(segment), b"a torn write")
    (path,) = replica.files(name)
    overwrite(disk, path, 0, preamble(disk.read(path, 0, 8), FORMAT_VERSION + 1))
    assert_refused_untouched(replica, path, NewerFormat)
    before = replica.contents()
    with pytest.raises(NewerFormat):
        replica.salvage()
    assert replica.contents() == before


def test_a_restart_reads_only_what_follows_the_checkpoint(simulated):
    replica = Replica(simulated, segment_bytes_max=64 * 1024).create()
    backlog = replica.write(500, size=9)
    replica.checkpoint(numbers_of(backlog))
    backlog += replica.write(3)
    replica.open()  # Trims the zeros that the journal had written ahead.
    before = simulated.bytes_read
    assert replica.open().held == numbers_of(backlog)
    assert simulated.bytes_read - before < replica.used_bytes() / 20


def test_damage_behind_the_checkpoint_fails_the_read_that_meets_it(replica, disk):
    live = numbers_of(replica.write(30))
    replica.checkpoint(live)
    path = replica.files(".segment")[0]
    flip(disk, path, 2000)
    with pytest.raises(Damaged, match=path):
        replica.open().readable(live)


@pytest.mark.parametrize("seed", range(10))
def test_what_a_restart_adopts_from_the_page_cache_outlives_a_power_cut(seed):
    disk = SimulatedDisk(Random(seed))
    replica = Replica(disk).create()
    written = [*replica.write(4), entry(5)]
    with directly(), pytest.raises(PowerCut):
        replica.log.append(written[-1:])
        disk.interrupt_after(1)
        replica.settle()
    disk.process_died()
    assert replica.open().log.durable_index == 5
    disk.power_cut()
    assert replica.open().entries() == written


@pytest.mark.parametrize("seed", range(10))
def test_truncated_entries_never_come_back(seed):
    disk = SimulatedDisk(Random(seed))
    replica = Replica(disk).create()
    written = replica.write(30)
    replica.log.rest()
    replica.log.truncate(5)
    replacement = replica.write(1, term=2)
    disk.power_cut()
    assert replica.open().entries() == written[:4] + replacement


def test_a_full_disk_leaves_no_damage_and_does_not_stop_a_restart(simulated):
    replica = Replica(simulated).create()
    written = replica.write(20)
    simulated.capacity = simulated.used_bytes() + 100
    replica.write(1)
    assert "No space left" in str(replica.failures[0])
    assert replica.log.durable_index == 20

    simulated.capacity = 0
    assert replica.open().entries() == written
    simulated.capacity = simulated.used_bytes() + 1000
    replica.checkpoint(Ranges())
    assert replica.files(".segment") == []
