"""One API request as a handler sees it: who asks, about which vhost, and with what."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from aiohttp import BasicAuth, web

from broker.admin import perform
from broker.admin.scope import enter, request_session, visible_vhosts
from broker.listeners.backend import Backend
from broker.listeners.http.bodies import read_body
from broker.listeners.http.connection import source_of
from broker.listeners.http.replies import reply
from broker.listeners.http.staleness import catch_up, reads_definitions
from broker.protocol.checks import INTEGER_MAX, between, checked
from broker.protocol.documents import read_json
from broker.protocol.errors import AccessRefused, PreconditionFailed
from broker.sessions.access.login import Login, NotAuthenticated
from broker.sessions.session import Session

# A node that is reset gets a new backend, so each request asks for it.
BACKEND = web.AppKey[Callable[[], Backend]]("backend")
BODY_BYTES_MAX = 1 << 20
_BOOLEANS = {"true": True, "false": False}


def stored(existed: bool) -> web.Response:
    return web.Response(status=204 if existed else 201)


async def read_fields(request: web.Request, bytes_max: int) -> "Fields":
    body = await read_body(request, bytes_max)
    return Fields(read_json(body) if body else {})


class Fields(dict[str, Any]):
    """A body or a query. Some clients send its booleans and numbers as strings."""

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        value = _BOOLEANS.get(value, value) if isinstance(value, str) else value
        return bool(_field(name, value, bool))

    def number(self, name: str, default: int | None = None, *, low: int, high: int) -> int:
        value = self.get(name, default)
        if isinstance(value, str) and value.removeprefix("-").isdecimal() and len(value) < 20:
            value = int(value)
        if type(value) is int and INTEGER_MAX < value <= high:
            return value  # A timestamp may be higher than any bound that `between` can state.
        return int(_field(name, value, Annotated[int, between(low, high)]))

    def text(self, name: str, default: str | None = None) -> str:
        return str(_field(name, self.get(name, default), str))

    def choice(self, name: str, *choices: str, default: str | None = None) -> str:
        return str(_field(name, self.get(name, default), Literal[choices]))

    def only(self, *known: str) -> "Fields":
        """For a request that would do something else without a field that was misspelt."""
        if not self.keys() <= set(known):
            raise PreconditionFailed(f"the only fields here are {', '.join(known)}")
        return self

    def table(self, name: str) -> dict[str, Any]:
        """Erlang and PHP write an empty object as an empty list."""
        return dict(_field(name, self.get(name) or {}, dict))


def _field(name: str, value: object, wanted: object) -> Any:
    subject = f"'{name}' is needed, and" if value is None else f"'{name}'"
    return checked(value, wanted, subject, PreconditionFailed)


class Call:
    """An authenticated request, with a session that lasts as long."""

    def __init__(self, request: web.Request, user: str) -> None:
        self.request = request
        self.path = request.match_info
        self.backend = backend_of(request)
        self.admin = self.backend.admin
        self.query = Fields(request.query)
        peer = source_of(request).address
        metadata = self.admin.metadata
        self.session = request_session(
            metadata, Login(metadata, user), peer, has_left=lambda: request.transport is None
        )

    @property
    def in_vhost(self) -> Session:
        """The session in the path's vhost."""
        return enter(self.session, self.path["vhost"], to_change=self.request.method != "GET")

    @property
    def vhosts(self) -> list[str]:
        """The path's vhost, or else all that the user may see."""
        return [self.in_vhost.vhost] if "vhost" in self.path else visible_vhosts(self.session)

    async def fields(self, bytes_max: int = BODY_BYTES_MAX) -> Fields:
        return await read_fields(self.request, bytes_max)

    async def perform(self, operation: str, /, **arguments: Any) -> Any:
        session = self.in_vhost if "vhost" in self.path else self.session
        return await perform(self.admin, session, operation, arguments)

    async def rows(self, operation: str, /, **arguments: Any) -> list[dict[str, Any]]:
        """A vhost's listing, for each of `vhosts`."""
        sessions = [enter(self.session, vhost) for vhost in self.vhosts]
        return [
            row
            for each in sessions
            for row in await perform(self.admin, each, operation, arguments)
        ]


Endpoint = Callable[[Call], Awaitable[Any]]
OpenEndpoint = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Api:
    """A module's routes. A handler returns a response, None for 204, or what to send as JSON."""

    def __init__(self) -> None:
        self._routes: list[tuple[str, str, OpenEndpoint]] = []

    def route(self, method: str, *paths: str) -> Callable[[Endpoint], Endpoint]:
        """Paths that do not start with a slash are under /api/. All take a login."""

        def register(endpoint: Endpoint) -> Endpoint:
            async def handle(request: web.Request) -> web.StreamResponse:
                result = await endpoint(Call(request, await _admit(request)))
                if result is None:
                    return web.Response(status=204)
                return result if isinstance(result, web.StreamResponse) else reply(result)

            self.open_route(method, *paths)(handle)
            return endpoint

        return register

    def open_route(self, method: str, *paths: str) -> Callable[[OpenEndpoint], OpenEndpoint]:
        def register(handler: OpenEndpoint) -> OpenEndpoint:
            self._routes += [(method, path, handler) for path in paths]
            return handler

        return register

    def add_to(self, app: web.Application) -> None:
        for method, path, handler in self._routes:
            # aiohttp's own pattern for a part of the path would not match a name with braces.
            pattern = (path if path.startswith("/") else f"/api/{path}").replace("}", ":[^/]+}")
            for variant in (pattern, f"{pattern}/"):
                app.router.add_route(method, variant, handler)


def backend_of(request: web.Request) -> Backend:
    return request.app[BACKEND]()


def cookie_name(request: web.Request) -> str:
    """Cookies ignore ports, so two clusters on one host need two names."""
    return f"broker-{backend_of(request).admin.metadata.identity.cluster_id}"


async def check_password(request: web.Request, user: str, password: str) -> str:
    logins = backend_of(request).logins
    try:
        await logins.authenticate(
            user, password, source_of(request), lambda: request.transport is None
        )
    except AccessRefused as error:
        raise NotAuthenticated(str(error)) from None
    return user


async def _admit(request: web.Request) -> str:
    user = await authenticate(request)
    backend = backend_of(request)
    if backend.admin.metadata.lease.doubt() and reads_definitions(request):
        await catch_up(backend)
        return await authenticate(request)  # What it has learnt may have ended this login.
    return user


async def authenticate(request: web.Request) -> str:
    if header := request.headers.get("Authorization"):
        try:
            login = BasicAuth.decode(header, encoding="utf-8")
        except ValueError:
            raise NotAuthenticated("expected basic authentication, in UTF-8") from None
        return await check_password(request, login.login, login.password)
    if secret := request.cookies.get(cookie_name(request)):
        # No other site's page can add a header to a request.
        if "X-Requested-With" not in request.headers:
            raise NotAuthenticated("a cookie counts only with the header X-Requested-With")
        try:
            return await backend_of(request).tokens.holder(secret, source_of(request))
        except AccessRefused as error:
            raise NotAuthenticated(str(error)) from None
    raise NotAuthenticated("this needs a login")
