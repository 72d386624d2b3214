"""Has every node in reach apply a committed change, before a client is told that it is done.

For the catalog, this is the leader's half of the lease (see lease.py): each node must either have
the change, or know by now that it may lack one.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import chain
from typing import NamedTuple

from broker.metadata.membership import Membership
from broker.metadata.reports import Reports
from broker.peers import wire
from broker.peers.calls import Call, Calls
from broker.peers.links import Links
from broker.protocol.errors import Unavailable

POLL_S = 0.05
LEARN_WAIT_S = 3.0
STRAGGLER_WAIT_S = 0.25
UNHEARD = "some nodes have yet to hear of the change"

Answers = dict[str, Sequence[str]]  # For each node that has the change, the nodes that it knows of.
Rosters = dict[str, Sequence[str]]  # For each witness, the voters of membership that it knows of.
# A witness first stores that the catalog has come to this index; see witness.py.
WITNESS = Call[[int], Sequence[str]]("catalog witness")


class Change(NamedTuple):
    previous: int  # The index of the change before it.
    index: int  # type: ignore[assignment]
    command: bytes


class Spreader:
    """Tells the other nodes of one group's changes, and passes on those of another leader."""

    def __init__(
        self,
        group: int,
        links: Links,
        calls: Calls,
        membership: Membership,
        reports: Reports,
        voters: Callable[[], Sequence[str]],
        may_have_forgotten: Callable[[], bool],
        timeout_s: float,
    ) -> None:
        """`voters` gives those on the roster of the membership group."""
        self._group = group
        self._links = links
        self._calls = calls
        self._membership = membership
        self._reports = reports
        self._voters = voters
        self._may_have_forgotten = may_have_forgotten
        self._timeout_s = timeout_s
        self.index = 0  # No node with the lease lacks a change up to this one.
        self._shut_out: set[str] = set()  # Removed nodes that can no longer hold the lease.
        self._learn_call = Call[[str, int, int, bytes], Sequence[str]](f"learn {group}")
        self._relay_call = Call[[Sequence[str], int, int, bytes], None](f"relay {group}")
        calls.serve(self._relay_call, self._relay)

    def listen(self, learn: Callable[[str, int, int, bytes], Awaitable[None]]) -> None:
        """`learn` gets each change that a peer spreads, after that peer's id."""

        async def answer(source: str, previous: int, index: int, command: bytes) -> Sequence[str]:
            """With the nodes that this one knows of, since the leader may have missed a join."""
            await learn(source, previous, index, command)
            if self._may_have_forgotten():  # So it counts among the missed.
                raise Unavailable("this node cannot tell which nodes have joined")
            return [*self._membership.nodes, *self._links.peers]

        self._calls.serve(self._learn_call, answer)

    async def spread(self, previous: int, index: int, command: bytes) -> bool:
        """Returns whether every node with the lease is sure to have the change."""
        change, linked = Change(previous, index, command), dict(self._links.peers)
        if self._group != wire.CATALOG:
            await self._tell([*linked], change)
        elif not await self._cover(change):
            has_new_link = any(it is not linked.get(node) for node, it in self._links.peers.items())
            if not (has_new_link and await self._cover(change)):
                return False
        self.index = max(self.index, index)
        return True

    async def _cover(self, change: Change) -> bool:
        peers, linked = self._links.peers, dict(self._links.peers)
        # This node has the change, but like any other it counts only once it will remember it.
        answers = await self._tell([self._links.node_id, *linked], change)
        if not self._missed(answers):
            # One that restarted before the last was told may have trusted that one's copy.
            stayed = await self._calls.call_each([*answers], WITNESS(0), timeout_s=LEARN_WAIT_S)
            answers = {it: answers[it] for it in stayed if peers.get(it) is linked.get(it)}
        return await self._cover_the_missed(answers, change)

    async def _cover_the_missed(self, answers: Answers, change: Change) -> bool:
        """Nodes that gave no answer may still hold the lease: through their other links, which then
        pass the change on, or until they notice that they have lost this one. Returns whether each
        is sure to have the change, or to have lost the lease."""
        if self._may_have_forgotten() and len(self._voters()) <= 2:
            return False  # One of so few can go on alone, and admit nodes that no peer knows of.
        own = self._links.node_id
        told = [node for node in answers if node != own]
        removed, missed = self._removed(), self._missed(answers)
        if not missed:
            return True
        are_turned_away = bool(removed) and self._all_know_the_members()
        # Asked twice: one that dies meanwhile counts if it has stored the change, and the rosters
        # of the others may move on during the wait.
        everyone = {own, *missed, *told}
        stored = await self._hear_enough([*answers], change.index, everyone, {})
        failed = await self._ask_to_relay(told, missed, change)
        if failed is None:
            return False
        silent = await self._ask_again(failed, missed, change)
        if not await self._outwait(missed, change.index):
            return False
        # Every majority must have a node that remembers the change, and has passed it on.
        heard = {n: it for n, it in stored.items() if n in silent and self._links.is_gone(n)}
        rest = [node for node in answers if node not in silent]
        heard = await self._hear_enough(rest, change.index, everyone, heard)
        if self._could_go_on(everyone - heard.keys(), heard):
            return False
        if are_turned_away and missed == removed and not failed:
            self._shut_out.update(removed)
        return True

    def _removed(self) -> list[str]:
        """One that was cut off as it was removed goes on routing, like any other."""
        return [node for node in self._membership.removed if node not in self._shut_out]

    def _missed(self, answers: Answers) -> list[str]:
        nodes = *self._members_known_to(answers), *self._removed()
        return [node for node in nodes if node != self._links.node_id and node not in answers]

    async def _hear_enough(
        self, nodes: Sequence[str], index: int, everyone: set[str], heard: Rosters
    ) -> Rosters:
        """Adds to `heard`. A stalled disk is waited for only if the others are too few."""
        for wait_s in STRAGGLER_WAIT_S, LEARN_WAIT_S:
            heard = heard | await self._calls.call_each(nodes, WITNESS(index), timeout_s=wait_s)
            if heard.keys() >= set(nodes) or not self._could_go_on(everyone - heard.keys(), heard):
                break
        return heard

    def _members_known_to(self, answers: Answers) -> list[str]:
        """To this node, or to any that has answered."""
        known = dict.fromkeys(chain(self._membership.nodes, *answers.values()))
        return [node for node in known if node not in self._membership.removed]

    async def _ask_to_relay(
        self, relays: Sequence[str], missed: Sequence[str], change: Change
    ) -> list[str] | None:
        """Returns the relays whose links broke meanwhile, or None if one is still there and could
        not vouch for the missed nodes."""
        peers, before = self._links.peers, dict(self._links.peers)
        relayed = await self._calls.call_each(relays, self._relay_call(missed, *change))
        failed = [node for node in relays if node not in relayed]
        if any(node in peers and peers[node] is before.get(node) for node in failed):
            return None
        return failed

    async def _ask_again(
        self, relays: Sequence[str], missed: Sequence[str], change: Change
    ) -> list[str]:
        """Waits in place of relays whose links broke. Returns those that still give no answer."""
        if not relays:
            return []
        # Each may have been the last link of a missed node until just now. If that link has failed
        # one way only, its two ends count their silences one after the other.
        await asyncio.sleep(2 * self._links.notice_s)
        relayed = await self._calls.call_each(relays, self._relay_call(missed, *change))
        return [node for node in relays if node not in relayed]

    def _could_go_on(self, nodes: set[str], heard: Rosters) -> bool:
        """Whether they may be a majority, also by a roster that only a witness has logged. Until a
        new node has its vote, the others may not know that its join was committed."""
        rosters = [self._voters(), *heard.values()]
        electorates = [*self._membership.electorates(), *rosters]
        if any(len(nodes.intersection(voters)) > len(voters) // 2 for voters in electorates):
            return True
        # Half can take a vote from the other half. One of two voters cannot: zones leave at least
        # three, and the other is staying.
        return any(2 * len(nodes.intersection(voters)) == len(voters) > 2 for voters in rosters)

    def _all_know_the_members(self) -> bool:
        reports = [*map(self._reports.of, self._membership.nodes)]
        return all(reports) and len({it.membership_index for it in reports if it}) == 1

    async def _tell(self, nodes: Sequence[str], change: Change) -> Answers:
        """Returns the answers of those nodes that now have the change."""
        request = self._learn_call(self._links.node_id, *change)
        return await self._calls.call_each(nodes, request, timeout_s=LEARN_WAIT_S)

    async def _relay(self, nodes: Sequence[str], previous: int, index: int, command: bytes) -> None:
        """For the leader. A node that this one misses too may hold the lease by their link."""
        told = await self._tell(nodes, Change(previous, index, command))
        if not await self._outwait([node for node in nodes if node not in told], index):
            raise Unavailable(UNHEARD)

    async def _outwait(self, nodes: Sequence[str], index: int) -> bool:
        """Until each has the change, or knows that it has no link to this node. A link that is only
        slow keeps up the lease. Returns whether that came about in time."""
        links, loop = self._links, asyncio.get_running_loop()

        def may_lack_it(node: str) -> bool:
            if links.is_in_service(node):
                report = self._reports.of(node)
                return report is None or report.catalog_index < index
            return links.has_just_lost(node)

        deadline = loop.time() + self._timeout_s
        while any(map(may_lack_it, nodes)):
            if loop.time() > deadline:
                return False
            await asyncio.sleep(POLL_S)
        return True
