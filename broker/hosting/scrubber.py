"""Slowly reads back every replica on this node, and mends damage while the replica goes on serving.

A checkpoint mends the documents, since it writes both anew from memory, and it turns a damaged part
of the log into an archive. An archive is mended with bodies from the other replicas. Nothing is
given up: what cannot be mended yet stays as it is, and the next pass tries again.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from broker.hosting.dormant import DormantReplicas
from broker.hosting.hosted import HostedReplica
from broker.hosting.replicas import Replicas
from broker.hosting.stores import Stores
from broker.metadata.membership import Membership
from broker.peers.calls import Call, Calls
from broker.protocol.errors import BrokerError, NotFound, Unavailable
from broker.ranges import Ranges
from broker.replication.backfill import FETCH_BYTES_MAX
from broker.storage.entry import Bodies
from broker.storage.errors import StorageError
from broker.storage.scrub import Place, Step

logger = logging.getLogger("broker.hosting")

BYTES_PER_S = 4 << 20
STEP_PAUSE_S = 0.01
FETCH_TIMEOUT_S = 600.0  # A link may be slow, and one that is lost ends the call at once.
# The rest between passes is ten times the last pass, within these bounds. It is the shortest while
# other nodes wait for a mending.
REST_S_MIN, REST_S_MAX = 60.0, 86_400.0

BODIES = Call[[int, int, Sequence[int]], Sequence[Sequence[Any]]]("bodies")


class Scrubber:
    """Reads and mends one replica at a time, and gives peers the bodies that they need to mend."""

    def __init__(
        self,
        replicas: Replicas,
        dormant: DormantReplicas,
        stores: Stores,
        membership: Membership,
        calls: Calls,
    ) -> None:
        self._replicas = replicas
        self._hosted = replicas.hosted
        self._dormant = dormant
        self._stores = stores
        self._membership = membership
        self._calls = calls
        calls.serve(BODIES, self._bodies)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        rest_s, unmended = REST_S_MIN, self._replicas.unmended
        while True:
            while rest_s > 0:  # In parts, since a reader may find damage meanwhile.
                await asyncio.sleep(min(rest_s, REST_S_MIN))
                rest_s = 0 if unmended.groups else rest_s - REST_S_MIN
            began_at = loop.time()
            await self._stores.scrub()
            with_files = [group for group, row in self._dormant.rows.items() if not row.whole]
            for group in dict.fromkeys([*sorted(unmended.groups), *self._hosted, *with_files]):
                await self._scrub(group)
            rest_s = min(max(10 * (loop.time() - began_at), REST_S_MIN), REST_S_MAX)

    async def _scrub(self, group: int) -> None:
        is_damaged = False
        with suppress(Unavailable):  # The replica has stopped, or has fallen asleep.
            if hosted := self._hosted.get(group):
                is_damaged = await self._is_damaged(hosted)
        is_suspect = group in self._replicas.unmended.groups and not is_damaged
        if has_woken := is_suspect or await self._is_damaged_asleep(group):
            await self._dormant.wake_here(group)
        if (is_damaged or has_woken) and (hosted := self._hosted.get(group)):
            hosted.is_being_mended = True
            if has_woken:  # Finding the damage again may take long.
                self._replicas.note_damage(hosted)
            with suppress(Unavailable):
                if not has_woken or await self._is_damaged(hosted):
                    await self._mend(hosted)
                else:  # Only a whole pass shows that it is sound.
                    self._replicas.unmended.discard(group)
            hosted.is_being_mended = False

    async def _is_damaged_asleep(self, group: int) -> bool:
        """It does not wake the replica, and gives up if anything else does."""
        row = self._stores.row_of(group)
        if row is None or row.whole or group not in self._replicas.paths:
            return False
        steps = self._stores.scrub_closed(self._replicas.paths[group])
        try:
            while True:
                async with self._replicas.lock(group):
                    step = await anext(steps, None) if self._stores.row_of(group) is row else None
                if step is None or step.damage:
                    return step is not None
                await asyncio.sleep(STEP_PAUSE_S + step.bytes_read / BYTES_PER_S)
        except (StorageError, OSError):
            return True

    async def _is_damaged(self, hosted: HostedReplica) -> bool:
        place: Place | None = Place()
        found = False
        while place:
            step: Step = await hosted.ask(partial(hosted.replica.log.scrub, place))
            if step.damage:
                logger.error("checking %s: %s", hosted.label, step.damage)
                # Noted at once, since the rest of the pass may take long.
                self._replicas.note_damage(hosted)
                found = True
            place = step.next_place
            await asyncio.sleep(STEP_PAUSE_S + step.bytes_read / BYTES_PER_S)
        return found

    async def _mend(self, hosted: HostedReplica) -> None:
        replica, label = hosted.replica, hosted.label
        await hosted.ask(replica.upkeep.renew_checkpoint)
        fetched: list[Bodies] = []
        while True:
            lacking: Ranges | None = await hosted.ask(
                partial(replica.log.mend, replica.machine.live, fetched)
            )
            if lacking is None:
                break
            if not lacking:
                fetched = []
            elif more := await self._fetch(hosted, lacking):
                fetched += more
            else:
                logger.error(
                    "cannot mend %s: no replica in reach has %d of its messages",
                    label,
                    len(lacking),
                )
                if more is None:
                    self._replicas.unmended.discard(hosted.group)
                return
        self._replicas.unmended.discard(hosted.group)
        if not await self._is_damaged(hosted):
            logger.warning("mended this node's replica of %s", label)

    async def _fetch(self, hosted: HostedReplica, wanted: Ranges) -> list[Bodies] | None:
        """From any node, since replicas that have left the roster stay for this. None if each says
        that it has no replica. One that gives nothing now may still have much for a salvage."""
        request = BODIES(hosted.group, hosted.replica.incarnation, wanted.bounds)
        others = [node for node in self._membership.nodes if node != hosted.node_id]
        without = 0
        for node in others:
            try:
                if records := await self._calls.call(node, request, timeout_s=FETCH_TIMEOUT_S):
                    return [Bodies(*record) for record in records]
            except BrokerError as error:
                without += isinstance(error, NotFound)
        return None if without == len(others) else []

    async def _bodies(self, group: int, incarnation: int, bounds: Sequence[int]) -> list[Bodies]:
        await self._dormant.wake_here(group)
        if group not in self._replicas.paths and self._replicas.is_accounted_for(group):
            raise NotFound("this node has no replica")
        hosted = self._hosted.get(group)
        if hosted is None or hosted.replica.incarnation != incarnation:  # Numbers may be reused.
            return []
        read = partial(hosted.replica.log.read_intact_bodies, Ranges(bounds), FETCH_BYTES_MAX)
        records: list[Bodies] | None = await hosted.ask(read)
        if records is None:  # The asker may have the only readable copy of what lies here.
            self._replicas.note_damage(hosted)
        return records or []
