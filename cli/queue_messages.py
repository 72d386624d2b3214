"""The `broker queue` commands that deal with some of a queue's messages."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

import click

from broker.client import BrokerError, Client, PeekedMessage, Redriven

from .consume import describe
from .options import follow_option, remote_ca_file_option, with_client
from .output import Report, counted, progress, table

_PREVIEW_CHARACTERS = 200


def _filter_options(command: Callable[..., None]) -> Callable[..., None]:
    by_header = click.option(
        "--header",
        "headers",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_as_headers,
        help="Only messages with this header. Repeatable.",
    )
    by_id = click.option("--message-id", metavar="ID", help="Only messages with this id.")
    return by_id(by_header(command))


def _as_headers(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in pair[1:] for pair in pairs):
        raise click.BadParameter("expected KEY=VALUE")
    return {key: text for key, _, text in (pair.partition("=") for pair in pairs)}


@click.command()
@click.argument("name")
@click.option("--count", type=click.IntRange(1), default=1, metavar="N", show_default=True)
@click.option("--position", type=click.IntRange(0), default=0, metavar="N", help="Skip N first.")
@_filter_options
@with_client
async def peek(client: Client, name: str, count: int, position: int, **wanted: Any) -> Report:
    """Show the messages that no consumer holds, and leave them as they are.

    The table has the start of each body. --json has whole bodies, and every property.
    """
    found = await client.queue(name).peek(count, position=position, **wanted)
    data = [
        {
            "position": it.position,
            "state": it.state,
            "arrived": _time(it.arrived),
            "due": _time(it.due),
            **describe(it),
        }
        for it in found
    ]
    rows = [
        (
            it.position,
            it.state,
            it.redelivered,
            _time(it.arrived),
            _time(it.due),
            len(it.body),
            _preview(it),
        )
        for it in found
    ]
    header = "POSITION", "STATE", "REDELIVERED", "ARRIVED", "DUE", "BYTES", "BODY"
    return Report(data, table([header, *rows]))


def _time(moment: datetime | None) -> str | None:
    if moment is None:
        return None
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


@click.command()
@click.argument("name")
@click.option("--count", type=click.IntRange(1), metavar="N", help="Stop after N.  [default: all]")
@_filter_options
@with_client
async def redrive(client: Client, name: str, count: int | None, **wanted: Any) -> Report:
    """Send dead letters back to the queues that they died in.

    NAME is the queue that holds them now. An interruption loses and doubles nothing.
    """
    moved = 0
    with progress(f"Redriving {name}") as update:

        def on_step(so_far: Redriven) -> None:
            nonlocal moved
            moved = so_far.moved
            most = so_far.moved + so_far.remaining
            update(moved, f"{moved:,} sent back", min(count or most, most))

        try:
            result = await client.queue(name).redrive(count, progress=on_step, **wanted)
        except BrokerError as error:
            if not moved:
                raise
            raise click.ClickException(f"stopped after at least {moved:,}: {error}") from error
    text = f"Sent back {counted(result.moved, 'message')} from {name}"
    skipped = [f"Skipped {number:,}: each {why}" for why, number in result.reasons.items()]
    return Report(
        {"name": name, **result._asdict(), "reasons": dict(result.reasons)}, [text, *skipped]
    )


@click.command()
@click.argument("name")
@_filter_options
@with_client
async def discard(client: Client, name: str, **wanted: Any) -> Report:
    """Remove the messages that match, even delayed or unacked ones, and touch no other.

    They are not dead-lettered. Give `queue peek` the same options to see them first.
    """
    if wanted["message_id"] is None and not wanted["headers"]:
        raise click.UsageError("give --message-id or --header")
    count = await client.queue(name).discard(**wanted)
    return Report(
        {"name": name, "discarded": count}, [f"Discarded {counted(count, 'message')} from {name}"]
    )


def _preview(message: PeekedMessage) -> str:
    # No character has more than four bytes, so one that this splits is cut off below.
    text = message.body[: 4 * _PREVIEW_CHARACTERS + 1].decode(errors="backslashreplace")
    return text if len(text) <= _PREVIEW_CHARACTERS else text[:_PREVIEW_CHARACTERS] + "..."


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("--from", "source", metavar="AMQP_URL", help="The broker to take them from.")
@click.option("--to", "target", metavar="AMQP_URL", help="The broker to give them to.")
@follow_option
@remote_ca_file_option
@with_client
async def move(
    client: Client,
    names: tuple[str, ...],
    source: str | None,
    target: str | None,
    follow: bool,
    remote_ca_file: str | None,
) -> Report:
    """Move these queues' messages from or to their namesakes in RabbitMQ, which must exist.

    A message leaves one side only once the other has confirmed it, so it is safe to run this again
    after any failure.
    """
    from .amqp import Remote
    from .move_in import move_in
    from .move_out import move_out
    from .moving import Move, Mover

    async def client_for(_: str) -> Client:
        return client

    if (source is None) == (target is None):
        raise click.UsageError("give either --from or --to")
    remote = Remote.parse(source or target or "", remote_ca_file)
    moves = [Move(remote.vhost, name) for name in dict.fromkeys(names)]
    notes = []
    for name in dict.fromkeys(names):
        shown = await client.queue(name).show()
        if (
            "x-message-ttl" in shown["arguments"]
            or "message-ttl" in shown["effective_policy_definition"]
        ):
            notes.append(f"{name}: the queue's TTL starts again for each message")
    report = await Mover(remote, client_for, move_in if source else move_out, moves, follow).run()
    return report._replace(lines=[*report.lines, *notes])


COMMANDS = peek, redrive, discard, move
