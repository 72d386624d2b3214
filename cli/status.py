"""`broker status`."""

from collections.abc import Iterator
from typing import Any

import click

from broker.client import Client

from .options import with_client
from .output import Report, table


@click.command()
@with_client
async def status(client: Client) -> Report:
    """Show the nodes, their types and alarms.

    Exits 0 only if the node that answers can serve; otherwise it says what that node waits for.
    """
    state = await client.call("status")
    failure = None if state["ready"] else f"{state['node']} is not ready: {state['reason']}"
    return Report(state, _describe(state), failure)


def _describe(state: dict[str, Any]) -> Iterator[str]:
    readiness = "ready" if state["ready"] else "not ready"
    yield f"{state['node']} is {readiness} (mini-broker {state['version']})"
    yield ""
    rows = [
        (node["name"], node["type"], node["address"], _state(node), node["leaders"], node["alarms"])
        for node in state["nodes"]
    ]
    yield from table([("NODE", "TYPE", "ADDRESS", "STATE", "LEADS", "ALARMS"), *rows])


def _state(node: dict[str, Any]) -> str:
    if not node["running"]:
        return "down"
    if node["leaving"]:
        return "leaving"
    return "running" if node["in_service"] else "out of service"
