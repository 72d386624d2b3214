"""Has every node in reach apply a committed change, before a client is told that it is done.

For the catalog, this is the leader's half of the lease (see lease.py): each node must either have
the change, or know by now that it may lack one.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import chain

from broker.metadata.membership import Membership
from broker.metadata.reports import Reports
from broker.peers import wire
from broker.peers.calls import Call, Calls
from broker.peers.links import Links
from broker.protocol.errors import Unavailable

POLL_S = 0.05
LEARN_WAIT_S = 3.0
UNHEARD = "some nodes have yet to hear of the change"


class Spreader:
    """A change is the index before it, its own index, and its command."""

    def __init__(
        self,
        group: int,
        links: Links,
        calls: Calls,
        membership: Membership,
        reports: Reports,
        timeout_s: float,
    ) -> None:
        self._group = group
        self._links = links
        self._calls = calls
        self._membership = membership
        self._reports = reports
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
            return [*self._membership.nodes, *self._links.peers]

        self._calls.serve(self._learn_call, answer)

    async def spread(self, previous: int, index: int, command: bytes) -> bool:
        """Returns whether every node with the lease is sure to have the change."""
        change, own, links = (previous, index, command), self._links.node_id, self._links
        is_catalog = self._group == wire.CATALOG
        # This node has the change, but like any other it counts only once it will remember it.
        answers = await self._tell([own, *links.peers] if is_catalog else [*links.peers], *change)
        told = [node for node in answers if node != own]
        # One that was cut off as it was removed goes on routing, like any other.
        removed = [node for node in self._membership.removed if node not in self._shut_out]
        known = dict.fromkeys(chain(self._membership.nodes, *answers.values()))
        members = [node for node in known if node not in self._membership.removed]
        missed = [node for node in (*members, *removed) if node not in (own, *told)]
        if missed and is_catalog:
            # Those nodes may still hold the lease: through their other links, which then pass the
            # change on, or until they notice that they have lost this one.
            links_before = dict(links.peers)
            are_turned_away = bool(removed) and self._all_know_the_members()
            relay = self._relay_call(missed, *change)
            relayed = await self._calls.call_each(told, relay)
            if failed := [node for node in told if node not in relayed]:
                peers = links.peers
                if any(node in peers and peers[node] is links_before.get(node) for node in failed):
                    return False  # That relay is still there, and could not vouch for them.
                # It may have been the last link of one of them until just now. If that link has
                # failed one way only, its two ends count their silences one after the other.
                await asyncio.sleep(2 * links.notice_s)
                relayed |= await self._calls.call_each(failed, relay)
            if not await self._outwait(missed, index):
                return False
            # Every majority must have a node that remembers the change, and has passed it on.
            unsure = {*missed, *(n for n in failed if n not in relayed and not links.is_gone(n))}
            unsure |= {own} - answers.keys()
            for voters in self._membership.electorates():
                if len(unsure.intersection(voters)) > len(voters) // 2:
                    return False
            if are_turned_away and missed == removed and not failed:
                self._shut_out.update(removed)
        self.index = max(self.index, index)
        return True

    def _all_know_the_members(self) -> bool:
        reports = [*map(self._reports.of, self._membership.nodes)]
        return all(reports) and len({it.membership_index for it in reports if it}) == 1

    async def _tell(
        self, nodes: Sequence[str], previous: int, index: int, command: bytes
    ) -> dict[str, Sequence[str]]:
        """Returns the answers of those nodes that now have the change."""
        request = self._learn_call(self._links.node_id, previous, index, command)
        return await self._calls.call_each(nodes, request, timeout_s=LEARN_WAIT_S)

    async def _relay(self, nodes: Sequence[str], previous: int, index: int, command: bytes) -> None:
        """For the leader. A node that this one misses too may hold the lease by their link."""
        told = await self._tell(nodes, previous, index, command)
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
