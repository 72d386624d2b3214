"""`broker restore`."""

from dataclasses import asdict
from typing import BinaryIO

import click

from broker.backup import restoring
from broker.client import Client
from broker.client.url import parse_url

from .options import with_client
from .output import Report, counted, progress


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("--queue", metavar="NAME", help="Only this queue of the URL's vhost.")
@with_client
async def restore(client: Client, file: BinaryIO, queue: str | None) -> Report:
    """Load a backup's definitions and messages into the running cluster.

    It checks FILE first, and refuses if a queue has other messages. After an interruption, run it
    again: it goes on where it stopped.
    """
    if not file.seekable():
        raise click.ClickException("a backup is read twice, so it must be a file and not a pipe")
    login = parse_url(click.get_current_context().params["url"])
    with progress("Restoring") as update:
        restored = await restoring.restore(
            client.call,
            file,
            user=login.user,
            only=None if queue is None else (login.vhost, queue),
            on_progress=lambda done, total: update(done, counted(done, "message"), total),
        )
    lines = [f"Warning: {warning}" for warning in restored.warnings]
    loaded = counted(restored.messages - restored.already, "message")
    lines.append(f"Restored {loaded} to {counted(restored.queues, 'queue')}")
    if restored.already:
        lines.append(
            f"An earlier run restored {restored.already:,}; to load them again, purge their queues"
        )
    return Report(asdict(restored), lines)
