"""`broker queue`: queues and their replicas."""

import asyncio
from typing import Any

import click

from broker.client import Client, QueueType

from . import queue_messages
from .options import QUEUE_TYPES, pairs_option, with_client
from .output import Report, counted, progress, table
from .sorting import sort_option, sorted_by

_POLL_S = 0.2
# A sync shows as under way only once a replica has reported, so one quiet poll proves nothing.
_SYNC_QUIET_POLLS_MAX = 25
_SORT_FIELDS = {
    "name": "name",
    "leader": "leader",
    "messages": "messages",
    "ready": "messages_ready",
    "delayed": "messages_delayed",
    "unacked": "messages_unacknowledged",
    "dead-lettering": "messages_dead_lettering",
    "consumers": "consumers",
    "bytes": "message_bytes",
    "age": "head_message_age_ms",
    "publish-rate": "message_stats.publish_details.rate",
    "deliver-rate": "message_stats.deliver_get_details.rate",
    "ack-rate": "message_stats.ack_details.rate",
}


@click.group(commands=queue_messages.COMMANDS)
def queue() -> None:
    """Declare, inspect and delete queues, and manage their replicas."""


@queue.command()
@click.argument("name")
@click.option(
    "--type",
    "queue_type",
    type=QUEUE_TYPES,
    help="[default: the vhost's default type, or classic]",
)
@click.option("--node", metavar="NAME", help="The node that leads it.")
@pairs_option("--arg", "arguments", "A queue argument, such as x-message-ttl=60000.")
@click.option("--transient", is_flag=True, help="Not durable: the queue goes with its node.")
@with_client
async def declare(
    client: Client,
    name: str,
    queue_type: str | None,
    node: str | None,
    arguments: dict[str, Any],
    transient: bool,
) -> Report:
    """Create a queue, or check that it exists as described.

    A classic queue lives on one node, a mirrored one has a replica on every node (or as a policy
    says), and a quorum queue confirms once a majority of its replicas has a message on disk.
    """
    declared = await client.call(
        "queue.declare",
        name=name,
        type=queue_type,
        durable=not transient,
        arguments=arguments,
        node=node,
    )
    return Report(declared, [f"Declared {declared['name']}"])


@queue.command("list")
@click.option("--all-vhosts", is_flag=True, help="Of every vhost that the user may see.")
@sort_option(_SORT_FIELDS)
@with_client
async def list_queues(client: Client, all_vhosts: bool, sort: str | None) -> Report:
    """List queues with their leaders, replicas and counts.

    REPLICAS counts the replicas besides the leader's that are online and synchronised, as in +2,
    and names the others.
    """
    queues = sorted_by(await client.call("queue.list", all_vhosts=all_vhosts), sort)
    counts = ("READY", "DELAYED", "UNACKED", "DEAD-LETTERING", "CONSUMERS")
    header = ("NAME", "TYPE", "STATE", "LEADER", *counts, "REPLICAS")
    rows = [
        (
            each["name"],
            _type(each),
            each["state"],
            each["leader"],
            each["messages_ready"],
            each["messages_delayed"],
            each["messages_unacknowledged"],
            each["messages_dead_lettering"],
            each["consumers"],
            _replicas(each),
        )
        for each in queues
    ]
    lines: list[tuple[object, ...]] = [header, *rows]
    if all_vhosts:
        vhosts = ["VHOST", *(each["vhost"] for each in queues)]
        lines = [(vhost, *line) for vhost, line in zip(vhosts, lines, strict=True)]
    return Report(queues, table(lines))


@queue.command()
@click.argument("name")
@with_client
async def show(client: Client, name: str) -> Report:
    """Show everything about a queue."""
    shown = await client.call("queue.show", name=name)
    # These repeat other fields, for scripts that were written for RabbitMQ.
    repeats = ("mirrored", "node", "slave_nodes", "synchronised_slave_nodes")
    fields = {**shown, "type": _type(shown)}
    return Report(shown, table(item for item in fields.items() if item[0] not in repeats))


@queue.command()
@click.argument("name")
@click.option("--type", "queue_type", type=QUEUE_TYPES, required=True)
@with_client
async def convert(client: Client, name: str, queue_type: QueueType) -> Report:
    """Change a durable queue's type, keeping its messages, bindings and consumers.

    The queue keeps serving meanwhile. Waits until it is done; after Ctrl-C the conversion goes on.
    """
    target = client.queue(name)
    converting = asyncio.create_task(target.convert(queue_type))
    try:
        with progress(f"Converting {name}") as update:
            while not (await asyncio.wait([converting], timeout=_POLL_S))[0]:
                update(0, _conversion_progress(await target.show()))
        await converting
    finally:
        converting.cancel()
    shown = await target.show()
    return Report(shown, [f"{name} is a {_type(shown)} queue on {', '.join(shown['members'])}"])


@queue.command()
@click.argument("name")
@with_client
async def purge(client: Client, name: str) -> Report:
    """Drop a queue's ready and delayed messages. Unacked ones stay."""
    count = await client.call("queue.purge", name=name)
    text = f"Purged {counted(count, 'message')} from {name}"
    return Report({"name": name, "messages": count}, [text])


