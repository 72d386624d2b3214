"""`broker start`: the process around a node. It owns the signals, the log and the real disk."""

import asyncio
import ctypes
import json
import logging
import os
import resource
import signal
import sys
from datetime import UTC, datetime

import click

from broker.config import Config, load_config, unknown_variables

from .output import plain

logger = logging.getLogger("broker.node")

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
# A disk thread needs the GIL between its write and its fsync, and by default would wait 5 ms.
_GIL_TURN_S = 0.0005
_OPEN_FILES_WANTED = 65_536
_PARENT_POLL_S = 0.5


@click.command()
@click.option("--name", metavar="NAME", help="This node's name, kept from its first start.")
@click.option("--data-dir", metavar="DIR", help="Where it keeps everything. [default: broker-data]")
@click.option("--host", metavar="HOST", help="The interface to listen on. [default: 127.0.0.1]")
@click.option("--port", metavar="PORT", help="For the bundled client and peers. [default: 7670]")
@click.option("--amqp-port", metavar="PORT", help="For AMQP 0-9-1; 0 is off. [default: 5672]")
@click.option("--http-port", metavar="PORT", help="For the web page and API. [default: 15672]")
@click.option("--advertise", metavar="HOST:PORT", help="The address that peers dial.")
@click.option("--peers", metavar="HOST:PORT,...", help="The founding nodes, this one included.")
@click.option("--join", metavar="HOST:PORT", help="A node of the running cluster to join.")
@click.option("--node-type", metavar="disc|ram", help="A RAM node stores no definitions on disk.")
@click.option("--zone", metavar="NAME", help="What it fails together with: a machine, or a rack.")
@click.option(
    "--config", "path", metavar="FILE.toml", envvar="BROKER_CONFIG", help="A file of settings."
)
@click.option("--stop-with", "parent", type=int, hidden=True)
def start(path: str | None, parent: int | None, **flags: str | None) -> None:
    """Run a node in the foreground.

    With no flags it is a working single node. SIGTERM or Ctrl-C stops it, once it has handed over
    the queues that it leads. SIGHUP makes it read its TLS files again.

    Each setting is also a TOML key (data_dir) and a variable (BROKER_DATA_DIR). Flags win, then
    variables, then the file. The nodes of a cluster need the same BROKER_CLUSTER_SECRET.
    """
    # A closed terminal, a `reload` or a log rotator sends these, and by default each would kill.
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)

    import uvloop

    from broker.storage.errors import StorageError

    config = load_config(flags, os.environ, path)
    handler = logging.StreamHandler()
    text = _OneLineFormatter("%(asctime)s %(levelname)-7s %(message)s")
    handler.setFormatter(_JsonFormatter() if config.log_format == "json" else text)
    logging.basicConfig(level=config.log_level.upper(), handlers=[handler])
    for name in unknown_variables(os.environ):
        logger.warning("%s is not a setting, and is ignored", name)
    _allow_more_open_files()
    _tune_the_heap()
    sys.setswitchinterval(_GIL_TURN_S)
    try:
        uvloop.run(_serve(config, parent))
    except StorageError as error:
        raise click.ClickException(str(error)) from error


async def _serve(config: Config, parent: int | None) -> None:
    from broker.collector import Collector
    from broker.server import Server
    from broker.storage.local_disk import LocalDisk
    from broker.tasks import Tasks

    loop = asyncio.get_running_loop()
    stop_wanted = asyncio.Event()
    # Before the node opens, since process 1 of a container ignores a signal that has no handler.
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop_wanted.set)
    disk = LocalDisk(config.data_dir)
    chores = Tasks()
    if parent is not None:
        chores.spawn(_stop_when_orphaned(parent))
    try:
        server = Server(config, disk)
        # The loop's own handlers give way to the default as it closes, and this one's kills.
        reload = server.reload_certificates
        signal.signal(signal.SIGHUP, lambda *_: loop.call_soon_threadsafe(reload))
        await server.start()
        collector = Collector(lambda: server.node.open_count)
        collector.install()
        chores.keep(collector.keep)
        failed = server.failed
        failed.add_done_callback(lambda _: stop_wanted.set())
        await stop_wanted.wait()
        cause = failed.result() if failed.done() else None
        logger.info("stopping")
        await server.stop()
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        chores.cancel()
        disk.close()
    if cause:
        raise click.ClickException(cause)
    logger.info("stopped")


async def _stop_when_orphaned(parent: int) -> None:
    """A node that a test run started must not outlive it, even if that is killed."""
    while os.getppid() == parent:
        await asyncio.sleep(_PARENT_POLL_S)
    signal.raise_signal(signal.SIGKILL)


def _tune_the_heap() -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # glibc gives each disk thread a heap of its own, and those fragment: a backlog then costs
        # 100 bytes a message. The GIL already keeps threads from contending for a shared one.
        mallopt(_M_ARENA_MAX, 1)
        # Or each batch's buffers go back to the kernel, and the next batch faults them in again.
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)


def _allow_more_open_files() -> None:
    """The usual soft limit of 1,024 is far below `connections_max`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES_WANTED if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES_WANTED)
    while 0 <= soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
        except ValueError:  # macOS reports no hard limit, and refuses a high one all the same.
            wanted //= 2


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _OneLineFormatter(logging.Formatter):
    """Keeps a name from forging a line of the log. Tracebacks are added after this step."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))
