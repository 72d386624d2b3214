"""Finding out which node a data directory belongs to, and making it a new node's."""

import socket
from random import Random

from broker.config import DEFAULT_PORT, Config
from broker.hosting.rows import may_have_rows
from broker.metadata.identity import Identity, IdentityFile
from broker.protocol.errors import PreconditionFailed
from broker.storage.disk import Disk
from broker.storage.jobs import run_job
from broker.storage.journal_files import JOURNAL
from broker.storage.replay import DURABLE, TRANSIENT, Replay


async def open_identity(config: Config, disk: Disk, random: Random) -> Identity:
    """An empty directory gets a new one. Raises StorageError or BrokerError."""
    identity = await IdentityFile(disk).load()
    if identity and not identity.cluster_id:
        # A crash may have cut an erasure or a founding short. A catalog that was left behind could
        # pass for the latest one of the cluster that this node joins.
        await _remove_replicas(disk)
    may_start_afresh = identity is None or identity.is_reset_and_alone
    has_queues = may_start_afresh and await _has_queues(disk, config.segment_bytes_max)
    if identity is None and has_queues:
        raise PreconditionFailed("the data directory has queues, but its file `node` is missing")
    seeks_cluster = config.join or config.peers
    if identity is None or (identity.is_reset_and_alone and seeks_cluster and not has_queues):
        name = config.name or (identity.name if identity else _default_name(config.port))
        return await erase(disk, random, name)
    if config.name not in ("", identity.name):
        raise PreconditionFailed(
            f"the data directory belongs to node {identity.name!r}, not {config.name!r}"
        )
    return identity


def _default_name(port: int) -> str:
    return f"broker@{socket.gethostname()}" + ("" if port == DEFAULT_PORT else f"-{port}")


async def _has_queues(disk: Disk, segment_bytes_max: int) -> bool:
    paths = await run_job(disk, lambda: Replay(disk, segment_bytes_max).paths)
    if await run_job(disk, lambda: may_have_rows(disk)):
        return True
    return any(path.removeprefix(f"{DURABLE}/").isdecimal() for path in paths)


async def erase(disk: Disk, random: Random, name: str, was_reset: bool = False) -> Identity:
    """Become a new, empty node. The identity goes first, so the old one never lacks a file."""
    identity = Identity(random.randbytes(8).hex(), name, was_reset=was_reset)
    await IdentityFile(disk).save(identity)
    await _remove_replicas(disk)
    return identity


async def _remove_replicas(disk: Disk) -> None:
    def job() -> None:
        for directory in DURABLE, TRANSIENT, JOURNAL:
            disk.remove(directory)
        disk.sync_directory("")

    await run_job(disk, job)
