"""This node's figures, which any node can ask for. A queue at rest costs nothing here."""

import asyncio
import os
from dataclasses import asdict, astuple
from typing import TYPE_CHECKING, Any

from broker import __version__
from broker.node.meters import SAMPLE_S, Counters, Histogram, Meter
from broker.node.monitoring.memory import memory_bytes_max, resident_bytes

if TYPE_CHECKING:
    from broker.node.leading.led_queue import LedQueue
    from broker.node.node import Node

# For questions to every node. A frozen one delays an answer by no more than this.
ASK_TIMEOUT_S = 1.0
_TICKS_PER_SAMPLE = 4


class Monitor:
    def __init__(self, node: "Node") -> None:
        self._node, self._loop = node, asyncio.get_running_loop()
        self._started_at = self._loop.time()
        self.counters = Counters()
        self.takeovers = 0
        self.fsync, self.commit, self.loop_lag = Histogram(), Histogram(), Histogram()
        self.busy: dict[LedQueue, None] = {}  # Each adds itself when something happens in it.
        self._traffic = Meter(lambda: astuple(self.counters))
        self._recent_lag_s = 0.0

    async def run(self) -> None:
        while True:
            self._recent_lag_s = max([await self._tick() for _ in range(_TICKS_PER_SAMPLE)])
            now, led = self._loop.time(), self._node.leaders.led
            self._traffic.sample(now)
            self.busy = {q: None for q in self.busy if led.get(q.id) is q and q.meter.sample(now)}

    async def _tick(self) -> float:
        """How late the loop woke it, which is how long any client may have waited."""
        due = self._loop.time() + SAMPLE_S / _TICKS_PER_SAMPLE
        await asyncio.sleep(SAMPLE_S / _TICKS_PER_SAMPLE)
        lag_s = max(0.0, self._loop.time() - due)
        self.loop_lag.observe(lag_s)
        return lag_s

    async def ask_all(self, call: str, *arguments: object) -> dict[str, Any]:
        """The answers of the nodes in reach, this one included, by node id."""
        cluster = self._node.cluster
        nodes = [cluster.id, *cluster.links.peers]
        return await cluster.calls.call_each(nodes, call, *arguments, timeout_s=ASK_TIMEOUT_S)

    async def resources(self) -> dict[str, Any]:
        node, config, alarms = self._node, self._node.config, self._node.cluster.health.alarms
        ports = {"native": config.port, "amqp": config.amqp_port, "http": config.http_port}
        return {
            "version": __version__,
            "os_pid": str(os.getpid()),
            "processors": os.cpu_count(),
            "uptime": int((self._loop.time() - self._started_at) * 1000),
            "mem_used": resident_bytes(),
            "mem_limit": memory_bytes_max(config),
            "mem_alarm": "memory" in alarms,
            "disk_free": node.cluster.disk.free_bytes(),
            "disk_free_limit": config.disk_free_bytes_min,
            "disk_free_alarm": "disk" in alarms,
            "connections": len(node.sessions),
            "replicas": sum(group > 0 for group in node.cluster.replicas.hosted),
            "loop_lag_ms": round(self._recent_lag_s * 1000, 1),
            "listeners": [
                {"protocol": protocol, "ip_address": config.host, "port": port}
                | {"node": node.name, "tls": bool(config.tls_cert)}
                for protocol, port in ports.items()
                if port
            ],
        }

    async def report(self, user: str | None) -> dict[str, Any]:
        """Its resources, its traffic, and how many connections that user has, or all users."""
        sessions = [session for session in self._node.sessions if user in (None, session.user)]
        traffic = asdict(self.counters)
        return {
            "resources": await self.resources(),
            "connections": len(sessions),
            "channels": sum(len(session.channels) for session in sessions),
            "traffic": traffic,
            "rates": dict(zip(traffic, self._traffic.rates(self._loop.time()), strict=True)),
        }
