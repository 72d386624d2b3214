"""Publishing, getting and peeking at messages as JSON."""

from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import fields as fields_of
from typing import Any

from broker.admin.dead_letter_routes import fate_of_rejected
from broker.admin.messages import FETCHED_BYTES_MAX, before_sending, get_some, publish_one
from broker.catalog import names
from broker.listeners.http.call import BODY_BYTES_MAX, Api, Call, Fields
from broker.listeners.http.routing import exchange_in
from broker.protocol.errors import PreconditionFailed, Unavailable
from broker.protocol.message import Message, Settlement, decode_route, encode_route
from broker.protocol.properties import Properties, encode_properties, split_properties
from broker.protocol.tables import decode_table
from broker.tasks import sliced

api = Api()

GET_COUNT_MAX = 10_000
FILTERS = ("message_id", "headers")
_PROPERTIES = [field.name for field in fields_of(Properties)]
_NUMBERS = {"delivery_mode": 2, "priority": 255, "timestamp": 2**64 - 1}
_ACK_MODES = {
    "ack_requeue_true": Settlement.RELEASE,  # A look costs a message no delivery attempt.
    "ack_requeue_false": Settlement.ACK,
    "reject_requeue_true": Settlement.REQUEUE,
    "reject_requeue_false": Settlement.REJECT,
}


@api.route("POST", "exchanges/{vhost}/{name}/publish")
async def publish(call: Call) -> Any:
    session = call.in_vhost
    bytes_max = 2 * call.admin.config.message_bytes_max + BODY_BYTES_MAX
    with before_sending():
        # Before its body waits for room that cannot come.
        if reason := call.backend.gate.blocked_reason:
            raise Unavailable(reason)
        message = _message(call, await call.fields(bytes_max))
    return {"routed": await publish_one(call.admin, session, message)}


def _message(call: Call, fields: Fields) -> Message:
    body = fields.text("payload").encode()
    try:
        if fields.choice("payload_encoding", "string", "base64", default="string") == "base64":
            body = b64decode(b"".join(body.split()), validate=True)
        route = encode_route(exchange_in(call), fields.text("routing_key"))
        properties = encode_properties(_properties(Fields(fields.table("properties"))))
    except ValueError as error:
        raise PreconditionFailed(f"invalid message: {error}") from None
    return route, properties, body


def _properties(given: Fields) -> Properties:
    values: dict[str, Any] = {}
    for name, value in given.items():
        if name not in _PROPERTIES:
            raise PreconditionFailed(f"a message has no property {names.quoted(name)}")
        if name == "headers":
            values[name] = names.checked_table(given.table(name), name) or None
        elif value is not None and name in _NUMBERS:
            values[name] = given.number(name, low=0, high=_NUMBERS[name])
        elif value is not None:
            values[name] = str(value) if type(value) is int else given.text(name)
    return Properties(**values)


@api.route("POST", "queues/{vhost}/{name}/get")
async def get(call: Call) -> Any:
    fields = await call.fields()
    count = fields.number("count", low=1, high=GET_COUNT_MAX)
    how = _ACK_MODES[fields.choice("ackmode", *_ACK_MODES)]
    style = _style(fields)
    catalog = call.admin.catalog
    fetched, is_settled = await get_some(call.admin, call.in_vhost, call.path["name"], count, how)

    def fate_of(queue_id: int, message: Message) -> dict[str, Any]:
        if not is_settled:
            return {"outcome": "unknown"}
        return fate_of_rejected(catalog, queue_id, message) if how is Settlement.REJECT else {}

    return [
        _shown(delivery.messages[0], delivery.redelivered, *style)
        | {"message_count": remaining}
        | fate_of(subscription.queue_id, delivery.messages[0])
        async for subscription, delivery, remaining in sliced(fetched, 100)
    ]


@api.route("POST", "queues/{vhost}/{name}/peek")
async def peek(call: Call) -> Any:
    fields = await call.fields()
    position = fields.number("position", 0, low=0, high=1 << 40)
    count = fields.number("count", 1, low=1, high=GET_COUNT_MAX)
    style = _style(fields)
    wanted = {"name": call.path["name"], **filter_of(fields)}
    shown = list[dict[str, Any]]()
    room = FETCHED_BYTES_MAX
    while position is not None and len(shown) < count and room > 0:
        rows, position = await call.perform(
            "queue.browse", position=position, count=count - len(shown), **wanted
        )
        for message, redelivered, state, at, arrived_ms, due_ms in rows:
            place = {"position": at, "state": state, "arrived_ms": arrived_ms, "due_ms": due_ms}
            shown.append(_shown(message, redelivered, *style) | place)
            room = room - sum(map(len, message))
    return shown


@api.route("POST", "queues/{vhost}/{name}/discard")
async def discard(call: Call) -> Any:
    wanted = filter_of((await call.fields()).only(*FILTERS))
    return {"discarded": await call.perform("queue.discard", name=call.path["name"], **wanted)}


def filter_of(fields: Fields) -> dict[str, Any]:
    message_id = None if fields.get("message_id") is None else fields.text("message_id")
    return {"message_id": message_id, "headers": fields.table("headers")}


def _style(fields: Fields) -> tuple[bool, int]:
    """Whether a body may be shown as text, and how many of its bytes."""
    as_text = fields.choice("encoding", "auto", "base64", default="auto") == "auto"
    return as_text, fields.number("truncate", 1 << 40, low=0, high=1 << 40)


def _shown(message: Message, redelivered: bool, as_text: bool, shown_bytes: int) -> dict[str, Any]:
    route, encoded, body = message
    exchange, routing_key = decode_route(route)
    properties = split_properties(encoded)
    if "headers" in properties:
        try:
            properties["headers"] = decode_table(properties["headers"])
        except ValueError:  # A publisher's nested tables are passed on unread.
            properties["headers"] = {}
    payload = b64encode(body[:shown_bytes]).decode()
    encoding = "base64"
    if as_text:
        with suppress(UnicodeDecodeError):
            body.decode()  # Then only the cut can split a character.
            payload = body[:shown_bytes].decode(errors="ignore")
            encoding = "string"
    return {
        "exchange": exchange,
        "routing_key": names.plain(routing_key),
        "redelivered": redelivered,
        "properties": names.plain(properties),
        "payload_bytes": len(body),
        "payload": payload,
        "payload_encoding": encoding,
    }
