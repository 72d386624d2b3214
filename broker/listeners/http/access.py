"""Logging a browser in and out, and keeping other sites' pages from using it."""

from aiohttp import web
from aiohttp.typedefs import Handler

from broker.catalog.passwords import PUBLISHED_PASSWORDS
from broker.listeners.http.call import (
    Api,
    Call,
    authenticate,
    backend_of,
    check_password,
    cookie_name,
    read_fields,
)
from broker.listeners.http.replies import reply
from broker.protocol.errors import AccessRefused
from broker.sessions.access.tokens import LIFETIME_S

api = Api()

_LOGIN_BYTES_MAX = 16 * 1024


@web.middleware
async def refuse_foreign_writes(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A browser repeats a basic login by itself, so this holds for every kind of login."""
    origin = request.headers.get("Origin")
    if request.method not in ("GET", "HEAD") and origin is not None:
        # Either scheme, since a proxy in front may have ended TLS.
        own = (f"{scheme}://{request.host.lower()}" for scheme in ("http", "https"))
        if origin.lower() not in own:
            raise web.HTTPForbidden(text="a page from another origin may change nothing here")
    return await handler(request)


def is_from_page(request: web.Request) -> bool:
    """The page has its own form, and the browser must not put up another."""
    return (
        "X-Requested-With" in request.headers
        or cookie_name(request) in request.cookies
        or request.path.startswith("/api/login")
    )


@api.open_route("GET", "whoami")
async def whoami(request: web.Request) -> web.Response:
    user = await authenticate(request)
    try:
        call = Call(request, user)
    except AccessRefused:
        # Ansible tries a password here, and knows a right one without the tag by these very words.
        raise AccessRefused("Not management user") from None
    return reply(await call.perform("whoami"))


@api.open_route("GET", "login")
async def show_login(request: web.Request) -> web.Response:
    """What every page needs to know, and asks for each second. No other node is asked."""
    call = Call(request, await authenticate(request))
    here = {"node": call.backend.node_name, "stale": call.backend.unready_reason()}
    return reply(await call.perform("whoami") | here | {"vhosts": call.vhosts})


@api.open_route("POST", "login")
async def log_in(request: web.Request) -> web.Response:
    fields = await read_fields(request, _LOGIN_BYTES_MAX)
    password = fields.text("password")
    user = await check_password(request, fields.text("username"), password)
    response = reply(await Call(request, user).perform("whoami"))
    response.set_cookie(
        cookie_name(request),
        backend_of(request).tokens.issue(user, published=password in PUBLISHED_PASSWORDS),
        max_age=LIFETIME_S,
        httponly=True,
        samesite="Strict",
        secure=request.secure or request.headers.get("Origin", "").startswith("https:"),
    )
    return response


@api.open_route("POST", "logout")
async def log_out(request: web.Request) -> web.Response:
    secret = request.cookies.get(cookie_name(request))
    response = web.Response(
        status=202 if secret and not await backend_of(request).tokens.revoke(secret) else 204
    )
    response.del_cookie(cookie_name(request))
    return response
