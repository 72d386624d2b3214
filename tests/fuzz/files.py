"""A replica's manifest, checkpoint and segments, changed behind its back."""

from itertools import count
from random import Random
from unittest.mock import patch

from broker.ranges import Ranges
from broker.storage.errors import Damaged
from broker.storage.files import PREAMBLE
from broker.storage.segment import RECORDS_START
from tests.fuzz.edits import Edits
from tests.simulator.disk import SimulatedDisk
from tests.unit.storage.harness import Replica, bodies, numbers_of


def files(data):
    """Returns "damaged", "trimmed" or "intact". There is no fourth outcome."""
    markers = (f"marker{serial:02}" for serial in count())
    with patch("secrets.token_urlsafe", lambda size: next(markers)):
        return _change_and_open(Edits(data))


def _change_and_open(edits):
    disk = SimulatedDisk(Random(1))
    replica = Replica(disk, segment_bytes_max=1024).create()
    covered = replica.write(5)
    replica.checkpoint(live := numbers_of(covered))
    replica.ask(replica.log.add_bodies, [bodies(number, 2) for number in (10, 12, 14)])
    entries = replica.write(7, term=2)
    held = live | numbers_of(entries) | Ranges.span(10, 16)
    if at_rest := edits.one_in(2):
        replica.close()
    tail = replica.files(".segment")[-1]
    original = replica.contents()
    for _ in range(edits.below(3)):
        path = edits.pick(list(original))
        disk.remove(path)
        if not edits.one_in(16):
            disk.create(path)
            disk.write(path, 0, [_changed(original[path], original, edits)])
    changed = replica.contents()

    opened = False
    try:
        opened = replica.open()
        found = replica.entries()
        assert replica.readable(replica.held) == replica.held
    except Damaged:
        assert changed != original
        assert opened or replica.contents() == changed, "a refusal changed the files"
        replica.salvage()
        assert replica.readable(replica.held) == replica.held
        assert all(each in covered + entries or not each.command for each in replica.entries())
        return "damaged"
    log, lost = replica.log, entries[len(found) :]
    assert (log.replica_id, log.term, log.vote) == (42, 1, "a")
    assert replica.recovered == (5, 1, b"config", b"state 5")
    assert found + lost == entries and replica.held == held - numbers_of(lost)
    assert not lost or (not at_rest and changed[tail] != original[tail])
    return "trimmed" if lost else "intact"


def _changed(content, others, edits):
    """Besides noise, what a misdirected write or a careless restore does: its checksums hold."""
    if edits.one_in(8):
        return edits.pick(list(others.values()))
    marker = content[PREAMBLE.size : RECORDS_START]
    if marker.startswith(b"marker") and edits.one_in(3):
        records = content[RECORDS_START:].split(marker)[1:]
        return marker.join([content[:RECORDS_START], *edits.of_list(records)])
    return edits.of_bytes(content)
