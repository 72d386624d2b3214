"""Loads a backup into a running cluster.

Each queue logs the backup's token and how many of its messages it has had, in the same entry as the
messages. A restore that is run again therefore goes on exactly where it stopped.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from broker.backup.definitions import Key, add_queue, of_queue, read_definitions
from broker.backup.file import Begin, LateQueue, Messages, read_records
from broker.backup.saving import Perform
from broker.protocol.document_parts import parts_of
from broker.protocol.documents import DEFINITIONS_BYTES_MAX, DEFINITIONS_ENTRIES_MAX
from broker.protocol.errors import NotFound


@dataclass
class Restored:
    queues: int = 0  # With messages.
    messages: int = 0
    already: int = 0  # Of those, how many an earlier run had loaded.
    warnings: list[str] = field(default_factory=list)


async def restore(
    perform: Perform,
    file: BinaryIO,
    *,
    user: str,
    only: Key | None = None,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> Restored:
    """It changes nothing unless the file is whole, and none of its queues has other messages."""
    begin, definitions, totals = await _survey(file, only)
    restored = Restored(len(totals), totals.total())
    definitions = of_queue(definitions, only) if only else _without(user, definitions, restored)
    for vhost, name in totals:
        with suppress(NotFound):
            await perform("restore.check", vhost=vhost, name=name, token=begin.token)
    for part in parts_of(definitions, DEFINITIONS_ENTRIES_MAX, DEFINITIONS_BYTES_MAX):
        restored.warnings += (await perform("definitions.import", document=part))["warnings"]
    # Every queue is claimed before any is filled, since one may send dead letters to another.
    had = {
        key: await perform("restore.begin", vhost=key[0], name=key[1], token=begin.token)
        for key in totals
    }
    restored.already = sum(had.values())
    positions, done = Counter[Key](), 0
    for record in read_records(file):
        if isinstance(record, Messages) and (key := (record.vhost, record.queue)) in totals:
            if positions[key] >= had[key]:
                place = {"vhost": record.vhost, "name": record.queue, "position": positions[key]}
                await perform("restore.load", **place, token=begin.token, chunk=record.chunk)
            positions[key] += record.count
            on_progress(done := done + record.count, restored.messages)
        await asyncio.sleep(0)
    return restored


async def _survey(file: BinaryIO, only: Key | None) -> tuple[Begin, dict[str, Any], Counter[Key]]:
    """Checks the whole file, gathers its definitions, and counts each queue's messages."""
    records, totals = read_records(file), Counter[Key]()
    begin = next(records)
    assert isinstance(begin, Begin)
    definitions = read_definitions(begin.definitions)
    for record in records:
        if isinstance(record, LateQueue):
            add_queue(definitions, read_definitions(record.definitions))
        elif isinstance(record, Messages) and only in (None, key := (record.vhost, record.queue)):
            totals[key] += record.count
        await asyncio.sleep(0)
    return begin, definitions, totals


def _without(user: str, definitions: dict[str, Any], restored: Restored) -> dict[str, Any]:
    """A new password for the user who is restoring would lock it out of running this again."""
    others = [row for row in definitions["users"] if row["name"] != user]
    if len(others) < len(definitions["users"]):
        restored.warnings.append("the user that is restoring keeps its present password and tags")
    return definitions | {"users": others}
