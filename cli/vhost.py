"""`broker vhost`."""

import click

from broker.client import Client

from .options import QUEUE_TYPES, with_client
from .output import Report, listing


@click.group()
def vhost() -> None:
    """Add, list and delete virtual hosts."""


@vhost.command()
@click.argument("name")
@click.option(
    "--default-queue-type",
    type=QUEUE_TYPES,
    help="For queues declared without a type. [default: classic]",
)
@with_client
async def add(client: Client, name: str, default_queue_type: str | None) -> Report:
    """Add a vhost. Let users into it with `broker user set-permissions`."""
    await client.call("vhost.add", name=name, default_queue_type=default_queue_type)
    return Report({"name": name}, [f"Added the vhost {name}"])


@vhost.command("list")
@with_client
async def list_vhosts(client: Client) -> Report:
    """List the vhosts."""
    return listing(await client.call("vhost.list"), "name", "default_queue_type")


@vhost.command()
@click.argument("name")
@with_client
async def delete(client: Client, name: str) -> Report:
    """Delete a vhost with all that is in it, and close its connections."""
    await client.call("vhost.delete", name=name)
    return Report({"name": name}, [f"Deleted the vhost {name}"])
