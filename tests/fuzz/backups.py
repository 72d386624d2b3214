"""A backup file that is damaged, or forged with the right checksums, and then restored."""

import asyncio
import io
import json
import struct
import zlib
from contextlib import suppress
from functools import cache

import msgpack

from broker.backup.restoring import restore
from broker.backup.saving import Saved, save
from broker.client import AccessRefused, BrokerError, PreconditionFailed
from tests.fuzz.edits import Edits
from tests.fuzz.frames import forged
from tests.simulator.cluster import USER, simulate

START_BYTES = 10
FRAME = struct.Struct(">II")
# What a restore leaves in each queue, in the order of delivery.
HELD = {
    "q": [b"urgent", b"returned", b"keyed", b"delayed"],
    "dead": [b"rejected"],
    "plain": [b"1", b"2"],
}
DELAY_S = 2


def backup(data):
    """Any change is refused before the broker is asked anything. Returns whether it restored."""
    edits, pieces = Edits(data), _written()
    original = b"".join(pieces)
    if edits.one_in(4):
        pieces = edits.of_list(pieces)
    changed = b"".join(pieces)
    for _ in range(1 + edits.below(3)):
        changed = edits.of_bytes(changed)
    if changed == original:
        assert _restored_whole() == HELD
        return True

    async def perform(operation, **arguments):
        raise AssertionError(f"a damaged backup led to {operation}")

    try:
        asyncio.run(restore(perform, io.BytesIO(changed), user=USER, only=_only(edits)))
    except PreconditionFailed as error:
        assert "backup" in str(error)
        return False
    raise AssertionError("a damaged backup was accepted")


def backup_forged(data):
    """It may be believed or refused, and must harm nothing. Returns whether it restored."""
    edits, (first, *rest) = Edits(data), _written()
    records = [piece[FRAME.size :] for piece in (first[START_BYTES:], *rest)]
    only = _only(edits)
    for at in {edits.below(len(records)) for _ in range(edits.below(3))}:
        records[at] = _forged_record(records[at], edits)
    if edits.one_in(8):
        records = edits.of_list(records)
    file, checksum = first[:START_BYTES], 0
    for record in records:
        file += FRAME.pack(len(record), checksum := zlib.crc32(record, checksum)) + record
    return _restore(file, only) is not None


def _only(edits):
    return ("/", "q") if edits.one_in(4) else None


def _forged_record(record, edits):
    """Most edits reach inside the definitions or the chunk, which is the record's last field."""
    fields = msgpack.unpackb(record)
    if len(fields) == 1 or edits.one_in(4):
        return forged(record, edits)
    if fields[0] == 0:
        inner = edits.of_encoded(json.loads(fields[-1]), lambda it: json.dumps(it).encode())
    else:
        inner = forged(fields[-1], edits)
    return msgpack.packb([*fields[:-1], inner])


@cache
def _restored_whole():
    return _restore(b"".join(_written()), None)


def _restore(file, only):
    """The bodies in each queue after a restart, or None if the file was refused."""
    found, refusals = {}, []

    async def tell(cluster):
        client = await cluster.client(timeout=10)
        bystander = await client.declare_queue("bystander")
        await bystander.publish(b"before")
        try:
            await restore(client.call, io.BytesIO(file), user=USER, only=only)
        except BrokerError as error:
            refusals.append(error)
        await cluster.restart("a")
        await asyncio.sleep(DELAY_S + 5)
        for name in HELD:
            found[name] = []
            with suppress(BrokerError):  # The file may have renamed it, or set permissions.
                while message := await client.queue(name).get():
                    found[name].append(message.body)
                    await message.ack()
        with suppress(AccessRefused):
            assert (await bystander.get()).body == b"before"
        assert not cluster.logged("ERROR")

    simulate(tell, seed=2, nodes=1)
    return None if refusals else found


@cache
def _written():
    """The file, a record at a time."""
    pieces = []

    async def tell(cluster):
        client = await cluster.client()
        dying = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
        arguments = {"x-delivery-limit": 9, "x-max-priority": 5, **dying}
        queue = await client.declare_queue("q", type="quorum", arguments=arguments)
        await client.declare_queue("dead")
        await queue.bind(await client.declare_exchange("x", type="topic"), routing_key="#")
        await client.call("policy.set", name="p", pattern="^plain", definition={"max-length": 9})
        await (await client.declare_queue("plain")).publish_many(HELD["plain"])
        await queue.publish_many([b"rejected", b"returned"], priority=0)
        await (await queue.get()).nack(requeue=False)
        await (await queue.get()).nack()
        await queue.publish(b"keyed", order_key="k", expiration=600_000, priority=0)
        await queue.publish(b"delayed", delay=1000 * DELAY_S, priority=0)
        await queue.publish(b"urgent", priority=5, headers={"k": 1})
        await cluster.until_shown("dead", messages=1)
        pieces.extend([piece async for piece in save(client.call, Saved())])

    simulate(tell, seed=1, nodes=1)
    return pieces
