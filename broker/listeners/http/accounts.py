"""Vhosts, users, their permissions and limits, and definitions."""

from contextlib import suppress
from typing import Any

from aiohttp import web

from broker.admin.surveys import depths_by_vhost
from broker.catalog.definitions import Permission
from broker.catalog.rabbitmq_import import tags_from
from broker.listeners.http.call import Api, Call, stored
from broker.listeners.http.listing import Row, having, listed, one
from broker.listeners.http.uploads import read_document
from broker.protocol.checks import INTEGER_MAX, checked
from broker.protocol.documents import DEFINITIONS_BYTES_MAX
from broker.protocol.errors import NotFound, PreconditionFailed

api = Api()


async def _vhosts(call: Call) -> list[Row]:
    depths = await depths_by_vhost(call.admin)
    # No vhost has a tracer, but tools compare the field with what they want.
    unset = {"tracing": False}
    return [row | unset | depths.get(row["name"], {}) for row in await call.perform("vhost.list")]


@api.route("GET", "vhosts")
async def list_vhosts(call: Call) -> Any:
    return await listed(call.query, await _vhosts(call))


@api.route("GET", "vhosts/{name}")
async def show_vhost(call: Call) -> Any:
    return one(call.query, await _vhosts(call), "vhost", **call.path)


@api.route("PUT", "vhosts/{name}")
async def add_vhost(call: Call) -> web.Response:
    call.session.require_tag("administrator")
    fields = await call.fields()
    if fields.get("tracing") and fields.flag("tracing"):
        raise PreconditionFailed("tracing is not supported")
    queue_type = fields.get("default_queue_type") or None
    if queue_type == "undefined":  # RabbitMQ's word for none, which tools send back.
        queue_type = None
    existed = await call.perform("exists", kind="vhost", **call.path)
    await call.perform(
        "vhost.add",
        **call.path,
        default_queue_type=queue_type,
        description=fields.get("description"),
        tags=None if fields.get("tags") is None else tags_from(fields["tags"]),
    )
    return stored(existed)


@api.route("DELETE", "vhosts/{name}")
async def delete_vhost(call: Call) -> None:
    await call.perform("vhost.delete", **call.path)


async def _users(call: Call) -> list[Row]:
    limits_of = call.admin.catalog.limits_of
    users = await call.perform("user.list")
    return [row | {"limits": limits_of("user", row["name"])} for row in users]


@api.route("GET", "users")
async def list_users(call: Call) -> Any:
    return await listed(call.query, await _users(call))


@api.route("GET", "users/without-permissions")
async def list_users_without_permissions(call: Call) -> Any:
    permitted = {row["user"] for row in await call.perform("permission.list")}
    users = await _users(call)
    return await listed(call.query, [user for user in users if user["name"] not in permitted])


@api.route("POST", "users/bulk-delete")
async def delete_users(call: Call) -> None:
    call.session.require_tag("administrator")
    given = (await call.fields()).get("users")
    users = checked(given, list[str], "'users'", PreconditionFailed)
    # The caller goes last, or it would lose the right to delete the rest.
    for name in sorted(users, key=lambda name: name == call.session.user):
        with suppress(NotFound):
            await call.perform("user.delete", name=name)


@api.route("GET", "users/{name}")
async def show_user(call: Call) -> Any:
    return one(call.query, await _users(call), "user", **call.path)


@api.route("PUT", "users/{name}")
async def put_user(call: Call) -> web.Response:
    fields = await call.fields()
    existed = await call.perform("exists", kind="user", **call.path)
    given = {
        name: fields[name]
        for name in ("tags", "password", "password_hash", "hashing_algorithm")
        if fields.get(name) is not None
    }
    await call.perform("user.put", **call.path, **given)
    return stored(existed)


@api.route("DELETE", "users/{name}")
async def delete_user(call: Call) -> None:
    await call.perform("user.delete", **call.path)


@api.route("GET", "permissions", "vhosts/{vhost}/permissions", "users/{user}/permissions")
async def list_permissions(call: Call) -> Any:
    rows = await call.perform("permission.list")
    if "user" in call.path:
        await call.perform("require", kind="user", name=call.path["user"])
    return await listed(call.query, having(rows, **call.path), "user")


@api.route("GET", "permissions/{vhost}/{user}")
async def show_permission(call: Call) -> Any:
    return one(call.query, await call.perform("permission.list"), "permission", **call.path)


