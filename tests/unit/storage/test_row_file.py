"""Each frame of rows has two copies, whatever a power cut leaves of the last."""

import errno

import msgspec
import pytest

from broker.storage.journal_files import FRAMES_START, JOURNAL, frames
from broker.storage.row_file import PATH, RowFile
from tests.unit.storage.harness import content, flip, overwrite

WRITTEN = [[[1, "one"]], [[2, "two"]]]


@pytest.fixture
def file(simulated):
    simulated.make_directory(JOURNAL)
    simulated.sync_directory("")
    file = RowFile(simulated)
    file.rewrite(WRITTEN[0])
    file.seal()
    file.append(WRITTEN[1])
    return file


def starts(disk):
    data = content(disk, PATH)
    return [start for start, _, _ in frames(data[16:24], data)]


def after_restart(disk):
    """The file, once it has given back all that was written."""
    disk.power_cut()
    file = RowFile(disk)
    found = list(file.read(msgspec.msgpack.decode))
    assert found == [(changes, False) for changes in WRITTEN]
    return file


@pytest.mark.parametrize("torn", ["first", "second", "end"])
def test_a_torn_copy_is_no_damage_and_is_written_again(file, simulated, torn):
    whole, (*_, first, second) = content(simulated, PATH), starts(simulated)
    if torn == "end":
        simulated.cut_short(PATH, second + 5)
    else:
        flip(simulated, PATH, first if torn == "first" else second)
    file = after_restart(simulated)
    assert not file.was_damaged and file.takes_appends and file.check()
    simulated.power_cut()
    assert content(simulated, PATH) == whole


@pytest.mark.parametrize("copy", range(4))
def test_a_bad_copy_under_the_seal_is_damage(file, simulated, copy):
    file.seal()
    flip(simulated, PATH, starts(simulated)[copy] + 10)
    assert after_restart(simulated).was_damaged


def test_a_torn_copy_with_no_room_for_it_holds_up_no_start(file, simulated):
    simulated.cut_short(PATH, starts(simulated)[-1])
    simulated.fail_next("write", errno.ENOSPC)
    assert not after_restart(simulated).takes_appends
    assert after_restart(simulated).takes_appends


@pytest.mark.parametrize("start", [0, FRAMES_START - 8, FRAMES_START - 1, FRAMES_START])
@pytest.mark.parametrize("filler", [b"\0", b"x"])
@pytest.mark.parametrize("is_sealed", [False, True])
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_frame_with_a_damaged_marker_does_not_pass_for_the_last(
    file, simulated, start, filler, is_sealed, is_cut
):
    file.rewrite(WRITTEN[0])
    file.append(WRITTEN[1])
    if is_sealed:
        file.seal()
    if is_cut:
        simulated.cut_short(PATH, starts(simulated)[1])
    overwrite(simulated, PATH, start, filler * (FRAMES_START + 8 - start))
    file = RowFile(simulated)
    found = [frame.changes for frame in file.read(msgspec.msgpack.decode) if frame.changes]
    assert found in ([], WRITTEN) and (found or file.was_damaged)


@pytest.mark.parametrize("old_copies", [1, 2, 3])
def test_the_start_of_an_earlier_file_brings_back_no_row(file, simulated, old_copies):
    old = content(simulated, PATH)[: starts(simulated)[old_copies]]
    file.rewrite([[3, "new"]])
    file.append([[4, "new"]])
    file.seal()
    overwrite(simulated, PATH, 0, old)
    file = RowFile(simulated)
    assert not list(file.read(msgspec.msgpack.decode))
    assert file.was_damaged


@pytest.mark.parametrize("rows", [[], WRITTEN[0]])
def test_the_seal_of_an_earlier_file_says_nothing_of_a_new_one(file, simulated, rows):
    file.seal()
    file.rewrite(rows)
    file = RowFile(simulated)
    assert list(file.read(msgspec.msgpack.decode)) == ([(rows, False)] if rows else [])
    assert not file.was_damaged
