"""A state that every node keeps a copy of: the catalog, or membership.

A node's copy is fed by its own replica of the group, if it has one, and by any peer that is
further ahead. Both bring only committed commands, each with its index, so it does not matter
which arrives first. That is how RAM nodes follow the catalog without storing it.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import msgpack

from broker.catalog.commands import Noop
from broker.metadata.spreading import UNHEARD, Spreader
from broker.peers.calls import Call, Calls
from broker.peers.directory import Directory
from broker.peers.wire import Failure
from broker.protocol.errors import BrokerError, Unavailable, error_from
from broker.ranges import Ranges
from broker.records import Record, UnknownKind, flatten
from broker.storage.entry import Entry
from broker.tasks import Signal, Tasks

RECENT_COMMANDS = 1000
RETRY_S = 0.05
LEADER_WAIT_S = 3.0
_TOO_SLOW = "the change took too long, and may yet take effect: a node, disk or link may be slow"
_NOOP = msgpack.packb(flatten(Noop()))


class State(Protocol):
    def apply(self, index: int, command: Sequence[Any]) -> Any: ...

    def dump(self) -> Any: ...

    def load(self, state: Any) -> None: ...


class LocalReplica(Protocol):
    """This node's replica of the group."""

    @property
    def members(self) -> list[str]: ...

    @property
    def voters(self) -> list[str]: ...

    def has_a_veto(self, index: int, logged_index: int) -> bool: ...

    async def commit(self, command: bytes) -> tuple[int, Any]: ...

    async def reserve(self, count: int) -> None: ...


S = TypeVar("S", bound=State)
Check = Callable[[], None]  # Raises if a change is no longer wanted.


