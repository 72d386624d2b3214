"""Puts the routes together, and turns every failure into RabbitMQ's JSON error."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from broker.admin.messages import InDoubt, Refused
from broker.listeners.backend import Backend
from broker.listeners.entrance import Admit
from broker.listeners.http import (
    absent,
    access,
    accounts,
    backups,
    cluster,
    edits,
    health,
    messages,
    metrics,
    queues,
    routing,
)
from broker.listeners.http.bodies import count_bodies
from broker.listeners.http.call import BACKEND, backend_of
from broker.listeners.http.connection import HttpConnection, note_requests
from broker.listeners.http.page import add_page
from broker.listeners.http.replies import reply
from broker.listeners.http.staleness import MayBeStale
from broker.protocol import errors
from broker.sessions.access.login import NotAuthenticated
from broker.sessions.access.tokens import Unchecked

logger = logging.getLogger("broker.http")

_MODULES = (
    absent,
    access,
    accounts,
    backups,
    cluster,
    edits,
    health,
    messages,
    metrics,
    queues,
    routing,
)
_SHUTDOWN_WAIT_S = 1.0
_KEEP_ALIVE_S = 75.0
_STATUSES = (
    (NotAuthenticated, 401, "not_authenticated"),
    (errors.AccessRefused, 401, "not_authorised"),
    (errors.NotFound, 404, "not_found"),
    (Refused, 503, "publish_refused"),
    (InDoubt, 503, "publish_unknown"),
    (Unchecked, 503, "login_unchecked"),
    (MayBeStale, 503, "stale"),
    (errors.Unavailable, 503, "unavailable"),
    (errors.BrokerError, 400, "bad_request"),
)


async def start_http(backend: Callable[[], Backend]) -> tuple[web.AppRunner, Admit]:
    """Also returns what makes each connection's protocol. End it with the runner's `cleanup`."""
    app = web.Application(
        middlewares=[
            note_requests,
            _report_errors,
            access.refuse_foreign_writes,
            count_bodies(backend().inflow),
        ]
    )
    app[BACKEND] = backend
    for module in _MODULES:
        module.api.add_to(app)
    add_page(app)
    app.on_response_prepare.append(_add_headers)
    runner = web.AppRunner(app, shutdown_timeout=_SHUTDOWN_WAIT_S)
    await runner.setup()
    assert runner.server is not None
    return runner, partial(
        HttpConnection,
        runner.server,
        access_log=None,
        logger=_ServerLog(logger),
        keepalive_timeout=_KEEP_ALIVE_S,
        auto_decompress=False,
    )


@web.middleware
async def _report_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except errors.BrokerError as error:
        status, code = next(row[1:] for row in _STATUSES if isinstance(error, row[0]))
        response = reply({"error": code, "reason": str(error)}, status)
        if isinstance(error, NotAuthenticated) and not access.is_from_page(request):
            response.headers["WWW-Authenticate"] = 'Basic realm="broker", charset="UTF-8"'
        return response
    except web.HTTPClientError as error:
        code = error.reason.lower().replace(" ", "_")
        response = reply({"error": code, "reason": error.text}, error.status)
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if backend_of(request).unready_reason():
        response.headers["X-Stale"] = "true"
    response.headers["Server"] = "mini-broker"
    response.headers["X-Content-Type-Options"] = "nosniff"


class _ServerLog(logging.LoggerAdapter[logging.Logger]):
    """aiohttp logs a malformed request with its text, which may hold a password."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if isinstance(kwargs.get("exc_info"), HttpProcessingError | ConnectionError):
            self.logger.debug("dropped a malformed or unfinished HTTP request")
        else:
            super().log(level, msg, *args, **kwargs)
