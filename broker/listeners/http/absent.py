"""RabbitMQ's routes for things that this broker does not have.

Tools read them on their way to other work, and take a 404 for a failure. So each list is empty,
removing what is not there succeeds, and setting it is refused.
"""

from typing import Any

from broker.admin.scope import enter
from broker.listeners.http.call import Api, Call
from broker.listeners.http.listing import listed
from broker.protocol.checks import INTEGER_MAX
from broker.protocol.errors import PreconditionFailed

api = Api()

_ONE_LIMIT = ("vhost-limits/{vhost}/{limit}", "user-limits/{user}/{limit}")


async def _require_owner(call: Call) -> None:
    """Raises unless the path's vhost or user exists, and the caller may know that."""
    if "vhost" in call.path:
        enter(call.session, call.path["vhost"])
    elif "user" in call.path:
        call.session.require_tag("administrator")
        await call.perform("require", kind="user", name=call.path["user"])


@api.route("GET", "parameters", "global-parameters", "feature-flags")
@api.route("GET", "federation-links", "federation-links/{vhost}")
@api.route("GET", "vhost-limits", "vhost-limits/{vhost}", "user-limits", "user-limits/{user}")
async def list_none(call: Call) -> Any:
    await _require_owner(call)
    return await listed(call.query, [])


@api.route("DELETE", *_ONE_LIMIT)
async def clear_limit(call: Call) -> None:
    call.session.require_tag("administrator")
    await _require_owner(call)


@api.route("PUT", *_ONE_LIMIT)
async def set_limit(call: Call) -> None:
    """A negative value asks for no limit, which is the case already."""
    await clear_limit(call)
    if (await call.fields()).number("value", low=-INTEGER_MAX, high=INTEGER_MAX) >= 0:
        raise PreconditionFailed("limits for a vhost or a user are not supported")