@api.route("PUT", "permissions/{vhost}/{user}")
async def set_permission(call: Call) -> web.Response:
    existed = having(await call.perform("permission.list"), **call.path)
    fields = await call.fields()
    patterns = {access: fields.text(access) for access in Permission._fields}
    await call.perform("permission.set", **call.path, **patterns)
    return stored(bool(existed))


@api.route("DELETE", "permissions/{vhost}/{user}")
async def clear_permission(call: Call) -> None:
    await show_permission(call)
    await call.perform("permission.clear", **call.path)


@api.route("GET", "topic-permissions", "vhosts/{vhost}/topic-permissions")
@api.route("GET", "users/{user}/topic-permissions")
async def list_topic_permissions(call: Call) -> Any:
    rows = await call.perform("topic_permission.list")
    if "user" in call.path:
        await call.perform("require", kind="user", name=call.path["user"])
    return await listed(call.query, having(rows, **call.path), "user")


@api.route("GET", "topic-permissions/{vhost}/{user}")
@api.route("GET", "topic-permissions/{vhost}/{user}/{exchange}")
async def show_topic_permissions(call: Call) -> Any:
    rows = await call.perform("topic_permission.list")
    first = one(call.query, rows, "topic permission", **call.path)
    return (
        first
        if "exchange" in call.path
        else await listed(call.query, having(rows, **call.path), "exchange")
    )


@api.route("PUT", "topic-permissions/{vhost}/{user}")
async def set_topic_permission(call: Call) -> web.Response:
    rows = await call.perform("topic_permission.list")
    fields = await call.fields()
    given = {name: fields.text(name) for name in ("exchange", "write", "read")}
    await call.perform("topic_permission.set", **call.path, **given)
    return stored(bool(having(rows, **call.path, exchange=given["exchange"])))


@api.route("DELETE", "topic-permissions/{vhost}/{user}")
@api.route("DELETE", "topic-permissions/{vhost}/{user}/{exchange}")
async def clear_topic_permissions(call: Call) -> None:
    await show_topic_permissions(call)
    await call.perform("topic_permission.clear", **call.path)


@api.route("GET", "vhost-limits", "vhost-limits/{vhost}")
async def list_vhost_limits(call: Call) -> Any:
    rows = await call.perform("vhost.list_limits")
    return await listed(call.query, having(rows, **call.path), "vhost")


@api.route("GET", "user-limits", "user-limits/{user}")
async def list_user_limits(call: Call) -> Any:
    if (user := call.path.get("user", call.session.user)) != call.session.user:
        call.session.require_tag("administrator")
        await call.perform("require", kind="user", name=user)
    rows = await call.perform("user.list_limits")
    return await listed(call.query, having(rows, **call.path), "user")


@api.route("PUT", "vhost-limits/{name}/{limit}")
async def set_vhost_limit(call: Call) -> None:
    await call.perform("vhost.set_limit", **call.path, value=await _limit_value(call))


@api.route("PUT", "user-limits/{name}/{limit}")
async def set_user_limit(call: Call) -> None:
    await call.perform("user.set_limit", **call.path, value=await _limit_value(call))


async def _limit_value(call: Call) -> int:
    return (await call.fields()).number("value", low=-INTEGER_MAX, high=INTEGER_MAX)


@api.route("DELETE", "vhost-limits/{name}/{limit}")
async def clear_vhost_limit(call: Call) -> None:
    await call.perform("vhost.clear_limit", **call.path)


@api.route("DELETE", "user-limits/{name}/{limit}")
async def clear_user_limit(call: Call) -> None:
    await call.perform("user.clear_limit", **call.path)


@api.route("GET", "definitions", "definitions/{vhost}")
async def export_definitions(call: Call) -> Any:
    major = call.query.number("rabbitmq", low=3, high=4) if "rabbitmq" in call.query else None
    return await call.perform("definitions.export", vhost_only="vhost" in call.path, rabbitmq=major)


@api.route("POST", "definitions", "definitions/{vhost}")
async def import_definitions(call: Call) -> Any:
    call.session.require_tag("administrator")  # Before it costs any memory.
    document = await read_document(call.request, DEFINITIONS_BYTES_MAX)
    return await call.perform(
        "definitions.import", document=document, vhost_only="vhost" in call.path
    )
