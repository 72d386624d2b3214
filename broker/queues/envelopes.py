"""A stored message as a consumer sees it."""

from collections.abc import Sequence

from broker.protocol.errors import PropertiesTooLarge
from broker.protocol.message import Message
from broker.protocol.properties import with_headers
from broker.queues.deaths import HISTORY_SUMMARY

DELIVERY_COUNT = "x-delivery-count"


def without_bcc(messages: Sequence[Message]) -> Sequence[Message]:
    """A queue keeps that header only to route the message again if it dies."""
    return [(route, with_headers(own, {}, ["BCC"]), body) for route, own, body in messages]


def with_delivery_count(messages: Sequence[Message], count: int) -> Sequence[Message]:
    header = {DELIVERY_COUNT: count}
    return [(route, with_headers(own, header), body) for route, own, body in messages]


def fitted(message: Message, properties_bytes_max: int) -> Message:
    """AMQP cannot split properties over frames, so the headers that the broker added make way.

    Raises PropertiesTooLarge if the publisher's own do not fit.
    """
    route, properties, body = message
    for added in HISTORY_SUMMARY, ["x-death"], [DELIVERY_COUNT]:
        if len(properties) > properties_bytes_max:
            properties = with_headers(properties, {}, added)
    if len(properties) > properties_bytes_max:
        raise PropertiesTooLarge(
            f"the next message has {len(properties)} bytes of properties, and this connection's "
            f"frame_max leaves room for {properties_bytes_max}: connect with a larger one"
        )
    return route, properties, body
