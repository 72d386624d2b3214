"""What operations work with."""

from dataclasses import dataclass
from random import Random
from typing import TypeVar

from broker.admin.monitor import Monitor
from broker.catalog.catalog import Catalog
from broker.config import Config
from broker.control.placement import Placement
from broker.control.reaper import Reaper
from broker.control.recovery import ForcedRecovery
from broker.control.removal import Removal
from broker.hosting.led_queues import LedQueues
from broker.hosting.replicas import Replicas
from broker.metadata.membership import Membership
from broker.metadata.metadata import Metadata
from broker.peers.calls import Calls, Request
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.sessions.access.hashing import Hasher
from broker.sessions.exclusive import ExclusiveQueues
from broker.sessions.messaging import Messaging
from broker.sessions.session import Session
from broker.sessions.sessions import Sessions
from broker.tasks import Tasks

R = TypeVar("R")


@dataclass(frozen=True)
class Admin:
    """The parts of a node that an operation may use. Each operation gets it with its session."""

    config: Config
    random: Random
    tasks: Tasks
    links: Links
    calls: Calls
    directory: Directory
    metadata: Metadata
    replicas: Replicas
    led_queues: LedQueues
    placement: Placement
    reaper: Reaper
    recovery: ForcedRecovery
    removal: Removal
    sessions: Sessions
    exclusive: ExclusiveQueues
    messaging: Messaging
    hasher: Hasher
    monitor: Monitor

    @property
    def catalog(self) -> Catalog:
        return self.metadata.catalog

    @property
    def membership(self) -> Membership:
        return self.metadata.membership

    @property
    def node_name(self) -> str:
        return self.metadata.identity.name

    async def call_leader(self, session: Session, request: Request[R]) -> R:
        """Ask a queue's leader, trying again after a failover only while the client is there."""
        return await self.messaging.forwarders.call_leader(request, session.require_open)
