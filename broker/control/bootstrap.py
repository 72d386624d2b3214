"""How an empty node gets a cluster: by founding one, or by joining one."""

import asyncio
import hashlib
import logging
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from broker.catalog import commands
from broker.catalog.definitions import QueueDefinition
from broker.catalog.names import quoted
from broker.config import Config
from broker.control.leader_proof import LeaderProof
from broker.control.reaper import Reaper
from broker.hosting.replicas import Replicas
from broker.metadata.identity import IdentityFile
from broker.metadata.membership import Join, Membership, UpdateNode
from broker.metadata.metadata import Metadata
from broker.metadata.shared_state import Check
from broker.peers import wire
from broker.peers.directory import Directory
from broker.peers.links import Links
from broker.peers.peer import Peer
from broker.peers.wire import Hello
from broker.protocol.errors import (
    BrokerError,
    NotFound,
    PreconditionFailed,
    Unavailable,
    error_from,
)
from broker.replication.roster import FOUNDER, Member, Roster, Rule

logger = logging.getLogger("broker.control")

RETRY_S = 0.1
NAMESAKE_WAIT_S = 1.0  # For the elections that follow the old node's end.
_NAMED_MAX = 5


def listed(queues: Sequence[QueueDefinition]) -> str:
    shown = ", ".join(quoted(queue.name) for queue in queues[:_NAMED_MAX])
    more = f" and {len(queues) - _NAMED_MAX} more" * (len(queues) > _NAMED_MAX)
    return f"queue{'s' * (len(queues) > 1)} {shown}{more}"


