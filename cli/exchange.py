"""`broker exchange`."""

from typing import Any, get_args

import click

from broker.client import Client, ExchangeType

from .options import pairs_option, with_client
from .output import Report, listing


@click.group()
def exchange() -> None:
    """Declare, list and delete exchanges."""


@exchange.command()
@click.argument("name")
@click.option(
    "--type",
    type=click.Choice(get_args(ExchangeType)),
    default="direct",
    show_default=True,
    help="How it matches messages to bindings.",
)
@pairs_option("--arg", "arguments", "An argument, such as alternate-exchange=unrouted.")
@click.option("--transient", is_flag=True, help="Declare it as not durable.")
@click.option("--auto-delete", is_flag=True, help="Delete it when its last binding goes.")
@click.option("--internal", is_flag=True, help="Only other exchanges may publish to it.")
@with_client
async def declare(client: Client, transient: bool, **fields: Any) -> Report:
    """Create an exchange, or check that it exists as described."""
    fields["durable"] = not transient
    await client.call("exchange.declare", **fields)
    return Report(fields, [f"Declared the exchange {fields['name']}"])


@exchange.command("list")
@with_client
async def list_exchanges(client: Client) -> Report:
    """List the vhost's exchanges. The default one has no name."""
    exchanges = await client.call("exchange.list")
    return listing(exchanges, "name", "type", "durable", "auto_delete", "internal", "arguments")


@exchange.command()
@click.argument("name")
@click.option("--if-unused", is_flag=True, help="Fail if anything is bound to it.")
@with_client
async def delete(client: Client, name: str, if_unused: bool) -> Report:
    """Delete an exchange and its bindings."""
    await client.call("exchange.delete", name=name, if_unused=if_unused)
    return Report({"name": name}, [f"Deleted the exchange {name}"])
