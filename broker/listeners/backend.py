"""What a listener sees of the node behind it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from broker.admin.parts import Admin
from broker.config import Config
from broker.sessions.access.logins import Logins
from broker.sessions.access.tokens import Tokens
from broker.sessions.exclusive import ExclusiveQueues
from broker.sessions.inflow import Inflow
from broker.sessions.messaging import Gate, Messaging
from broker.sessions.sessions import Sessions
from broker.tasks import Tasks
from broker.tls.certificates import Certificates
from broker.turn import Turn


@dataclass(frozen=True)
class Backend:
    """The parts of a node that let a client log in, publish, consume and call operations."""

    config: Config
    turn: Turn
    tasks: Tasks
    random: Random
    inflow: Inflow
    logins: Logins
    tokens: Tokens
    sessions: Sessions
    exclusive: ExclusiveQueues
    messaging: Messaging
    admin: Admin
    certificates: Certificates | None
    accept_peer: Callable[[], asyncio.Protocol]

    @property
    def gate(self) -> Gate:
        return self.messaging.gate

    @property
    def node_name(self) -> str:
        return self.admin.node_name

    def unready_reason(self) -> str | None:
        return self.messaging.metadata.lease.unready_reason()
