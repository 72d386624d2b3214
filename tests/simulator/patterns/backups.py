"""Backups are made while messages come, go and die, and are restored with interruptions.

The promise: a backup that succeeds holds, in order, every message that was confirmed before it
began and not acked by its end, and none whose ack had committed before it began. It disturbs no
message. A restore that is repeated until it succeeds leaves just what the file holds.
"""

import asyncio
import io
import json
from collections import defaultdict
from contextlib import suppress
from functools import partial

from broker.backup.file import Begin, Encoder, End, Messages, read_records
from broker.backup.restoring import restore
from broker.backup.saving import Saved, save
from broker.protocol.chunks import Chunk, decode_chunk, encode_chunk
from broker.protocol.message import Outcome
from tests.simulator.cluster import USER
from tests.simulator.traffic import Traffic

TYPES = "classic", "mirrored", "quorum"
COPIES_MAX = 2
CHUNKS = 4
READING = "a backup is about to read the working queue"


def _read(file):
    """Its first record, and by queue its messages with their facts."""
    begin, *records = read_records(io.BytesIO(file))
    rows = defaultdict(list)
    for record in records:
        chunk = decode_chunk(record.chunk)
        rows[record.queue] += zip(chunk.messages, chunk.facts, strict=True)
    return begin, rows


def _file_of(begin, name, kind, rows):
    """A backup with these messages in a new queue, so that the original can stay in use. Its
    chunks are small, so that a fault can fall between them."""
    definitions = json.loads(begin.definitions)
    queue = {"vhost": "/", "name": name, "durable": True, "arguments": {"x-queue-type": kind}}
    definitions["queues"].append(queue)
    records = [Begin(begin.token, begin.time_ms, json.dumps(definitions).encode())]
    step = len(rows) // CHUNKS + 1
    for start in range(0, len(rows), step):
        messages, facts = map(list, zip(*rows[start : start + step], strict=True))
        records.append(Messages("/", name, len(facts), encode_chunk(Chunk(messages, facts))))
    return io.BytesIO(b"".join(map(Encoder().encode, [*records, End()])))


