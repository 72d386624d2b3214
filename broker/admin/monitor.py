"""Watches this node's resources and traffic, raises its alarms, and reports to any node."""

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import asdict, astuple
from typing import Any

from broker import __version__
from broker.admin.descriptors import descriptors_max, open_descriptors
from broker.admin.memory import MemoryAlarm, memory_bytes_max, resident_bytes
from broker.config import Config
from broker.hosting.replicas import Replicas
from broker.metadata.metadata import Metadata
from broker.meters import SAMPLE_S, Meter, Meters
from broker.peers.calls import Call, Calls
from broker.sessions.sessions import Sessions
from broker.storage.disk import Disk
from broker.storage.room import Room

logger = logging.getLogger("broker.node")

_TICKS_PER_SAMPLE = 4
ALARM_POLL_S = 0.5

REPORT = Call[[str | None], dict[str, Any]]("report")


class Monitor:
    """Samples the node's meters once a second, and its memory and disk twice."""

    def __init__(
        self,
        config: Config,
        meters: Meters,
        *,
        calls: Calls,
        metadata: Metadata,
        disk: Disk,
        room: Room,
        replicas: Replicas,
        sessions: Sessions,
        input_bytes: Callable[[], int],
        on_alarms_changed: Callable[[], None],
    ) -> None:
        self._config = config
        self.meters = meters
        self._metadata = metadata
        self._disk = disk
        self._room = room
        self._replicas = replicas
        self._sessions = sessions
        self._on_alarms_changed = on_alarms_changed
        self._memory = MemoryAlarm(memory_bytes_max(config), input_bytes)
        self._loop = asyncio.get_running_loop()
        self._started_at = self._loop.time()
        self._traffic = Meter(lambda: astuple(meters.counters))
        self._recent_lag_s = 0.0
        calls.serve(REPORT, self._report)

    async def watch_resources(self) -> None:
        reports = self._metadata.reports

        def has_turned_low() -> bool:
            return self._room.is_low and "disk" not in reports.own_alarms

        while True:
            if (raised := self._raised_alarms()) != reports.own_alarms:
                logger.warning("resource alarms: %s", ", ".join(raised) or "all clear")
                reports.own_alarms = raised
                self._on_alarms_changed()
            await self._metadata.changed.until(has_turned_low, ALARM_POLL_S)

    def _raised_alarms(self) -> tuple[str, ...]:
        self._room.look()
        low = {"memory": self._memory.is_raised(), "disk": self._room.is_low}
        return tuple(kind for kind, is_low in low.items() if is_low)

    async def sample(self) -> None:
        while True:
            self._recent_lag_s = max([await self._tick() for _ in range(_TICKS_PER_SAMPLE)])
            now = self._loop.time()
            self._traffic.sample(now)
            self.meters.sample(now)

    async def _tick(self) -> float:
        """How late the loop woke it, which is how long any client may have waited."""
        due = self._loop.time() + SAMPLE_S / _TICKS_PER_SAMPLE
        await asyncio.sleep(SAMPLE_S / _TICKS_PER_SAMPLE)
        lag_s = max(0.0, self._loop.time() - due)
        self.meters.loop_lag.observe(lag_s)
        return lag_s

    async def resources(self) -> dict[str, Any]:
        config, alarms = self._config, self._metadata.reports.own_alarms
        ports = {"native": config.port, "amqp": config.amqp_port, "http": config.http_port}
        return {
            "version": __version__,
            "os_pid": str(os.getpid()),
            "processors": os.cpu_count(),
            "uptime": int((self._loop.time() - self._started_at) * 1000),
            "mem_used": resident_bytes(),
            "mem_limit": memory_bytes_max(config),
            "mem_alarm": "memory" in alarms,
            "disk_free": self._disk.free_bytes(),
            "disk_free_limit": config.disk_free_bytes_min,
            "disk_free_alarm": "disk" in alarms,
            "fd_used": open_descriptors(len(self._sessions)),
            "fd_total": descriptors_max(),
            "connections": len(self._sessions),
            "replicas": self._replicas.queue_count,
            "loop_lag_ms": round(self._recent_lag_s * 1000, 1),
            "listeners": [
                {"protocol": protocol, "ip_address": config.host, "port": port}
                | {"node": self._metadata.identity.name, "tls": bool(config.tls_cert)}
                for protocol, port in ports.items()
                if port
            ],
        }

    async def _report(self, user: str | None) -> dict[str, Any]:
        """Its state, its traffic, and how many connections that user has, or all users."""
        sessions = [session for session in self._sessions if user in (None, session.user)]
        traffic = asdict(self.meters.counters)
        return {
            "resources": await self.resources(),
            "unready_reason": self._metadata.lease.unready_reason(),
            "connections": len(sessions),
            "channels": sum(len(session.channels) for session in sessions),
            "traffic": traffic,
            "rates": dict(zip(traffic, self._traffic.rates(self._loop.time()), strict=True)),
        }
