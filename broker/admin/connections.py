"""This node's connections, channels and consumers, as other nodes list and close them."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

from broker.catalog import names
from broker.config import join_address
from broker.peers.calls import Call, Calls
from broker.protocol.errors import AccessRefused
from broker.sessions.channel import Channel
from broker.sessions.messaging import Messaging
from broker.sessions.session import Session
from broker.sessions.sessions import Sessions
from broker.tasks import sliced

Row = dict[str, Any]

CONNECTIONS = Call[[str | None], list[Row]]("connections")
CHANNELS = Call[[str | None], list[Row]]("channels")
CONSUMERS = Call[[Sequence[str], int | None], list[Row]]("consumers")
CLOSE_CONNECTION = Call[[str | None, str, str], bool]("close_connection")


class Clients:
    """Answers the calls above. A `user` of None stands for all users."""

    def __init__(self, calls: Calls, sessions: Sessions, messaging: Messaging) -> None:
        self._open = sessions
        self._messaging = messaging
        self._identity = messaging.metadata.identity
        self._now = asyncio.get_running_loop().time
        calls.serve(CONNECTIONS, self._connections)
        calls.serve(CHANNELS, self._channels)
        calls.serve(CONSUMERS, self._consumers)
        calls.serve(CLOSE_CONNECTION, self._close)

    def _sessions(self, user: str | None) -> Iterator[Session]:
        return (session for session in self._open if user in (None, session.user))

    def _name(self, session: Session) -> str:
        return f"{join_address(*session.peer)} -> {self._identity.name}"

    def _origin(self, session: Session) -> Row:
        host, port = session.peer
        return {
            "node": self._identity.name,
            "user": session.user,
            "peer_host": host,
            "peer_port": port,
        }

    def _channel(self, channel: Channel) -> Row:
        name = f"{self._name(channel.session)} ({channel.number})"
        return self._origin(channel.session) | {"name": name, "number": channel.number}

    async def _connections(self, user: str | None) -> list[Row]:
        return [self._connection(session) async for session in sliced(self._sessions(user))]

    def _connection(self, session: Session) -> Row:
        properties = names.plain(session.client_properties)
        return self._origin(session) | {
            "name": self._name(session),
            "vhost": session.vhost,
            "type": "network",
            "protocol": session.protocol,
            "state": "blocking" if self._messaging.gate.blocked_reason else "running",
            "ssl": session.tls,
            "channels": len(session.channels),
            "connected_at": session.connected_at_ms,
            "client_properties": properties,
            "user_provided_name": properties.get("connection_name"),
            "message_stats": session.traffic.message_stats(self._now()),
            **session.negotiated,
        }

    async def _channels(self, user: str | None) -> list[Row]:
        channels = [
            (session, each) for session in self._sessions(user) for each in session.channels
        ]
        return [
            self._channel(channel)
            | {
                "vhost": session.vhost,
                "state": "running",
                "consumer_count": sum(each.pushes for each in channel.subscriptions),
                "messages_unacknowledged": sum(len(each.held) for each in channel.subscriptions),
                "global_prefetch_count": channel.shared_prefetch,
                "connection_details": self._origin(session) | {"name": self._name(session)},
                "message_stats": channel.traffic.message_stats(self._now()),
            }
            async for session, channel in sliced(channels)
        ]

    async def _consumers(self, vhosts: Sequence[str], queue_id: int | None) -> list[Row]:
        """`key` is what the queue's leader knows a consumer by."""
        queues = self._messaging.metadata.catalog.queues
        return [
            {
                "key": (each.queue_id, self._identity.id, each.options.id),
                "queue": {"name": queues[each.queue_id].name, "vhost": session.vhost},
                "consumer_tag": names.plain(each.tag),
                "ack_required": not each.options.auto_ack,
                "exclusive": each.options.exclusive,
                "prefetch_count": each.options.prefetch,
                "messages_unacknowledged": len(each.held),
                "arguments": names.plain(dict(each.arguments)),
                "channel_details": self._channel(channel)
                | {"connection_name": self._name(session)},
            }
            for session in self._sessions(None)
            if session.vhost in vhosts
            for channel in session.channels
            for each in channel.subscriptions
            if each.options.subscribed
            and each.queue_id in queues
            and queue_id in (None, each.queue_id)
        ]

    async def _close(self, user: str | None, name: str, reason: str) -> bool:
        found = [session for session in self._open if self._name(session) == name]
        if any(user not in (None, session.user) for session in found):
            raise AccessRefused(
                f"user {names.quoted(user)} needs the administrator tag "
                "to close another user's connection"
            )
        for session in found:
            session.close()
            session.events.on_closed(reason)
        return bool(found)
