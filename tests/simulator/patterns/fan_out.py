"""A fanout exchange, whose queues are bound and unbound while messages flow.

The promise: a confirmed message is in each queue that was bound from its publish to its confirm,
and in none that was unbound for all that time, whichever nodes the clients use.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf

from pamqp.commands import Queue

from broker.client import PublishError
from broker.protocol.message import Outcome

EXCHANGE = "news"


@dataclass
class Binding:
    """Made once and removed once, under a key of its own. Between two times it is in doubt."""

    key: str
    asked_at: float
    made_at: float = inf
    removal_asked_at: float = inf
    removed_at: float = inf


class FanOut:
    waits = False

    def __init__(self, cast, loses_disks):
        self._cast, self._cluster, self._random = cast, cast.cluster, cast.random
        self._types = ("quorum", "mirrored") + (() if loses_disks else ("classic",))
        self._bindings = {}  # By queue.
        self._resent = set()  # The bodies that a client may have sent more than once.

    async def start(self):
        cluster, random = self._cluster, self._random
        await cluster.call("exchange.declare", name=EXCHANGE, type="fanout")
        for number in range(random.randint(2, 3)):
            via, kind = random.choice(cluster.names), random.choice(self._types)
            queue = await cluster.declare(f"subscriber{number}", via=via, type=kind)
            self._bindings[queue] = []
            if number == 0:
                await cluster.call("binding.add", source=EXCHANGE, destination=queue.name)
                self._bindings[queue].append(Binding("", 0, made_at=0))
            else:
                self._cast.play(partial(self._change_binding, queue))
            if random.random() < 0.3:
                await self._cast.play_with_client(partial(self._consume, queue))
        self._cast.play(self._publish_amqp)
        await self._cast.play_with_client(self._publish)

    async def _change_binding(self, queue):
        """By AMQP, whose client never repeats a request."""
        bindings, clock = self._bindings[queue], self._cluster.loop.time
        async with self._cast.amqp() as amqp:
            await self._cast.until_stirred(2)
            amqp.raise_if_closed()
            if bindings and bindings[-1].made_at < inf and bindings[-1].removed_at == inf:
                binding = bindings[-1]
                binding.removal_asked_at = min(binding.removal_asked_at, clock())
                await amqp.call(Queue.Unbind(0, queue.name, EXCHANGE, binding.key))
                binding.removed_at = clock()
            else:
                bindings.append(binding := Binding(str(len(bindings)), asked_at=clock()))
                await amqp.call(Queue.Bind(0, queue.name, EXCHANGE, binding.key))
                binding.made_at = clock()

    async def _consume(self, queue, client):
        await queue.consume(client=client, idle=0.05)

    def _new_body(self, publisher):
        """A message with a line in every queue's ledger."""
        first, *others = self._bindings
        body = first.ledger.new_line(publisher, self._random.choice((0, 0, 100, 5000))).body
        for queue in others:
            queue.ledger.enter(publisher, body)
        return body

    def _confirm(self, body):
        """Any other outcome leaves each queue in doubt, since one may keep what another refuses."""
        for queue in self._bindings:
            queue.ledger.resolve(queue.ledger.lines[body], Outcome.CONFIRMED)

    async def _publish_amqp(self):
        async with self._cast.amqp() as amqp:
            for _ in range(5):
                bodies = [self._new_body(amqp.name) for _ in range(self._random.choice((1, 4)))]
                answers = [amqp.publish(it, exchange=EXCHANGE, mandatory=True) for it in bodies]
                for body, answer in zip(bodies, answers, strict=True):
                    assert await answer != "returned", f"{EXCHANGE} has a binding, and had no route"
                    if answer.result() == "ack":
                        self._confirm(body)
                await self._cast.until_stirred(self._random.uniform(0, 1))

    async def _publish(self, client):
        body = self._new_body(self._cluster.clients.index(client))
        self._resent.add(body)
        with suppress(PublishError):
            await client.exchange(EXCHANGE).publish(body)
            self._confirm(body)

    async def reckon(self):
        for queue, bindings in self._bindings.items():
            await self._cluster.until_shown(queue.name, state="running")
            await queue.empty()
            for line in queue.ledger.lines.values():
                if line.confirmed_at is not None:
                    self._judge(queue, line, bindings)
            queue.ledger.check()

    def _judge(self, queue, line, bindings):
        sent_at, confirmed_at = line.sent_at, line.confirmed_at
        line.excused = not any(
            it.made_at < sent_at and confirmed_at < it.removal_asked_at for it in bindings
        )
        # An earlier copy of a message that was resent may be routed after the confirm.
        routed_by = inf if line.body in self._resent else confirmed_at
        may_be_bound = any(it.asked_at < routed_by and sent_at < it.removed_at for it in bindings)
        assert may_be_bound or not line.settled, f"{queue.name} got {line} while it was unbound"
