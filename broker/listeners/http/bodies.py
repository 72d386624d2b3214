"""Reads request bodies within the node's budget for input."""

import asyncio
from contextvars import ContextVar

from aiohttp import StreamReader, web
from aiohttp.typedefs import Handler, Middleware

from broker.protocol.errors import PreconditionFailed, Unavailable
from broker.sessions.inflow import TOO_SLOW, Inflow, Inlet

BODY_TIMEOUT_S = 60.0


class _Body:
    def __init__(self, inflow: Inflow, request: web.Request) -> None:
        self._changed = asyncio.Event()
        content = request.content
        self.inlet = Inlet(inflow, self._changed.set, lambda: self._evict(content))
        self._is_evicted = False

    def _evict(self, content: StreamReader) -> None:
        self._is_evicted = True
        content.set_exception(Unavailable(TOO_SLOW))
        self._changed.set()

    async def until_open(self) -> None:
        while not (self.inlet.is_open or self._is_evicted):
            self._changed.clear()
            await self._changed.wait()


_BODY = ContextVar[_Body]("body")


def count_bodies(inflow: Inflow) -> Middleware:
    """A body counts until its request is answered."""

    @web.middleware
    async def count(request: web.Request, handler: Handler) -> web.StreamResponse:
        token = _BODY.set(body := _Body(inflow, request))
        try:
            return await handler(request)
        finally:
            _BODY.reset(token)
            body.inlet.update(0, 0)

    return count


async def read_body(request: web.Request, bytes_max: int) -> bytes:
    """Refuses a body that is too large before reading it, if its length is declared."""
    body = _BODY.get()
    pieces = list[bytes]()
    size = 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            while max(size, request.content_length or 0) <= bytes_max:
                if not (piece := await request.content.readany()):
                    body.inlet.update(0, size)
                    return b"".join(pieces)
                pieces.append(piece)
                size += len(piece)
                body.inlet.update(size, 0)
                await body.until_open()
    except TimeoutError:
        if not body.inlet.is_open:
            raise Unavailable("the node has too much input waiting to read this body") from None
        raise web.HTTPRequestTimeout from None
    except web.RequestPayloadError:
        raise PreconditionFailed("the body does not match its headers") from None
    finally:
        pieces.clear()  # An error's traceback would keep them.
    text = f"the body is over this route's limit of {bytes_max} bytes"
    raise web.HTTPRequestEntityTooLarge(bytes_max, size, text=text)
