"""Reads a queue for a backup, and loads one into it. Each call is safe to repeat."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from broker.protocol.chunks import Chunk, Facts, encode_chunk
from broker.protocol.errors import PreconditionFailed, Unavailable
from broker.protocol.message import Message, pack_messages
from broker.queues.deaths import OWN_HISTORY
from broker.queues.jobs.host import JobHost, claimed_backlog, require_incarnation, serving
from broker.queues.jobs.scanning import scan
from broker.queues.leader.backlog import Backlog
from broker.queues.marks import Mark, as_queue_reads
from broker.queues.replicated import commands
from broker.queues.replicated.columns import read_columns
from broker.ranges import Ranges

# A chunk is no larger unless it has only one message, so it fits any node's frames.
_CHUNK_BYTES_MAX = 700 << 10
_OWN_HISTORY = OWN_HISTORY.encode()

# The incarnation, where to go on from and to stop, `Outbox.departures`, and counted chunks.
Step = tuple[int, int, int, int, list[tuple[int, bytes]]]


async def read(
    host: JobHost, incarnation: int | None, start: int, stop: int | None, letters_only: bool
) -> Step:
    """The next messages by number, whatever their state. The first call finds where to stop."""
    if incarnation is not None:
        require_incarnation(host, incarnation)
    state = host.state
    found, start, stop = await scan(host, state.live, start, stop)
    if not found:
        return host.incarnation, start, stop, state.outbox.departures, []
    if letters_only:
        found = {number: it for number, it in found.items() if _OWN_HISTORY in it[1]}
    numbers = Ranges.of(sorted(found)) & state.live
    rows = zip(
        map(found.__getitem__, numbers), _facts(host, claimed_backlog(host), numbers), strict=True
    )
    chunks = [(len(chunk.facts), encode_chunk(chunk)) for chunk in _chunks(rows)]
    return host.incarnation, start, stop, state.outbox.departures, chunks


def _facts(host: JobHost, backlog: Backlog, numbers: Ranges) -> Iterator[Facts]:
    state = host.state
    attempts = {n: count for count, group in state.attempts.items() for n in numbers & group}
    held = (numbers & state.queued) - backlog.waiting.among(numbers)
    redelivered = set(held | (numbers & backlog.dispatcher.redelivered))
    delayed = set(numbers & state.delayed)
    deaths = {
        number: (parcel.reason, parcel.time_ms)
        for parcel in state.outbox.parcels_of(state.outbox.numbers_of(numbers))
        for number in range(parcel.start, parcel.stop)
    }
    for number in numbers:
        arrived_ms = state.table.arrival_ms(number)
        facts = Facts(
            arrived_ms, attempts.get(number, 0), number in redelivered, death=deaths.get(number)
        )
        if number in delayed:
            facts.due_ms = state.table.due_ms(number)
            facts.ttl_start_ms = state.table.ttl_start_ms(number)
        yield facts


def _chunks(rows: Iterator[tuple[Message, Facts]]) -> Iterator[Chunk]:
    chunk, size = Chunk([], []), 0
    for message, facts in rows:
        own_size = sum(map(len, message))
        if chunk.facts and size + own_size > _CHUNK_BYTES_MAX:
            yield chunk
            chunk, size = Chunk([], []), 0
        chunk.messages.append(message)
        chunk.facts.append(facts)
        size += own_size
    if chunk.facts:
        yield chunk


async def begin(host: JobHost, token: bytes, claims: bool) -> int:
    """Returns how many of that backup's messages it has had. It must have no others."""
    host.run(serving(host).lifetime.note_use)
    if claims:
        host.run(lambda: host.propose(commands.BeginRestore(token)))
    await host.barrier()
    own_token, position = host.state.restored
    if own_token != token and (claims or host.state.live):
        raise PreconditionFailed(f"{host.label} has other messages: purge it, or delete it, first")
    return position if own_token == token else 0


async def load(
    host: JobHost,
    token: bytes,
    position: int,
    messages: Sequence[Message],
    marks: Sequence[Mark],
    facts: Sequence[Any],
) -> None:
    claimed_backlog(host)
    queue, payload = serving(host), pack_messages(messages)
    host.run(queue.lifetime.note_use)
    if not host.take_room(len(payload)):
        raise Unavailable(f"the disk of {host.label} is too full")
    runs = [(len(list(run)), as_queue_reads(mark, host.settings)) for mark, run in groupby(marks)]
    columns = read_columns(payload, runs, 0, 0)
    sizes = [len(body) for _, _, body in messages]
    command = commands.Restore(
        token, position, sizes, runs, columns.keys if columns else b"", facts
    )
    host.run(lambda: queue.intake.restore(command, payload))
    await host.barrier()
    own_token, reached = host.state.restored
    if own_token != token or reached <= position:
        raise PreconditionFailed(f"{host.label} was purged or replaced meanwhile: restore it again")
