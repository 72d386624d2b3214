"""One broker node: its life from start to stop, and the parts that listeners call."""

import asyncio
import itertools
import logging
import socket
import time
from collections.abc import Callable, Coroutine, Sequence
from random import Random
from typing import Any, TypeVar

from broker.catalog.catalog import Catalog
from broker.cluster import wire
from broker.cluster.cluster import Cluster
from broker.cluster.hosted import HostedReplica
from broker.cluster.identity import Identity, IdentityFile
from broker.cluster.tasks import Tasks
from broker.config import DEFAULT_PORT, Config
from broker.node.access.default_user import DefaultUser
from broker.node.access.exclusive import ExclusiveQueues
from broker.node.access.hashing import Hasher
from broker.node.access.logins import Logins
from broker.node.access.sessions import Sessions
from broker.node.access.tickets import Tickets
from broker.node.channels.replies import Replies
from broker.node.forwarding.forwarders import Forwarders
from broker.node.leading.led_queues import LedQueues
from broker.node.monitoring.alarms import Alarms
from broker.node.monitoring.connections import Clients
from broker.node.monitoring.inflow import Inflow, input_bytes_max
from broker.node.monitoring.memory import memory_bytes_max
from broker.node.monitoring.monitor import Monitor
from broker.node.service import Service
from broker.protocol.errors import BrokerError, PreconditionFailed, Unavailable
from broker.storage.disk import Disk
from broker.storage.jobs import run_job
from broker.storage.journal_files import JOURNAL
from broker.storage.replay import DURABLE, TRANSIENT, Replay

T = TypeVar("T")
logger = logging.getLogger("broker.node")

ALARM_POLL_S = 0.5
READY_WAIT_S = 3.0
INSIST_S = 1.0


