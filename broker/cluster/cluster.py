"""This node as one of a cluster. It owns the parts, and passes each event to those it concerns."""

import asyncio
import logging
import random
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from broker.catalog.catalog import Catalog
from broker.catalog.names import describe
from broker.cluster import wire
from broker.cluster.calls import Calls
from broker.cluster.copies import Copies
from broker.cluster.directory import Directory
from broker.cluster.forcing import Forcing
from broker.cluster.founding import Founding
from broker.cluster.headroom import Headroom
from broker.cluster.health import Health
from broker.cluster.hosted import HostedReplica
from broker.cluster.identity import Identity, IdentityFile
from broker.cluster.janitor import Janitor
from broker.cluster.links import Links, turn_away
from broker.cluster.membership import Membership
from broker.cluster.peer import Peer
from broker.cluster.placement import Placement
from broker.cluster.queue_replicas import QueueReplicas
from broker.cluster.replicas import Replicas
from broker.cluster.scrubber import Scrubber
from broker.cluster.shared_state import SharedState
from broker.cluster.stamps import Stamps
from broker.cluster.stores import Stores
from broker.cluster.tasks import Signal, Tasks
from broker.cluster.wire import Hello
from broker.config import Config
from broker.protocol.errors import BrokerError, PreconditionFailed
from broker.storage.disk import Disk
from broker.storage.room import Room
from broker.turn import Turn

logger = logging.getLogger("broker.cluster")

HAND_OVER_S = 3.0
LAST_STAMP_S = 1.0


class ClusterEvents(Protocol):
    def wall_ms(self) -> int: ...

    def on_state_changed(self, queue_ids: list[int]) -> None:
        """Readiness, alarms or the catalog may have changed; these queues' definitions did."""

    def on_link(self, node: str, up: bool) -> None: ...

    def on_leader_changed(self, queue_id: int) -> None: ...

    def on_leading(self, hosted: HostedReplica) -> None: ...

    def on_deposed(self, queue_id: int) -> None: ...

    def on_bodies(self, queue_id: int) -> None: ...

    def on_expelled(self) -> None: ...

    def on_fatal(self, cause: str) -> None: ...


