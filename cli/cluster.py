"""`broker cluster up`."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from broker.config import DEFAULT_PORT
from broker.local_cluster import LocalCluster

from .options import interrupt_on_termination, json_option
from .output import Report, counted, plain, progress, table

_WATCH_INTERVAL_S = 0.2
_NODES_DEFAULT, _NODES_MAX = 3, 15
_DATA_DIR = Path("broker-cluster")
_FIRST_PORT = click.IntRange(0, 65536 - _NODES_MAX)


@click.group()
def cluster() -> None:
    """Run a cluster on this machine."""


@cluster.command()
@click.option(
    "--nodes",
    type=click.IntRange(1, _NODES_MAX),
    help=f"How many. [default: as many as last time, or {_NODES_DEFAULT}]",
)
@click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help=f"Keep data and logs here. [default: {_DATA_DIR}]",
)
@click.option("--temporary", is_flag=True, help="Start empty, and delete the data at exit.")
@click.option(
    "--port",
    type=_FIRST_PORT,
    default=DEFAULT_PORT,
    show_default=True,
    help="The first node's port; the others count up from it. 0 takes any free ports.",
)
@click.option(
    "--amqp-port", type=_FIRST_PORT, default=5672, show_default=True, help="Likewise, for AMQP."
)
@click.option(
    "--http-port",
    type=_FIRST_PORT,
    help="Likewise, for the web page and API. [default: 15672, or 0 with --port 0]",
)
@json_option
def up(
    nodes: int | None,
    data_dir: Path | None,
    temporary: bool,
    port: int,
    amqp_port: int,
    http_port: int | None,
    as_json: bool,
) -> None:
    """Run a local cluster in the foreground, until Ctrl-C.

    Each node is a process of its own, so you can kill one and watch the others take over. Set
    BROKER_CLUSTER_SECRET if you mean to join more nodes to it.
    """
    if temporary and data_dir:
        raise click.UsageError("give --data-dir or --temporary, not both")
    interrupt_on_termination()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        directory = (data_dir or _DATA_DIR).absolute()
        if temporary:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="broker-")))
        nodes = _how_many(nodes, directory)
        local = stack.enter_context(LocalCluster(directory, http=True))
        if secret := os.environ.get("BROKER_CLUSTER_SECRET"):
            local.settings["cluster_secret"] = secret
        firsts = port, amqp_port, (port and 15672) if http_port is None else http_port
        for offset in range(nodes):
            local.add(*(first and first + offset for first in firsts))
        with progress(f"Starting {counted(nodes, 'node')}"):
            local.found()
        _describe(local, kept=not temporary).show(as_json)
        _watch(local)


def _how_many(wanted: int | None, directory: Path) -> int:
    """A node that was left out might hold a queue, or the majority that the others wait for."""
    numbers = range(1, _NODES_MAX + 1)
    stored = max((n for n in numbers if _exists(directory / f"node{n}" / "node")), default=0)
    if wanted and wanted < stored:
        raise click.ClickException(
            f"{directory} holds a cluster of {stored} nodes: "
            "leave out --nodes, or start another with --data-dir or --temporary"
        )
    return wanted or stored or _NODES_DEFAULT


def _exists(path: Path) -> bool:
    try:
        path.stat()  # From Python 3.14, `exists` takes any error for absence.
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise click.ClickException(f"cannot read {path}: {error.strerror}") from error
    return True


def _describe(local: LocalCluster, *, kept: bool) -> Report:
    nodes = [
        {
            "name": node.name,
            "pid": node.process.pid,
            "url": node.url,
            "amqp_url": node.amqp_url,
            "http_url": node.http_url,
        }
        for node in local.nodes
        if node.process
    ]

    def lines() -> Iterator[str]:
        yield from table(
            [("NODE", "PID", "URL", "AMQP", "WEB PAGE"), *([*node.values()] for node in nodes)]
        )
        yield ""
        yield f"Data and logs: {local.directory}{'' if kept else ' (deleted at exit)'}"
        yield f"The URL of every node: {local.url}"
        yield "The cluster is ready. Ctrl-C stops it."

    return Report({"url": local.url, "directory": str(local.directory), "nodes": nodes}, lines())


def _watch(local: LocalCluster) -> None:
    running = list(local.nodes)
    while running:
        time.sleep(_WATCH_INTERVAL_S)
        for node in [node for node in running if not node.running]:
            running.remove(node)
            click.echo(plain(f"{node.name} has exited; its log is {node.log_path}"), err=True)
    raise click.ClickException("every node has exited")
