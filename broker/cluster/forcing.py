"""An operator's last resorts, when a group has lost its majority or its only replica for good."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from broker.catalog.definitions import QueueDefinition
from broker.cluster import wire
from broker.protocol.errors import PreconditionFailed, Unavailable
from broker.queues.replicated.restoring import restore_state
from broker.replication.mirrors import RecordedReplica
from broker.replication.replica import FORCED_TERM_STEP
from broker.replication.roster import FOUNDER, Roster
from broker.storage.errors import NewerFormat
from broker.storage.salvage import Restate

if TYPE_CHECKING:
    from broker.cluster.cluster import Cluster

logger = logging.getLogger("broker.cluster")

# Past any index that the lost nodes reached, so that no queue id is used twice and a node that was
# further ahead takes this state in place of its own.
FORCED_INDEX_STEP = 1_000_000


def _may_lead_alone(queue: QueueDefinition) -> bool:
    return queue.type != "quorum" or bool(queue.original_type) or len(queue.nodes) == 1


class Forcing:
    def __init__(self, cluster: "Cluster") -> None:
        self._cluster, self._replicas = cluster, cluster.replicas
        cluster.calls.handlers |= {
            "standing": self._standing,
            "force": self._force,
            "reopen": self._reopen,
        }

    async def survivors(self, group: int) -> dict[str, Sequence[Any]]:
        """Each reachable node's standing in the group: the greatest has the most to save."""
        nodes = [node for node in self._cluster.membership.nodes if self._cluster.reachable(node)]
        standings = await self._cluster.calls.call_each(nodes, "standing", group)
        return {node: standings[node] for node in nodes if standings.get(node)}

    async def force_best(self, group: int, check: Callable[[], None]) -> str | None:
        """Make the best surviving replica the whole group. Returns its node, if there is one.

        `check` raises if the caller's reasons may be out of date.
        """
        survivors = await self.survivors(group)
        check()
        best = max(survivors, key=lambda node: tuple(survivors[node]), default=None)
        if best is not None:
            await self._cluster.calls.call(best, "force", group, timeout_s=600)
        return best

    async def _standing(self, group: int) -> Sequence[Any] | None:
        hosted, shared = self._replicas.hosted.get(group), self._cluster.shared.get(group)
        known_index = shared.index if shared else 0
        if hosted:
            log, missing = hosted.replica.log, len(hosted.replica.backfill.missing)
            return known_index, True, not missing, log.last_term, log.last_index
        return (known_index, False) if shared or group in self._replicas.paths else None

    async def _reopen(self, group: int, damaged_too: bool) -> None:
        """Try a fenced replica again: its fault may have been a full or failing disk."""
        async with self._replicas.turn(group):
            error = self._replicas.fenced.get(group)
            worth_trying = error is not None and (damaged_too or isinstance(error, OSError))
            if worth_trying and group in self._replicas.paths:
                await self._replicas.open(group)

    def _restater(self, queue_id: int) -> Restate:
        catalog, now_ms = self._cluster.catalog, self._cluster.events.wall_ms()
        if queue_id not in catalog.queues:
            raise Unavailable("the queue was deleted meanwhile")
        return partial(restore_state, catalog.settings(queue_id), now_ms)

    async def _force(self, group: int) -> None:
        cluster, replicas = self._cluster, self._replicas
        # One that stood still may be reading an order that was given up long ago.
        if not replicas.is_accounted_for(group) or cluster.links.may_be_stale():
            raise Unavailable("that node is not ready")
        if isinstance(error := replicas.fenced.get(group), NewerFormat):
            raise PreconditionFailed(str(error))
        logger.warning("forcing %s to go on from this node's replica alone", cluster.label(group))
        async with replicas.turn(group):
            if group not in replicas.hosted and group in replicas.paths and group > 0:
                await replicas.open(group, self._restater(group), start=False)
            elif group not in replicas.hosted:
                await replicas.erase(group, keep_damaged=True)
                replica_id = cluster.random.getrandbits(62) + FOUNDER + 1
                replicas.host(group, await replicas.create(group, replica_id, Roster()))
        if (hosted := replicas.hosted.get(group)) is None:
            raise PreconditionFailed(f"nothing could be salvaged: {replicas.fenced.get(group)}")
        queue, shared, term = cluster.catalog.queues.get(group), cluster.shared.get(group), 0
        # Only the record can stop a lost replica that needs no peer, and only it knows of an
        # earlier repair that this one missed. The survivor of two nodes cannot change it, and goes
        # on without if every lost replica needs a peer.
        if queue and (cluster.directory.lead(wire.MEMBERSHIP) or _may_lead_alone(queue)):
            record = cluster.membership.record_of(queue)
            own = RecordedReplica(cluster.id, hosted.replica.log.replica_id, True)
            # The epoch tells a lost replica, should it return, that it has been replaced.
            # Two steps, since an earlier repair's heir leads one step past its own epoch.
            outranked = max(record.epoch, hosted.replica.log.term) + 2 * FORCED_TERM_STEP
            alone = record.promoting(own, outranked, lambda _: False)
            if not await cluster.membership_state.change(("swap_record", group, alone)):
                raise Unavailable("the queue changed meanwhile: try again")
            term = alone.epoch
        if shared:
            shared.leap(FORCED_INDEX_STEP)
        hosted.run(hosted.replica.force_sole, term, shared.index if shared else 0)
        await cluster.changed.until(
            lambda: cluster.leads(group), cluster.config.operation_timeout_s
        )
        if group == wire.CATALOG:
            await cluster.membership_state.change(("update", cluster.id, {"type": "disc"}))