class Node:
    cluster: Cluster
    catalog: Catalog

    def __init__(
        self,
        config: Config,
        disk: Disk,
        *,
        random: Random | None = None,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self.config, self._disk, self.random = config, disk, random or Random()
        self._wall_clock = wall_clock
        self.next_serial = itertools.count(1).__next__
        self.sessions = Sessions(self)
        self.inflow = Inflow(input_bytes_max(memory_bytes_max(config)))
        self.hasher = Hasher(config.handshake_timeout_s)
        self.exclusive = ExclusiveQueues(self)
        self._is_open = False
        self.blocked_reason: str | None = None
        self._tasks = Tasks()
        self._was_ready = False

    @property
    def id(self) -> str:
        return self.cluster.id

    @property
    def name(self) -> str:
        return self.cluster.identity.name

    @property
    def in_service(self) -> bool:
        return self.service.wanted

    def wall_ms(self) -> int:
        return int(self._wall_clock() * 1000)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        return self._tasks.spawn(coroutine)

    async def see_through(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await work that must go on to its end even if the caller is cancelled."""

        async def run() -> T | BrokerError:
            try:
                return await coroutine
            except BrokerError as error:
                return error

        if isinstance(result := await asyncio.shield(self.spawn(run())), BrokerError):
            raise result
        return result

    # Starting and stopping.

    async def open(self) -> None:
        """Read the data directory. Raises StorageError or BrokerError."""
        self.failed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.monitor = Monitor(self)
        self._disk.on_sync = self.monitor.fsync.observe
        identity = await IdentityFile(self._disk).load()
        has_queues = (identity is None or identity.is_reset_and_alone) and await self._has_queues()
        if identity is None and has_queues:
            raise PreconditionFailed(
                "the data directory has queues, but its file `node` is missing"
            )
        seeks_cluster = self.config.join or self.config.peers
        if identity is None or (identity.is_reset_and_alone and seeks_cluster and not has_queues):
            host, port = socket.gethostname(), self.config.port
            default_name = f"broker@{host}" + f"-{port}" * (port != DEFAULT_PORT)
            identity = await self.erase(
                self.config.name or (identity.name if identity else default_name)
            )
        elif self.config.name not in ("", identity.name):
            raise PreconditionFailed(
                f"the data directory belongs to node {identity.name!r}, not {self.config.name!r}"
            )
        self.assemble(identity)

    async def _has_queues(self) -> bool:
        size = self.config.segment_bytes_max
        paths = await run_job(self._disk, lambda: Replay(self._disk, size).paths)
        return any(path.removeprefix(f"{DURABLE}/").isdecimal() for path in paths)

    async def erase(self, name: str, was_reset: bool = False) -> Identity:
        """Become a new, empty node. The identity goes first, so the old one never lacks a file."""
        identity = Identity(self.random.randbytes(8).hex(), name, was_reset=was_reset)
        await IdentityFile(self._disk).save(identity)

        def job() -> None:
            self._disk.remove(DURABLE)
            self._disk.remove(TRANSIENT)
            self._disk.remove(JOURNAL)
            self._disk.sync_directory("")

        await run_job(self._disk, job)
        return identity

    def assemble(self, identity: Identity) -> None:
        self.cluster = Cluster(self.config, self._disk, self.random, identity, self)
        self.catalog = self.cluster.catalog
        self.leaders, self.forwarders, self.replies = (
            LedQueues(self),
            Forwarders(self),
            Replies(self),
        )
        self.service, self.clients = Service(self), Clients(self)
        self._assemble_access()
        self.cluster.calls.handlers["report"] = self.monitor.report

    def _assemble_access(self) -> None:
        config, catalog, cluster = self.config, self.catalog, self.cluster
        login = config.default_user, config.default_password
        self._default_user = DefaultUser(*login, catalog, self.hasher, cluster.tasks, self.insist)
        self.logins = Logins(
            catalog, self.hasher, self._default_user, self.catalog_doubt, cluster.changed
        )
        self.tickets = Tickets(
            config.cluster_secret,
            catalog,
            index=lambda: cluster.catalog_state.index,
            doubt=self.catalog_doubt,
            changed=cluster.changed,
            insist=self.insist,
            tasks=cluster.tasks,
            wall_ms=self.wall_ms,
        )

    def start(self) -> None:
        self.service.start()
        self._tasks.keep(self._watch_resources)
        self._tasks.keep(self.monitor.run)

    async def stop(self) -> None:
        await self.service.stop()
        self.sessions.close_all("the node is shutting down")
        self._tasks.cancel()

    def accept_peer(self) -> asyncio.Protocol:
        return self.cluster.links.accept()

    async def _watch_resources(self) -> None:
        alarms = Alarms(self.config, self.inflow.held_bytes)

        def has_turned_low() -> bool:
            return self.cluster.room.is_low and "disk" not in self.cluster.health.alarms

        while True:
            if (raised := alarms.raised(self.cluster.room)) != self.cluster.health.alarms:
                logger.warning("resource alarms: %s", ", ".join(raised) or "all clear")
                self.cluster.health.alarms = raised
                self.cluster.on_resources_changed()
            await self.cluster.changed.until(has_turned_low, ALARM_POLL_S)

    # The catalog.

    @property
    def takes_publishes(self) -> bool:
        return self._is_open and not self.cluster.links.may_be_stale()

    def unready_reason(self) -> str | None:
        return self.cluster.health.unready_reason()

    def catalog_doubt(self) -> str | None:
        """Why this node's copy may lack a change that a client has been told of."""
        stale = self.cluster.links.may_be_stale()
        return self.unready_reason() or ("this node has stood still" if stale else None)

    async def catalog_ready(self) -> None:
        """Wait until there is no such doubt."""
        if not await self.cluster.changed.until(lambda: not self.catalog_doubt(), READY_WAIT_S):
            raise Unavailable(self.unready_reason() or "this node is not ready")

    async def change_catalog(
        self, command: Sequence[Any], check: Callable[[], None] = lambda: None
    ) -> Any:
        result = await self.cluster.catalog_state.change(command, check=check)
        await asyncio.sleep(0)  # Lets this node act on the change before the caller goes on.
        return result

    async def insist(self, command: Sequence[Any], tries: int = -1) -> None:
        """For a change that has no client to report to: keep trying while the catalog is away."""
        while tries:
            try:
                await self.change_catalog(command)
                return
            except Unavailable:
                tries -= 1
                await asyncio.sleep(INSIST_S if tries else 0)

    # What follows is `cluster.ClusterEvents`.

    def on_state_changed(self, queue_ids: list[int]) -> None:
        for queue_id in queue_ids:
            if (queue := self.catalog.queues.get(queue_id)) is None:
                self.leaders.stop(queue_id)
                self.forwarders.on_deleted(queue_id)
                continue
            self.exclusive.on_defined(queue)
            if led := self.leaders.led.get(queue_id):
                led.on_definition_changed()
        self.sessions.review()
        blocked, ready = self.cluster.health.blocked_reason(), self.unready_reason() is None
        self._is_open = ready and blocked is None
        if blocked != self.blocked_reason:
            was_blocked, self.blocked_reason = self.blocked_reason, blocked
            if (blocked is None) != (was_blocked is None):
                self.sessions.announce_blocked(blocked)
        if ready != self._was_ready:
            self._was_ready = ready
            logger.info("ready" if ready else f"not ready: {self.unready_reason()}")
        leads_catalog = self.cluster.leads(wire.CATALOG)
        self._default_user.on_state_changed(leads_catalog=leads_catalog, ready=ready)
        self.logins.on_state_changed(in_service=self.cluster.in_service, ready=ready)
        self.tickets.on_state_changed(ready=ready)

    def on_link(self, node: str, up: bool) -> None:
        for led in list(self.leaders.led.values()):
            led.on_link(node, up)

    def on_leader_changed(self, queue_id: int) -> None:
        self.forwarders.on_leader_changed(queue_id)

    def on_leading(self, hosted: HostedReplica) -> None:
        self.monitor.takeovers += hosted.replica.log.term > 1
        self.leaders.start(hosted)

    def on_deposed(self, queue_id: int) -> None:
        self.leaders.stop(queue_id)

    def on_bodies(self, queue_id: int) -> None:
        if led := self.leaders.led.get(queue_id):
            led.on_bodies()

    def on_expelled(self) -> None:
        self.service.on_expelled()

    def on_fatal(self, cause: str) -> None:
        if not self.failed.done():
            self.failed.set_result(cause)
