"""The `broker queue` commands that deal with some of a queue's messages."""

import click

from broker.client import BrokerError, Client, PeekedMessage, Redriven

from .consume import describe
from .options import follow_option, remote_ca_file_option, with_client
from .output import Report, counted, progress, table

_PREVIEW_CHARACTERS = 200


@click.command()
@click.argument("name")
@click.option("--count", type=click.IntRange(1), default=1, metavar="N", show_default=True)
@click.option("--position", type=click.IntRange(0), default=0, metavar="N", help="Skip N first.")
@with_client
async def peek(client: Client, name: str, count: int, position: int) -> Report:
    """Show the messages that no consumer holds, and leave them as they are.

    The table has the start of each body. --json has whole bodies, and headers.
    """
    found = list(enumerate(await client.queue(name).peek(count, position=position), position))
    data = [{"position": at, "state": each.state, **describe(each)} for at, each in found]
    rows = [
        (at, each.state, each.redelivered, len(each.body), _preview(each)) for at, each in found
    ]
    return Report(data, table([("POSITION", "STATE", "REDELIVERED", "BYTES", "BODY"), *rows]))


@click.command()
@click.argument("name")
@click.option("--count", type=click.IntRange(1), metavar="N", help="Stop after N.  [default: all]")
@with_client
async def redrive(client: Client, name: str, count: int | None) -> Report:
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
            result = await client.queue(name).redrive(count, progress=on_step)
        except BrokerError as error:
            if not moved:
                raise
            raise click.ClickException(f"stopped after at least {moved:,}: {error}") from error
    text = f"Sent back {counted(result.moved, 'message')} from {name}"
    if result.skipped:
        text += f"; {result.skipped:,} had no queue to go back to"
    return Report({"name": name, **result._asdict()}, [text])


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


COMMANDS = peek, redrive, move
