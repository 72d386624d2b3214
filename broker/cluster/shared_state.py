"""A state that every node keeps a copy of: the catalog, or membership.

A node's copy is fed by its own replica of the group, if it has one, and by any peer that is
further ahead. Both bring only committed commands, each with its index, so it does not matter
which arrives first. That is how RAM nodes follow the catalog without storing it.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import msgpack

from broker.cluster import wire
from broker.protocol.errors import BrokerError, Unavailable, error_from
from broker.ranges import Ranges
from broker.storage.entry import Entry

if TYPE_CHECKING:
    from broker.cluster.cluster import Cluster

RECENT_COMMANDS = 1000
RETRY_S = 0.05
LEADER_WAIT_S = 3.0


class State(Protocol):
    def apply(self, index: int, command: Sequence[Any]) -> Any: ...

    def dump(self) -> Any: ...

    def load(self, state: Any) -> None: ...


class SharedState:
    freed_bytes = 0

    def __init__(
        self, cluster: "Cluster", group: int, state: State, why_leaderless: Callable[[], str]
    ) -> None:
        self._cluster, self.group, self._state = cluster, group, state
        self._why_leaderless = why_leaderless
        self.live = Ranges()
        self.index = 0  # Of the last command applied.
        # After a restart the copy may lack committed commands, until a leader or a peer that has
        # heard from one vouches for an index that it has reached.
        self._vouched_index: int | None = None
        self._recent: deque[tuple[int, int, bytes]] = deque(maxlen=RECENT_COMMANDS)
        self._pulling = False
        cluster.calls.handlers |= {
            f"propose {group}": self._propose,
            f"learn {group}": self._learn,
            f"relay {group}": self._relay,
            f"since {group}": self._since,
        }

    @property
    def trusted(self) -> bool:
        return self._vouched_index is not None and self.index >= self._vouched_index

    def vouch(self, index: int) -> None:
        if not self.trusted:
            self._vouched_index = index
            self._cluster.on_state_changed()

    # As a replica's machine.

    def apply(self, entry: Entry) -> Any:
        return self._apply(entry.index, entry.command)

    def _apply(self, index: int, command: bytes) -> Any:
        """Returns (the index before, None or (error code, text), result)."""
        if index <= self.index:
            return None
        previous, self.index, failure, result = self.index, index, None, None
        self._recent.append((previous, index, command))
        try:
            result = self._state.apply(index, msgpack.unpackb(command, use_list=False))
        except BrokerError as error:
            failure = error.code, str(error)
        self._cluster.on_state_changed()
        return previous, failure, result

    def freeze(self) -> tuple[Callable[[], bytes], Callable[[Ranges], int]]:
        dump = self.index, self._state.dump()
        return lambda: msgpack.packb(dump), len

    def load(self, state: bytes) -> None:
        index, dump = msgpack.unpackb(state, use_list=False)
        if index > self.index:
            self._state.load(dump)
            self.index = index
            self._recent.clear()
            self._cluster.on_state_changed()

    def leap(self, indexes: int) -> None:
        """For a forced recovery: every other node must now load this copy whole."""
        self.index += indexes
        self._recent.clear()

    # Changing it.

    async def change(
        self,
        command: Sequence[Any],
        spare_indexes: int = 0,
        *,
        patient: bool = True,
        check: Callable[[], None] = lambda: None,
    ) -> Any:
        """The command's result, once every reachable node has applied it. It may be repeated.

        `spare_indexes` empty entries go just before it, for a command that needs that many ids.
        Unless `patient`, it neither waits for a leader nor tries again. `check` comes before each
        try, and raises if the change is no longer wanted.
        """
        cluster, loop = self._cluster, asyncio.get_running_loop()
        deadline = loop.time() + cluster.config.operation_timeout_s
        encoded = msgpack.packb(command)
        while loop.time() < deadline:
            wait_s = LEADER_WAIT_S if patient else 0
            await cluster.changed.until(lambda: cluster.directory.lead(self.group), wait_s)
            if (lead := cluster.directory.lead(self.group)) is None:
                break
            check()
            try:
                failure, result = await cluster.calls.call(
                    lead.node, f"propose {self.group}", encoded, spare_indexes
                )
            except Unavailable:
                if not patient:
                    raise
                await asyncio.sleep(RETRY_S)
                continue
            if failure:
                raise error_from(*failure)
            return result
        raise Unavailable(self._why_leaderless())

    async def _propose(self, command: bytes, spare_indexes: int = 0) -> Any:
        cluster = self._cluster
        hosted = cluster.replicas.hosted.get(self.group)
        if hosted is None:
            raise Unavailable("this node does not lead that group")
        if leader := hosted.replica.leader:
            for _ in range(spare_indexes):
                hosted.run(leader.propose, b"")
        index, (previous, failure, result) = await hosted.commit(command)
        change = previous, index, command
        told = await self._relay(list(cluster.links.peers), *change)
        missed = [node for node in cluster.membership.nodes if node not in (cluster.id, *told)]
        if missed and self.group == wire.CATALOG:
            # Each may be routing still: through its other links, or until it finds them dead.
            await cluster.calls.call_each(told, f"relay {self.group}", missed, *change, timeout_s=1)
            await asyncio.sleep(max(map(cluster.links.unaware_for_s, missed)))
        return failure, result

    async def _relay(self, nodes: Sequence[str], *change: object) -> list[str]:
        """Returns those of the nodes that now have the change."""
        cluster, name = self._cluster, f"learn {self.group}"
        return list(await cluster.calls.call_each(nodes, name, cluster.id, *change, timeout_s=3))

    # Learning from peers.

    async def _learn(self, source: str, previous: int, index: int, command: bytes) -> None:
        if previous > self.index:
            await self._pull(source)
        if previous == self.index:
            self._apply(index, command)

    def on_report(self, node: str, index: int, trusted: bool) -> None:
        if trusted:
            self.vouch(index)
        if index > self.index and not self._pulling:
            self._pulling = True
            self._cluster.tasks.spawn(self._catch_up(node))

    async def _catch_up(self, node: str) -> None:
        try:
            await self._pull(node)
        except Unavailable:
            pass  # The next report starts another try.
        finally:
            self._pulling = False

    async def _pull(self, node: str) -> None:
        answer = await self._cluster.calls.call(node, f"since {self.group}", self.index)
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
