"""Keeps a copy of a data directory from passing for the node that it was copied from.

A node's id is in its directory, so a copy has it too. Two kinds must never take part:

- an older copy, which has forgotten votes and messages that others count on (see stamps.py);
- a second copy, while the process that uses the first may be alive.

Every hello is vetted for both. A starting node also asks each peer in reach before it opens or
writes anything, since one peer may know what another does not, and some queues need no peer.
"""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from broker.catalog.names import quoted
from broker.metadata.lease import CatalogLease
from broker.metadata.stamps import Stamps
from broker.peers import wire
from broker.peers.absences import GONE_AFTER_S
from broker.peers.dialler import PortRefused
from broker.peers.links import Links
from broker.peers.peer import Peer
from broker.peers.wire import Hello
from broker.protocol.errors import BrokerError, PreconditionFailed
from broker.tasks import Tasks

logger = logging.getLogger("broker.metadata")

RETRY_S = 0.05
RETRY_S_MAX = 0.5
_INQUIRIES_MAX = 100
REMOVED = "this node was removed from its cluster: erase its data directory to use it again"


class Objection(NamedTuple):
    reason: str
    is_final: bool  # Otherwise it may pass, and the node asks again.


class _Holder(NamedTuple):
    """The process that last had a node's id."""

    run: str
    address: str


class _Inquiry:
    """What is known of whether one run may follow a node's holder."""

    def __init__(self, started_at: float) -> None:
        self.started_at = started_at
        self.is_dialling = self.found_twin = self.found_vacant = False


class Copies:
    """Asks the peers whether this directory may serve, and answers the same question for theirs."""

    def __init__(self, links: Links, stamps: Stamps, lease: CatalogLease, tasks: Tasks) -> None:
        self._links = links
        self._stamps = stamps
        self._lease = lease
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._holders: dict[str, _Holder] = {}  # Those that this process has met.
        self._inquiries: dict[tuple[str, _Holder], _Inquiry] = {}  # By the run that asks.

    # As the node that starts.

    async def ask_peers(self, addresses: Iterable[str], patience_s: float) -> None:
        """Returns once no peer in reach objects. Raises PreconditionFailed if one always will."""
        addresses = list(dict.fromkeys(addresses))
        pause_s = RETRY_S
        self._lease.starting_reason = "starting"
        logged = ""
        while True:
            answers = await asyncio.gather(*(self._ask(each, patience_s) for each in addresses))
            if not (objections := [answer for answer in answers if answer]):
                self._lease.starting_reason = None
                return
            reason, is_final = max(objections, key=lambda objection: objection.is_final)
            if is_final:
                raise PreconditionFailed(reason)
            self._lease.starting_reason = reason
            if pause_s == RETRY_S_MAX and reason != logged:  # Most restarts wait for a moment.
                logger.warning("%s", logged := reason)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, RETRY_S_MAX)

    async def _ask(self, address: str, patience_s: float) -> Objection | None:
        own = self._links.admission.introduce()
        objections: list[Objection] = []

        def listen(peer: Peer) -> None:
            peer.handlers = wire.OBJECTION.handled_by(
                lambda _, why: objections.append(Objection(*why))
            ) | wire.EXPELLED.handled_by(lambda _: objections.append(Objection(REMOVED, True)))
            if peer.hello.id == own.id and peer.hello.run != own.run:
                objections.append(_is_a_copy(own.name, address))

        with suppress(BrokerError, TimeoutError):
            async with asyncio.timeout(patience_s):
                await self._links.dial(address, self._links.admission.introduce, listen)
        return objections[0] if objections else None

    # As its peer.

    def objection_to(self, hello: Hello, dialled: str) -> Objection | None:
        """If there is none, that process holds the node's id from here on."""
        seen = self._stamps.sighting_of(hello.id)
        linked = self._links.peers.get(hello.id)
        if linked and linked.hello.run != hello.run:
            objection = self._inquire(hello, _Holder(linked.hello.run, linked.hello.address))
        elif linked or seen is None or seen.run == hello.run:
            objection = None
        elif not seen.is_within(hello.earlier_runs):
            objection = _is_out_of_date(hello.name, self._links.admission.introduce().name)
        else:
            holder = self._holders.get(hello.id)
            # Two processes cannot listen at one address, though both can claim it.
            has_its_place = dialled == holder.address if holder else hello.address == seen.address
            holder = holder or _Holder(seen.run, seen.address)
            # Links know nothing of a holder that is still starting.
            has_gone = holder.run == seen.run and self._links.is_gone(hello.id)
            is_vacant = holder.run == hello.run or has_its_place or has_gone
            objection = None if is_vacant else self._inquire(hello, holder)
        if objection is None:
            self._holders[hello.id] = _Holder(hello.run, hello.address)
        return objection

    def _inquire(self, hello: Hello, holder: _Holder) -> Objection | None:
        inquiry = self._inquiries.setdefault((hello.run, holder), _Inquiry(self._loop.time()))
        if len(self._inquiries) > _INQUIRIES_MAX:
            del self._inquiries[next(iter(self._inquiries))]
        if inquiry.found_twin:
            return _is_a_copy(hello.name, holder.address)
        has_waited = self._loop.time() - inquiry.started_at > GONE_AFTER_S
        if (inquiry.found_vacant or has_waited) and hello.id not in self._links.peers:
            return None
        if not inquiry.is_dialling:
            inquiry.is_dialling = True
            self._tasks.spawn(self._look_for(hello, holder.address, inquiry))
        return Objection(
            f"waiting to be sure that node {quoted(hello.name)} has stopped at {holder.address}, "
            "since this data directory may be a copy of one that is in use there",
            is_final=False,
        )

    async def _look_for(self, hello: Hello, address: str, inquiry: _Inquiry) -> None:
        def introduce() -> Hello:
            # It says that it is starting, so that no link comes of it.
            return self._links.admission.introduce()._replace(starting=True)

        try:
            found = (await self._links.dial(address, introduce, Peer.close)).hello
            inquiry.found_vacant = found.id != hello.id or found.run == hello.run
            # One that is still starting may itself be the copy, and about to give up.
            inquiry.found_twin = not inquiry.found_vacant and not found.starting
        except BrokerError as error:
            # Silence at an address where this process never met it is no sign of a pause.
            inquiry.found_vacant = isinstance(error, PortRefused) or hello.id not in self._holders
        finally:
            inquiry.is_dialling = False


def _is_a_copy(name: str, address: str) -> Objection:
    return Objection(
        f"this data directory is a copy: node {quoted(name)} is running at {address}. "
        "To add a node, start it with an empty directory and a name of its own",
        is_final=True,
    )


def _is_out_of_date(name: str, witness: str) -> Objection:
    return Objection(
        f"this data directory is out of date: node {quoted(witness)} has seen node {quoted(name)} "
        "write more than it holds. Start the node with its latest directory, or if that is lost, "
        "with an empty one",
        is_final=True,
    )
