"""Lets the copies of large fan-outs go to their queues a few at a time.

They share their memory, but each queue writes its own. All at once they would fill every disk's
line for seconds, so that other queues waited, and leaders took their disks for stalled.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial

from broker.node.forwarding.chain import Batch, Chain, Verdict

# A fan-out is paced if its copies add up to more than this.
UNPACED_BYTES_MAX = 8 << 20
WINDOW_BYTES = 24 << 20
# A queue that takes longer to answer stops counting, so that it cannot hold up the rest.
PATIENCE_S = 1.0


class Pacer:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._line: deque[tuple[Chain, Batch]] = deque()
        self._out: dict[int, tuple[int, asyncio.TimerHandle]] = {}  # Bytes, by the batch's id.
        self._out_bytes = 0
        self._is_due = False

    def add(self, chain: Chain, batch: Batch) -> None:
        """It takes its place in the chain at once, and is held there until its turn."""
        batch.is_held, batch.done = True, partial(self._on_verdict, id(batch), batch.done)
        self._line.append((chain, batch))
        chain.add(batch)
        self._wake()

    def _on_verdict(self, key: int, done: Callable[[Verdict], None], verdict: Verdict) -> None:
        self._forget(key)
        done(verdict)

    def _forget(self, key: int) -> None:
        if out := self._out.pop(key, None):
            self._out_bytes -= out[0]
            out[1].cancel()
            self._wake()

    def _wake(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._release)

    def _release(self) -> None:
        self._is_due = False
        while self._line and self._out_bytes < WINDOW_BYTES:
            chain, batch = self._line.popleft()
            if not batch.is_held:  # Its chain has given up.
                continue
            if chain.forwarder.lead:
                timer = self._loop.call_later(PATIENCE_S, self._forget, id(batch))
                self._out[id(batch)] = len(batch.payload), timer
                self._out_bytes += len(batch.payload)
            batch.is_held, batch.released_at = False, self._loop.time()
            chain.forwarder.on_batch(chain)
