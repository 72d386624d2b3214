"""One link to each peer, shared by every group, and the failure detector that watches them.

A link is ordered and reliable while it is up. It goes down when it closes or falls silent, and
since it is then closed for good, both ends always learn that something may have been lost.
A lost link does not show that its peer is gone: absences.py says what does.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from broker import __version__
from broker.config import Config
from broker.peers import wire
from broker.peers.absences import Absences
from broker.peers.dialler import Dialler, PortRefused
from broker.peers.peer import Peer
from broker.peers.wire import Handlers, Hello
from broker.protocol.errors import BrokerError, Unavailable
from broker.tasks import Tasks
from broker.turn import Turn

logger = logging.getLogger("broker.peers")

TICKS_OF_SILENCE = 5
# Long enough for a peer that is up to be linked again.
REDIAL_S = 0.5


class Members(Protocol):
    """The cluster's nodes, as far as this one knows."""

    def addresses(self) -> Mapping[str, str]: ...

    def was_removed(self, node: str) -> bool: ...


class Admission(Protocol):
    """Decides which processes this node links to."""

    def introduce(self) -> Hello: ...

    def addresses_to_dial(self) -> Iterable[str]: ...

    def vet(self, peer: Peer) -> bool:
        """Whether the peer is a member. If it is not, the callee must close it."""


class LinkEvents(Protocol):
    """What the links report to the rest of the node."""

    def on_link(self, node: str, up: bool) -> None: ...

    def on_heartbeat(self) -> None:
        """It is time to send every peer something."""

    def on_ping(self) -> None:
        """An answer is about to renew a peer's lease."""

    def on_state_changed(self) -> None: ...


