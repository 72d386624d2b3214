"""Runs the moves of many queues, a few at a time, and reports on them."""

import asyncio
import math
import signal
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from itertools import count, groupby

import click

from broker.client import BrokerError, Client, PublishError

from .amqp import Amqp, Remote
from .output import Report, counted, plain, progress, table

# On a message that was moved out, the exchange that it had, which AMQP cannot carry over.
ORIGINAL_EXCHANGE = "x-moved-from-exchange"
MOVED_PREFIX = "moved."  # Of the exchanges and queues that a move makes at the other broker.

_AT_ONCE = 4
_FOLLOW_PAUSE_S = 0.25
_RETRY_PAUSE_S = 1.0
_PROGRESS_S = 0.25
_PASSES_MAX = 3
_UNREPORTED = ("holdings", "misfit_bytes")


@dataclass
class Holding:
    """A queue at the other broker in which delayed messages wait. Times are the event loop's."""

    name: str
    usable_until: float  # It outlasts a message that is due by then.
    last_due: float = -math.inf


@dataclass
class Move:
    """One queue, and how far it has come."""

    vhost: str  # At the other broker.
    name: str
    left: int = 0
    moved: int = 0
    delayed: int = 0  # Of those that moved.
    with_own_ttl: int = 0
    consumers: int = 0  # At its source.
    is_auto_delete: bool | None = None  # At the other broker, once that is known.
    error: str | None = None
    holdings: list[Holding] = field(default_factory=list)
    misfit_bytes: int = 0  # The size of the largest message that went back for lack of room.

    def as_row(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key not in _UNREPORTED}

    def advance(self, by: int) -> None:
        self.moved += by
        self.left = max(0, self.left - by)

    def notes(self) -> Iterator[str]:
        if self.error:
            yield self.error
        elif self.consumers:
            yield f"whatever is held by its {counted(self.consumers, 'consumer')} has not moved"
        if self.with_own_ttl:
            yield f"the TTL starts again for {counted(self.with_own_ttl, 'message')}"
        if self.delayed:
            yield f"{counted(self.delayed, 'delayed message')} will arrive when due"


Pass = Callable[[Amqp, Client, Move, asyncio.Event], Awaitable[None]]


class Mover:
    """Makes passes over the queues: until they are empty, or with `follow` until it is stopped."""

    def __init__(
        self,
        remote: Remote,
        client_for: Callable[[str], Awaitable[Client]],
        one_pass: Pass,
        moves: Sequence[Move],
        follow: bool,
    ) -> None:
        self._remote = remote
        self._client_for = client_for
        self._one_pass = one_pass
        self._moves = moves
        self._follow = follow
        self._stop = asyncio.Event()
        self._idle: dict[str, list[Amqp]] = {}  # Connections, by vhost.
        self._retry_at: dict[tuple[str, str], float] = {}

    async def run(self) -> Report:
        async with self._stopping_gently(), self._showing_progress():
            try:
                await self._make_passes()
            finally:
                await asyncio.gather(*(it.close() for idle in self._idle.values() for it in idle))
        return self._report()

    async def _make_passes(self) -> None:
        # A queue that has been emptied may get the dead letters of one that is moved later.
        for number in count(1):
            before = self._moved
            for vhost, moves in groupby(self._moves, lambda move: move.vhost):
                due = deque(move for move in moves if self._is_due(move))
                await asyncio.gather(*(self._work(due) for _ in range(_AT_ONCE)))
                # With many vhosts, each keeps only one connection between passes.
                while len(self._idle) > _AT_ONCE and len(self._idle.get(vhost, ())) > 1:
                    await self._idle[vhost].pop().close()
            is_quiet = self._moved == before
            if self._stop.is_set() or (not self._follow and (is_quiet or number == _PASSES_MAX)):
                return
            if is_quiet:
                await asyncio.sleep(_FOLLOW_PAUSE_S)

    def _is_due(self, move: Move) -> bool:
        retry_at = self._retry_at.get((move.vhost, move.name), math.inf)
        return move.error is None or time.monotonic() >= retry_at

    @property
    def _moved(self) -> int:
        return sum(move.moved for move in self._moves)

    async def _work(self, due: deque[Move]) -> None:
        while due and not self._stop.is_set():
            move, amqp = due.popleft(), None
            idle = self._idle.setdefault(move.vhost, [])
            try:
                client = await self._client_for(move.vhost)
                amqp = (
                    idle.pop()
                    if idle
                    else await Amqp.connect(replace(self._remote, vhost=move.vhost))
                )
                await self._one_pass(amqp, client, move, self._stop)
            except (BrokerError, ValueError) as error:
                self._on_failure(move, error)
                if amqp is not None:
                    await amqp.close()
            else:
                move.error = None
                idle.append(amqp)

    def _on_failure(self, move: Move, error: Exception) -> None:
        # Each try at storing a message that is refused here costs it an attempt at its source. Each
        # try at one that is refused there may double those that were sent before it.
        may_retry = self._follow and not isinstance(error, PublishError | ValueError)
        pause_s = _RETRY_PAUSE_S if may_retry else math.inf
        self._retry_at[move.vhost, move.name] = time.monotonic() + pause_s
        if self._follow and str(error) != move.error:
            sequel = "trying again" if may_retry else "leaving this queue"
            click.echo(plain(f"Warning: {move.name}: {error}; {sequel}"), err=True)
        move.error = str(error)

    @asynccontextmanager
    async def _stopping_gently(self) -> AsyncIterator[None]:
        """A first Ctrl-C lets the messages in hand arrive, so that none is doubled."""
        loop, earlier = asyncio.get_running_loop(), signal.getsignal(signal.SIGINT)

        def stop(*_: object) -> None:
            signal.signal(signal.SIGINT, earlier)
            loop.call_soon_threadsafe(self._stop.set)

        signal.signal(signal.SIGINT, stop)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, earlier)

    @asynccontextmanager
    async def _showing_progress(self) -> AsyncIterator[None]:
        async def show() -> None:
            while True:
                moved, left = self._moved, sum(move.left for move in self._moves)
                update(moved, f"{moved:,} moved, {left:,} to go", total=moved + left)
                await asyncio.sleep(_PROGRESS_S)

        with progress("Moving") as update:
            showing = asyncio.create_task(show())
            try:
                yield
            finally:
                showing.cancel()

    def _report(self) -> Report:
        moves = self._moves
        unfinished = sum(bool(move.error or move.left) for move in moves)
        failure = None
        if unfinished:
            failure = f"{counted(unfinished, 'queue')} did not move in full; run this again"
        elif self._stop.is_set() and not self._follow:
            failure = "it was stopped; run this again for the rest"
        return Report({"queues": [move.as_row() for move in moves]}, self._lines(), failure)

    def _lines(self) -> Iterator[str]:
        moves = self._moves
        rows = [(move.vhost, move.name, f"{move.moved:,}", f"{move.left:,}") for move in moves]
        yield from table([("VHOST", "QUEUE", "MOVED", "LEFT"), *rows])
        for move in moves:
            yield from (f"{move.name}: {note}" for note in move.notes())
        yield f"Moved {counted(self._moved, 'message')}."
