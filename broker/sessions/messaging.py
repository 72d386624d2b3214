"""What the channels of all sessions share."""

from dataclasses import dataclass

from broker.config import Config
from broker.control.service import Service
from broker.forwarding.forwarders import Forwarders
from broker.metadata.metadata import Metadata
from broker.meters import Counters, Meters
from broker.peers.links import Links
from broker.sessions.replies import Replies


class Gate:
    """Whether the node takes clients, and whether it takes their publishes, at this moment."""

    def __init__(self, links: Links, metadata: Metadata, service: Service) -> None:
        self._links = links
        self._metadata = metadata
        self._service = service
        self.blocked_reason: str | None = None  # An alarm on any node.
        self._is_open = False

    @property
    def in_service(self) -> bool:
        return self._service.wanted

    @property
    def takes_publishes(self) -> bool:
        """Each publish asks, so all that can change only with the metadata is worked out before."""
        if not self._is_open or self._links.may_be_stale():
            return False
        return not (self._links.overdue() and self._metadata.lease.doubt())

    def review(self) -> None:
        self.blocked_reason = self._metadata.reports.blocked_reason()
        self._is_open = self.blocked_reason is None and not self._metadata.lease.unready_reason()


@dataclass(frozen=True)
class Messaging:
    """The parts of a node through which a channel publishes and consumes."""

    config: Config
    metadata: Metadata
    gate: Gate
    forwarders: Forwarders
    replies: Replies
    meters: Meters

    @property
    def counters(self) -> Counters:
        return self.meters.counters