class Links:
    """Dials the other members, carries messages to them, and notices when one falls silent."""

    admission: Admission  # It needs the links itself, so it is set once both exist.

    def __init__(
        self,
        node_id: str,
        config: Config,
        dialler: Dialler,
        members: Members,
        events: LinkEvents,
        turn: Turn,
    ) -> None:
        self.node_id = node_id
        self._config = config
        # How long it can take to find a link silent.
        self.notice_s = config.peer_silence_s * (1 + 2 / TICKS_OF_SILENCE)
        self._dialler = dialler
        self._members = members
        self._events = events
        self._turn = turn
        self.in_service = False  # A node that is out of service keeps its links, but no replica.
        self.peers: dict[str, Peer] = {}
        self._absences = Absences()
        self._gone: set[str] = set()  # As of the last tick, to notice a change.
        self.handlers: Handlers = {
            **wire.PING.handled_by(self._on_ping),
            **wire.PONG.handled_by(self._on_pong),
            **wire.GOODBYE.handled_by(self._absences.on_departure),
        }
        self.dial_errors: dict[str, str] = {}
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._dialling: set[str] = set()
        self._own_addresses = {config.address}
        self._in_touch_since = self._loop.time()  # Since the start, or the end of an isolation.
        self.linked_at = self._loop.time()  # When a link last came up.
        self._lost_at: dict[str, float] = {}
        self._to_self: list[Sequence[Any]] = []
        self._stopped = False
        self._ticked_at = self._loop.time()
        self._tick_times = deque[float](maxlen=TICKS_OF_SILENCE)
        self._all_heard_at = self._ticked_at  # The last tick before the longest silence began.
        self._standstills = 0
        self._doubted: set[str] = set()  # Neither proved alive nor lost since the last standstill.

    def start(self) -> None:
        self._in_touch_since = self._ticked_at = self._loop.time()
        self._tasks.keep(self._watch)

    def stop(self) -> None:
        self._stopped = True
        self._tasks.cancel()
        self.reset()

    def reset(self) -> None:
        """Close every link. Peers dial again, and get a new hello."""
        for peer in list(self.peers.values()):
            if peer.own_hello.in_service and not self.in_service:
                peer.send(wire.GOODBYE())
            peer.close(flush=True)

    def reachable(self, node: str) -> bool:
        """Whether that node and this one are linked, and both in service."""
        peer = self.peers.get(node)
        is_there = node == self.node_id or (peer is not None and peer.hello.in_service)
        return self.in_service and is_there

    def is_in_service(self, node: str) -> bool | None:
        """None if there is no link to that node."""
        if node == self.node_id:
            return self.in_service
        return peer.hello.in_service if (peer := self.peers.get(node)) else None

    def release_of(self, node: str) -> str | None:
        """None if there is no link to that node."""
        if node == self.node_id:
            return __version__
        return peer.hello.release if (peer := self.peers.get(node)) else None

    def boot_of(self, node: str) -> int:
        """How often that node has entered service, or 0 if there is no link to it."""
        if node == self.node_id:
            return self.admission.introduce().boot
        return self.peers[node].hello.boot if node in self.peers else 0

    def is_gone(self, node: str) -> bool:
        """Whether a peer is known to be gone. Whatever cannot be undone must wait for this."""
        if node == self.node_id:
            return False
        if self._members.was_removed(node):
            return True
        if self._has_stood_still():  # What this node knows is from before its own pause.
            return False
        if peer := self.peers.get(node):
            return not peer.hello.in_service
        return self._absences.is_gone(node, self._members.addresses().get(node, ""))

    def has_restarted(self, node: str, boot: int) -> bool:
        """Whether a node, which may be this one, is known to have started since that boot."""
        if node == self.node_id:
            return self.boot_of(node) > boot
        return self._absences.has_restarted(node, boot)

    def is_awaited(self, node: str) -> bool:
        """Whether this node has only just started, and has yet to hear from that one."""
        return node not in self._lost_at and self._loop.time() - self._in_touch_since <= REDIAL_S

    def may_be_unaware(self, node: str) -> bool:
        """Whether a peer may still act as if it had its link to this node. If the link failed one
        way only, the silence that it counts began when this end closed."""
        return self.has_just_lost(node) and not self.is_gone(node)

    def may_be_stale(self) -> bool:
        """Whether this node stood still for so long that peers may have dropped it unnoticed."""
        return bool(self._doubted or (self.peers and (self._has_stood_still() or self._is_late())))

    def _is_late(self) -> bool:
        """Whether slow ticks have kept a silent link up for longer than its far end allows for."""
        return self._loop.time() - self._all_heard_at > self.notice_s

    def overdue(self) -> list[str]:
        """The peers that may have lost their links to this node, and waited out `notice_s`. What
        still arrives from them shows nothing, since it may have been long on its way."""
        since = self._loop.time() - self.notice_s
        return [node for node, peer in self.peers.items() if peer.answered_at < since]

    def _on_ping(self, node: str, standstill: int, sent_at: float) -> None:
        self._events.on_ping()
        self.send(node, wire.PONG(standstill, sent_at))

    def _on_pong(self, node: str, standstill: int, sent_at: float) -> None:
        if node in self.overdue():
            self._events.on_state_changed()
        self.peers[node].answered_at = sent_at
        if node in self._doubted:
            self._trust_again(node, standstill)

    def pause_check(self) -> Callable[[], None]:
        """A check that raises once this node has stood still. It wakes without links, and must not
        go on with work that would take every peer for lost."""
        standstills = self._standstills

        def check() -> None:
            stood_still = standstills != self._standstills or self._has_stood_still()
            if stood_still and len(self._members.addresses()) > 1:
                raise Unavailable("this node stood still meanwhile, and went no further: try again")

        return check

    def _has_stood_still(self) -> bool:
        return self._loop.time() - self._ticked_at > self._config.peer_silence_s

    def _trust_again(self, node: str, standstill: int) -> None:
        """A turn later, when what came before on that link, or its loss, has been acted on."""

        def trust() -> None:
            if standstill == self._standstills and node in self._doubted:
                self._doubted.remove(node)
                self._events.on_state_changed()

        self._loop.call_soon(trust)

    def has_just_lost(self, node: str) -> bool:
        """As `may_be_unaware`, but also for a peer that looks gone and did not say goodbye. A
        firewall that refuses its port resets only this end of the link."""
        if node == self.node_id or node in self.peers or self._absences.has_departed(node):
            return False
        return self._loop.time() < self._lost_at.get(node, self._in_touch_since) + self.notice_s

    # Sending and receiving.

    def send(self, node: str, message: Sequence[Any]) -> None:
        """Dropped if there is no link. One to this node arrives later, as any other would."""
        if peer := self.peers.get(node):
            peer.send(message)
        elif node == self.node_id:
            if not self._to_self:
                self._turn.step(self._deliver_to_self)
            self._to_self.append(message)

    def broadcast(self, message: Sequence[Any]) -> None:
        for peer in self.peers.values():
            peer.send(message)

    def _deliver_to_self(self) -> None:
        messages = self._to_self
        self._to_self = []
        for message in messages:
            self.handlers[message[0]](self.node_id, *message[1:])

    # Making and losing links.

    def accept(self) -> Peer:
        return Peer(
            self._config.cluster_secrets, self.admission.introduce, self._consider, self._turn
        )

    async def dial(
        self, address: str, introduce: Callable[[], Hello], on_open: Callable[[Peer], None]
    ) -> Peer:
        """Returns once the connection has closed. Raises BrokerError if it never opened."""
        make_peer = partial(
            Peer, introduce=introduce, on_open=on_open, turn=self._turn, dialled=address
        )
        return await self._dialler.dial(address, make_peer)

    def _consider(self, peer: Peer) -> None:
        node = peer.hello.id
        if peer.dialled:
            self._absences.on_dial_answered(peer.dialled, node)
        if node == self.node_id or self._stopped:
            self._own_addresses.add(peer.dialled)
            peer.close(flush=True)
            return
        if peer.own_hello != self.admission.introduce():  # A `reset` came during the handshake.
            peer.close()
            return
        if not self.admission.vet(peer):
            return
        if old := self.peers.get(node):
            # When both dial at once, both keep the connection that the lower id made.
            crossed = bool(old.dialled) != bool(peer.dialled) and old.hello == peer.hello
            if crossed and bool(old.dialled) == (self.node_id < node):
                peer.close(flush=True)
                return
            old.close()
        if not self.peers and not old:
            self._in_touch_since = self._loop.time()
        self.peers[node] = peer
        self.linked_at = self._loop.time()
        self._absences.on_linked(node, peer.hello.address, peer.hello.boot)
        self.dial_errors.pop(peer.dialled, None)
        peer.handlers = self.handlers
        peer.on_close = lambda: self._lose(peer)
        logger.info("linked to node %r", peer.hello.name)
        self._events.on_link(node, True)

    def _lose(self, peer: Peer) -> None:
        # The doubt must last until the loss has been acted on.
        if self._is_late() or peer.hello.id in self.overdue():
            self._doubted.add(peer.hello.id)
        del self.peers[peer.hello.id]
        if peer.hello.in_service:
            self._lost_at[peer.hello.id] = self._loop.time()
            # Only a dial can tell a death from a pause, and the next tick may be far off.
            self._loop.call_later(REDIAL_S / 2, self.dial_missing)
        logger.info("lost the link to node %r", peer.hello.name)
        self._events.on_link(peer.hello.id, False)
        self._trust_again(peer.hello.id, self._standstills)

    async def _watch(self) -> None:
        tick_s = self._config.peer_silence_s / TICKS_OF_SILENCE
        while True:
            if self._has_stood_still():
                self._absences.forget()
                self._standstills += 1
                self._doubted = set(self.peers)
            # What was read since the last tick may have lain unread for all of that time.
            self._tick_times.append(self._ticked_at)
            self._ticked_at = self._loop.time()
            # Silence is counted in ticks, so that this node's own pause is not held against peers.
            for peer in list(self.peers.values()):
                peer.silent_ticks += 1
                if peer.silent_ticks > TICKS_OF_SILENCE:
                    peer.close()
            self._time_silences()
            self._review_absences(tick_s)
            self.broadcast(wire.PING(self._standstills, self._ticked_at))
            self._events.on_heartbeat()
            self.dial_missing()
            await asyncio.sleep(tick_s)

    def _time_silences(self) -> None:
        if self._is_late():
            self._events.on_state_changed()  # For those who wait for it to pass.
        ticks = max((peer.silent_ticks for peer in self.peers.values()), default=1)
        self._all_heard_at = self._tick_times[-ticks]

    def _review_absences(self, tick_s: float) -> None:
        members = self._members.addresses()
        others = {node: address for node, address in members.items() if node != self.node_id}
        self._absences.count_silence(tick_s, others, self.peers)
        if (gone := set(filter(self.is_gone, others))) != self._gone:
            self._gone = gone
            self._events.on_state_changed()

    def dial_missing(self) -> None:
        linked = {peer.hello.address for peer in self.peers.values()} | self._own_addresses
        for address in self.admission.addresses_to_dial():
            if address not in linked and address not in self._dialling and not self._stopped:
                self._dialling.add(address)
                self._tasks.spawn(self._keep(address))

    async def _keep(self, address: str) -> None:
        standstills = self._standstills
        try:
            peer = await self.dial(address, self.admission.introduce, self._consider)
            # A second address of a linked node: leave it alone while that link lasts.
            if other := self.peers.get(peer.hello.id):
                await other.closed.wait()
        except BrokerError as error:
            if isinstance(error, PortRefused) and standstills == self._standstills:
                self._absences.on_dial_answered(address, None)
            else:
                self._absences.on_dial_unanswered(address)
            if self.dial_errors.get(address) != str(error):
                logger.info("cannot reach %s: %s", address, error)
            self.dial_errors[address] = str(error)
        finally:
            self._dialling.discard(address)


def turn_away(peer: Peer, expelled: bool = False) -> None:
    if expelled:
        peer.send(wire.EXPELLED())
    peer.close(flush=True)
