"""One HTTP socket, and where the requests on it come from."""

import asyncio
import re
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from broker.sessions.access.source import Source, is_loopback_address

_HOST = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[^:]+?)\.?)(?::[0-9]*)?")
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP")


class HttpConnection(web.RequestHandler):
    def __init__(self, server: web.Server, source: Source, deadline: float, **options: Any) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), **options)
        self.source = source
        self._silence = asyncio.get_running_loop().call_at(deadline, self.force_close)

    def on_request(self) -> None:
        """Only a whole head meets the deadline, or one byte would keep a socket open."""
        self._silence.cancel()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._silence.cancel()
        super().connection_lost(exc)


@web.middleware
async def note_requests(request: web.Request, handler: Handler) -> web.StreamResponse:
    assert isinstance(request.protocol, HttpConnection)
    request.protocol.on_request()
    return await handler(request)


def source_of(request: web.Request) -> Source:
    assert isinstance(request.protocol, HttpConnection)
    source = request.protocol.source
    if not source.proxy and any(header in request.headers for header in _PROXY_HEADERS):
        source = source._replace(proxy=source.host)
    if "Host" not in request.headers:  # No browser leaves it out.
        return source._replace(foreign_name=not source.is_loopback)
    return source._replace(foreign_name=not is_loopback_name(request.headers["Host"]))


def is_loopback_name(header: str) -> bool:
    """Whether a `Host` names this machine, whatever any name server says."""
    if (parts := _HOST.fullmatch(header.lower())) is None:
        return False
    host = parts["address"] or parts["name"]
    return host.rpartition(".")[2] == "localhost" or is_loopback_address(host)