class Bootstrap:
    """Founds or joins a cluster for this node, and admits other nodes that ask to join."""

    def __init__(
        self,
        config: Config,
        *,
        links: Links,
        directory: Directory,
        metadata: Metadata,
        identity_file: IdentityFile,
        replicas: Replicas,
        reaper: Reaper,
        leader_proof: LeaderProof,
        is_expelled: Callable[[], bool],
    ) -> None:
        self._config = config
        self._links = links
        self._directory = directory
        self._metadata = metadata
        self._identity_file = identity_file
        self._replicas = replicas
        self._reaper = reaper
        self._leader_proof = leader_proof
        self._is_expelled = is_expelled
        self._membership = metadata.membership
        self._id = links.node_id
        self._newcomers: list[Hello] = []  # Their joins may commit even after a timeout.

    async def run(self) -> None:
        """Returns once the node belongs to a cluster. Raises PreconditionFailed if it cannot."""
        config, identity = self._config, self._metadata.identity
        await self._replicas.scan()
        addresses = [config.join] if config.join else list(config.peers)
        if identity.was_reset or not addresses or not config.cluster_secret:
            await self._found([self._links.admission.introduce()._replace(type="disc")])
        while not identity.cluster_id:
            try:
                await self._try(addresses)
            except PreconditionFailed:
                raise
            except BrokerError as error:
                if self._metadata.lease.starting_reason != str(error):
                    logger.warning("%s", error)
                self._metadata.lease.starting_reason = str(error)
                await asyncio.sleep(RETRY_S)

    async def _try(self, addresses: list[str]) -> None:
        hellos: dict[str, Hello] = {}
        problems: dict[str, str] = {}

        async def ask(address: str) -> None:
            try:
                peer = await self._links.dial(address, self._links.admission.introduce, Peer.close)
                hellos[address] = peer.hello
            except BrokerError as error:
                problems[address] = str(error)

        await asyncio.gather(*map(ask, addresses))
        settled = [it for it in addresses if it in hellos and hellos[it].cluster_id]
        # A reset node has left the cluster that the flags mean, which a silent one may be in.
        meant = [it for it in settled if not hellos[it].was_reset] or ([] if problems else settled)
        if len({hellos[it].cluster_id for it in meant}) > 1:
            raise Unavailable(f"the peers {', '.join(meant)} are not all in one cluster")
        if meant:
            address = max(meant, key=lambda it: hellos[it].in_service)
            if self._id in [founder[0] for founder in hellos[address].founders]:
                return await self._adopt(hellos[address].founders)
            return await self._join(address)
        # Silence is never a reason to found: the silent one may hold the real cluster.
        if problems or self._config.join:
            silent = [
                f"{a} ({problems.get(a, 'in no cluster yet')})" for a in problems or addresses
            ]
            raise Unavailable(f"waiting for {', '.join(sorted(silent))}")
        return await self._found(list(hellos.values()))

    async def _found(self, hellos: list[Hello]) -> None:
        founders = sorted({(it.id, it.name, it.address, it.type, it.zone) for it in hellos})
        if self._id not in [founder[0] for founder in founders]:
            raise PreconditionFailed("peers must list every founding node, this one included")
        if len({founder[1] for founder in founders}) < len(founders):
            raise PreconditionFailed("two of the founding nodes have the same name")
        if all(founder[3] != "disc" for founder in founders):
            raise PreconditionFailed("a cluster needs at least one disc node")
        await self._adopt(founders)

    async def _adopt(self, founders: Sequence[Any]) -> None:
        """The votes start where the zones want them, so a new cluster can lose a zone at once."""
        membership = Membership()
        membership.bootstrap(founders)
        for group, of_type in (wire.CATALOG, "disc"), (wire.MEMBERSHIP, None):
            nodes = membership.staying(of_type)
            if self._id in nodes:
                voters = membership.voters_among(nodes)
                members = {node: Member(FOUNDER, votes=node in voters) for node in nodes}
                await self._replicas.create(group, FOUNDER, Roster(Rule.MAJORITY, members))
        await self._belong(founders, [])

    async def _belong(self, founders: Sequence[Any], addresses: list[str]) -> None:
        identity = self._metadata.identity
        digest = hashlib.sha256(" ".join(founder[0] for founder in founders).encode())
        identity.founders = [list(founder) for founder in founders]
        identity.addresses = addresses + [founder[2] for founder in founders]
        # Peers act on a cluster id, so it takes effect only once it is durable.
        cluster_id = digest.hexdigest()[:16]
        await self._identity_file.save_or_stop(replace(identity, cluster_id=cluster_id))
        identity.cluster_id = cluster_id

    async def _join(self, address: str) -> None:
        answers: list[Any] = []

        def listen(peer: Peer) -> None:
            peer.handlers = wire.ADMISSION.handled_by(lambda _, failure: answers.append(failure))
            deadline_s = 3 * self._config.operation_timeout_s
            asyncio.get_running_loop().call_later(deadline_s, peer.close)

        def introduce() -> Hello:
            return self._links.admission.introduce()._replace(joining=True)

        peer = await self._links.dial(address, introduce, listen)
        if not answers:
            raise Unavailable(f"waiting to join: {address} gave no answer")
        if failure := answers[0]:
            raise error_from(failure[0], f"cannot join through {address}: {failure[1]}")
        await self._belong(peer.hello.founders, [address])

    async def admit(self, peer: Peer) -> None:
        """The other side of a join."""
        hello = peer.hello
        failure = None
        try:
            check = partial(self._check_namesake, hello)
            await self._metadata.changed.until(
                lambda: not self._why_to_wait(hello), NAMESAKE_WAIT_S
            )
            check()
            # Both groups must be able to commit without a namesake. Otherwise the join would wait
            # in the log, and the old node, by returning, would commit its own removal.
            for state in self._metadata.shared.values():
                await state.change(commands.Noop())
            if (old := self._namesake(hello)) and not await self._reaper.is_gone_for_all(old):
                raise Unavailable(f"a running node is named {quoted(hello.name)}")
            if old and not await self._leader_proof.covers_elections():
                raise Unavailable("waiting for the leader of each quorum queue to commit")
            await self._remember_company(hello)
            if old:
                await self._retire(old, check)
            command = Join(hello.id, hello.name, hello.address, hello.type, hello.zone, old or "")
            await self._metadata.membership_state.change(command, check=check)
            if self._is_expelled():  # A reset may have taken this for the only node.
                raise Unavailable("that node is leaving its cluster")
            logger.info("node %r joined", hello.name)
        except BrokerError as error:
            failure = error.code, str(error)
        peer.send(wire.ADMISSION(failure))
        peer.close(flush=True)

    async def _retire(self, namesake: str, check: Check) -> None:
        """The join may be slow to commit. If the old node returns meanwhile, it must be given no
        queue, and it leaves in good order. The last disc node has no other to leave to."""
        with suppress(PreconditionFailed, NotFound):
            leave = UpdateNode(namesake, {"leaving": True})
            await self._metadata.membership_state.change(leave, check=check)
            logger.warning("node %r is being replaced", self._membership.name_of(namesake))

    def addresses_to_store(self) -> list[str]:
        """Those of the members and, if this is the only one, of the nodes that may yet join it."""
        members, removed = self._membership.addresses(), self._membership.removed
        self._newcomers = [
            it for it in self._newcomers if it.id not in members and it.id not in removed
        ]
        newcomers = self._newcomers if len(members) == 1 else []
        return [*members.values(), *(it.address for it in newcomers)]

    async def _remember_company(self, hello: Hello) -> None:
        """A node that remembers being alone holds the lease without a roster. See voters.py."""
        self._newcomers.append(hello)
        if len(self._membership.nodes) > 1:
            return
        identity = self._metadata.identity
        identity.addresses = self.addresses_to_store()
        try:
            async with asyncio.timeout(self._config.operation_timeout_s):
                await self._identity_file.save_or_stop(identity)
        except TimeoutError:
            self._newcomers = [it for it in self._newcomers if it is not hello]
            raise Unavailable("that node cannot write to its data directory") from None

    def _namesake(self, hello: Hello) -> str | None:
        nodes = self._membership.nodes
        return next((n for n in nodes if nodes[n].name == hello.name and n != hello.id), None)

    def _check_namesake(self, hello: Hello) -> None:
        if reason := self._why_to_wait(hello):
            raise Unavailable(reason)

    def _why_to_wait(self, hello: Hello) -> str | None:
        """An empty node takes its namesake's place, which bars the old directory for good. But
        that may only be unmounted, so it must hold nothing that the cluster lacks."""
        name = quoted(hello.name)
        if (old := self._namesake(hello)) is None:
            return None
        if old == self._id or old in self._links.peers:
            return f"a running node is named {name}"
        if not self._links.is_gone(old):
            need = "may only be paused or cut off"
        elif not all(self._directory.lead(group) for group in self._metadata.shared):
            need = "may hold a deciding vote"
        elif unready := self._metadata.lease.unready_reason():
            return unready
        elif queues := self._metadata.queues_that_may_need(old):
            need = f"may hold the last replica, or part of the majority, of {listed(queues)}"
        else:
            return None
        return (
            f"this data directory is empty, and the cluster's node {name} {need}. Start it with "
            "its own --data-dir or, if that is lost for good, run "
            f"`broker node remove {shlex.quote(hello.name)} --force` through another node"
        )
