"""A backup as a download, and a restore as an upload."""

import asyncio
import logging
import tempfile
from dataclasses import asdict
from typing import Any

from aiohttp import web

from broker.backup.restoring import restore
from broker.backup.saving import Saved, save
from broker.listeners.http.bodies import BODY_TIMEOUT_S
from broker.listeners.http.call import Api, Call
from broker.protocol.errors import BrokerError, Unavailable

api = Api()
logger = logging.getLogger("broker.http")


@api.route("GET", "backup")
async def download(call: Call) -> web.StreamResponse:
    pieces = save(call.perform, saved := Saved())
    first = await anext(pieces)  # Any refusal comes before the status line.
    response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
    await response.prepare(call.request)
    try:
        await response.write(first)
        async for piece in pieces:
            await response.write(piece)
    except (BrokerError, ConnectionError):
        # The status has gone out, so only a broken transfer can tell the client.
        if transport := call.request.transport:
            transport.abort()
    for warning in saved.warnings:
        logger.warning("a backup over HTTP: %s", warning)
    return response


@api.route("POST", "restore")
async def upload(call: Call) -> Any:
    """The file is checked before any of it is loaded, so it is first written to a temporary one."""
    call.session.require_tag("administrator")
    query = call.query
    only = (query.text("vhost", "/"), query.text("queue")) if "queue" in query else None
    try:
        with tempfile.TemporaryFile() as file:
            while piece := await asyncio.wait_for(call.request.content.readany(), BODY_TIMEOUT_S):
                await asyncio.to_thread(file.write, piece)
            return asdict(await restore(call.perform, file, user=call.session.user, only=only))
    except TimeoutError:
        raise web.HTTPRequestTimeout from None
    except OSError as error:
        raise Unavailable(f"cannot keep the upload in a temporary file: {error.strerror}") from None
