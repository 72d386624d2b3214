"""Exchanges, bindings and policies."""

import hashlib
import json
from typing import Any
from urllib.parse import quote, unquote

from aiohttp import web

from broker.catalog import names
from broker.listeners.http.call import Api, Call, stored
from broker.listeners.http.listing import Row, having, listed, one
from broker.protocol.errors import NotFound
from broker.tasks import sliced

api = Api()

_BETWEEN = "bindings/{vhost}/e/{source}/{kind}/{destination}"
_KINDS = {"q": "queue", "e": "exchange"}


def exchange_in(call: Call, part: str = "name") -> str:
    """A path cannot hold the default exchange's empty name."""
    return "" if call.path[part] == "amq.default" else call.path[part]


async def _existing_exchange(call: Call) -> str:
    name = exchange_in(call)
    await call.perform("require", kind="exchange", name=name)
    return name


@api.route("GET", "exchanges", "exchanges/{vhost}")
async def list_exchanges(call: Call) -> Any:
    return await listed(call.query, await call.rows("exchange.list"))


@api.route("GET", "exchanges/{vhost}/{name}")
async def show_exchange(call: Call) -> Any:
    name = await _existing_exchange(call)
    return one(call.query, await call.perform("exchange.list"), "exchange", name=name)


@api.route("PUT", "exchanges/{vhost}/{name}")
async def declare_exchange(call: Call) -> web.Response:
    fields = await call.fields()
    name = exchange_in(call)
    existed = await call.perform("exists", kind="exchange", name=name)
    await call.perform(
        "exchange.declare",
        name=name,
        type=fields.text("type", "direct"),
        durable=fields.flag("durable", True),
        auto_delete=fields.flag("auto_delete"),
        internal=fields.flag("internal"),
        arguments=fields.table("arguments"),
    )
    return stored(existed)


@api.route("DELETE", "exchanges/{vhost}/{name}")
async def delete_exchange(call: Call) -> None:
    name = await _existing_exchange(call)
    if_unused = call.query.flag("if-unused")
    await call.perform("exchange.delete", name=name, if_unused=if_unused)


def _properties_key(routing_key: str, arguments: Row) -> str:
    """Tells apart the bindings between two ends."""
    key = quote(routing_key, safe="").replace("~", "%7E")
    if not arguments:
        return key or "~"
    digest = hashlib.sha256(json.dumps(arguments, sort_keys=True).encode()).hexdigest()
    return f"{key}~{digest[:16]}"


async def _bindings(call: Call, **ends: str) -> list[Row]:
    return [
        row | {"properties_key": _properties_key(row["routing_key"], row["arguments"])}
        async for row in sliced(await call.rows("binding.list", **ends))
    ]


def _ends(call: Call) -> dict[str, str]:
    if (kind := _KINDS.get(call.path["kind"])) is None:
        raise web.HTTPNotFound
    return {
        "source": exchange_in(call, "source"),
        "destination_type": kind,
        "destination": call.path["destination"],
    }


@api.route("GET", "bindings", "bindings/{vhost}")
async def list_bindings(call: Call) -> Any:
    return await listed(call.query, await _bindings(call), "destination")


@api.route("GET", "queues/{vhost}/{name}/bindings")
async def list_bindings_of_queue(call: Call) -> Any:
    name = call.path["name"]
    await call.perform("require", kind="queue", name=name)
    rows = await _bindings(call, destination_type="queue", destination=name)
    return await listed(call.query, rows, "source")


@api.route("GET", "exchanges/{vhost}/{name}/bindings/source")
async def list_bindings_from(call: Call) -> Any:
    rows = await _bindings(call, source=await _existing_exchange(call))
    return await listed(call.query, rows, "destination")


@api.route("GET", "exchanges/{vhost}/{name}/bindings/destination")
async def list_bindings_to(call: Call) -> Any:
    name = await _existing_exchange(call)
    rows = await _bindings(call, destination_type="exchange", destination=name)
    return await listed(call.query, rows, "source")


@api.route("GET", _BETWEEN)
async def list_bindings_between(call: Call) -> Any:
    return await listed(call.query, await _bindings(call, **_ends(call)), "routing_key")


@api.route("POST", _BETWEEN)
async def bind(call: Call) -> web.Response:
    fields = await call.fields()
    key = fields.text("routing_key", "")
    arguments = fields.table("arguments")
    await call.perform("binding.add", **_ends(call), routing_key=key, arguments=arguments)
    # Relative to the request's path, as RabbitMQ's is.
    parts = call.path["destination"], _properties_key(key, arguments)
    location = "/".join(quote(part, safe="") for part in parts)
    return web.Response(status=201, headers={"Location": location})


def _is_named(call: Call, key: str) -> bool:
    """A properties key is escaped already, and some clients escape it once more."""
    return call.path["key"] in (key, unquote(key))


@api.route("GET", _BETWEEN + "/{key}")
async def show_binding(call: Call) -> Any:
    rows = await _bindings(call, **_ends(call))
    return one(
        call.query, [row for row in rows if _is_named(call, row["properties_key"])], "binding"
    )


@api.route("DELETE", _BETWEEN + "/{key}")
async def unbind(call: Call) -> None:
    ends = _ends(call)
    by_key = {
        _properties_key(names.plain(binding.key), names.plain(binding.arguments)): binding
        for binding in await call.perform("binding.between", **ends)
    }
    loosely = (binding for key, binding in by_key.items() if _is_named(call, key))
    if (found := by_key.get(call.path["key"]) or next(loosely, None)) is None:
        raise NotFound("no such binding")
    await call.perform(
        "binding.remove", **ends, routing_key=found.routing_key, arguments=found.arguments
    )


def _table(call: Call) -> dict[str, bool]:
    return {"operator": call.request.path.startswith("/api/operator-policies")}


@api.route("GET", "policies", "policies/{vhost}", "operator-policies", "operator-policies/{vhost}")
async def list_policies(call: Call) -> Any:
    return await listed(call.query, await call.rows("policy.list", **_table(call)))


@api.route("GET", "policies/{vhost}/{name}", "operator-policies/{vhost}/{name}")
async def show_policy(call: Call) -> Any:
    return one(
        call.query,
        await call.perform("policy.list", **_table(call)),
        "policy",
        name=call.path["name"],
    )


@api.route("PUT", "policies/{vhost}/{name}", "operator-policies/{vhost}/{name}")
async def set_policy(call: Call) -> web.Response:
    fields = await call.fields()
    name = call.path["name"]
    existed = having(await call.perform("policy.list", **_table(call)), name=name)
    await call.perform(
        "policy.set",
        name=name,
        pattern=fields.text("pattern"),
        definition=fields.table("definition"),
        priority=fields.number("priority", 0, low=-(2**31), high=2**31 - 1),
        apply_to=fields.text("apply-to", "all"),
        **_table(call),
    )
    return stored(bool(existed))


@api.route("DELETE", "policies/{vhost}/{name}", "operator-policies/{vhost}/{name}")
async def delete_policy(call: Call) -> None:
    await call.perform("policy.delete", name=call.path["name"], **_table(call))