@queue.command()
@click.argument("name")
@click.option("--if-empty", is_flag=True, help="Fail if it holds messages.")
@click.option("--if-unused", is_flag=True, help="Fail if it has consumers.")
@with_client
async def delete(client: Client, name: str, if_empty: bool, if_unused: bool) -> Report:
    """Delete a queue and its messages."""
    count = await client.call("queue.delete", name=name, if_empty=if_empty, if_unused=if_unused)
    text = f"Deleted {name} and {counted(count, 'message')}"
    return Report({"name": name, "messages": count}, [text])


@queue.command()
@click.argument("name")
@click.option("--cancel", is_flag=True, help="Cancel the sync that is under way.")
@with_client
async def sync(client: Client, name: str, cancel: bool) -> Report:
    """Copy older messages to the mirrors that lack them.

    The queue keeps serving meanwhile. Waits until it is done; Ctrl-C cancels the sync.
    """
    if cancel:
        await client.call("queue.cancel_sync", name=name)
        return Report({"name": name, "cancelled": True}, [f"Cancelled the sync of {name}"])
    try:
        await client.call("queue.sync", name=name)
        shown = await _follow_sync(client, name)
    except asyncio.CancelledError:
        await client.call("queue.cancel_sync", name=name)
        raise
    text = f"{name} is synchronised on {', '.join(shown['synchronised'])}"
    return Report(shown, [text])


@queue.command("add-member")
@click.argument("name")
@click.argument("node")
@with_client
async def add_member(client: Client, name: str, node: str) -> Report:
    """Give a quorum queue a replica on NODE."""
    with progress(f"Adding {node}"):
        await client.call("queue.add_member", name=name, node=node)
    return Report({"name": name, "added": node}, [f"Added {node} to {name}"])


@queue.command("remove-member")
@click.argument("name")
@click.argument("node")
@with_client
async def remove_member(client: Client, name: str, node: str) -> Report:
    """Remove a quorum queue's replica from NODE."""
    with progress(f"Removing {node}"):
        await client.call("queue.remove_member", name=name, node=node)
    return Report({"name": name, "removed": node}, [f"Removed {node} from {name}"])


@queue.command()
@with_client
async def rebalance(client: Client) -> Report:
    """Spread queue leaders evenly over the nodes."""
    with progress("Rebalancing"):
        moves = await client.call("queue.rebalance")
    if not moves:
        return Report(moves, ["No leader had to move"])
    rows = [(move["name"], move["from"], move["to"]) for move in moves]
    return Report(moves, table([("QUEUE", "FROM", "TO"), *rows]))


@queue.command()
@click.argument("name")
@click.option("--accept-loss", is_flag=True, help="Keep what is readable and give up the rest.")
@with_client
async def repair(client: Client, name: str, accept_loss: bool) -> Report:
    """Bring back a queue that has no healthy replica."""
    with progress(f"Repairing {name}"):
        result = await client.call("queue.repair", name=name, accept_loss=accept_loss)
    kept = counted(result["messages"], "message")
    lost = f"at least {result['messages_lost']:,}" if accept_loss else "0"
    return Report(result, [f"Repaired {name}: {kept} kept, {lost} lost"])


async def _follow_sync(client: Client, name: str) -> dict[str, Any]:
    total = quiet_polls = 0
    with progress(f"Synchronising {name}") as update:
        while True:
            shown: dict[str, Any] = await client.call("queue.show", name=name)
            if shown["state"] != "running":
                raise click.ClickException(f"{name} is not running: {shown['reason']}")
            if not (lacking := _unsynchronised(shown)):
                return shown
            quiet_polls = 0 if shown["syncing"] else quiet_polls + 1
            if quiet_polls > _SYNC_QUIET_POLLS_MAX:
                raise click.ClickException(
                    f"the sync of {name} was cancelled or cut short: "
                    f"still unsynchronised on {', '.join(lacking)}"
                )
            left = sum(shown["syncing"].values())
            total = max(total, left)
            update(total - left, f"{counted(left, 'message')} to copy", total or None)
            await asyncio.sleep(_POLL_S)


def _conversion_progress(shown: dict[str, Any]) -> str:
    if shown["state"] != "running":
        return f"waiting: {shown['reason']}"
    text = f"{len(shown['synchronised'])} of {len(shown['members'])} replicas complete"
    left = sum(shown["syncing"].values())
    return f"{text}, {counted(left, 'message')} to copy" if left else text


def _type(shown: dict[str, Any]) -> str:
    return "mirrored" if shown["mirrored"] else str(shown["type"])


def _unsynchronised(shown: dict[str, Any]) -> list[str]:
    return [node for node in shown["online"] if node not in shown["synchronised"]]


def _replicas(shown: dict[str, Any]) -> str:
    """Such as `+1 (offline: c; unsynchronised: d)`."""
    unsynchronised = _unsynchronised(shown)
    offline = [node for node in shown["members"] if node not in shown["online"]]
    healthy = set(shown["online"]) - {shown["leader"], *unsynchronised}
    troubles = "; ".join(
        f"{trouble}: {', '.join(nodes)}"
        for trouble, nodes in (("offline", offline), ("unsynchronised", unsynchronised))
        if nodes
    )
    return f"+{len(healthy)} ({troubles})" if troubles else f"+{len(healthy)}"
