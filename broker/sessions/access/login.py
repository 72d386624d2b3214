"""Whether the login behind a session was good.

A node that may be behind the catalog still lets users in, by the passwords that it knows. Such a
login stays in doubt until the node has caught up, and then either stands or is void.
"""

from broker.metadata.metadata import Metadata
from broker.protocol.errors import BrokerError


class NotAuthenticated(BrokerError):
    """There is no login, or a wrong one."""


class Login:
    """A user whose password has just matched."""

    def __init__(self, metadata: Metadata, user: str) -> None:
        self._metadata = metadata
        self.user = user
        # The account that it matched, for as long as that may have been out of date.
        self._matched = self._account() if metadata.lease.doubt() else None

    def _account(self) -> tuple[int, str] | None:
        user = self._metadata.catalog.users.get(self.user)
        return None if user is None else (user.id, user.password_hash)

    @property
    def is_in_doubt(self) -> bool:
        return self._matched is not None

    def check(self) -> None:
        """Raises if it is void. Once it has proved good, it outlasts a change of the password."""
        if self._matched is None:
            return
        if self._account() != self._matched:
            raise NotAuthenticated("the password had changed while this node was out of date")
        if not self._metadata.lease.doubt():
            self._matched = None
