"""Prometheus's routes. A node reports on itself and the queues it leads; add up the nodes."""

import asyncio
from collections.abc import Callable, Iterable, Sequence

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import Metric

from broker.admin.overview import node_figures
from broker.admin.surveys import led_here, total_here
from broker.catalog.definitions import QueueDefinition
from broker.hosting.stats import QueueStats
from broker.listeners.backend import Backend
from broker.listeners.http.call import Api, Call, backend_of
from broker.listeners.http.families import (
    QUEUE_COUNTERS,
    QUEUE_GAUGES,
    TERM,
    Table,
    of_certificates,
    of_identity,
    of_node,
    of_queues,
)

api = Api()

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# RabbitMQ's groups of metrics for `/metrics/detailed`, with the fields that we have of each.
_GROUPS = {
    "queue_coarse_metrics": (
        "counts.messages",
        "counts.messages_ready",
        "counts.messages_unacknowledged",
    ),
    "queue_consumer_count": ("consumers",),
    "queue_metrics": ("consumers", "message_bytes"),
    "ra_metrics": ("term",),
}
_Led = Sequence[tuple[QueueDefinition, QueueStats]]


@api.open_route("GET", "/metrics")
async def summed(request: web.Request) -> web.Response:
    """Names no queue, vhost or user, so it takes no login."""
    admin = backend_of(request).admin
    sums = of_queues(QUEUE_GAUGES, [({}, await total_here(admin))])
    own = await _of_this_node(backend_of(request))
    return _response(_render([*of_identity(admin, "aggregated"), *own, *sums]))


@api.route("GET", "/metrics/per-object")
async def per_queue(call: Call) -> web.Response:
    call.session.require_tag("monitoring")
    admin = call.admin
    own = [*of_identity(admin, "per-object"), *await _of_this_node(call.backend)]
    led = await led_here(admin)

    def families() -> list[Metric]:
        rows = _labelled(led)
        gauges = of_queues(QUEUE_GAUGES | TERM, rows)
        return [*own, *gauges, *of_queues(QUEUE_COUNTERS, rows, "counter")]

    return await _rendered_aside(families)


@api.route("GET", "/metrics/detailed")
async def detailed(call: Call) -> web.Response:
    """Like RabbitMQ it passes over a group that it does not know."""
    call.session.require_tag("monitoring")
    query = call.request.query
    gauges = _detailed_gauges(query.getall("family", ()))
    vhosts = set(query.getall("vhost", ()))
    own = list(of_identity(call.admin, "detailed"))
    led = await led_here(call.admin) if gauges else []

    def families() -> list[Metric]:
        wanted = [(queue, stats) for queue, stats in led if not vhosts or queue.vhost in vhosts]
        return [*own, *of_queues(gauges, _labelled(wanted))]

    return await _rendered_aside(families)


async def _of_this_node(backend: Backend) -> list[Metric]:
    figures = await node_figures(backend.admin)
    return [*of_node(backend.admin, figures), *of_certificates(backend.certificates)]


def _detailed_gauges(groups: Iterable[str]) -> Table:
    """Their names differ from those in `/metrics`, so that Prometheus can scrape both."""
    fields = {field for group in groups for field in _GROUPS.get(group, ())}
    return {
        field: (name.replace("rabbitmq_", "rabbitmq_detailed_"), text)
        for field, (name, text) in (QUEUE_GAUGES | TERM).items()
        if field in fields
    }


def _labelled(led: _Led) -> list[tuple[dict[str, str], QueueStats]]:
    return [({"vhost": queue.vhost, "queue": queue.name}, stats) for queue, stats in led]


async def _rendered_aside(families: Callable[[], list[Metric]]) -> web.Response:
    """For thousands of queues it takes longer than peers would wait for a heartbeat."""
    loop = asyncio.get_running_loop()
    return _response(await loop.run_in_executor(None, lambda: _render(families())))


class _Collected:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _render(families: list[Metric]) -> bytes:
    return generate_latest(_Collected(families))


def _response(body: bytes) -> web.Response:
    return web.Response(body=body, headers={"Content-Type": _CONTENT_TYPE})
