"""A replica written in format 1, which every later version must open."""

import shutil
from pathlib import Path

from broker.ranges import Ranges
from broker.storage.entry import CONFIG, Checkpoint, Entry
from tests.unit.storage.harness import PATH, Replica, entry, numbers_of


def test_format_1_opens(local, tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "data" / PATH)
    replica = Replica(local).open()
    assert (replica.log.replica_id, replica.log.term, replica.log.vote) == (42, 2, "b")
    assert replica.recovered == Checkpoint(2, 1, b"config", b"state 2")
    assert replica.entries() == [entry(3, term=2), Entry(4, 2, CONFIG, 0, 0, b"members", b"")]
    held = numbers_of([entry(1), entry(2), entry(3, term=2)]) | Ranges.span(5, 7)
    assert replica.held == replica.readable(held) == held
