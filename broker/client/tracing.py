"""OpenTelemetry spans for publishes and handlers, by its conventions for messaging.

They are made only if the API is installed and the application has set a tracer provider. The trace
context travels in a message's headers.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from broker import __version__
from broker.protocol.errors import ProtocolError
from broker.protocol.message import decode_route

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer, TracerProvider

    from broker.client.message import Received

_UNTRACED = nullcontext(dict[str, str]())


def is_on() -> bool:
    """An application that has set a provider has imported the API, so no other pays for that."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider
    )


@lru_cache(1)
def _tracer_of(provider: "TracerProvider") -> "Tracer":
    return provider.get_tracer("broker.client", __version__)


def sending(route: bytes, properties: Mapping[str, Any]) -> AbstractContextManager[dict[str, str]]:
    """A block in which messages are sent. It gives the headers that they are to carry."""
    return _sending(route, properties) if is_on() else _UNTRACED


def handling(queue: str, message: "Received") -> AbstractContextManager[object]:
    """A block in which a message is processed."""
    return _handling(queue, message) if is_on() else _UNTRACED


@contextmanager
def _sending(route: bytes, properties: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    from opentelemetry import propagate, trace

    exchange, key = decode_route(route)
    details = {
        "rabbitmq.destination.routing_key": key if exchange else None,
        "message.id": properties.get("message_id"),
        "message.conversation_id": properties.get("correlation_id"),
    }
    with _span("send", exchange or key, details, kind=trace.SpanKind.PRODUCER):
        headers: dict[str, str] = {}
        propagate.inject(headers)
        yield headers


def _handling(queue: str, message: "Received") -> AbstractContextManager[None]:
    from opentelemetry import propagate, trace

    details: dict[str, Any] = {}
    headers = {}
    with suppress(ProtocolError):  # Whether bad properties matter is for the handler to say.
        headers = {name: text for name, text in message.headers.items() if type(text) is str}
        details["message.id"] = message.message_id
        details["message.conversation_id"] = message.correlation_id
    parent = propagate.extract(headers)
    creation = trace.get_current_span(parent).get_span_context()
    links = [trace.Link(creation)] if creation.is_valid else []
    kind = trace.SpanKind.CONSUMER
    return _span("process", queue, details, kind=kind, context=parent, links=links)


@contextmanager
def _span(
    operation: str, destination: str, details: Mapping[str, Any], **options: Any
) -> Iterator[None]:
    from opentelemetry import trace

    named = {
        "system": "mini-broker",
        "operation.name": operation,
        "operation.type": operation,
        "destination.name": destination,
        **details,
    }
    attributes = {f"messaging.{key}": value for key, value in named.items() if value}
    # A name that the broker made up would give each client its own kind of span.
    name = (
        operation
        if destination.startswith(("amq.gen-", "amq.rabbitmq."))
        else f"{operation} {destination}"
    )
    tracer = _tracer_of(trace.get_tracer_provider())
    with tracer.start_as_current_span(name, attributes=attributes, **options) as span:
        try:
            yield
        except Exception as error:
            span.set_attribute("error.type", type(error).__qualname__)
            raise
