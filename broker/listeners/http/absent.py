"""RabbitMQ's routes for things that this broker does not have.

Tools read them on their way to other work, and take a 404 for a failure. So each list is empty.
"""

from typing import Any

from broker.admin.scope import enter
from broker.listeners.http.call import Api, Call
from broker.listeners.http.listing import listed

api = Api()


@api.route("GET", "parameters", "global-parameters", "feature-flags")
@api.route("GET", "federation-links", "federation-links/{vhost}")
async def list_none(call: Call) -> Any:
    if "vhost" in call.path:
        enter(call.session, call.path["vhost"])
    return await listed(call.query, [])
