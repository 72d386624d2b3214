"""One broker node. This module builds every part, and passes each event to the parts it concerns.

No part knows the node. Each takes what it uses, and reports through a small protocol of events.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from random import Random
from typing import Any

from broker.admin.connections import Clients
from broker.admin.monitor import Monitor
from broker.admin.parts import Admin
from broker.config import Config
from broker.control.admission import Admission
from broker.control.bootstrap import Bootstrap
from broker.control.dormancy import Dormancy
from broker.control.leader_proof import LeaderProof
from broker.control.placement import Placement
from broker.control.reaper import Reaper
from broker.control.reconciler import STEPS_PER_TURN, Reconciler
from broker.control.reconcilers import Reconcilers
from broker.control.recovery import ForcedRecovery
from broker.control.removal import Removal
from broker.control.service import Service
from broker.control.survivor import Survivor
from broker.forwarding.forwarders import Forwarders
from broker.hosting.dormant import DormantReplicas
from broker.hosting.headroom import Headroom
from broker.hosting.hosted import HostedReplica
from broker.hosting.led_queue import LedQueue
from broker.hosting.led_queues import LedQueues
from broker.hosting.queue_replicas import QueueReplicas
from broker.hosting.replicas import Replicas
from broker.hosting.scrubber import Scrubber
from broker.hosting.stores import Stores
from broker.listeners.backend import Backend
from broker.metadata.copies import Copies
from broker.metadata.identity import Identity, IdentityFile
from broker.metadata.membership import Membership
from broker.metadata.metadata import Metadata
from broker.metadata.stamps import Stamps
from broker.meters import Meters
from broker.peers import wire
from broker.peers.calls import Calls
from broker.peers.dialler import Dialler
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.peers.wire import Report
from broker.replication.reign import incarnation_of
from broker.sessions.access.default_user import DefaultUser
from broker.sessions.access.hashing import Hasher
from broker.sessions.access.logins import Logins
from broker.sessions.access.tokens import Tokens
from broker.sessions.exclusive import ExclusiveQueues
from broker.sessions.inflow import Inflow
from broker.sessions.messaging import Gate, Messaging
from broker.sessions.quotas import Quotas
from broker.sessions.replies import Replies
from broker.sessions.sessions import Sessions
from broker.storage.disk import Disk
from broker.storage.room import Room
from broker.tasks import Tasks, Turnstile
from broker.tls.certificates import Certificates
from broker.turn import Turn

logger = logging.getLogger("broker.node")


class Node:
    """The parts of a node for as long as it has one identity. A reset makes a new `Node`."""

    def __init__(
        self,
        config: Config,
        disk: Disk,
        identity: Identity,
        *,
        random: Random,
        wall_clock: Callable[[], float],
        inflow: Inflow,
        certificates: Certificates | None,
        on_reset: Callable[[], None],
        on_fatal: Callable[[str], None],
    ) -> None:
        self.id = identity.id
        self.name = identity.name
        self.on_reset = on_reset
        self.on_fatal = on_fatal
        self._config = config
        self._disk = disk
        self._certificates = certificates
        self._random = random
        self._wall_ms = lambda: int(wall_clock() * 1000)
        self._tasks = Tasks()
        self._turn = Turn(wall_clock)
        self._meters = Meters()
        self._review_is_due = self._was_ready = False
        self._reviewed: object = None
        disk.on_sync = self._meters.fsync.observe
        self._build_metadata(identity)
        self._build_hosting()
        self._build_control()
        self._build_sessions()
        self.backend = self._build_backend(inflow)

    # Building, from the bottom up.

    def _build_metadata(self, identity: Identity) -> None:
        config = self._config
        membership = Membership()
        dialler = Dialler(
            config.cluster_secrets, self._certificates, tls_optional=config.tls_optional
        )
        self.links = Links(self.id, config, dialler, membership, self, self._turn)
        self.calls = Calls(self.links, self._tasks, config.operation_timeout_s)
        self.directory = Directory(
            self.links,
            self._turn,
            lambda group: self.metadata.last_repair(group),
            self._on_leaders_changed,
        )
        self._identity_file = IdentityFile(self._disk, self.on_fatal)
        self.metadata = Metadata(
            identity,
            membership,
            links=self.links,
            calls=self.calls,
            directory=self.directory,
            tasks=self._tasks,
            identity_file=self._identity_file,
            timeout_s=config.operation_timeout_s,
            own_report=self._own_report,
            on_change=self.on_state_changed,
            on_fatal=self.on_fatal,
        )
        run = self._random.randbytes(8).hex()
        self._stamps = Stamps(
            run, config.address, identity, self._identity_file, self.links, membership.was_removed
        )
        self._placement = Placement(
            self.links, self.directory, self.metadata, self._random, config.queues_max
        )

    def _build_hosting(self) -> None:
        config = self._config
        links = self.links
        metadata = self.metadata
        self._room = Room(self._disk, config.disk_free_bytes_min)
        self._room.on_change = self._on_resources_changed
        self.stores = Stores(self._disk, self._room, self._turn, config.segment_bytes_max)
        self.stores.on_fatal = self.on_fatal
        self.stores.on_written = self._stamps.on_written
        make_host = partial(
            HostedReplica,
            checkpoint_bytes=config.checkpoint_bytes,
            links=links,
            directory=self.directory,
            turn=self._turn,
            disk=self._disk,
            random=self._random,
            label=metadata.label,
            events=self,
        )
        self.replicas = Replicas(
            self.stores,
            links=links,
            calls=self.calls,
            metadata=metadata,
            identity_file=self._identity_file,
            tasks=self._tasks,
            random=self._random,
            make_host=make_host,
            on_change=self.on_state_changed,
        )
        self.dormant = DormantReplicas(
            self.replicas, self.stores, links, self.directory, self._tasks
        )
        self._scrubber = Scrubber(
            self.replicas, self.dormant, self.stores, self.metadata.membership, self.calls
        )
        self.forwarders = Forwarders(
            config,
            links=links,
            calls=self.calls,
            directory=self.directory,
            metadata=metadata,
            turn=self._turn,
            random=self._random,
            wall_ms=self._wall_ms,
        )
        make_led = partial(
            LedQueue,
            links=links,
            metadata=metadata,
            forwarders=self.forwarders,
            headroom=Headroom(self._room, metadata.reports.of_peers),
            turn=self._turn,
            meters=self._meters,
            wall_ms=self._wall_ms,
        )
        self.led_queues = LedQueues(
            make_led,
            self.dormant,
            self.directory,
            links,
            self.calls,
            metadata,
            self._placement.replicas_asked,
            self._wall_ms,
        )

    def _build_control(self) -> None:
        config = self._config
        links = self.links
        calls = self.calls
        tasks = self._tasks
        directory = self.directory
        metadata = self.metadata
        replicas = self.replicas
        self._leader_proof = LeaderProof(calls, directory, metadata)
        self._reaper = Reaper(
            config.address,
            config.zone,
            links,
            calls,
            directory,
            metadata,
            self._leader_proof,
            tasks,
        )
        self._dormancy = Dormancy(
            config.dormant_after_s,
            links=links,
            directory=directory,
            metadata=metadata,
            placement=self._placement,
            replicas=replicas,
            dormant=self.dormant,
            led_queues=self.led_queues,
            wall_ms=self._wall_ms,
        )
        self._queue_replicas = QueueReplicas(
            replicas,
            self.dormant,
            self.stores,
            metadata,
            self._identity_file,
            tasks,
            self._dormancy.found_asleep,
            self.on_fatal,
        )
        make_reconciler = partial(
            Reconciler,
            links=links,
            calls=calls,
            directory=directory,
            metadata=metadata,
            placement=self._placement,
            reaper=self._reaper,
            tasks=tasks,
            turnstile=Turnstile(STEPS_PER_TURN),
            random=self._random,
            wall_ms=self._wall_ms,
        )
        self.reconcilers = Reconcilers(
            make_reconciler, calls, metadata.catalog, replicas, self.led_queues
        )
        self._recovery = ForcedRecovery(
            links=links, calls=calls, directory=directory, metadata=metadata
        )
        self._survivor = Survivor(
            links=links,
            calls=calls,
            directory=directory,
            metadata=metadata,
            replicas=replicas,
            dormant=self.dormant,
            random=self._random,
            wall_ms=self._wall_ms,
            timeout_s=config.operation_timeout_s,
        )
        bootstrap = Bootstrap(
            config,
            links=links,
            directory=directory,
            metadata=metadata,
            identity_file=self._identity_file,
            replicas=replicas,
            reaper=self._reaper,
            leader_proof=self._leader_proof,
            is_expelled=lambda: self._service.is_expelled,
        )
        links.admission = self._admission = Admission(
            config,
            links=links,
            metadata=metadata,
            identity_file=self._identity_file,
            stamps=self._stamps,
            copies=Copies(links, self._stamps, metadata.lease, tasks),
            bootstrap=bootstrap,
            tasks=tasks,
            on_fatal=self.on_fatal,
            on_expelled=self._on_expelled,
        )
        self._service = Service(
            links=links,
            calls=calls,
            metadata=metadata,
            identity_file=self._identity_file,
            stamps=self._stamps,
            admission=self._admission,
            replicas=replicas,
            queue_replicas=self._queue_replicas,
            reconcilers=self.reconcilers,
            tasks=tasks,
            events=self,
        )
        self._removal = Removal(
            links=links,
            calls=calls,
            directory=directory,
            metadata=metadata,
            leader_proof=self._leader_proof,
            recovery=self._recovery,
            service=self._service,
        )

    def _build_sessions(self) -> None:
        config = self._config
        metadata = self.metadata
        tasks = self._tasks
        self._exclusive = ExclusiveQueues(metadata, self._reaper, tasks)
        quotas = Quotas(metadata.catalog, self.links, self.calls, self._random)
        self.sessions = Sessions(
            metadata, self._exclusive, quotas, config.connections_max, self._random, self._wall_ms
        )
        self.gate = Gate(self.links, metadata, self._service)
        replies = Replies(self.links, self.calls, self._random)
        self._messaging = Messaging(
            config, metadata, self.gate, self.forwarders, replies, self._meters
        )
        self._hasher = Hasher(config.handshake_timeout_s)
        self._default_user = DefaultUser(
            config.default_user, config.default_password, metadata, self._hasher, tasks
        )
        self._logins = Logins(metadata, self._hasher, self._default_user)
        self._tokens = Tokens(config.cluster_secrets, metadata, tasks, self._wall_ms)

    def _build_backend(self, inflow: Inflow) -> Backend:
        Clients(self.calls, self.sessions, self._messaging)
        self._monitor = Monitor(
            self._config,
            self._meters,
            calls=self.calls,
            metadata=self.metadata,
            disk=self._disk,
            room=self._room,
            replicas=self.replicas,
            sessions=self.sessions,
            input_bytes=inflow.held_bytes,
            on_alarms_changed=self._on_resources_changed,
        )
        admin = Admin(
            config=self._config,
            random=self._random,
            tasks=self._tasks,
            links=self.links,
            calls=self.calls,
            directory=self.directory,
            metadata=self.metadata,
            replicas=self.replicas,
            led_queues=self.led_queues,
            placement=self._placement,
            reaper=self._reaper,
            recovery=self._recovery,
            removal=self._removal,
            sessions=self.sessions,
            exclusive=self._exclusive,
            messaging=self._messaging,
            hasher=self._hasher,
            monitor=self._monitor,
        )
        return Backend(
            config=self._config,
            turn=self._turn,
            tasks=self._tasks,
            random=self._random,
            inflow=inflow,
            logins=self._logins,
            tokens=self._tokens,
            sessions=self.sessions,
            exclusive=self._exclusive,
            messaging=self._messaging,
            admin=admin,
            certificates=self._certificates,
            accept_peer=self.links.accept,
        )

    @property
    def open_count(self) -> int:
        return len(self.replicas.hosted) + len(self.sessions)

    # Starting and stopping.

    def start(self) -> None:
        self._service.start()
        self._tasks.keep(self._monitor.watch_resources)
        self._tasks.keep(self._monitor.sample)

    def on_started(self) -> None:
        self._tasks.keep(self._scrubber.run)
        self._tasks.keep(self._stamps.keep)
        self._tasks.keep(self.stores.keep)
        self._tasks.keep(self.stores.keep_sealing)
        self._tasks.keep(self._dormancy.keep_putting_to_sleep)
        self._tasks.keep(self._dormancy.keep_reviewing)
        self._tasks.keep(self._dormancy.keep_waking)

    def on_leaving(self, reason: str) -> None:
        self.sessions.close_those_with_channels(reason)

    def _on_expelled(self) -> None:
        self._service.on_expelled()

    async def stop(self, reason: str) -> None:
        await self._service.stop()
        self.sessions.end(reason)
        self._tasks.cancel()

    async def stop_for_reset(self) -> None:
        await self.stop("the node was reset")
        await self._identity_file.close()

    # Events from the links.

    def _own_report(self) -> Report:
        report = self._queue_replicas.report(self._room.shared_bytes)
        # A peer takes a dormant replica up to that queue for lost, if it has had no claim for it.
        return report._replace(seen_through=0) if self.directory.has_unsent_rests else report

    def on_heartbeat(self) -> None:
        self.metadata.reports.broadcast()

    def on_ping(self) -> None:
        self.metadata.reports.broadcast_if_changed(self.metadata.logged_voters())

    def on_link(self, node: str, up: bool) -> None:
        if up:
            self._stamps.on_linked(node)
        else:
            self.calls.on_link_down(node)
            self.metadata.on_link_down(node)
        self.directory.on_link(node, up)
        if up:
            self.metadata.reports.send(node)
        self.replicas.on_link(node, self.links.reachable(node))
        self._dormancy.review()
        self._reaper.wake()
        self.on_state_changed()

    def _on_leaders_changed(self, groups: Collection[int]) -> None:
        self.forwarders.on_leaders_changed(groups)
        self._dormancy.review(groups)
        for hosted in filter(None, map(self.replicas.hosted.get, groups)):
            lead = self.directory.lead(hosted.group)
            if lead and incarnation_of(lead.reign) > hosted.replica.incarnation:
                self.on_unreconciled(hosted)
            elif self.directory.has_leader(hosted.group):
                hosted.run(hosted.replica.election.on_leader_announced)
        if any(group in groups for group in self.metadata.shared):  # The lease may depend on it.
            self.on_state_changed()
        self.metadata.changed.notify()

    # Events from the replicas.

    def on_established(self, hosted: HostedReplica) -> None:
        term = hosted.replica.log.term
        is_takeover = term > 1 and hosted.group not in self.dormant.woken
        level = logging.INFO if is_takeover else logging.DEBUG
        logger.log(level, "leading %s in term %d", hosted.label, term)
        self.directory.announce(hosted.group, hosted.replica.reign)
        if shared := self.metadata.shared.get(hosted.group):
            shared.vouch(shared.index)
            self.on_state_changed()
            self._reaper.wake()
        else:
            self._meters.takeovers += is_takeover
            self.led_queues.start(hosted)

    def on_deposed(self, hosted: HostedReplica) -> None:
        self.reconcilers.stop(hosted)
        self.led_queues.stop(hosted.group)
        if not self.dormant.is_falling_asleep(hosted):
            self.directory.resign(hosted.group)

    def on_unreconciled(self, hosted: HostedReplica) -> None:
        self.reconcilers.of(hosted).wake()

    def on_bodies(self, hosted: HostedReplica) -> None:
        if led := self.led_queues.led.get(hosted.group):
            led.on_bodies()

    def on_failed(self, hosted: HostedReplica, error: BaseException) -> None:
        self.replicas.fence(hosted, error)

    def is_damaged_elsewhere(self, hosted: HostedReplica) -> bool:
        return hosted.group in self.metadata.reports.unmended_elsewhere(self.id)

    def on_retired(self, hosted: HostedReplica) -> None:
        if hosted.group == wire.CATALOG:  # Only this log shows the changes that it made as leader.
            self._tasks.spawn(self.metadata.remember_catalog())
        self.replicas.discard(hosted.group)

    def on_peer(self, hosted: HostedReplica, node: str, up: bool) -> None:
        if led := self.led_queues.led.get(hosted.group):
            led.on_link(node, up)

    def on_sleep(self, hosted: HostedReplica, note: Sequence[Any]) -> bool:
        return self.dormant.sleep(hosted, note)

    def on_closed(self, hosted: HostedReplica) -> None:
        self.reconcilers.stop(hosted)
        if shared := self.metadata.shared.get(hosted.group):  # It may be opened again.
            shared.logged_index = max(shared.logged_index, hosted.replica.follower.command_index)

    # Changes of the metadata, of readiness and of the alarms.

    def _on_resources_changed(self) -> None:
        """Peers hear of it at once, since they may be filling this node."""
        self.metadata.reports.broadcast()
        self.on_state_changed()
        for hosted in self.replicas.hosted.values() if self._room.is_low else ():
            hosted.replica.upkeep.touch()  # Even an idle one may have space to give back.

    def on_state_changed(self) -> None:
        """Act on it once this turn of the loop is over, outside whatever changed it."""
        if not self._review_is_due:
            self._review_is_due = True
            asyncio.get_running_loop().call_soon(self._review)

    def _review(self) -> None:
        self._review_is_due = False
        metadata = self.metadata
        changed = metadata.catalog.take_changed_queues() if metadata.catalog_state.trusted else []
        metadata.catalog.index_some_bindings()
        self._review_replicas(changed)
        self._review_queues(changed)
        self._review_clients()
        metadata.changed.notify()
        if metadata.catalog.has_work_left and metadata.catalog_state.trusted:
            self.on_state_changed()

    def _review_replicas(self, changed: list[int]) -> None:
        metadata, membership = self.metadata, self.metadata.membership
        if metadata.catalog_state.trusted and self.links.in_service:
            self._queue_replicas.review(changed)
        concerned = [*changed, *membership.take_changed_queues()]
        overall = membership.nodes_version, [state.trusted for state in metadata.shared.values()]
        if overall != self._reviewed:
            self._reviewed = overall
            concerned = list(self.replicas.hosted)
            self._dormancy.review()
            metadata.reports.broadcast()
            self._reaper.wake()
            self._admission.on_members_changed()
        self._dormancy.review(concerned)
        for group in concerned:
            if hosted := self.replicas.hosted.get(group):
                self.on_unreconciled(hosted)
        if any(queue_id in membership.mirrors for queue_id in changed):
            self._reaper.wake()

    def _review_queues(self, changed: list[int]) -> None:
        for queue_id in changed:
            if (queue := self.metadata.catalog.queues.get(queue_id)) is None:
                self.led_queues.stop(queue_id)
                self.forwarders.on_deleted(queue_id)
                continue
            self._exclusive.on_defined(queue)
            if led := self.led_queues.led.get(queue_id):
                led.on_definition_changed()
        self.led_queues.release_held()

    def _review_clients(self) -> None:
        self.sessions.review()
        was_blocked = self.gate.blocked_reason is not None
        self.gate.review()
        if was_blocked != (self.gate.blocked_reason is not None):
            self.sessions.announce_blocked(self.gate.blocked_reason)
        reason = self.metadata.lease.unready_reason()
        if (ready := reason is None) != self._was_ready:
            self._was_ready = ready
            logger.info("ready" if ready else f"not ready: {reason}")
        leads_catalog = self.directory.leads(wire.CATALOG)
        self._default_user.on_state_changed(leads_catalog=leads_catalog, ready=ready)
        self._logins.on_state_changed(in_service=self.links.in_service, ready=ready)
        self._tokens.on_state_changed(ready=ready)