class SharedState(Generic[S]):
    """This node's copy of one such state, and the way to change it from any node."""

    freed_bytes = 0

    def __init__(
        self,
        group: int,
        state: S,
        *,
        calls: Calls,
        directory: Directory,
        spreader: Spreader,
        tasks: Tasks,
        changed: Signal,
        timeout_s: float,
        why_leaderless: Callable[[], str],
        on_change: Callable[[], None],
        on_fatal: Callable[[str], None],
        remember: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`remember` comes before this node tells a leader that it has a change."""
        self.group = group
        self.state = state
        self._calls = calls
        self._directory = directory
        self._spreader = spreader
        self._tasks = tasks
        self._changed = changed
        self._timeout_s = timeout_s
        self._why_leaderless = why_leaderless
        self._on_change = on_change
        self._on_fatal = on_fatal
        self._remember = remember
        self.replica: LocalReplica | None = None
        self.live = Ranges()
        self.index = 0  # Of the last command applied.
        # After a restart the copy may lack committed commands, until a leader or a peer that has
        # heard from one vouches for an index that it has reached.
        self._vouched_index: int | None = None
        # Of the last command that its replica had stored when it was opened, and may have acted on
        # before. A peer that lacks it may have been cut off, so only a leader can say that it never
        # counted. One from before the reign of the log's last entry has been replaced unawares.
        self.logged_index = self.logged_reign = 0
        self.remembered_index = 0  # This one was committed, so a leader that lacks it is stale too.
        self._recent: deque[tuple[int, int, bytes]] = deque(maxlen=RECENT_COMMANDS)
        self._pulling = False
        self._numbering = asyncio.Lock()
        self._propose_call = Call[[bytes, int], tuple[Failure, Any]](f"propose {group}")
        self._since_call = Call[[int], Any](f"since {group}")
        calls.serve(self._propose_call, self._propose)
        calls.serve(self._since_call, self._since)
        spreader.listen(self._learn)

    @property
    def trusted(self) -> bool:
        return self._vouched_index is not None and self.index >= self._vouched_index

    @property
    def is_led(self) -> bool:
        return self._directory.lead(self.group) is not None

    def vouch(self, index: int) -> None:
        if not self.trusted:
            self._vouched_index = index
            self._on_change()

    # As a replica's machine.

    def apply(self, entry: Entry) -> Any:
        return self._apply(entry.index, entry.command)

    def _apply(self, index: int, command: bytes) -> Any:
        """Returns (the index before, None or (error code, text), result)."""
        if index <= self.index:
            return None
        previous = self.index
        self.index = index
        failure = None
        result = None
        try:
            result = self.state.apply(index, msgpack.unpackb(command, use_list=False))
        except BrokerError as error:
            failure = error.code, str(error)
        except UnknownKind as error:
            # Going on without it would leave this copy different from the others for good.
            self.index = previous
            self._on_fatal(f"a later release has made the change {error}: upgrade this node")
            raise
        self._recent.append((previous, index, command))
        self._on_change()
        return previous, failure, result

    def freeze(self) -> tuple[Callable[[], bytes], Callable[[Ranges], int]]:
        dump = self.index, self.state.dump()
        return lambda: msgpack.packb(dump), len

    def load(self, state: bytes) -> None:
        index, dump = msgpack.unpackb(state, use_list=False)
        if index > self.index:
            self.state.load(dump)
            self.index = index
            self._recent.clear()
            self._on_change()

    def leap_to(self, index: int) -> None:
        """For a forced recovery: every other node must now load this copy whole."""
        self.index = index
        self._recent.clear()

    # Changing it.

    async def require_a_leader(self) -> None:
        """Waits out an election. Raises Unavailable."""
        if not await self._changed.until(lambda: self.is_led, LEADER_WAIT_S):
            raise Unavailable(self._why_leaderless())

    async def change(
        self,
        command: Record,
        spare_indexes: int = 0,
        *,
        patient: bool = True,
        check: Check = lambda: None,
    ) -> Any:
        """The command's result, once every reachable node has applied it. It may be repeated.

        `spare_indexes` empty entries go just before it, for a command that needs that many ids.
        Unless `patient`, it neither waits for a leader nor tries again. `check` comes before each
        try, and raises if the change is no longer wanted.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._timeout_s
        encoded = msgpack.packb(flatten(command))
        while loop.time() < deadline:
            wait_s = LEADER_WAIT_S if patient else 0
            await self._changed.until(lambda: self._directory.lead(self.group), wait_s)
            if (lead := self._directory.lead(self.group)) is None:
                break
            check()
            try:
                failure, result = await self._calls.call(
                    lead.node, self._propose_call(encoded, spare_indexes)
                )
            except Unavailable:
                if not patient:
                    raise
                await asyncio.sleep(RETRY_S)
                continue
            if failure:
                raise error_from(*failure)
            return result
        raise Unavailable(_TOO_SLOW if self._directory.lead(self.group) else self._why_leaderless())

    async def _propose(self, command: bytes, spare_indexes: int) -> tuple[Failure, Any]:
        """On the leader's node. It commits the command, and has every node in reach apply it."""
        if (replica := self.replica) is None:
            raise Unavailable("this node does not lead that group")
        async with self._numbering:  # No other command may come between the spares and this one.
            await replica.reserve(spare_indexes)
        index, (previous, failure, result) = await replica.commit(command)
        # A no-op only shows that the group can commit. A join begins with one, and may be the very
        # thing that brings a majority back within hearing.
        if not await self._spreader.spread(previous, index, command) and command != _NOOP:
            return (Unavailable.code, UNHEARD), None
        return failure, result

    async def spread_own(self) -> None:
        """For an answer from this copy alone, whose last changes may still be on their way."""
        index = self.index
        # There is no command, but a node that is behind pulls.
        if index > self._spreader.index and not await self._spreader.spread(index, index, b""):
            raise Unavailable(UNHEARD)

    # Learning from peers.

    async def _learn(self, source: str, previous: int, index: int, command: bytes) -> None:
        if previous > self.index:
            await self._pull(source)
        if previous == self.index:
            self._apply(index, command)
        if self._remember:
            await self._remember()

    def on_report(self, node: str, index: int, trusted: bool) -> None:
        lead = self._directory.lead(self.group)
        leads = lead is not None and lead.node == node and lead.reign >= self.logged_reign
        if trusted and index >= self.remembered_index and (index >= self.logged_index or leads):
            self.vouch(index)
        if index > self.index and not self._pulling:
            self._pulling = True
            self._tasks.spawn(self._catch_up(node))

    async def _catch_up(self, node: str) -> None:
        try:
            await self._pull(node)
        except Unavailable:
            return  # The next report starts another try.
        finally:
            self._pulling = False

    async def _pull(self, node: str) -> None:
        answer = await self._calls.call(node, self._since_call(self.index))
        if isinstance(answer, bytes):
            self.load(answer)
            return
        for previous, index, command in answer:
            if previous == self.index:
                self._apply(index, command)

    async def _since(self, index: int) -> Any:
        if self._recent and self._recent[0][0] <= index:
            return [change for change in self._recent if change[1] > index]
        return self.freeze()[0]()
