"""Health checks: RabbitMQ's, and two without a login for load balancers and probes."""

import time
from datetime import UTC, datetime

from aiohttp import web

from broker.admin.overview import why_unready
from broker.admin.scope import enter
from broker.admin.surveys import critical_queues
from broker.listeners.http.call import Api, Call, backend_of
from broker.listeners.http.replies import reply
from broker.protocol.errors import PreconditionFailed

api = Api()

_DAY_S = 24 * 60 * 60
_UNITS_S = {
    "days": _DAY_S,
    "weeks": 7 * _DAY_S,
    "months": 365 * _DAY_S // 12,
    "years": 365 * _DAY_S,
}


def _verdict(reason: str | None, **details: object) -> web.Response:
    if reason:
        return reply({"status": "failed", "reason": reason, **details}, 503)
    return reply({"status": "ok"})


@api.open_route("GET", "/health/live")
async def live(_: web.Request) -> web.Response:
    return _verdict(None)


@api.open_route("GET", "/health/ready")
async def ready(request: web.Request) -> web.Response:
    """The real reason names nodes, so it takes a login."""
    return _verdict(backend_of(request).unready_reason() and "this node cannot serve clients")


@api.route(
    "GET",
    "health/checks/ready-to-serve-clients",
    "health/checks/is-in-service",
    "health/checks/virtual-hosts",
    "healthchecks/node",
)
async def serves(call: Call) -> web.Response:
    return _verdict(call.backend.unready_reason())


@api.route("GET", "healthchecks/node/{name}")
async def named_node_serves(call: Call) -> web.Response:
    return _verdict(await why_unready(call.admin, call.path["name"]))


@api.route("GET", "aliveness-test/{vhost}")
async def serves_vhost(call: Call) -> web.Response:
    enter(call.session, call.path["vhost"])  # It raises if the user may not look into it.
    return _verdict(call.backend.unready_reason())


@api.route("GET", "health/checks/alarms")
async def alarms(call: Call) -> web.Response:
    return _verdict(call.backend.gate.blocked_reason)


@api.route("GET", "health/checks/local-alarms")
async def local_alarms(call: Call) -> web.Response:
    return _verdict(", ".join(f"low on {kind}" for kind in call.admin.metadata.reports.own_alarms))


@api.route(
    "GET", "health/checks/port-listener/{port}", "health/checks/protocol-listener/{protocol}"
)
async def listens(call: Call) -> web.Response:
    ((field, wanted),) = call.path.items()
    found = [each[field] for each in (await call.admin.monitor.resources())["listeners"]]
    missing = wanted.lower() not in map(str, found)
    return _verdict("no active listener" if missing else None, **{f"{field}s": found})


@api.route("GET", "health/checks/certificate-expiration/{within}/{unit}")
async def certificates_last(call: Call) -> web.Response:
    """It judges the certificates in use, which a file that was refused does not change."""
    within, unit_s = call.path["within"], _UNITS_S.get(call.path["unit"].lower())
    if not (within.isdecimal() and len(within) < 10 and unit_s):
        raise PreconditionFailed(f"give a whole number, and then one of {', '.join(_UNITS_S)}")
    horizon = time.time() + int(within) * unit_s
    config, certificates = call.backend.config, call.backend.certificates
    expiries = certificates.current.expiries if certificates else {}
    dates = {
        f"{field}_expires_on": [
            f"{datetime.fromtimestamp(expiry, UTC):%Y-%m-%d %H:%M:%S}"
            for expiry in expiries.get(setting, ())
            if expiry < horizon
        ]
        for field, setting in (("certfile", "tls_cert"), ("cacertfile", "tls_ca"))
    }
    if not any(dates.values()):
        return _verdict(None)
    files = {"certfile": config.tls_cert, "cacertfile": config.tls_ca, **dates}
    expired = [
        {key: each[key] for key in ("node", "protocol", "port")}
        | {"interface": each["ip_address"], **files}
        for each in (await call.admin.monitor.resources())["listeners"]
    ]
    return _verdict("Certificates expiring", expired=expired)


def _for_node_and_zone(kind: str) -> list[str]:
    return [f"health/checks/{unit}-is-{kind}-critical" for unit in ("node", "zone")]


def _unit_of(call: Call) -> str:
    return "zone" if "/zone-is-" in call.request.path else "node"


@api.route("GET", *_for_node_and_zone("quorum"))
async def quorum_critical(call: Call) -> web.Response:
    unit = _unit_of(call)
    queues = await critical_queues(call.admin, call.session, quorum=True, whole_zone=unit == "zone")
    reason = f"there are quorum queues that would lose their majority without this {unit}"
    return _verdict(reason if queues else None, queues=queues)


@api.route("GET", *_for_node_and_zone("mirror-sync"))
async def mirror_critical(call: Call) -> web.Response:
    unit = _unit_of(call)
    queues = await critical_queues(
        call.admin, call.session, quorum=False, whole_zone=unit == "zone"
    )
    reason = f"there are mirrored queues with no synchronised mirror online outside this {unit}"
    return _verdict(reason if queues else None, queues=queues)
