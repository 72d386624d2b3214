"""The bundled asyncio client. `broker.client.blocking` offers the same without `await`.

Only the names in `__all__`, here and in `blocking`, are public.
"""

from broker.client.browsing import Redriven
from broker.client.client import Client, ExchangeType, connect
from broker.client.consumer import Consumer
from broker.client.errors import (
    ConnectionFailed,
    HandlerFailed,
    NoReply,
    PublishError,
    PublishRefused,
    PublishUnknown,
)
from broker.client.message import Message, PeekedMessage, Properties
from broker.client.targets import Exchange, Queue, QueueType
from broker.protocol.errors import (
    AccessRefused,
    BrokerError,
    NotAllowed,
    NotFound,
    PreconditionFailed,
    ProtocolError,
    QueueDown,
    ResourceLocked,
    Unavailable,
)

__all__ = [
    "AccessRefused",
    "BrokerError",
    "Client",
    "ConnectionFailed",
    "Consumer",
    "Exchange",
    "ExchangeType",
    "HandlerFailed",
    "Message",
    "NoReply",
    "NotAllowed",
    "NotFound",
    "PeekedMessage",
    "PreconditionFailed",
    "Properties",
    "ProtocolError",
    "PublishError",
    "PublishRefused",
    "PublishUnknown",
    "Queue",
    "QueueDown",
    "QueueType",
    "Redriven",
    "ResourceLocked",
    "Unavailable",
    "connect",
]
