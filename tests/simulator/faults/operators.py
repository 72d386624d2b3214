"""What an operator might ask for at a bad moment. Any of it may be refused."""

import asyncio

from broker.client import BrokerError, Unavailable
from tests.simulator.plans import mirror_policy


class Operator:
    def __init__(self, cluster, warden, attendance, queues):
        self._warden, self._attendance = warden, attendance
        self._cluster, self._random, self._queues = cluster, cluster.random, queues
        self.in_doubt_until = 0.0  # A removal whose answer was lost may yet take effect.

    async def _ask(self, operation, **arguments):
        self._cluster.note(f"ask for {operation} {arguments}")
        try:
            await self._cluster.call(operation, via=self._warden.victim() or "a", **arguments)
        except BrokerError as error:
            self._cluster.note(f"{operation}: {error}")
            assert error.code != "internal_error", error
            if operation == "node.remove" and isinstance(error, Unavailable):
                self.in_doubt_until = self._cluster.loop.now + 10

    async def rebalance(self):
        await self._ask("queue.rebalance")

    async def suspend_node(self):
        name = self._random.choice(self._cluster.names)
        with self._attendance.sending_away(name):
            await self._ask("node.stop", name=name)
            await self._warden.a_while()
            await self._cluster.until(lambda: self._return_to_service(name), within_s=120)

    async def _return_to_service(self, name):
        await self._cluster.call("node.start", via=name, name=name)
        return True

    async def remove_node(self):
        name = self._random.choice(self._cluster.names)
        with self._attendance.sending_away(name):
            await self._ask("node.remove", name=name)

    async def change_node_type(self):
        name, kind = self._random.choice(self._cluster.names), self._random.choice(("disc", "ram"))
        await self._ask("node.set_type", name=name, type=kind)

    async def change_policy(self):
        random = self._random
        for queue in self._queues:
            if queue.plan.type != "mirrored" and not queue.plan.conversions:
                continue
            if random.random() < 0.2 and not queue.plan.needs_policy:
                await self._ask("policy.delete", name=queue.name)
                continue
            await self._ask("policy.set", **mirror_policy(self._cluster, queue.name, queue.plan))
            await self._warden.a_while()
            await self._ask(random.choice(("queue.sync", "queue.cancel_sync")), name=queue.name)

    async def renew_mirrors(self):
        """Give a queue new mirrors that lack its backlog, and return it."""
        queue = self._random.choice([it for it in self._queues if it.plan.may_lose])
        name = queue.name
        for definition in {"ha-mode": "exactly", "ha-params": 1}, {"ha-mode": "all"}:
            await asyncio.sleep(0.1)
            definition |= {"ha-sync-mode": "manual", "ha-promote-on-failure": "always"}
            await self._ask("policy.set", name=name, pattern=f"^{name}$", definition=definition)
        return queue

    async def convert(self):
        queue = self._random.choice([it for it in self._queues if it.plan.conversions])
        kind = self._random.choice(queue.plan.conversions)
        if kind == "classic":
            await self._ask("policy.delete", name=queue.name)
        await self._ask("queue.convert", name=queue.name, type=kind)

    async def change_member(self):
        for queue in self._queues:
            if queue.plan.type == "quorum" or queue.plan.conversions:
                operation = self._random.choice(("queue.add_member", "queue.remove_member"))
                node = self._random.choice(self._cluster.names)
                await self._ask(operation, name=queue.name, node=node)