class Cluster:
    def __init__(
        self,
        config: Config,
        disk: Disk,
        random: random.Random,
        identity: Identity,
        events: ClusterEvents,
    ) -> None:
        self.config, self.disk, self.random, self.events = config, disk, random, events
        self.identity, self.id = identity, identity.id
        self.in_service = False
        self.tasks, self.changed = Tasks(), Signal()
        self.turn = Turn()
        self.links = Links(self.id, config, self, self.turn)
        self.calls = Calls(self.id, self.links, self.tasks, config.operation_timeout_s)
        self.directory = Directory(self.id, self.links, self._on_leader_changed)
        self.health = Health(self)
        self.room = Room(disk, config.disk_free_bytes_min)
        self.room.on_change = self.on_resources_changed
        self.headroom = Headroom(self.room, self.health.reports)
        self.catalog, self.membership = Catalog(), Membership()
        self.catalog_state = SharedState(
            self, wire.CATALOG, self.catalog, self.health.why_no_catalog
        )
        self.membership_state = SharedState(
            self, wire.MEMBERSHIP, self.membership, self.health.why_no_membership
        )
        self.shared = {state.group: state for state in (self.catalog_state, self.membership_state)}
        self.stores = Stores(disk, self.room, self.turn, config.segment_bytes_max)
        self.stores.on_fatal = events.on_fatal
        self.replicas = Replicas(self)
        self._scrubber = Scrubber(self.replicas.hosted, self.stores, self.calls, self.label)
        self.queue_replicas = QueueReplicas(self)
        self.placement, self.janitor = Placement(self), Janitor(self)
        self.founding, self.forcing = Founding(self), Forcing(self)
        self.links.handlers[wire.EXPELLED] = lambda _: events.on_expelled()
        self.links.handlers[wire.OBJECTION] = self._on_objection
        self.identity_file = file = IdentityFile(disk)
        run = random.randbytes(8).hex()
        self.stamps = Stamps(run, config.address, identity, file, self.links, self.was_removed)
        self.stores.on_written = self.stamps.on_written
        self.copies = Copies(self.links, self.stamps, self.tasks, self.introduce)
        self._review_due = self._has_linked = self._started = False
        self._reviewed: object = None

    def reachable(self, node: str) -> bool:
        """Whether that node and this one are linked, and both in service."""
        peer = self.links.peers.get(node)
        return self.in_service and (node == self.id or (peer is not None and peer.hello.in_service))

    def boot_of(self, node: str) -> int:
        """0 if unknown."""
        if node == self.id:
            return self.identity.boot
        return self.links.peers[node].hello.boot if node in self.links.peers else 0

    def leads(self, group: int) -> bool:
        return (lead := self.directory.lead(group)) is not None and lead.node == self.id

    def label(self, group: int) -> str:
        if queue := self.catalog.queues.get(group):
            return describe("queue", queue.name, queue.vhost)
        return {wire.CATALOG: "the catalog", wire.MEMBERSHIP: "membership"}.get(group, "the queue")

    async def save_identity(self, cluster_id: str = "") -> None:
        """A cluster id takes effect only once it is durable, since peers act on it."""
        cluster_id = cluster_id or self.identity.cluster_id
        try:
            await self.identity_file.save(replace(self.identity, cluster_id=cluster_id))
        except OSError as error:
            self.events.on_fatal(f"cannot write to the data directory: {error}")
            await asyncio.Event().wait()  # Nothing may go on as if it had been saved.
        self.identity.cluster_id = cluster_id

    # Starting and stopping.

    async def run(self) -> None:
        try:
            if not self.identity.cluster_id:
                await self.replicas.scan()
                await self.founding.run()
            self.membership.found(self.identity.founders)
            await self.copies.ask_peers(self.addresses(), self.config.peer_silence_s)
        except PreconditionFailed as error:
            self.events.on_fatal(str(error))
            return
        self.stamps.begin()
        await self.enter_service()
        self._started = True
        self.links.start()
        self.tasks.keep(self._scrubber.run)
        self.tasks.keep(self.stamps.keep)
        self.tasks.keep(self.stores.keep)

    async def enter_service(self) -> None:
        self.identity.boot += 1
        await self.save_identity()
        await self.replicas.scan()
        for group in self.shared:
            if group in self.replicas.paths:
                async with self.replicas.turn(group):
                    await self.replicas.open(group)
        self.links.reset()
        self.in_service = True
        self.on_state_changed()

    async def hand_over_all(self) -> None:
        """Queues first: moving a master takes the membership group."""

        async def hand_over(hosted: HostedReplica) -> None:
            with suppress(BrokerError):
                queue = self.catalog.queues.get(hosted.group)
                if not await hosted.steward.hand_over() and queue and queue.type != "quorum":
                    await hosted.steward.mirrors.note_shutdown(queue)

        for of_queues in True, False:
            hosted = [h for group, h in self.replicas.hosted.items() if (group > 0) == of_queues]
            with suppress(TimeoutError):
                async with asyncio.timeout(HAND_OVER_S):
                    await asyncio.gather(*(hand_over(h) for h in hosted if h.replica.leader))

    async def leave_service(self) -> None:
        if self.links.peers:
            with suppress(TimeoutError):
                async with asyncio.timeout(LAST_STAMP_S):
                    await self.stamps.save()
        self.in_service = False
        self.links.reset()
        self.on_state_changed()
        await self.queue_replicas.stop()
        await self.replicas.close_all()

    def stop(self) -> None:
        self.links.stop()
        self.tasks.cancel()

    # Events from links.

    def introduce(self) -> Hello:
        own, config = self.identity, self.config
        cluster = own.cluster_id, own.founders
        return Hello(
            *(own.id, own.name, config.address, config.node_type, own.boot, *cluster),
            in_service=self.in_service,
            starting=not self._started,
            run=self.stamps.run,
            earlier_runs=self.stamps.earlier_runs,
        )

    def addresses(self) -> Iterable[str]:
        if not self.config.cluster_secret:
            return ()
        known = [record.address for record in self.membership.nodes.values()]
        if self.membership_state.trusted and self._has_linked:
            return [*known, *(self.config.peers if len(self.links.peers) < len(known) - 1 else ())]
        flags = () if self.identity.was_reset else (*self.config.peers, self.config.join)
        return filter(None, [*known, *self.identity.addresses, *flags])

    def address_of_members(self) -> dict[str, str]:
        return {node: record.address for node, record in self.membership.nodes.items()}

    def was_removed(self, node: str) -> bool:
        return node in self.membership.removed

    def vet(self, peer: Peer) -> bool:
        hello, own = peer.hello, self.identity.cluster_id
        if self._started and hello.joining:
            self.tasks.spawn(self.founding.admit(peer))
        elif own and hello.cluster_id == own and hello.id not in self.membership.removed:
            if objection := self.copies.objection_to(hello, peer.dialled):
                peer.send((wire.OBJECTION, *objection))
            elif self._started and not hello.starting:
                self._has_linked = True
                return True
            turn_away(peer)
        else:
            foreign = bool(own and hello.cluster_id and hello.cluster_id != own)
            named = peer.dialled and peer.dialled in (*self.config.peers, self.config.join)
            if foreign and named and not self._has_linked:
                self.events.on_fatal(
                    f"the data directory belongs to cluster {own}, "
                    f"but {peer.dialled} is in a different cluster, {hello.cluster_id}"
                )
            turn_away(
                peer, expelled=hello.cluster_id == own and hello.id in self.membership.removed
            )
        return False

    def _on_objection(self, _: str, reason: str, is_final: bool) -> None:
        """From a peer that was out of reach at the start, and that this node has accepted."""
        if is_final:
            self.events.on_fatal(reason)

    def on_tick(self) -> None:
        self.links.broadcast((wire.REPORT, self.health.own_report()))

    def on_resources_changed(self) -> None:
        """Peers hear of it at once, since they may be filling this node."""
        self.links.broadcast((wire.REPORT, self.health.own_report()))
        self.on_state_changed()
        for hosted in self.replicas.hosted.values() if self.room.is_low else ():
            hosted.replica.upkeep.touch()  # Even an idle one may have space to give back.

    def on_link(self, node: str, up: bool) -> None:
        if up:
            self.stamps.on_linked(node)
            self.links.send(node, (wire.REPORT, self.health.own_report()))
        else:
            self.calls.on_link_down(node)
            self.health.on_link_down(node)
        self.directory.on_link(node, up)
        for hosted in list(self.replicas.hosted.values()):
            hosted.run(hosted.replica.on_peer, node, self.reachable(node))
        self.events.on_link(node, self.reachable(node))
        self.janitor.wake()
        self.on_state_changed()

    # Events from replicas.

    def on_established(self, hosted: HostedReplica) -> None:
        term = hosted.replica.log.term
        logger.log(
            logging.INFO if term > 1 else logging.DEBUG,
            "leading %s in term %d",
            self.label(hosted.group),
            term,
        )
        self.directory.announce(hosted.group, term)
        if shared := self.shared.get(hosted.group):
            shared.vouch(shared.index)
            self.on_state_changed()
            self.janitor.wake()
        else:
            self.events.on_leading(hosted)

    def on_deposed(self, hosted: HostedReplica) -> None:
        self.events.on_deposed(hosted.group)
        self.directory.resign(hosted.group)

    def _on_leader_changed(self, group: int) -> None:
        if group > 0:
            self.events.on_leader_changed(group)
        self.changed.notify()

    def on_state_changed(self) -> None:
        """Act on it once this turn of the loop is over, outside whatever changed it."""
        if not self._review_due:
            self._review_due = True
            asyncio.get_running_loop().call_soon(self._review)

    def _review(self) -> None:
        self._review_due = False
        trusted = self.catalog_state.trusted
        changed = self.catalog.take_changed_queues() if trusted else []
        if trusted and self.in_service:
            self.queue_replicas.review(changed)
        concerned = [*changed, *self.membership.take_changed_queues()]
        overall = self.membership.nodes_version, trusted, self.membership_state.trusted
        if overall != self._reviewed:
            self._reviewed, concerned = overall, list(self.replicas.hosted)
            self._on_nodes_changed()
        for group in concerned:
            if hosted := self.replicas.hosted.get(group):
                hosted.steward.wake()
        if any(queue_id in self.membership.mirrors for queue_id in changed):
            self.janitor.wake()
        self.events.on_state_changed(changed)
        self.changed.notify()

    def _on_nodes_changed(self) -> None:
        self.on_tick()
        if self._started:
            self.links.dial_missing()
        self.janitor.wake()
        if self.id in self.membership.removed:
            self.events.on_expelled()
        for node, peer in list(self.links.peers.items()):
            if node in self.membership.removed:
                turn_away(peer, expelled=True)
        addresses = [record.address for record in self.membership.nodes.values()]
        if self.membership_state.trusted and addresses != self.identity.addresses:
            self.identity.addresses = addresses
            self.tasks.spawn(self.save_identity())
