"""Who votes on the membership group's roster, which both halves of the lease count by."""

from collections.abc import Callable, Sequence

from broker.metadata.identity import Identity
from broker.metadata.membership import Membership
from broker.metadata.shared_state import SharedState
from broker.peers.calls import Call, Calls
from broker.peers.links import Links
from broker.protocol.errors import BrokerError
from broker.tasks import Tasks

# Answered with the voters of a replica that runs, if they are sure to be current.
ROSTER = Call[[], Sequence[str]]("membership roster")
# Answered with the voters in a node's own log.
LOGGED = Call[[], Sequence[str]]("membership logged")


class Voters:
    """Only a leader keeps a replica's roster current. A node that has no replica, or cannot reach
    that leader, goes by the roster of a peer."""

    def __init__(
        self,
        identity: Identity,
        links: Links,
        calls: Calls,
        tasks: Tasks,
        shared: SharedState[Membership],
        on_change: Callable[[], None],
    ) -> None:
        self._identity = identity
        self._links = links
        self._calls = calls
        self._tasks = tasks
        self._shared = shared
        self._on_change = on_change
        self._known: Sequence[str] = ()
        self._is_borrowed = False
        self._asked: set[str] = set()
        calls.serve(ROSTER, self._answer)
        calls.serve(LOGGED, self._answer_logged)

    def known(self) -> Sequence[str]:
        """None at all until it has seen a roster, unless it remembers being the only node."""
        if (own := self.logged()) and (self._shared.is_led or not self._is_borrowed):
            self._known, self._is_borrowed = own, False
        if not self._known and len(self._identity.addresses) == 1:
            return [self._identity.id]
        return self._known

    def may_have_forgotten(self) -> bool:
        """Whether it may have voted for joins that its copy lacks, since they went with its replica
        or a restart has left them in its log alone. Majorities overlap in vain in such a node, so
        it counts towards no lease of another node's, and a change counts it among the missed."""
        local, copy, voters = self._shared.replica, self._shared.state, self.known()
        members = *voters, *(local.members if local else ())
        return not voters or any(it not in copy.nodes and it not in copy.removed for it in members)

    def logged(self) -> Sequence[str]:
        """Those in its own log. None at all if it has no replica."""
        return self._shared.replica.voters if self._shared.replica else ()

    def latest(self) -> Sequence[str]:
        """Those in its own log or, if it has no replica, those that it goes by."""
        return self.logged() or self.known()

    def on_report(self, node: str) -> None:
        if node not in self._asked and self._needs_a_peer():
            self._asked.add(node)
            self._tasks.spawn(self._ask(node))

    def _needs_a_peer(self) -> bool:
        """A node that has just started waits to hear from a leader, or of one, in any case."""
        shared, voters = self._shared, self.known()
        is_short = sum(map(self._links.reachable, voters)) <= len(voters) // 2
        return not self.logged() or (is_short and shared.trusted and not shared.is_led)

    async def _ask(self, node: str) -> None:
        try:
            voters = await self._calls.call(node, ROSTER())
        except BrokerError:
            return  # The next report starts another try.
        finally:
            self._asked.remove(node)
        if voters and self._needs_a_peer():
            before, self._known, self._is_borrowed = self._known, voters, True
            if set(voters) != set(before):
                self._on_change()

    async def _answer(self) -> Sequence[str]:
        """A roster is current if it cannot change without this one, or if most of its voters have
        it still. A leader's announcement may be of any age."""
        shared, local, voters = self._shared, self._shared.replica, self.logged()
        if local is not None and local.has_a_veto(shared.index, shared.logged_index):
            return voters
        asked = voters if shared.is_led else ()
        answers = await self._calls.call_each(asked, LOGGED(), timeout_s=self._links.notice_s)
        agreeing = sum(set(theirs) == set(voters) for theirs in answers.values())
        return voters if agreeing > len(voters) // 2 else ()

    async def _answer_logged(self) -> Sequence[str]:
        return self.logged()
