"""A replica running on this node: gives it a clock, links and a disk, and contains its faults."""

import asyncio
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from broker.cluster import wire
from broker.cluster.steward import Steward
from broker.protocol.errors import Unavailable
from broker.replication.host import Machine, Timer, Tuning
from broker.replication.replica import Replica, Unsound
from broker.storage.errors import StorageError
from broker.storage.log import Log

if TYPE_CHECKING:
    from broker.cluster.cluster import Cluster

P = ParamSpec("P")
T = TypeVar("T")
logger = logging.getLogger("broker.cluster")

# A leader that keeps failing waits twice as long each time before it serves again.
RELAPSE_PAUSE_S = 0.25
RELAPSE_PAUSE_S_MAX = 4.0


class HostedReplica:
    def __init__(self, cluster: "Cluster", group: int, log: Log, machine: Machine) -> None:
        self.cluster, self.group, self.node_id = cluster, group, cluster.id
        self.closed = False
        self._loop = asyncio.get_running_loop()
        self.now = self._loop.time
        self._commits: dict[asyncio.Future[Any], None] = {}
        self._pause_s = self._failed_at = 0.0
        self.reopened_at = self.now() if log.last_index else -math.inf
        self.steward = Steward(self)
        log.on_failure = self._fence
        tuning = Tuning(cluster.config.checkpoint_bytes, eager=group < 0)
        self.replica = Replica(self, log, machine, tuning)

    def run(self, callback: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        if not self.closed:
            try:
                callback(*args, **kwargs)
            except Exception as error:
                self.contain(error)

    def contain(self, error: BaseException) -> None:
        """Fence the replica if its files or its state are in doubt. Whatever else a leader knows
        ends with its term, so any other fault in a leader costs only an election."""
        if self.replica.leader is None or isinstance(error, OSError | StorageError | Unsound):
            self._fence(error)
            return
        label = self.cluster.label(self.group)
        logger.error("giving up the lead of %s after a fault", label, exc_info=error)
        relapsed = self._failed_at and self.now() - self._failed_at < 2 * RELAPSE_PAUSE_S_MAX
        doubled_s = min(2 * self._pause_s or RELAPSE_PAUSE_S, RELAPSE_PAUSE_S_MAX)
        self._pause_s = doubled_s if relapsed else 0
        self._failed_at = self.now()
        self.run(self.replica.step_down)

    def _fence(self, error: BaseException) -> None:
        if not self.closed:
            self.cluster.replicas.fence(self, error)

    def close(self) -> "asyncio.Future[None]":
        """Stops at once. The future resolves when the files are closed too."""
        self.closed = True
        self.replica.step_down()
        self.steward.stop()
        done: asyncio.Future[None] = self._loop.create_future()
        self.replica.log.close(lambda: None if done.done() else done.set_result(None))
        return done

    async def commit(self, command: bytes) -> tuple[int, Any]:
        """Log a command as leader, and return its index and result."""
        leader = self.replica.leader
        if leader is None or not leader.established:
            raise Unavailable("this node does not lead that group")
        future = self._loop.create_future()
        self._commits[future] = None
        self.run(leader.propose, command, lambda r: None if future.done() else future.set_result(r))
        index = self.replica.log.last_index
        try:
            return index, await future
        finally:
            del self._commits[future]

    async def barrier(self) -> None:
        """Returns once all that was proposed before is committed and synced. That proves that this
        replica still leads, which one that is cut off cannot otherwise know."""
        await self.commit(b"")

    # What follows is `replication.host.Host`.

    def between(self, low: float, high: float) -> float:
        return self.cluster.random.uniform(low, high)

    def guard(self, callback: Callable[P, object]) -> Callable[P, None]:
        return cast(Callable[P, None], partial(self.run, callback))

    def soon(self, callback: Callable[[], object]) -> None:
        self._loop.call_soon(self.run, callback)

    def at_end_of_turn(self, callback: Callable[[], object]) -> None:
        self.cluster.turn.step(partial(self.run, callback))

    def later(self, delay_s: float, callback: Callable[[], object]) -> Timer:
        return self._loop.call_later(delay_s, self.run, callback)

    def offload(self, job: Callable[[], T], done: Callable[[T], None]) -> None:
        def finish(result: T | None, error: BaseException | None) -> None:
            if error:
                self._fence(error)
            else:
                self.run(done, cast(T, result))

        self.cluster.disk.run(job, finish)

    def reachable(self, node: str) -> bool:
        return self.cluster.reachable(node)

    def announced_leader(self) -> str | None:
        lead = self.cluster.directory.lead(self.group)
        return lead.node if lead else None

    def send(self, node: str, message: tuple[Any, ...]) -> None:
        self.cluster.links.send(node, (wire.REPLICATE, self.group, message))

    def on_established(self) -> None:
        leader = self.replica.leader

        def serve() -> None:
            if leader is self.replica.leader:
                self.cluster.on_established(self)

        if (wait_s := self._failed_at + self._pause_s - self.now()) > 0:
            self.later(wait_s, serve)
        else:
            serve()

    def on_deposed(self) -> None:
        self.steward.stop()
        for future in self._commits:
            if not future.done():
                future.set_exception(Unavailable("the leader changed"))
        self.cluster.on_deposed(self)

    def on_change(self) -> None:
        self.steward.wake()

    def on_masterless(self) -> None:
        self.steward.wake()

    def on_bodies(self) -> None:
        if self.replica.leader:
            self.cluster.events.on_bodies(self.group)

    def on_retired(self) -> None:
        self.cluster.replicas.discard(self.group)
