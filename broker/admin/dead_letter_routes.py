"""Where a queue's dead letters would go, by the bindings of this moment."""

from collections.abc import Sequence
from typing import Any, Literal

from broker.admin.audit import Audit
from broker.admin.parts import Admin
from broker.admin.queues import find_any_queue
from broker.admin.registry import operation
from broker.admin.scope import require_tag_in_vhost
from broker.catalog.catalog import Catalog
from broker.catalog.matchers import with_hashed_properties
from broker.protocol.message import Message
from broker.protocol.properties import inspect_properties
from broker.queues import deaths
from broker.sessions.session import Session

_NAMED_MAX = 10
# "per_message" is an exchange that exists, and that routes by something in each message.
Target = Literal["none", "no_exchange", "no_queue", "queues", "per_message"]


def _names(catalog: Catalog, queue_ids: Sequence[int]) -> list[str]:
    return [catalog.queues[each].name for each in queue_ids[:_NAMED_MAX]]


def target_of(
    catalog: Catalog, vhost: str, exchange: str | None, key: str | None
) -> tuple[Target, list[str]]:
    """What can be told without a message. It also gives the first few queues."""
    if exchange is None:
        return "none", []
    if catalog.find_exchange(vhost, exchange) is None:
        return "no_exchange", []
    if catalog.vhost(vhost).is_dead_end(exchange):
        return "no_queue", []
    if key is None or (exchange and catalog.routes_by_headers(vhost)):
        return "per_message", []
    routed = catalog.route(vhost, exchange, [key], b"")
    return "queues" if routed else "no_queue", _names(catalog, routed)


@operation("dead_letters.route", http_only=True, audit=Audit.NONE)
async def show_route(
    admin: Admin, session: Session, *, exchange: str, routing_key: str | None = None
) -> dict[str, Any]:
    """For settings that no queue has yet."""
    require_tag_in_vhost(session, "management")
    target, queues = target_of(admin.catalog, session.vhost, exchange, routing_key)
    return {"exchange": exchange, "routing_key": routing_key, "target": target, "queues": queues}


@operation("queue.dead_letter_route", http_only=True, audit=Audit.NONE)
async def show_route_of_queue(admin: Admin, session: Session, *, name: str) -> dict[str, Any]:
    require_tag_in_vhost(session, "management")
    settings = admin.catalog.settings(find_any_queue(admin, session, name).id)
    exchange, key = settings.dead_letter_exchange, settings.dead_letter_routing_key
    target, queues = target_of(admin.catalog, session.vhost, exchange, key)
    return {
        "exchange": exchange,
        "routing_key": key,
        "target": target,
        "queues": queues,
        "keeps_unroutable": settings.keeps_unroutable_dead_letters,
    }


def fate_of_rejected(catalog: Catalog, queue_id: int, message: Message) -> dict[str, Any]:
    """What becomes of a message that has just been rejected."""
    if (queue := catalog.queues.get(queue_id)) is None:
        return {"outcome": "unknown"}
    settings = catalog.settings(queue_id)
    routed: Sequence[int] = ()
    if (exchange := settings.dead_letter_exchange) is not None:
        table = b""
        if catalog.routes_by_headers(queue.vhost):
            properties = deaths.dead_letter(message, queue.name, "rejected", 0, settings)[1]
            table = with_hashed_properties(inspect_properties(properties).headers, properties)
        keys = deaths.dead_letter_keys(message[0], deaths.headers_of(message), settings)
        routed = catalog.route(queue.vhost, exchange, keys, table)
    if routed:
        return {"outcome": "dead_lettered", "dead_lettered_to": _names(catalog, routed)}
    return {"outcome": "waiting" if settings.keeps_unroutable_dead_letters else "dropped"}
