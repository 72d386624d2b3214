"""Cancels a consumer that holds a delivery for longer than `x-consumer-timeout`."""

import asyncio
from collections import deque
from collections.abc import Callable

from broker.protocol.errors import BrokerError, PreconditionFailed
from broker.ranges import Ranges

_TICKS = 10


class AckTimeout:
    """Deliveries are grouped by the tenth of the timeout in which they went out."""

    def __init__(self, timeout_ms: int, expire: Callable[[BrokerError], None]) -> None:
        self._timeout_ms = timeout_ms
        self._expire = expire
        self._ages = deque([Ranges()])
        self._timer: asyncio.TimerHandle | None = None  # Runs only while something is held.

    def watch(self, start: int, stop: int) -> None:
        self._ages[-1].add(start, stop)
        if self._timer is None:
            self._arm()

    def forget(self, numbers: Ranges) -> None:
        for group in self._ages:
            group -= numbers

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _arm(self) -> None:
        delay_s = self._timeout_ms / 1000 / _TICKS
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._tick)

    def _tick(self) -> None:
        self._timer = None
        if any(self._ages):
            self._arm()
        self._ages.append(Ranges())
        if len(self._ages) > _TICKS + 1 and self._ages.popleft():
            self._expire(
                PreconditionFailed(f"a delivery was not acked within {self._timeout_ms} ms")
            )
