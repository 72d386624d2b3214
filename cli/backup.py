"""`broker backup`."""

from dataclasses import asdict
from pathlib import Path

import click

from broker.backup.saving import Saved, save
from broker.client import Client

from .files import private_file
from .options import with_client
from .output import Report, counted, progress


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@with_client
async def backup(client: Client, file: Path) -> Report:
    """Write the running cluster's definitions, and its durable queues' messages, to FILE.

    No message is disturbed. FILE holds password hashes, so only its owner can read it.
    """
    saved = Saved()
    with progress("Backing up") as update, private_file(file) as stream:
        async for piece in save(client.call, saved):
            stream.write(piece)
            update(saved.messages, counted(saved.messages, "message"))
    warnings = [f"Warning: {warning}" for warning in saved.warnings]
    held = f"{counted(saved.messages, 'message')} of {counted(saved.queues, 'queue')}"
    return Report(
        {"file": str(file), **asdict(saved)},
        [*warnings, f"Saved the definitions and {held} to {file}"],
    )
