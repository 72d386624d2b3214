"""`broker vhost`."""

import click

from broker.client import Client

from .limits import limit_commands
from .options import QUEUE_TYPES, with_client
from .output import Report, listing


@click.group(commands=limit_commands("vhost", "max-connections", "max-queues"))
def vhost() -> None:
    """Add, list, limit and delete virtual hosts."""


@vhost.command()
@click.argument("name")
@click.option(
    "--default-queue-type",
    type=QUEUE_TYPES,
    help="For queues declared without a type. [default: classic]",
)
@click.option("--description", help="What it is for.")
@click.option("--tag", "tags", multiple=True, help="A label of your own. Repeatable.")
@with_client
async def add(
    client: Client,
    name: str,
    default_queue_type: str | None,
    description: str | None,
    tags: tuple[str, ...],
) -> Report:
    """Add a vhost. Let users into it with `broker user set-permissions`."""
    await client.call(
        "vhost.add",
        name=name,
        default_queue_type=default_queue_type,
        description=description,
        tags=tags or None,
    )
    return Report({"name": name}, [f"Added the vhost {name}"])


@vhost.command("list")
@with_client
async def list_vhosts(client: Client) -> Report:
    """List the vhosts."""
    return listing(
        await client.call("vhost.list"), "name", "default_queue_type", "tags", "description"
    )


@vhost.command()
@click.argument("name")
@with_client
async def delete(client: Client, name: str) -> Report:
    """Delete a vhost with all that is in it, and close its connections."""
    await client.call("vhost.delete", name=name)
    return Report({"name": name}, [f"Deleted the vhost {name}"])
