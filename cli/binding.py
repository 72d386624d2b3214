"""`broker binding`."""

from collections.abc import Callable
from typing import Any

import click

from broker.client import Client

from .options import pairs_option, with_client
from .output import Report, listing


@click.group()
def binding() -> None:
    """Route from exchanges to queues and to other exchanges."""


def _binding_parameters(command: Callable[..., None]) -> Callable[..., None]:
    for parameter in (
        pairs_option("--arg", "arguments", "What a headers exchange matches, such as x-match=any."),
        click.option(
            "--destination-type",
            type=click.Choice(["queue", "exchange"]),
            default="queue",
            show_default=True,
            help="What DESTINATION is.",
        ),
        click.option("--routing-key", default="", metavar="KEY", help="A key or pattern."),
        click.argument("destination"),
        click.argument("source"),
    ):
        command = parameter(command)
    return command


@binding.command()
@_binding_parameters
@with_client
async def add(client: Client, **fields: Any) -> Report:
    """Route messages from the exchange SOURCE to DESTINATION.

    \b
    broker binding add amq.topic orders --routing-key 'order.#'
    """
    await client.call("binding.add", **fields)
    return Report(fields, [f"Bound {fields['destination']} to {fields['source']}"])


@binding.command()
@_binding_parameters
@with_client
async def remove(client: Client, **fields: Any) -> Report:
    """Remove the binding that has this key and these arguments."""
    await client.call("binding.remove", **fields)
    return Report(fields, [f"Unbound {fields['destination']} from {fields['source']}"])


@binding.command("list")
@with_client
async def list_bindings(client: Client) -> Report:
    """List the vhost's bindings."""
    found = await client.call("binding.list")
    return listing(found, "source", "destination", "destination_type", "routing_key", "arguments")
