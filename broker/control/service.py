"""Takes the node into and out of service while its process stays up."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from broker.control.admission import Admission
from broker.control.reconcilers import Reconcilers
from broker.hosting.queue_replicas import QueueReplicas
from broker.hosting.replicas import Replicas
from broker.metadata.copies import REMOVED
from broker.metadata.identity import IdentityFile
from broker.metadata.metadata import Metadata
from broker.metadata.stamps import Stamps
from broker.peers import wire
from broker.peers.calls import Call, Calls
from broker.peers.links import Links
from broker.protocol.errors import PreconditionFailed, Unavailable
from broker.replication.reign import reign_of
from broker.replication.replica import Replica
from broker.storage.entry import Entry
from broker.tasks import Tasks, stop_if_it_fails

logger = logging.getLogger("broker.node")

# Time for the answer to an order to get out, before obeying it closes the link.
REPLY_S = 0.05
STOP_WAIT_S = 10.0
LAST_STAMP_S = 1.0

SERVE = Call[[bool], None]("serve")
EXPECT_RESET = Call[[bool], None]("expect_reset")


class ServiceEvents(Protocol):
    """What a change of service asks of the rest of the node."""

    def on_started(self) -> None: ...

    def on_leaving(self, reason: str) -> None:
        """Clients that use queues must be disconnected now."""

    def on_state_changed(self) -> None: ...

    def on_reset(self) -> None:
        """The node is to erase its data, and come back as a cluster of one."""

    def on_fatal(self, cause: str) -> None: ...


class Service:
    """A node in service runs its replicas. One out of service only answers its operator."""

    def __init__(
        self,
        *,
        links: Links,
        calls: Calls,
        metadata: Metadata,
        identity_file: IdentityFile,
        stamps: Stamps,
        admission: Admission,
        replicas: Replicas,
        queue_replicas: QueueReplicas,
        reconcilers: Reconcilers,
        tasks: Tasks,
        events: ServiceEvents,
    ) -> None:
        self._links = links
        self._metadata = metadata
        self._identity_file = identity_file
        self._stamps = stamps
        self._admission = admission
        self._replicas = replicas
        self._queue_replicas = queue_replicas
        self._reconcilers = reconcilers
        self._tasks = tasks
        self._events = events
        self.wanted = True  # It turns false first, so that no client comes while the node leaves.
        self._resets_when_removed = self.is_expelled = False
        self._starting: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()
        calls.serve(SERVE, self._serve)
        calls.serve(EXPECT_RESET, self._expect_reset)

    def start(self) -> None:
        self._starting = self._spawn_vital(self._start(), "start")

    def _spawn_vital(self, work: Coroutine[Any, Any, None], aim: str) -> "asyncio.Task[None]":
        task = self._tasks.spawn(work)
        stop_if_it_fails(task, aim, self._events.on_fatal)
        return task

    async def _start(self) -> None:
        try:
            await self._admission.get_admitted()
        except PreconditionFailed as error:
            self._events.on_fatal(str(error))
            return
        await self._enter()
        self._admission.start_linking()
        self._events.on_started()

    async def _enter(self) -> None:
        self._metadata.identity.boot += 1
        await self._identity_file.save_or_stop(self._metadata.identity)
        await self._replicas.scan()
        for group, shared in self._metadata.shared.items():
            if group in self._replicas.paths:
                async with self._replicas.lock(group):
                    await self._replicas.open(group)
            if hosted := self._replicas.hosted.get(group):
                replica = hosted.replica
                shared.logged_reign = reign_of(replica.incarnation, replica.log.last_term)
                with suppress(Unavailable):  # It has been fenced, or it leads alone.
                    commands = await hosted.unapplied_commands()
                    shared.logged_index = commands[-1].index if commands else 0
                    if group == wire.MEMBERSHIP:
                        self._recall_joins(replica, commands)
        self._links.reset()
        self._links.in_service = not self.is_expelled
        self._events.on_state_changed()

    def _recall_joins(self, replica: Replica, commands: list[Entry]) -> None:
        """A leader changes only a committed roster, so all up to the last but one is committed.
        That covers the join of every voter, which an operator may have to remove by its name."""
        committed_index = replica.rosters[-2][0] if len(replica.rosters) > 1 else 0
        for entry in commands:
            if entry.index < committed_index:
                self._metadata.membership_state.apply(entry)

    async def stop(self) -> None:
        """For good. A stalled disk delays it only so long, since what was promised is written."""
        if self._starting:
            self._starting.cancel()
        self.wanted = False
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_WAIT_S), self._lock:
                await self._leave("the node is shutting down")
        self._links.stop()

    async def _leave(self, reason: str) -> None:
        # Clients go first, so that their deliveries are handed back while the links are up.
        self._events.on_leaving(reason)
        await asyncio.sleep(REPLY_S)
        await self._reconcilers.hand_over_all()
        if self._links.peers:
            with suppress(TimeoutError):
                async with asyncio.timeout(LAST_STAMP_S):
                    await self._stamps.save()
        self._links.in_service = False
        self._links.reset()
        self._events.on_state_changed()
        await self._queue_replicas.stop()
        await self._replicas.close_all()

    async def _serve(self, wanted: bool) -> None:
        if self._starting is None or not self._starting.done():
            raise Unavailable("that node is still starting")
        self._spawn_vital(self._switch(wanted), "enter service" if wanted else "leave service")

    async def _switch(self, wanted: bool) -> None:
        async with self._lock:
            if wanted == self.wanted:
                return
            logger.warning("entering service" if wanted else "leaving service")
            self.wanted = wanted
            if wanted:
                await asyncio.sleep(REPLY_S)
                await self._enter()
            else:
                await self._leave("the node was taken out of service")

    async def _expect_reset(self, wanted: bool) -> None:
        self._resets_when_removed = wanted

    def reset_alone(self) -> None:
        """For the only node. It confirms nothing more, since all is about to be erased."""
        self._resets_when_removed = True
        self._links.in_service = False
        self._events.on_state_changed()
        self.on_expelled()

    def on_expelled(self) -> None:
        """The node has been removed. It waits a moment, so that the operator gets an answer."""
        if self.is_expelled:
            return
        self.is_expelled = True
        self._metadata.changed.notify()
        end = partial(self._events.on_fatal, REMOVED)
        asyncio.get_running_loop().call_later(
            4 * REPLY_S, self._events.on_reset if self._resets_when_removed else end
        )
