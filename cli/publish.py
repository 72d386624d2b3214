"""`broker publish`."""

import os
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

import click

from broker.client import Client, Exchange, Properties, PublishError
from broker.config import MESSAGE_BYTES_CEILING
from broker.protocol.message import DURATION_MS_MAX

from .lines import Framing, split_lines
from .options import pairs_option, with_client
from .output import Report, counted, progress
from .pipes import read_blocks

_INPUT = click.Path(exists=True, dir_okay=False, allow_dash=True)


def _short_text(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    if text is not None and not 0 < len(os.fsencode(text)) <= 255:
        raise click.BadParameter("must be 1 to 255 bytes")
    return text


@click.command()
@click.argument("queue")
@click.argument("body", required=False)
@click.option("--lines", type=_INPUT, help="A message for each line; - is standard input.")
@click.option("--file", type=_INPUT, help="The whole file as one message; - is standard input.")
@click.option("--exchange", default="", metavar="X", help="Publish to X, with QUEUE as the key.")
@pairs_option("--header", "headers", "A header for every message.")
@click.option("--transient", is_flag=True, help="A classic queue need not keep it over a restart.")
@click.option(
    "--delay", type=click.IntRange(0, DURATION_MS_MAX), metavar="MS", help="Deliver no sooner."
)
@click.option(
    "--order-key",
    metavar="KEY",
    callback=_short_text,
    help="Messages with the same key are delivered one at a time, in order.",
)
@click.option(
    "--message-id",
    metavar="ID",
    callback=_short_text,
    help="A queue with x-dedup-window takes each id once. Not with --lines.",
)
@with_client
async def publish(
    client: Client,
    queue: str,
    body: str | None,
    lines: str | None,
    file: str | None,
    exchange: str,
    headers: dict[str, Any],
    transient: bool,
    delay: int | None,
    order_key: str | None,
    message_id: str | None,
) -> Report:
    """Publish BODY, a file, or each line of a file.

    Exit 0 means that every message was confirmed. A file given to --lines comes out of
    `broker consume` byte for byte.

    \b
    broker publish orders '{"id": 1}'
    tail -f app.log | broker publish logs --lines -
    """
    if [body, lines, file].count(None) != 2:
        raise click.UsageError("give one of BODY, --lines and --file")
    if lines is not None and message_id is not None:
        raise click.UsageError("with --lines, one --message-id would make every line a duplicate")
    properties = Properties(
        persistent=not transient, delay=delay, order_key=order_key, message_id=message_id
    )
    sender = _Sender(client.exchange(exchange), queue, headers, properties)
    if lines is not None:
        with progress("Publishing", _size_of(lines)) as update:
            bytes_done = 0
            async for text in _whole_lines(lines):
                await sender.send_lines(split_lines(text, starts_file=not bytes_done))
                bytes_done += len(text)
                update(bytes_done, f"{sender.confirmed:,} confirmed")
    else:
        await sender.send(await _whole_file(file) if file else os.fsencode(body or ""))
    outcome = f"Published {counted(sender.confirmed, 'message')}"
    return Report({"confirmed": sender.confirmed}, [outcome])


class _Sender:
    def __init__(
        self, exchange: Exchange, key: str, headers: dict[str, Any], properties: Properties
    ) -> None:
        self.confirmed = 0
        self._exchange = exchange
        self._headers = headers
        self._options: dict[str, Any] = {"routing_key": key, "mandatory": True, **properties}

    async def send(self, body: bytes) -> None:
        await self._exchange.publish(body, **self._options, **self._framed(None))
        self.confirmed += 1

    async def send_lines(self, lines: list[tuple[bytes, Framing]]) -> None:
        first_line = self.confirmed + 1
        framings = Counter(framing for _, framing in lines)
        ((usual, _),) = framings.most_common(1)
        items = [body if each == usual else (body, self._framed(each)) for body, each in lines]
        try:
            self.confirmed += await self._exchange.publish_many(
                items, **self._options, **self._framed(usual)
            )
        except PublishError as error:
            self.confirmed += len(lines) - len(error.positions)
            raise self._failure(first_line + min(error.positions), error) from error

    def _framed(self, framing: Framing | None) -> Any:
        return {"headers": self._headers | (framing.headers() if framing else {}) or None}

    def _failure(self, line: int, error: BaseException) -> click.ClickException:
        confirmed = counted(self.confirmed, "line")
        return click.ClickException(f"failed at line {line}, with {confirmed} confirmed: {error}")


def _size_of(path: str) -> int | None:
    return None if path == "-" else os.path.getsize(path) or None


async def _whole_lines(path: str) -> AsyncIterator[bytes]:
    """The input in pieces that end where a line does."""
    unended = bytearray()
    async for block in read_blocks(path):
        whole, newline, rest = block.rpartition(b"\n")
        if newline:
            yield b"".join((unended, whole, newline))
            unended.clear()
        unended += rest
        _check_size(unended, "a line")
    if unended:
        yield bytes(unended)


async def _whole_file(path: str) -> bytes:
    content = bytearray()
    async for block in read_blocks(path):
        content += block
        _check_size(content, "the file")
    return bytes(content)


def _check_size(body: bytearray, what: str) -> None:
    """Stops an endless input. The node's own limit is checked when the message is sent."""
    if len(body) > MESSAGE_BYTES_CEILING:
        raise click.ClickException(
            f"{what} is over {MESSAGE_BYTES_CEILING} bytes, the most that any node takes"
        )
