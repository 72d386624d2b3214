"""Changing part of a definition, and asking beforehand what a change would do."""

from typing import Any

from broker.listeners.http.call import Api, Call, Fields

api = Api()

_POLICY = ("policies/{vhost}/{name}", "operator-policies/{vhost}/{name}")
_PREVIEW = [f"{path}/preview" for path in _POLICY]


async def _changes(call: Call, *known: str) -> Fields:
    """A misspelt field is refused, or the answer would report a change that was not made."""
    return (await call.fields()).only(*known)


@api.route("PATCH", "users/{name}")
async def edit_user(call: Call) -> None:
    changes = await _changes(call, "password", "add_tags", "remove_tags")
    await call.perform("user.edit", **call.path, **changes)


@api.route("PATCH", "vhosts/{name}")
async def edit_vhost(call: Call) -> None:
    changes = await _changes(call, "default_queue_type", "description", "tags")
    await call.perform("vhost.edit", **call.path, **changes)


@api.route("PATCH", "permissions/{vhost}/{user}")
async def edit_permission(call: Call) -> None:
    changes = await _changes(call, "configure", "write", "read")
    await call.perform("permission.edit", user=call.path["user"], **changes)


@api.route("PATCH", "topic-permissions/{vhost}/{user}/{exchange}")
async def edit_topic_permission(call: Call) -> None:
    names = {part: call.path[part] for part in ("user", "exchange")}
    await call.perform("topic_permission.edit", **names, **await _changes(call, "write", "read"))


async def _policy_changes(call: Call) -> dict[str, Any]:
    fields = await _changes(call, "pattern", "definition", "priority", "apply-to")
    changes: dict[str, Any] = {"definition": fields.table("definition")}
    if "priority" in fields:
        changes["priority"] = fields.number("priority", low=-(2**31), high=2**31 - 1)
    texts = fields.keys() & {"pattern", "apply-to"}
    return changes | {name.replace("-", "_"): fields.text(name) for name in texts}


def _policy(call: Call) -> dict[str, Any]:
    operator = call.request.path.startswith("/api/operator-policies")
    return {"name": call.path["name"], "operator": operator}


@api.route("PATCH", *_POLICY)
async def edit_policy(call: Call) -> None:
    await call.perform("policy.edit", **_policy(call), changes=await _policy_changes(call))


@api.route("POST", *_PREVIEW)
async def preview_policy(call: Call) -> Any:
    changes = None if call.query.flag("delete") else await _policy_changes(call)
    return await call.perform("policy.preview", **_policy(call), changes=changes)


@api.route("GET", "dead-letter-route/{vhost}")
async def preview_dead_letter_route(call: Call) -> Any:
    exchange, key = call.query.text("exchange"), call.query.get("routing_key")
    return await call.perform("dead_letters.route", exchange=exchange, routing_key=key)
