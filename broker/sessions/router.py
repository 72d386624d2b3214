"""Checks a published message, and decides where it goes."""

from collections.abc import Sequence
from typing import NamedTuple

from broker.catalog import names
from broker.catalog.matchers import DELAYED, with_hashed_properties
from broker.protocol.errors import AccessRefused, PreconditionFailed
from broker.protocol.message import PROPERTIES_BYTES_MAX, REPLY_TO, decode_route
from broker.protocol.properties import (
    Traits,
    inspect_properties,
    join_properties,
    split_properties,
    with_headers,
)
from broker.protocol.tables import split_table
from broker.queues.deaths import OWN_HISTORY, header_keys
from broker.queues.marks import Mark, delay_ms_of, marks_of
from broker.sessions.moved import MOVED_HEADER, as_it_was
from broker.sessions.session import Session

_CACHED_MAX = 512
_CACHED_HEADER_BYTES_MAX = 1024
_ROUTING_HEADERS = frozenset((b"CC", b"BCC", OWN_HISTORY.encode(), MOVED_HEADER))
_REPLY_TO = REPLY_TO.encode()
# Queue ids, the headers that consumers are not to see, a direct reply's key, and whether the
# exchange is a delayed one.
_Targets = tuple[Sequence[int], list[str], str | None, bool]


class Plan(NamedTuple):
    queue_ids: Sequence[int]
    mark: Mark
    properties: bytes | None  # In place of the message's own.
    reply_key: str | None  # Set for a direct reply, which goes to no queue.
    route: bytes | None = None  # In place of the message's own.


class Router:
    """Finds the queues that a channel's messages go to."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._catalog = session.catalog
        self.reply_address: str | None = None  # While its channel consumes direct replies.
        self._reads_headers = self._reads_properties = False
        # Each by the route, and by the headers where those can matter.
        self._targets: dict[tuple[bytes, bytes], _Targets] = {}
        self._version = -1
        # A publisher often repeats its headers, even where each message has an id of its own.
        self._table = b""
        self._headers = dict[bytes, bytes]()

    def plan(self, route: bytes, properties: bytes) -> Plan:
        """Raises BrokerError."""
        _check_size(properties)
        if self._version != self._catalog.version or len(self._targets) > _CACHED_MAX:
            self._targets = {}
            self._version = self._catalog.version
            self._reads_headers = self._catalog.routes_by_headers(self._session.vhost)
            self._reads_properties = self._catalog.routes_by_properties(self._session.vhost)
        try:
            traits = inspect_properties(properties)
            headers = (
                self._headers if traits.headers == self._table else self._split(traits.headers)
            )
            matter = self._reads_headers or not headers.keys().isdisjoint(_ROUTING_HEADERS)
            key = route, traits.headers if matter else b""
            if matter:
                if MOVED_HEADER in headers:
                    return self._plan_move(route, properties, traits, headers)
                if self._reads_properties:
                    key = route, with_hashed_properties(traits.headers, properties)
            if (found := self._targets.get(key)) is None:
                found = self._find_targets(*key)
                if len(key[1]) <= _CACHED_HEADER_BYTES_MAX:
                    self._targets[key] = found
            queue_ids, hidden, reply_key, negates_delay = found
            changed = with_headers(properties, {}, hidden) if hidden else None
            mark = marks_of(traits, headers)
            if negates_delay and "delayed" in mark and queue_ids:
                # So that a consumer which forwards it with its headers does not delay it again.
                changed = with_headers(changed or properties, {"x-delay": -delay_ms_of(headers)})
            if traits.user_id is not None:
                self._check_user(traits.user_id)
            if traits.reply_to == _REPLY_TO:
                addressed = self._with_reply_address(changed or properties)
                # One that is returned goes back as it came, and so fits its publisher's frames.
                changed = addressed if queue_ids or reply_key else changed
            return tuple.__new__(Plan, (queue_ids, mark, changed, reply_key, None))
        except ValueError as error:
            raise PreconditionFailed(str(error)) from None

    def _plan_move(
        self, route: bytes, properties: bytes, traits: Traits, headers: dict[bytes, bytes]
    ) -> Plan:
        if not self._session.has_tag("administrator") or route[0]:
            raise AccessRefused(
                f"{MOVED_HEADER.decode()} is for administrators, through the default exchange"
            )
        if (found := self._targets.get((route, b""))) is None:
            found = self._targets[route, b""] = self._find_targets(route, b"")
        if not found[0]:
            raise names.not_found("queue", decode_route(route)[1], self._session.vhost)
        old_route, old_properties, mark = as_it_was(properties, traits, headers)
        return Plan(found[0], mark, old_properties, None, old_route)

    def _split(self, table: bytes) -> dict[bytes, bytes]:
        headers = split_table(table)
        if len(table) <= _CACHED_HEADER_BYTES_MAX:
            self._table = table
            self._headers = headers
        return headers

    def _find_targets(self, route: bytes, table: bytes) -> _Targets:
        session = self._session
        (name, key) = decode_route(route)
        session.require("write", "exchange", name)
        exchange = self._catalog.find_exchange(session.vhost, name)
        if exchange is None:
            raise names.not_found("exchange", name, session.vhost)
        if exchange.internal:
            label = names.describe("exchange", name, session.vhost)
            raise AccessRefused(f"cannot publish to internal {label}")
        headers = split_table(table)
        queue_ids: Sequence[int] = ()
        reply_key = key if not name and key.startswith(REPLY_TO + ".") else None
        if reply_key is None:
            keys = [key, *header_keys(headers, b"CC"), *header_keys(headers, b"BCC")]
            for each in keys:
                session.require_topic("write", name, each)
            queue_ids = self._catalog.route(session.vhost, name, keys, table)
        # A queue keeps BCC for dead-lettering, and hides it itself.
        hidden = (OWN_HISTORY,) if queue_ids else (OWN_HISTORY, "BCC")
        present = [header for header in hidden if header.encode() in headers]
        return queue_ids, present, reply_key, exchange.type == DELAYED

    def _check_user(self, user_id: bytes) -> None:
        user = self._session.user
        if user_id != user.encode() and not self._session.has_tag("impersonator"):
            raise PreconditionFailed(
                f"user_id property set to {names.quoted(user_id.decode(errors='replace'))} "
                f"but authenticated user was {names.quoted(user)}"
            )

    def _with_reply_address(self, properties: bytes) -> bytes:
        if self.reply_address is None:
            raise PreconditionFailed("fast reply consumer does not exist")
        parts = split_properties(properties) | {"reply_to": self.reply_address.encode()}
        return _check_size(join_properties(parts))


def _check_size(properties: bytes) -> bytes:
    if len(properties) > PROPERTIES_BYTES_MAX:
        raise PreconditionFailed(f"the properties are over {PROPERTIES_BYTES_MAX} bytes")
    return properties
