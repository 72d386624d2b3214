"""`broker consume`."""

import base64
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from broker.client import BrokerError, Message, PeekedMessage, ProtocolError, Queue, connect
from broker.protocol.message import Settlement
from broker.protocol.properties import split_properties

from .lines import Framing
from .options import Seconds, ca_file_option, run_interruptibly, url_option
from .output import as_text, progress
from .pipes import write_all

_PROPERTIES = (
    *("message_id", "correlation_id", "reply_to", "type", "timestamp", "priority"),
    *("content_type", "content_encoding", "user_id", "app_id"),
)
_STANDARD_OUTPUT = 1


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

    Each is acked only after it is written out. Without --count or --idle it runs until Ctrl-C.
    """
    if sys.stdout is None:  # Its descriptor would go to a socket, and the bodies with it.
        raise click.ClickException("standard output is closed")

    async def connect_and_drain() -> None:
        async with connect(url, ca_file=ca_file) as client:
            # A progress line would garble bodies that go to the same terminal.
            with progress("Consuming", count, hidden=os.isatty(_STANDARD_OUTPUT)) as update:
                await drain(client.queue(queue), update)

    async def drain(source: Queue, update: Callable[[int, str], None]) -> None:
        render = _as_json if as_json else _LineRenderer()
        written = 0
        async with source.consume(prefetch=min(prefetch, count or prefetch), idle=idle) as messages:
            async for message in messages:
                try:
                    await write_all(_STANDARD_OUTPUT, render(message))
                    await message.ack()
                except OSError as error:
                    raise click.ClickException(
                        f"cannot write to standard output: {error.strerror}; "
                        "unwritten messages stay in the queue"
                    ) from error
                finally:
                    # Unless it was acked. An output that fails is no reason to spend an attempt.
                    with suppress(BrokerError):
                        message._settle(Settlement.RELEASE)
                written += 1
                update(written, f"{written:,} written")
                if written == count:
                    break

    run_interruptibly(connect_and_drain())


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
