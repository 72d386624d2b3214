"""`broker connection`: who is connected, and how busy each is."""

import click

from broker.client import Client

from .options import with_client
from .output import Report, table
from .sorting import sort_option, sorted_by, value_at

_COLUMNS = {
    "name": "name",
    "client": "user_provided_name",
    "user": "user",
    "vhost": "vhost",
    "protocol": "protocol",
    "channels": "channels",
    "published": "message_stats.publish",
    "publish-rate": "message_stats.publish_details.rate",
    "delivered": "message_stats.deliver_get",
    "deliver-rate": "message_stats.deliver_get_details.rate",
    "acked": "message_stats.ack",
    "ack-rate": "message_stats.ack_details.rate",
}


@click.group()
def connection() -> None:
    """List and close client connections."""


@connection.command("list")
@sort_option(_COLUMNS)
@click.option("--user", help="Only this user's.")
@click.option("--vhost", help="Only those in this vhost.")
@with_client
async def list_connections(
    client: Client, sort: str | None, user: str | None, vhost: str | None
) -> Report:
    """List the connections to every node in reach, with their messages in all and per second.

    Without the monitoring tag, only the user's own.
    """
    found = [
        each
        for each in sorted_by(await client.call("connection.list"), sort)
        if user in (None, each["user"]) and vhost in (None, each["vhost"])
    ]
    rows = ([value_at(each, path) for path in _COLUMNS.values()] for each in found)
    return Report(found, table([[name.upper() for name in _COLUMNS], *rows]))


@connection.command()
@click.argument("name")
@click.option("--reason", default="closed by an operator", help="What its client is told.")
@with_client
async def close(client: Client, name: str, reason: str) -> Report:
    """Close a connection, which requeues what it holds. Its client may connect again.

    NAME is as listed, such as '10.0.0.7:51234 -> node1'.
    """
    await client.call("connection.close", name=name, reason=reason)
    return Report({"name": name}, [f"Closed the connection {name}"])
