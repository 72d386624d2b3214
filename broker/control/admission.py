"""Which processes this node links to, and how it introduces itself to them."""

from collections.abc import Callable, Iterable

from broker.config import Config
from broker.control.bootstrap import Bootstrap
from broker.metadata.copies import Copies, Objection
from broker.metadata.identity import IdentityFile
from broker.metadata.metadata import Metadata
from broker.metadata.stamps import Stamps
from broker.peers import wire
from broker.peers.links import Links, turn_away
from broker.peers.peer import Peer
from broker.peers.wire import Hello
from broker.tasks import Tasks


class Admission:
    """Vets each hello. A member gets a link, a newcomer may join, and others are turned away."""

    def __init__(
        self,
        config: Config,
        *,
        links: Links,
        metadata: Metadata,
        identity_file: IdentityFile,
        stamps: Stamps,
        copies: Copies,
        bootstrap: Bootstrap,
        tasks: Tasks,
        on_fatal: Callable[[str], None],
        on_expelled: Callable[[], None],
    ) -> None:
        self._config = config
        self._links = links
        self._metadata = metadata
        self._identity_file = identity_file
        self._stamps = stamps
        self._copies = copies
        self._bootstrap = bootstrap
        self._tasks = tasks
        self._on_fatal = on_fatal
        self._on_expelled = on_expelled
        self._membership = metadata.membership
        self._id = links.node_id
        self._identity = metadata.identity
        self._started = self._has_linked = False
        links.handlers |= wire.EXPELLED.handled_by(lambda _: on_expelled())
        links.handlers |= wire.OBJECTION.handled_by(self._on_objection)

    async def get_admitted(self) -> None:
        """At a start, before anything is opened. Raises PreconditionFailed if that cannot be."""
        if not self._identity.cluster_id:
            await self._bootstrap.run()
        self._membership.bootstrap(self._identity.founders)
        await self._copies.ask_peers(self.addresses_to_dial(), self._config.peer_silence_s)
        self._stamps.begin()

    def start_linking(self) -> None:
        self._started = True
        self._links.start()

    def introduce(self) -> Hello:
        own, config = self._identity, self._config
        cluster = own.cluster_id, own.founders
        return Hello(
            *(own.id, own.name, config.address, config.node_type, own.boot, *cluster),
            in_service=self._links.in_service,
            starting=not self._started,
            zone=self._config.zone,
            run=self._stamps.run,
            earlier_runs=self._stamps.earlier_runs,
            was_reset=own.was_reset,
        )

    def addresses_to_dial(self) -> Iterable[str]:
        if not self._config.cluster_secret:
            return ()
        known = [record.address for record in self._membership.nodes.values()]
        if self._metadata.membership_state.trusted and self._has_linked:
            return [
                *known,
                *(self._config.peers if len(self._links.peers) < len(known) - 1 else ()),
            ]
        flags = () if self._identity.was_reset else (*self._config.peers, self._config.join)
        return filter(None, [*known, *self._identity.addresses, *flags])

    def vet(self, peer: Peer) -> bool:
        hello, own = peer.hello, self._identity.cluster_id
        if self._started and hello.joining:
            self._tasks.spawn(self._bootstrap.admit(peer))
        elif own and hello.cluster_id == own and hello.id not in self._membership.removed:
            if objection := self._copies.objection_to(hello, peer.dialled):
                peer.send(wire.OBJECTION(objection))
            elif self._started and not hello.starting:
                self._has_linked = True
                return True
            turn_away(peer)
        else:
            foreign = bool(own and hello.cluster_id and hello.cluster_id != own)
            named = peer.dialled and peer.dialled in (*self._config.peers, self._config.join)
            if foreign and named and not (self._has_linked or hello.was_reset):
                self._on_fatal(
                    f"the data directory belongs to cluster {own}, "
                    f"but {peer.dialled} is in a different cluster, {hello.cluster_id}"
                )
            turn_away(
                peer, expelled=hello.cluster_id == own and hello.id in self._membership.removed
            )
        return False

    def _on_objection(self, _: str, fields: wire.Array) -> None:
        """From a peer that was out of reach at the start, and that this node has accepted."""
        objection = Objection(*fields)
        if objection.is_final:
            self._on_fatal(objection.reason)

    def on_members_changed(self) -> None:
        if self._started:
            self._links.dial_missing()
        if self._id in self._membership.removed:
            self._on_expelled()
        for node, peer in list(self._links.peers.items()):
            if node in self._membership.removed:
                turn_away(peer, expelled=True)
        addresses = self._bootstrap.addresses_to_store()
        if self._metadata.membership_state.trusted and addresses != self._identity.addresses:
            self._identity.addresses = addresses
            self._tasks.spawn(self._identity_file.save_or_stop(self._identity))
