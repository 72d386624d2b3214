"""What a node shows while its copy of the catalog may be out of date.

Such a node cannot tell whether a user has since been deleted, or has a new password. It lets in
whom it knows, since an operator must be able to see what is wrong, but shows only its own state:
which nodes it reaches, its figures, its clients, and whether it can serve each queue.
"""

import re

from aiohttp import web

from broker.listeners.backend import Backend
from broker.protocol.errors import Unavailable

# Matched against a route's template, so no name in a path can pass for part of it.
_OWN_STATE = re.compile(
    r"/metrics.*"
    r"|/api/(overview|cluster-name|(nodes|health|healthchecks|aliveness-test)(/.*)?"
    r"|(vhosts/{vhost}/)?(connections|channels|consumers)(/.*)?"
    r"|queues(/{vhost}(/{name})?)?|queues/quorum/{vhost}/{name}/status)/?"
)


class MayBeStale(Unavailable):
    """The node will not show definitions that may have changed."""


def reads_definitions(request: web.Request) -> bool:
    """A write needs no such test, since each operation that changes something has a guard."""
    resource = request.match_info.route.resource
    return request.method == "GET" and not (resource and _OWN_STATE.fullmatch(resource.canonical))


async def catch_up(backend: Backend) -> None:
    try:
        await backend.admin.metadata.lease.acquire()
    except Unavailable as error:
        raise MayBeStale(
            f"this node may be out of date, so it shows only its own state: {error}"
        ) from None
