"""The file of dormant replicas' rows and its seal, damaged while their node is down."""

import asyncio
import logging
from functools import cache
from random import Random
from unittest.mock import patch

from broker.hosting.rows import Row, Rows, Summary, Whole
from broker.storage.journal_files import JOURNAL
from broker.storage.row_file import PATH, SEAL
from tests.fuzz.edits import Edits
from tests.fuzz.frames import contents, damage, frames_in
from tests.simulator.disk import SimulatedDisk


class _PromptDisk(SimulatedDisk):
    def run(self, job, done):
        done(job(), None)


def _row(queue_id, reign):
    """Of each kind by turns: with a directory or without, and with other replicas or alone."""
    whole = Whole(1, "a", reign, b"roster", b"state %d" % queue_id) if queue_id % 2 else None
    return Row(reign, 10 * reign, ("a", "b", "c") if queue_id % 3 else ("a",), Summary(7), whole)


# A step saves rows, or cancels that of one queue.
STEPS = [
    {queue_id: _row(queue_id, 1) for queue_id in range(1, 10)},
    *(1, 2, 3, {1: _row(1, 2), 10: _row(10, 1)}),
    *(6, {3: _row(3, 2), 2: _row(2, 2)}, 5, {11: _row(11, 1)}, 1),
]


def rows(data):
    """Returns "damaged", "trimmed" or "intact". There is no fourth outcome."""
    edits, disk = Edits(data), _PromptDisk(Random(1))
    sealed = edits.pick([len(STEPS), 5])
    image, history = _written(sealed)
    disk.restore(image)
    original = contents(disk)[PATH]
    changed = damage(disk, [PATH, PATH, SEAL], edits)
    left = contents(disk).get(PATH, b"")
    is_kept = [left[start:end] == original[start:end] for start, end, _ in frames_in(original)]
    has_copy = list(map(any, zip(is_kept[::2], is_kept[1::2], strict=True)))

    found, was_reported = _load(disk)
    assert _load(disk)[0] == found, "a second start found other rows"
    if found == history[-1]:
        return "intact"
    # The file's marker is in its header and in its first frame.
    assert not (all(has_copy) and is_kept[0]), "rows were lost though each frame had a copy"
    # Frames that neither the seal nor a later frame vouches for look as if never written.
    vouched = max((number for number, it in enumerate(has_copy, 1) if it), default=0)
    if SEAL not in changed:
        vouched = max(vouched, sealed)
    elif not is_kept[0]:
        vouched = 0
    possible = history[vouched:]
    if not was_reported:
        assert found in possible, f"rows were lost in silence, leaving {sorted(found)}"
        return "trimmed"
    for queue_id, row in found.items():
        assert row in [each.get(queue_id) for each in possible], f"{queue_id} came back as {row}"
    return "damaged"


def _load(disk):
    loaded = Rows(disk, lambda: None)
    with (
        patch("secrets.token_urlsafe", lambda size: "marker02"),
        patch.object(logging.getLogger("broker.hosting"), "error") as error,
    ):
        asyncio.run(loaded.load())
    return loaded.by_id, error.called


@cache
def _written(sealed):
    """The disk, and the rows after each number of steps."""
    disk, history = _PromptDisk(Random(1)), [{}]

    async def write():
        written = Rows(disk, lambda: None)
        for number, step in enumerate(STEPS, 1):
            await (written.save(step) if isinstance(step, dict) else written.cancel(step))
            history.append(dict(written.by_id))
            if number == sealed:
                await written.seal()

    disk.make_directory(JOURNAL)
    with patch("secrets.token_urlsafe", lambda size: "marker01"):
        asyncio.run(write())
    return disk.copy(), history