class Backups:
    waits = False

    def __init__(self, cast):
        self._cast, self._cluster, self._random = cast, cast.cluster, cast.random
        self._work = self._work_id = self._dead = None
        self._rejected = set()
        self._copies = {}  # The file of each.
        self._unfinished = None

    async def start(self):
        cluster, random = self._cluster, self._random
        # It is the older of the two, so a backup has read it by the time that a letter arrives.
        self._dead = await cluster.declare(
            "saved dead", via=random.choice(cluster.names), type=random.choice(TYPES)
        )
        self._work = await cluster.declare(
            "saved",
            via=random.choice(cluster.names),
            type=random.choice(TYPES),
            arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": self._dead.name},
        )
        self._work_id = cluster.queue_id(self._work.name)
        await self._work.confirm(10)
        await self._cast.play_with_client(self._publish, rounds=8)
        await self._cast.play_with_client(self._consume, rounds=8)
        await self._cast.play_with_client(self._back_up_or_restore, rounds=8)

    async def _publish(self, client):
        await self._cast.until_stirred(2)
        await self._work.publish(4, client=client, size=self._random.choice((0, 300)))

    async def _consume(self, client):
        ledger, acked = self._work.ledger, []
        reader, wanted = ledger.reader(), 3
        async with client.queue(self._work.name).consume(prefetch=3, idle=0.2) as messages:
            async for message in messages:
                line = reader.receive(message)
                await self._cluster.world.journal.wait_for(READING, within_s=1)
                if self._random.random() < 0.5:
                    self._rejected.add(line)
                    await message.nack(requeue=False)
                else:
                    line.settled = True
                    acked.append(line)
                    await message.ack()
                if not (wanted := wanted - 1):
                    break
        ledger.committed(it for it in acked if it not in self._rejected)

    async def _back_up_or_restore(self, client):
        await self._cast.until_stirred(2)
        if not self._unfinished:
            await self._back_up(client)
        if self._unfinished:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._random.choice((None, self._random.random()))):
                    await self._restore(client, self._unfinished)
                    self._unfinished = None

    async def _perform(self, client, operation, /, **arguments):
        """Slowly, so that much happens between the steps."""
        if arguments.get("id") == self._work_id and arguments["stop"] is None:
            self._cluster.note(READING)
        await self._cast.until_stirred(self._random.uniform(0, 0.2))
        return await client.call(operation, **arguments)

    async def _back_up(self, client):
        began_at, saved = self._cluster.loop.now, Saved()
        file = b"".join([piece async for piece in save(partial(self._perform, client), saved)])
        self._cluster.note(f"the backup from {began_at:.4f} has ended: {saved}")
        begin, rows = _read(file)
        letters = {self._work.ledger.lines[body] for (_, _, body), _ in rows[self._dead.name]}
        assert letters <= self._rejected, f"a backup invented dead letters among {letters}"
        # With a warning, one that was on the move may be missing.
        moved = self._rejected if saved.warnings else letters
        for queue in self._work, *self._copies:
            self._check(queue, rows[queue.name], began_at, moved)
        living = [(message, facts) for message, facts in rows[self._work.name] if not facts.death]
        if living and len(self._copies) < COPIES_MAX:
            self._plan_restore(begin, living)

    def _check(self, queue, rows, began_at, moved):
        lines, what = [queue.ledger.lines[body] for (_, _, body), _ in rows], f"of {queue.name}"
        assert len(set(lines)) == len(lines), f"a backup {what} has doubles: {lines}"
        for publisher in {line.publisher for line in lines}:
            numbers = [line.number for line in lines if line.publisher == publisher]
            assert numbers == sorted(numbers), f"a backup {what} is out of order: {lines}"
        for line in queue.ledger.lines.values():
            if line in lines:
                is_gone = line.gone_at is not None and line.gone_at < began_at
                assert not is_gone, f"a backup {what} holds {line}, which was acked before"
                assert line.outcome is not Outcome.REFUSED, f"a backup {what} holds refused {line}"
            elif line.confirmed_at is not None and line.confirmed_at < began_at:
                assert line.settled or line in moved, f"a backup {what} lacks {line}"

    def _plan_restore(self, begin, rows):
        self._unfinished = copy = Traffic(self._cluster, f"restored{len(self._copies)}")
        self._copies[copy] = _file_of(begin, copy.name, self._random.choice(TYPES), rows)
        for (_, _, body), _ in rows:
            copy.ledger.enter(0, body)

    async def _restore(self, client, copy):
        perform, lines = partial(self._perform, client), copy.ledger.lines.values()
        was_whole = bool(copy.confirmed)
        restored = await restore(perform, self._copies[copy], user=USER, only=("/", copy.name))
        assert restored.already <= len(lines), f"{copy.name} was restored twice: {restored}"
        if was_whole:
            assert restored.already == len(lines), f"{copy.name} forgot its restore: {restored}"
        for line in lines:
            copy.ledger.resolve(line, Outcome.CONFIRMED)

    async def reckon(self):
        cluster, work = self._cluster, self._work
        client = await work.client()
        for copy in self._copies:
            await cluster.until(partial(self._is_restored, client, copy), f"{copy.name} to load")
            came, saved = await copy.empty(), list(copy.ledger.lines.values())
            assert came == saved, f"{copy.name} was restored as {came}, and not {saved}"
        await cluster.until_shown(work.name, state="running", consumers=0)
        await work.empty()
        await cluster.until_shown(work.name, state="running", messages_dead_lettering=0)
        await cluster.until_shown(self._dead.name, state="running")
        for letter in await client.queue(self._dead.name).peek(1000):
            work.ledger.line_of(letter).settled = True
        work.ledger.check()

    async def _is_restored(self, client, copy):
        await self._restore(client, copy)
        return True
