"""`broker consume`."""

import asyncio
import base64
import json
import os
import stat
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import click

from broker.client import BrokerError, Message, PeekedMessage, ProtocolError, Queue, connect
from broker.protocol.message import Settlement
from broker.protocol.properties import split_properties
from broker.storage import system

from .lines import Framing
from .options import Seconds, ca_file_option, run_interruptibly, url_option
from .output import as_text, progress
from .pipes import write_all

_PROPERTIES = (
    *("message_id", "correlation_id", "reply_to", "type", "timestamp", "priority"),
    *("content_type", "content_encoding", "user_id", "app_id"),
)
_STANDARD_OUTPUT = 1
_BATCH_BYTES = 4 << 20


@click.command()
@click.argument("queue")
@click.option("--count", type=click.IntRange(1), metavar="N", help="Stop after N messages.")
@click.option("--idle", type=Seconds(), help="Stop when no message has come for this long.")
@click.option(
    "--prefetch",
    type=click.IntRange(1, 65535),
    default=1000,
    metavar="N",
    show_default=True,
    help="How many messages to hold in memory. Lower it for large ones.",
)
@url_option
@ca_file_option
@click.option("--json", "as_json", is_flag=True, help="Write a JSON object for each message.")
def consume(
    queue: str,
    count: int | None,
    idle: float | None,
    prefetch: int,
    url: str,
    ca_file: str | None,
    as_json: bool,
) -> None:
    """Write a queue's messages to standard output, a body a line.

    Each is acked only after it is written out, and if the output is a file, synced. Without --count
    or --idle it runs until Ctrl-C.
    """
    if sys.stdout is None:  # Its descriptor would go to a socket, and the bodies with it.
        raise click.ClickException("standard output is closed")

    async def connect_and_drain() -> None:
        async with connect(url, ca_file=ca_file) as client:
            # A progress line would garble bodies that go to the same terminal.
            with progress("Consuming", count, hidden=os.isatty(_STANDARD_OUTPUT)) as update:
                await drain(client.queue(queue), update)

    async def drain(source: Queue, update: Callable[[int, str], None]) -> None:
        output = _Output(_as_json if as_json else _LineRenderer())
        written = 0
        async with source.consume(prefetch=min(prefetch, count or prefetch), idle=idle) as messages:
            async for message in messages:
                batch, size = [message], len(message.body)
                while (
                    output.is_file
                    and size < _BATCH_BYTES
                    and written + len(batch) != count
                    and (arrived := messages._take())
                ):
                    batch.append(arrived)
                    size += len(arrived.body)
                await output.write(batch)
                written += len(batch)
                update(written, f"{written:,} written")
                if written == count:
                    break

    run_interruptibly(connect_and_drain())


class _Output:
    """Standard output, which acks the messages that it has taken and hands back the others."""

    def __init__(self, render: Callable[[Message], bytes]) -> None:
        self._render = render
        self.is_file = stat.S_ISREG(os.fstat(_STANDARD_OUTPUT).st_mode)

    async def write(self, batch: Sequence[Message]) -> None:
        if not self.is_file:
            return await self._write(batch)
        # Ctrl-C waits for the sync, or the next run would write these messages again.
        writing = asyncio.create_task(self._write(batch))
        try:
            await asyncio.shield(writing)
        finally:
            await writing

    async def _write(self, batch: Sequence[Message]) -> None:
        written = []
        try:
            try:
                for message in batch:
                    await write_all(_STANDARD_OUTPUT, self._render(message))
                    written.append(message)
            finally:
                if self.is_file:  # Or a power cut would lose what the queue has given up.
                    await asyncio.to_thread(system.sync_data, _STANDARD_OUTPUT)
                for message in written:
                    await message.ack()
        except OSError as error:
            raise click.ClickException(
                f"cannot write to standard output: {error.strerror}; "
                "unwritten messages stay in the queue"
            ) from error
        finally:
            # Unless they were acked. An output that fails is no reason to spend an attempt.
            with suppress(BrokerError):
                for message in batch:
                    message._settle(Settlement.RELEASE)


class _LineRenderer:
    def __init__(self) -> None:
        self._owed = b""  # The newline that a file's last line lacked, in case more follows.

    def __call__(self, message: Message) -> bytes:
        mark, ending = Framing.from_headers(_headers_of(message))
        owed = self._owed
        self._owed = b"" if ending else b"\n"
        return b"".join((owed, mark, message.body, ending))


def _as_json(message: Message) -> bytes:
    return json.dumps(describe(message), default=as_text).encode() + b"\n"


def describe(message: Message | PeekedMessage) -> dict[str, Any]:
    try:
        body = {"body": message.body.decode()}
    except UnicodeDecodeError:
        body = {"body_base64": base64.b64encode(message.body).decode()}
    return {
        **body,
        "exchange": message.exchange,
        "routing_key": message.routing_key,
        "redelivered": message.redelivered,
        "headers": _headers_of(message),
        **_properties_of(message),
    }


def _properties_of(message: Message | PeekedMessage) -> dict[str, Any]:
    """All but its headers, which may be malformed while the rest can be read."""
    fields = split_properties(message._encoded[1])
    shown = {name: fields.get(name) for name in _PROPERTIES}
    expiration = fields.get("expiration")
    return {
        **{name: as_text(it) if isinstance(it, bytes) else it for name, it in shown.items()},
        "persistent": fields.get("delivery_mode") == 2,
        "expiration": None if expiration is None else int(expiration),
    }


def _headers_of(message: Message | PeekedMessage) -> dict[str, Any]:
    try:
        return message.headers
    except ProtocolError:  # One publisher's malformed headers must not block the queue.
        return {}
