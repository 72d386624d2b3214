"""Queues and their replicas."""

from operator import attrgetter
from typing import Any

from aiohttp import web

from broker.admin.describing import describe_many
from broker.admin.surveys import column, queues_in, unhealthy
from broker.listeners.http.call import Api, Call, stored
from broker.listeners.http.listing import Listing, with_columns
from broker.listeners.http.messages import FILTERS, filter_of

api = Api()


@api.route("GET", "queues", "queues/{vhost}")
async def list_queues(call: Call) -> Any:
    """Leaders describe only the queues on the page, unless its order depends on all they say."""
    listing = Listing(call.query)
    admin = call.admin
    queues = queues_in(call.admin, call.session, call.vhosts)
    if call.query.flag("unhealthy"):
        queues = await unhealthy(admin, queues)
    queues = await listing.filter(queues, attrgetter("name"))
    if not listing.sort:
        page = listing.cut(queues)
    elif (values := await column(admin, queues, listing.sort)) is None:
        page = await listing.arrange(queues, describe_many(admin, queues))
    else:
        page = listing.cut(await listing.order(queues, values))
    return await listing.wrap(describe_many(admin, page))


@api.route("GET", "queues/{vhost}/{name}")
async def show_queue(call: Call) -> Any:
    return with_columns(call.query, await call.perform("queue.show", name=call.path["name"]))


@api.route("GET", "queues/{vhost}/{name}/dead-letter-route")
async def show_dead_letter_route(call: Call) -> Any:
    return await call.perform("queue.dead_letter_route", name=call.path["name"])


@api.route("PUT", "queues/{vhost}/{name}")
async def declare_queue(call: Call) -> web.Response:
    fields = await call.fields()
    name = call.path["name"]
    existed = await call.perform("exists", kind="queue", name=name)
    await call.perform(
        "queue.declare",
        name=name,
        type=fields.get("type") or None,
        durable=fields.flag("durable", True),
        auto_delete=fields.flag("auto_delete"),
        arguments=fields.table("arguments"),
        node=fields.get("node") or None,
    )
    return stored(existed)


@api.route("DELETE", "queues/{vhost}/{name}")
async def delete_queue(call: Call) -> None:
    await call.perform("require", kind="queue", name=call.path["name"])
    await call.perform(
        "queue.delete",
        name=call.path["name"],
        if_unused=call.query.flag("if-unused"),
        if_empty=call.query.flag("if-empty"),
    )


@api.route("DELETE", "queues/{vhost}/{name}/contents")
async def purge_queue(call: Call) -> None:
    await call.perform("queue.purge", name=call.path["name"])


@api.route("POST", "queues/{vhost}/{name}/actions")
async def act_on_queue(call: Call) -> None:
    action = (await call.fields()).choice("action", "sync", "cancel_sync")
    await call.perform(f"queue.{action}", name=call.path["name"])


@api.route("POST", "queues/{vhost}/{name}/redrive")
async def redrive(call: Call) -> Any:
    """One step, so that no request runs for long."""
    fields = (await call.fields()).only("count", "cursor", *FILTERS)
    count = None if fields.get("count") is None else fields.number("count", low=1, high=1 << 40)
    cursor = None if fields.get("cursor") is None else fields.text("cursor")
    return await call.perform(
        "queue.redrive", name=call.path["name"], count=count, cursor=cursor, **filter_of(fields)
    )


@api.route("GET", "queues/{vhost}/{name}/convert")
async def list_conversions(call: Call) -> Any:
    return {"types": await call.perform("queue.conversions", name=call.path["name"])}


@api.route("POST", "queues/{vhost}/{name}/convert")
async def convert(call: Call) -> None:
    wanted = (await call.fields()).choice("type", "classic", "mirrored", "quorum")
    await call.perform("queue.convert", name=call.path["name"], type=wanted)


@api.route("POST", "queues/quorum/{vhost}/{name}/replicas/add")
async def add_member(call: Call) -> None:
    node = (await call.fields()).text("node")
    await call.perform("queue.add_member", name=call.path["name"], node=node)


@api.route("DELETE", "queues/quorum/{vhost}/{name}/replicas/delete")
async def remove_member(call: Call) -> None:
    node = (await call.fields()).text("node")
    await call.perform("queue.remove_member", name=call.path["name"], node=node)


@api.route("GET", "queues/quorum/{vhost}/{name}/status")
async def show_members(call: Call) -> Any:
    return (await call.perform("queue.show", name=call.path["name"]))["replicas"]


@api.route("POST", "rebalance/queues")
async def rebalance(call: Call) -> None:
    await call.perform("queue.rebalance")
