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
        self._timeout_ms, self._expire = timeout_ms, expire
        self._ages = deque([Ranges()])
        self._tick()

    def watch(self, start: int, stop: int) -> None:
        self._ages[-1].add(start, stop)

    def forget(self, numbers: Ranges) -> None:
        for group in self._ages:
            group -= numbers

    def stop(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(
            self._timeout_ms / 1000 / _TICKS, self._tick
        )
        self._ages.append(Ranges())
        if len(self._ages) > _TICKS + 1 and self._ages.popleft():
            self._expire(
                PreconditionFailed(f"a delivery was not acked within {self._timeout_ms} ms")
            )
