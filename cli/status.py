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
    rows = [("NODE", "TYPE", "ADDRESS", "STATE", "LEADS", "ALARMS", "ZONE")]
    for node in state["nodes"]:
        zone = node["zone"] and node["zone"] + ("" if node["votes"] else " (no vote)")
        place = node["name"], node["type"], node["address"]
        rows.append((*place, _state(node), node["leaders"], node["alarms"], zone))
    has_zones = state["can_lose_a_zone"] is not None
    yield from table(row if has_zones else row[:-1] for row in rows)
    if has_zones:
        yield ""
        yield f"The cluster {'can' if state['can_lose_a_zone'] else 'cannot'} lose any one zone"
    for node in state["nodes"]:
        if node["version"] not in (None, state["version"]):
            yield f"{node['name']} runs mini-broker {node['version']}"


def _state(node: dict[str, Any]) -> str:
    if not node["running"]:
        return "down"
    if node["leaving"]:
        return "leaving"
    return "running" if node["in_service"] else "out of service"
