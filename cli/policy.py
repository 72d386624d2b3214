"""`broker policy`."""

import json
from typing import Any

import click

from broker.client import Client

from .options import with_client
from .output import Report, listing


@click.group()
def policy() -> None:
    """Apply mirroring and limits to queues by name pattern."""


def _parse_definition(_: click.Context, __: click.Parameter, text: str) -> dict[str, Any]:
    try:
        definition = json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"not valid JSON: {error}") from error
    if not isinstance(definition, dict):
        raise click.BadParameter('must be a JSON object, such as {"ha-mode": "all"}')
    return definition


_operator = click.option(
    "--operator", is_flag=True, help="An operator policy: a ceiling over the other policies."
)


@policy.command("set")
@click.argument("name")
@click.argument("pattern")
@click.argument("definition", metavar="JSON", callback=_parse_definition)
@click.option("--priority", default=0, metavar="N", help="Of those that match, the highest wins.")
@click.option(
    "--apply-to",
    default="all",
    show_default=True,
    metavar="KIND",
    help="all, queues, classic_queues, quorum_queues or exchanges.",
)
@_operator
@with_client
async def set_policy(client: Client, **fields: Any) -> Report:
    """Create or replace a policy. It applies at once to existing queues.

    PATTERN is a regular expression (RE2), searched for in each name.

    \b
    broker policy set ha '^orders' '{"ha-mode": "exactly", "ha-params": 2}'
    """
    await client.call("policy.set", **fields)
    return Report(fields, [f"Set the policy {fields['name']}"])


@policy.command("list")
@_operator
@with_client
async def list_policies(client: Client, operator: bool) -> Report:
    """List the vhost's policies."""
    policies = await client.call("policy.list", operator=operator)
    return listing(policies, "name", "pattern", "apply-to", "priority", "definition")


@policy.command()
@click.argument("name")
@_operator
@with_client
async def delete(client: Client, name: str, operator: bool) -> Report:
    """Delete a policy."""
    await client.call("policy.delete", name=name, operator=operator)
    return Report({"name": name}, [f"Deleted the policy {name}"])
