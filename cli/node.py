"""`broker node`: service and membership."""

from typing import Any

import click

from broker.client import Client

from .options import with_client
from .output import Report, progress

_force_option = click.option(
    "--force", is_flag=True, help="Go ahead even if a last replica or a majority is destroyed."
)


@click.group()
def node() -> None:
    """Stop, start, remove and retype nodes."""


@node.command()
@click.argument("name")
@with_client
async def stop(client: Client, name: str) -> Report:
    """Take a node out of service.

    It hands over the queues that it leads and closes its clients. Its process stays up.
    """
    with progress(f"Stopping {name}"):
        await client.call("node.stop", name=name)
    return Report({"name": name, "in_service": False}, [f"{name} is out of service"])


@node.command()
@click.argument("name")
@with_client
async def start(client: Client, name: str) -> Report:
    """Put a node back into service."""
    await client.call("node.start", name=name)
    return Report({"name": name, "in_service": True}, [f"{name} is in service"])


@node.command()
@click.argument("name")
@_force_option
@with_client
async def remove(client: Client, name: str, force: bool) -> Report:
    """Remove a node, running or dead, from the cluster.

    Its replicas are replaced on other nodes. If it is running, its classic queues move too.
    """
    with progress(f"Removing {name}"):
        result = await client.call("node.remove", name=name, force=force)
    return _departure(result, name, "Removed")


@node.command()
@click.argument("name")
@_force_option
@with_client
async def reset(client: Client, name: str, force: bool) -> Report:
    """Remove a node from the cluster and erase its data."""
    with progress(f"Resetting {name}"):
        result = await client.call("node.reset", name=name, force=force)
    return _departure(result, name, "Reset")


@node.command("set-type")
@click.argument("name")
@click.argument("node_type", type=click.Choice(["disc", "ram"]))
@with_client
async def set_type(client: Client, name: str, node_type: str) -> Report:
    """Make a node a disc node or a RAM node.

    A RAM node keeps definitions in memory only. Both types store messages on disk.
    """
    await client.call("node.set_type", name=name, type=node_type)
    return Report({"name": name, "type": node_type}, [f"{name} is a {node_type} node"])


def _departure(result: dict[str, Any], name: str, verb: str) -> Report:
    outcome = f"{name} has not left yet" if result.get("leaving") else f"{verb} {name}"
    return Report(result, [*(f"Warning: {text}" for text in result["warnings"]), outcome])
