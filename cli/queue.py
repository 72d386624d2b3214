"""`broker queue`: queues and their replicas."""

import asyncio
from typing import Any

import click

from broker.client import BrokerError, Client, PeekedMessage, QueueType, Redriven

from .consume import describe
from .options import QUEUE_TYPES, follow_option, pairs_option, remote_ca_file_option, with_client
from .output import Report, counted, progress, table

_PREVIEW_CHARACTERS = 200
_POLL_S = 0.2
# A sync shows as under way only once a replica has reported, so one quiet poll proves nothing.
_SYNC_QUIET_POLLS_MAX = 25


@click.group()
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
@with_client
async def list_queues(client: Client) -> Report:
    """List queues with their leaders, replicas and counts.

    REPLICAS counts the replicas besides the leader's that are online and synchronised, as in +2,
    and names the others.
    """
    queues = await client.call("queue.list")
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
    return Report(queues, table([header, *rows]))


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
@click.option("--count", type=click.IntRange(1), default=1, metavar="N", show_default=True)
@click.option("--position", type=click.IntRange(0), default=0, metavar="N", help="Skip N first.")
@with_client
async def peek(client: Client, name: str, count: int, position: int) -> Report:
    """Show the messages that no consumer holds, and leave them as they are.

    The table has the start of each body. --json has whole bodies, and headers.
    """
    found = list(enumerate(await client.queue(name).peek(count, position=position), position))
    data = [{"position": at, "state": each.state, **describe(each)} for at, each in found]
    rows = [
        (at, each.state, each.redelivered, len(each.body), _preview(each)) for at, each in found
    ]
    return Report(data, table([("POSITION", "STATE", "REDELIVERED", "BYTES", "BODY"), *rows]))


@queue.command()
@click.argument("name")
@click.option("--count", type=click.IntRange(1), metavar="N", help="Stop after N.  [default: all]")
@with_client
async def redrive(client: Client, name: str, count: int | None) -> Report:
    """Send dead letters back to the queues that they died in.

    NAME is the queue that holds them now. An interruption loses and doubles nothing.
    """
    moved = 0
    with progress(f"Redriving {name}") as update:

        def on_step(so_far: Redriven) -> None:
            nonlocal moved
            moved = so_far.moved
            most = so_far.moved + so_far.remaining
            update(moved, f"{moved:,} sent back", min(count or most, most))

        try:
            result = await client.queue(name).redrive(count, progress=on_step)
        except BrokerError as error:
            if not moved:
                raise
            raise click.ClickException(f"stopped after at least {moved:,}: {error}") from error
    text = f"Sent back {counted(result.moved, 'message')} from {name}"
    if result.skipped:
        text += f"; {result.skipped:,} had no queue to go back to"
    return Report({"name": name, **result._asdict()}, [text])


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


def _preview(message: PeekedMessage) -> str:
    # No character has more than four bytes, so one that this splits is cut off below.
    text = message.body[: 4 * _PREVIEW_CHARACTERS + 1].decode(errors="backslashreplace")
    return text if len(text) <= _PREVIEW_CHARACTERS else text[:_PREVIEW_CHARACTERS] + "..."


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


@queue.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("--from", "source", metavar="AMQP_URL", help="The broker to take them from.")
@click.option("--to", "target", metavar="AMQP_URL", help="The broker to give them to.")
@follow_option
@remote_ca_file_option
@with_client
async def move(
    client: Client,
    names: tuple[str, ...],
    source: str | None,
    target: str | None,
    follow: bool,
    remote_ca_file: str | None,
) -> Report:
    """Move these queues' messages from or to their namesakes in RabbitMQ, which must exist.

    A message leaves one side only once the other has confirmed it, so it is safe to run this again
    after any failure.
    """
    from .amqp import Remote
    from .move_in import move_in
    from .move_out import move_out
    from .moving import Move, Mover

    async def client_for(_: str) -> Client:
        return client

    if (source is None) == (target is None):
        raise click.UsageError("give either --from or --to")
    remote = Remote.parse(source or target or "", remote_ca_file)
    moves = [Move(remote.vhost, name) for name in dict.fromkeys(names)]
    notes = []
    for name in dict.fromkeys(names):
        shown = await client.queue(name).show()
        if (
            "x-message-ttl" in shown["arguments"]
            or "message-ttl" in shown["effective_policy_definition"]
        ):
            notes.append(f"{name}: the queue's TTL starts again for each message")
    report = await Mover(remote, client_for, move_in if source else move_out, moves, follow).run()
    return report._replace(lines=[*report.lines, *notes])
