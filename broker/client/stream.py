"""One `publish_many` call: a window of messages in flight, with no future for any of them."""

import asyncio
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence, Sized

from broker.client.errors import PublishError, PublishRefused, PublishUnknown
from broker.client.message import Item, Properties, as_bytes, encode_properties, with_headers
from broker.client.publisher import Owner, Publisher
from broker.protocol.message import Message, Outcome
from broker.ranges import Ranges

WINDOW = 10_000
# Bounds memory when messages are large, whatever the window.
_WINDOW_BYTES = 32 * 1024 * 1024
# Reading the input stops this often, so that the loop can send what has been read.
_TURN_MESSAGES = 250
_TURN_BYTES = 512 * 1024
_STALL_S = 1.0


class Stream(Owner):
    """Its timeout bounds each wait for an outcome, so a long stream is never cut short."""

    def __init__(
        self,
        publisher: Publisher,
        route: bytes,
        properties: Properties,
        mandatory: bool,
        window: int,
        timeout_s: float | None,
        trace: Mapping[str, str],
    ) -> None:
        if window < 1:
            raise ValueError("window must be at least 1")
        self._publisher = publisher
        self._route = route
        self._properties = properties
        self._mandatory = mandatory
        self._timeout_s = timeout_s
        self._loop = publisher.link.loop
        self._timer: asyncio.TimerHandle | None = None
        self._due_at = 0.0
        self._trace = trace
        self._encoded = encode_properties(with_headers(properties, trace))
        self._window = window
        self._taken = 0
        self._sizes: dict[int, int] = {}  # Of the messages in flight, by position.
        self._bytes = 0
        # The turn is over at this many messages in flight, or bytes.
        self._pause_count = min(window, _TURN_MESSAGES)
        self._pause_bytes = _TURN_BYTES
        self._failed = Ranges()
        self._unknown = Ranges()
        self._reason = ""
        self._resolved = asyncio.Event()

    async def run(self, bodies: Iterable[Item] | AsyncIterable[Item]) -> int:
        try:
            await self._read(bodies)
        except Exception:
            # The input's own error is raised only if all that came before it is confirmed.
            await self._finish(self._taken)
            raise
        await self._finish(len(bodies) if isinstance(bodies, Sized) else self._taken)
        return self._taken

    async def run_encoded(self, messages: Sequence[Message]) -> None:
        """For a caller that has encoded them, and that keeps their number small."""
        for position, message in enumerate(messages):
            self._publisher.add(message, self, position, self._mandatory)
            self._sizes[position] = 0
        self._taken = len(messages)
        self._restart_timer()
        await self._finish(self._taken)

    def on_outcome(self, start: int, stop: int, outcome: int, reason: str) -> None:
        self._bytes -= sum(map(self._sizes.pop, range(start, stop)))
        if outcome != Outcome.CONFIRMED:
            if not self._failed or (outcome != Outcome.REFUSED and not self._unknown):
                self._reason = reason
            self._failed.add(start, stop)
            if outcome != Outcome.REFUSED:
                self._unknown.add(start, stop)
        self._restart_timer()
        self._resolved.set()

    async def _read(self, bodies: Iterable[Item] | AsyncIterable[Item]) -> None:
        if isinstance(bodies, AsyncIterable):
            async for body in bodies:
                if self._add(body) and not await self._make_room():
                    return
        else:
            for body in bodies:
                if self._add(body) and not await self._make_room():
                    return

    def _add(self, body: Item) -> bool:
        """True if no more should be read before `_make_room`."""
        encoded, own_bytes = self._encoded, 0
        if type(body) is not bytes:
            if isinstance(body, tuple):
                body, own = body
                encoded = encode_properties(with_headers(self._properties | own, self._trace))
                own_bytes = len(encoded)
            body = as_bytes(body)
        position = self._taken
        size = len(body) + own_bytes
        self._taken += 1
        if self._failed.bounds:
            # Sent after a failure, it would overtake the message that failed.
            self._failed.add(position, position + 1)
            return True
        self._publisher.add((self._route, encoded, body), self, position, self._mandatory)
        self._sizes[position] = size
        self._bytes += size
        if len(self._sizes) == 1:
            self._restart_timer()
        return len(self._sizes) >= self._pause_count or self._bytes >= self._pause_bytes

    async def _make_room(self) -> bool:
        """False if a message has failed."""
        await asyncio.sleep(0)
        while len(self._sizes) >= self._window or self._bytes >= _WINDOW_BYTES:
            await self._progress()
        self._pause_count = min(self._window, len(self._sizes) + _TURN_MESSAGES)
        self._pause_bytes = self._bytes + _TURN_BYTES
        return not self._failed

    async def _progress(self) -> None:
        self._resolved.clear()
        await self._resolved.wait()

    def _restart_timer(self) -> None:
        """It runs while any message is in flight, even if the call has been cancelled."""
        if self._timer is not None:
            self._timer.cancel()
        if self._sizes and self._timeout_s is not None:
            self._timer = self._loop.call_later(self._timeout_s, self._time_out)
            self._due_at = self._loop.time() + self._timeout_s

    def _time_out(self) -> None:
        if self._loop.time() > self._due_at + _STALL_S:  # Its input held the loop, not the node.
            self._restart_timer()
        else:
            self._publisher.time_out(self, self._timeout_s)

    async def _finish(self, total: int) -> None:
        while self._sizes:
            await self._progress()
        if self._failed:
            self._failed.add(self._taken, total)
            raise self._error(max(total, self._taken))

    def _error(self, taken: int) -> PublishError:
        kind, what = (
            (PublishUnknown, f"were not confirmed, and {len(self._unknown)} may be enqueued")
            if self._unknown
            else (PublishRefused, "were refused")
        )
        return kind(
            f"{len(self._failed)} of {taken} messages {what}: {self._reason}",
            positions=self._failed,
            unknown=self._unknown,
            taken=taken,
        )
