"""A replica written in format 1, which every later version must open."""

import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from random import Random

import pytest

from broker.ranges import Ranges
from broker.storage import files
from broker.storage.entry import CONFIG, Checkpoint, Entry
from broker.storage.errors import Damaged, NewerFormat
from broker.storage.journal_files import INDEX, JOURNAL
from tests.simulator.disk import PowerCut, SimulatedDisk
from tests.unit.storage.harness import PATH, Replica, entry, flip, numbers_of


def test_format_1_opens(local, tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "data" / PATH)
    replica = Replica(local).open()
    assert (replica.log.replica_id, replica.log.term, replica.log.vote) == (42, 2, "b")
    assert replica.recovered == Checkpoint(2, 1, b"config", b"state 2")
    assert replica.entries() == [entry(3, term=2), Entry(4, 2, CONFIG, 0, 0, b"members", b"")]
    held = numbers_of([entry(1), entry(2), entry(3, term=2)]) | Ranges.span(5, 7)
    assert replica.held == replica.readable(held) == held


@pytest.mark.parametrize("change", ["entry", "vote"])
def test_format_1_does_not_hide_the_loss_of_its_first_journal(local, tmp_path, change):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "data" / PATH)
    replica = Replica(local).open()
    if change == "entry":
        replica.append(2, term=2)
    for term in 3, 4:
        replica.log.set_vote(term, "c")
        replica.settle()
    local.remove(JOURNAL)
    with pytest.raises(Damaged):
        Replica(local).open()


def test_the_index_is_not_needed_just_after_an_upgrade(local, tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "data" / PATH)
    Replica(local).open().append(1, term=2)
    flip(local, INDEX, 40)
    assert Replica(local).open().log.last_index == 5


def test_a_format_1_file_takes_no_new_record(local, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "data" / PATH)
    replica = Replica(local).open()
    before, entries = replica.contents(), replica.entries()
    entries += replica.write(1, term=2)
    after = replica.contents()
    assert [path for path in before if before[path] != after[path]] == [f"{PATH}/manifest"]
    assert Replica(local).open().entries() == entries

    monkeypatch.setattr(files, "FORMAT_VERSION", 1)
    for opener in Replica(local).open, Replica(local).salvage:
        with pytest.raises(NewerFormat):
            opener()
    assert replica.contents() == after


def test_format_1_outlives_a_cut_at_any_step_of_its_first_start():
    for calls in count():
        disk = SimulatedDisk(Random(calls))
        for directory in "replicas", PATH:
            disk.make_directory(directory)
        for file in (Path(__file__).parent / "format_1").iterdir():
            disk.create(f"{PATH}/{file.name}")
            disk.write(f"{PATH}/{file.name}", 0, [file.read_bytes()])
        disk.restore(disk.copy())
        disk.interrupt_after(calls)
        replica, reported, is_done = Replica(disk), 4, False
        with suppress(PowerCut):
            replica.open().append(1, term=2)
            reported = 5
            replica.ask(replica.log.settle)
            is_done = True
        disk.power_cut()
        entries = replica.open().entries()
        assert entries[0] == entry(3, term=2) and entries[-1].index >= reported
        assert entries[2:] in ([], [entry(5, term=2)])
        if is_done:
            break
