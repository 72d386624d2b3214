"""What fuzzing has found, each as the plainest case of its kind."""

import asyncio
import tracemalloc
from random import Random

import msgpack
import pytest

from broker.protocol.errors import ProtocolError
from broker.protocol.frames import CLIENT_PREAMBLE, FrameReader
from broker.protocol.native import LOGIN_FRAME_BYTES_MAX
from broker.storage import journal_files
from broker.storage.errors import Damaged
from broker.storage.files import PREAMBLE, save_document
from broker.storage.journal_files import FORGOTTEN, FRAMES_START
from broker.storage.records import record_bytes
from broker.storage.replay import Replay
from broker.storage.segment import RECORDS_START
from tests.fuzz.edits import DEEP
from tests.fuzz.frames import frames_in
from tests.simulation.steps.raw import HELLO, Raw, frame
from tests.simulator.cluster import story
from tests.simulator.disk import SimulatedDisk
from tests.unit.storage.harness import Replica, content, numbers_of, overwrite


@pytest.fixture
def replica():
    return Replica(SimulatedDisk(Random(1))).create()


@pytest.mark.parametrize("behind_the_checkpoint", [False, True])
@pytest.mark.parametrize(("source", "target"), [(0, 1), (2, 1), (1, 2)])
def test_a_whole_record_in_the_wrong_place_is_damage(
    replica, behind_the_checkpoint, source, target
):
    written = replica.write(3)
    held, size = numbers_of(written), record_bytes(written[0])
    if behind_the_checkpoint:
        replica.checkpoint(held)
    replica.close()
    (path,) = replica.files(".segment")
    record = replica.disk.read(path, RECORDS_START + source * size, size)
    overwrite(replica.disk, path, RECORDS_START + target * size, record)
    with pytest.raises(Damaged, match=path):
        replica.open().readable(held)
    assert replica.salvage().readable(held) == held - numbers_of([written[target]])


@pytest.mark.parametrize(
    ("name", "other"), [("manifest", "checkpoint"), ("checkpoint", "manifest")]
)
@pytest.mark.parametrize("zeroed", [False, True])
def test_another_document_or_an_empty_one_is_damage(replica, name, other, zeroed):
    disk, (path,), (other_path,) = replica.disk, replica.files(name), replica.files(other)
    data = content(disk, other_path)
    disk.cut_short(path, 0)
    overwrite(disk, path, 0, data[: PREAMBLE.size] + bytes(12) if zeroed else data)
    with pytest.raises(Damaged, match=path):
        replica.open()
    assert replica.salvage().log.last_index == 0


@story(nodes=1, started=False)
async def test_another_document_in_place_of_the_identity_is_damage(cluster):
    save_document(cluster["a"].disk, "node", {"term": 1})
    with pytest.raises(Damaged, match="node is damaged"):
        await cluster.start("a")


def test_arrays_that_lie_about_their_length_take_no_memory():
    size = LOGIN_FRAME_BYTES_MAX
    packed = ((b"\xdc" + size.to_bytes(2)) * 1000).ljust(size, b"\0")
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match="not valid msgpack"):
            list(FrameReader(size).feed(size.to_bytes(4) + packed))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * size


@pytest.mark.parametrize("value", [DEEP, msgpack.Timestamp(1)], ids=["deep", "extension"])
@story(nodes=1)
async def test_a_client_cannot_leave_what_would_break_everybodys_listings(cluster, value):
    await cluster.declare("q")
    raw = await Raw.open(CLIENT_PREAMBLE + frame("hello", HELLO | {"properties": {"k": value}}))
    assert "precondition_failed: invalid client properties" in await raw.last_words()
    raw = await Raw.open(login=True)
    for key in ("k", "x-priority"):
        answer = await raw.ask("consume", 1, 1, "q", {"arguments": {key: value}})
        assert answer[:3] == ["error", 1, "precondition_failed"]
    assert (await cluster.show("q"))["consumers"] == 0


@story(nodes=1, dormant_after_s=5)
async def test_damage_to_a_dormant_queues_last_frames_brings_back_no_acked_message(cluster):
    async with await cluster.client() as client:
        queue = await client.declare_queue("q", type="quorum")
        await queue.publish(b"acked")
        disk, path = cluster["a"].disk, "journal/0000000001.journal"
        start = frames_in(content(disk, path))[-1][1]
        await (await queue.get()).ack()
    await cluster.until_shown("q", dormant=True)
    await asyncio.sleep(3)
    await cluster.stop("a")
    forgotten = msgpack.packb([FORGOTTEN, cluster.directory("q")])
    (end,) = (end for _, end, it in frames_in(content(disk, path)) if forgotten in bytes(it))
    overwrite(disk, path, start, bytes(end - start))
    await cluster.restart("a")
    assert await (await cluster.client()).queue("q").get() is None


@story(nodes=1, dormant_after_s=5)
async def test_a_damaged_marker_does_not_make_the_first_rows_pass_for_the_last(cluster):
    for name in "first", "second":
        await cluster.declare(name)
        await cluster.until_shown(name, dormant=True)
    await asyncio.sleep(3)
    await cluster.stop("a")
    overwrite(cluster["a"].disk, "journal/dormant", FRAMES_START - 2, b"????")
    await cluster.restart("a")
    await cluster.until_shown("second", state="running", within_s=5)


def test_a_position_that_cannot_be_counted_on_from_is_damage():
    disk = SimulatedDisk(Random(1))
    disk.make_directory(journal_files.JOURNAL)
    record = journal_files.CHANGED, "replicas/1", 1, 2**64 - 1, []
    file = journal_files.new_file(disk, 1, [record])
    journal_files.save_index(disk, [file.row()])
    replay = Replay(disk, 1 << 20)
    assert replay.files[0].is_damaged and replay.unused_position == 0
