"""The commands about limits, which `broker vhost` and `broker user` both have."""

import click

from broker.client import Client

from .options import with_client
from .output import Report, table


def limit_commands(holder: str, *limits: str) -> list[click.Command]:
    limit_argument = click.argument("limit", type=click.Choice(limits))

    @click.command("set-limit", help=f"Limit a {holder} across the cluster. What it has stays.")
    @click.argument("name")
    @limit_argument
    @click.argument("value", type=click.IntRange(min=0))
    @with_client
    async def set_limit(client: Client, name: str, limit: str, value: int) -> Report:
        await client.call(f"{holder}.set_limit", name=name, limit=limit, value=value)
        text = f"Set {limit} of the {holder} {name} to {value:,}"
        return Report({"name": name, "limit": limit, "value": value}, [text])

    @click.command("clear-limit", help=f"Remove a limit from a {holder}.")
    @click.argument("name")
    @limit_argument
    @with_client
    async def clear_limit(client: Client, name: str, limit: str) -> Report:
        await client.call(f"{holder}.clear_limit", name=name, limit=limit)
        return Report({"name": name, "limit": limit}, [f"Cleared {limit} of the {holder} {name}"])

    @click.command("list-limits", help=f"List the {holder}s that have limits.")
    @with_client
    async def list_limits(client: Client) -> Report:
        found = await client.call(f"{holder}.list_limits")
        rows = [(each[holder], *map(each["value"].get, limits)) for each in found]
        return Report(found, table([[name.upper() for name in (holder, *limits)], *rows]))

    return [set_limit, clear_limit, list_limits]
