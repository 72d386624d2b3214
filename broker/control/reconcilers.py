"""The reconcilers of this node's replicas, and an operator's orders to them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from broker.catalog.catalog import Catalog
from broker.control.reconciler import Reconciler
from broker.hosting.hosted import HostedReplica
from broker.hosting.led_queues import LedQueues
from broker.hosting.replicas import Replicas
from broker.peers.calls import Call, Calls
from broker.protocol.errors import BrokerError, PreconditionFailed
from broker.replication.roster import Rule

SYNC = Call[[int, bool], None]("sync")
HAND_OVER = Call[[int, str], bool]("hand_over")
HAND_OVER_S = 3.0


class Reconcilers:
    """Keeps a `Reconciler` for each running replica that has needed one."""

    def __init__(
        self,
        make: Callable[[HostedReplica], Reconciler],
        calls: Calls,
        catalog: Catalog,
        replicas: Replicas,
        led_queues: LedQueues,
    ) -> None:
        self._make = make
        self._catalog = catalog
        self._replicas = replicas
        self._led_queues = led_queues
        self._by_replica: dict[HostedReplica, Reconciler] = {}
        calls.serve(SYNC, self._sync)
        calls.serve(HAND_OVER, self._hand_over)

    def of(self, hosted: HostedReplica) -> Reconciler:
        reconciler = self._by_replica.get(hosted) or self._make(hosted)
        if not hosted.closed:
            self._by_replica[hosted] = reconciler
        return reconciler

    def stop(self, hosted: HostedReplica) -> None:
        """End the step under way, because the replica was deposed or has closed."""
        if reconciler := self._by_replica.get(hosted):
            reconciler.stop()
            if hosted.closed:
                del self._by_replica[hosted]

    async def _sync(self, queue_id: int, on: bool) -> None:
        hosted = self._led_queues.find(queue_id).hosted
        if hosted.replica.roster.rule is not Rule.MIRROR and not self._catalog.mirroring(queue_id):
            raise PreconditionFailed(f"{hosted.label} is not mirrored")
        self.of(hosted).mirrors.sync_order = on
        self.of(hosted).wake()

    async def _hand_over(self, queue_id: int, node: str) -> bool:
        return await self.of(self._led_queues.find(queue_id).hosted).hand_over(node)

    async def hand_over_all(self) -> None:
        """Queues go first, since moving a mirrored queue's master takes the membership group."""

        async def hand_over(hosted: HostedReplica) -> None:
            with suppress(BrokerError):
                reconciler = self.of(hosted)
                queue = self._catalog.queues.get(hosted.group)
                if not await reconciler.hand_over() and queue and queue.type != "quorum":
                    await reconciler.mirrors.note_shutdown(queue)

        for of_queues in True, False:
            running = [h for group, h in self._replicas.hosted.items() if (group > 0) == of_queues]
            with suppress(TimeoutError):
                async with asyncio.timeout(HAND_OVER_S):
                    await asyncio.gather(*(hand_over(h) for h in running if h.replica.leader))
