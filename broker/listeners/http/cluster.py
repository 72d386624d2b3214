"""The overview, nodes, and the clients connected to them."""

from typing import Any

from broker.admin.clients import describe_consumers
from broker.admin.overview import cluster_name
from broker.listeners.http.call import Api, Call, Fields
from broker.listeners.http.listing import having, listed, one, with_columns

api = Api()


@api.route("GET", "overview")
async def overview(call: Call) -> Any:
    return with_columns(call.query, await call.perform("overview"))


@api.route("GET", "cluster-name")
async def show_cluster_name(call: Call) -> Any:
    return {"name": cluster_name(call.admin)}


@api.route("GET", "nodes")
async def list_nodes(call: Call) -> Any:
    return await listed(call.query, await call.perform("node.list"))


@api.route("GET", "nodes/{name}")
async def show_node(call: Call) -> Any:
    return one(call.query, await call.perform("node.list"), "node", name=call.path["name"])


@api.route("GET", "nodes/{name}/memory")
async def show_memory(call: Call) -> Any:
    """Null for a node out of reach, since after an error Telegraf would not report it as down."""
    call.session.require_tag("monitoring")
    used = one(Fields(), await call.perform("node.list"), "node", **call.path).get("mem_used")
    return {"memory": None if used is None else {"strategy": "rss", "total": {"rss": used}}}


@api.route("POST", "nodes/{name}/stop")
async def stop_node(call: Call) -> None:
    await call.perform("node.stop", name=call.path["name"])


@api.route("POST", "nodes/{name}/start")
async def start_node(call: Call) -> None:
    await call.perform("node.start", name=call.path["name"])


@api.route("GET", "connections", "vhosts/{vhost}/connections", "connections/username/{user}")
async def list_connections(call: Call) -> Any:
    rows = having(await call.perform("connection.list"), **call.path)
    return await listed(call.query, rows, "name", "user_provided_name", "user", "vhost")


@api.route("GET", "connections/{name}")
async def show_connection(call: Call) -> Any:
    return one(call.query, await call.perform("connection.list"), "connection", **call.path)


@api.route("DELETE", "connections/{name}")
async def close_connection(call: Call) -> None:
    reason = call.request.headers.get("X-Reason") or "closed through the management API"
    await call.perform("connection.close", name=call.path["name"], reason=reason)


@api.route("GET", "channels", "vhosts/{vhost}/channels")
async def list_channels(call: Call) -> Any:
    return await listed(call.query, having(await call.perform("channel.list"), **call.path))


@api.route("GET", "channels/{name}")
async def show_channel(call: Call) -> Any:
    return one(call.query, await call.perform("channel.list"), "channel", **call.path)


@api.route("GET", "connections/{name}/channels")
async def list_channels_of_connection(call: Call) -> Any:
    rows = await call.perform("channel.list")
    name = call.path["name"]
    return await listed(
        call.query, [row for row in rows if row["connection_details"]["name"] == name]
    )


@api.route("GET", "consumers", "consumers/{vhost}")
async def list_consumers(call: Call) -> Any:
    return await listed(
        call.query, await describe_consumers(call.admin, call.vhosts), "consumer_tag"
    )
