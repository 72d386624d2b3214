"""Moves a queue's messages to another broker. Each is removed here only after its confirm there."""

import asyncio
import secrets
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any

from broker.catalog.patterns import matches
from broker.client import Client, PreconditionFailed, QueueDown
from broker.protocol.message import Message, decode_route, encode_route
from broker.protocol.properties import join_properties, split_properties, with_headers
from broker.protocol.tables import join_table, split_table
from broker.queues.jobs.handover import NUMBERS_MAX
from broker.queues.marks import DELAY, signed_delay_ms

from .amqp import Amqp, RemoteError, RemoteRefusal
from .moving import MOVED_PREFIX, ORIGINAL_EXCHANGE, Holding, Move

_HOLDING_MARGIN_MS = 7 * 24 * 3600 * 1000  # A holding queue outlasts its last message by this.
_LATE_S_MAX = 1.0  # How long a delayed message may have to wait for one that is ahead of it.
_CUT_A_DELAY_SHORT = {"message-ttl", "expires", "max-length", "max-length-bytes"}
_RABBITMQ_TTL_MS_MAX = 315_360_000_000


async def move_out(amqp: Amqp, client: Client, move: Move, stop: asyncio.Event) -> None:
    """One pass, over as many messages as wait when it begins."""
    await _count(client, move)
    if move.consumers:
        raise PreconditionFailed("it has consumers here, which would get the same messages")
    if move.left:
        await _check_is_elsewhere(amqp, client, move)
        await _check_room(amqp, client, move)
        await _Sender(amqp, client, move, stop).run()
        await _count(client, move)


async def _count(client: Client, move: Move) -> None:
    shown = await client.queue(move.name).show()
    if shown["messages"] is None:
        raise QueueDown(shown["reason"] or "its leader is starting")
    move.left, move.consumers = shown["messages"], shown["consumers"]


async def _check_is_elsewhere(amqp: Amqp, client: Client, move: Move) -> None:
    """A queue that deduplicates would confirm its own messages as repeats, and keep no copy."""
    cluster_id = (await client.call("status"))["cluster_id"]
    if amqp.place == (f"broker-{cluster_id}", (await client.queue(move.name).show())["vhost"]):
        raise ValueError("--to leads to this very queue: give the other broker's address")


async def _check_room(amqp: Amqp, client: Client, move: Move) -> None:
    """A queue that drops its head confirms a message that pushes another out. AMQP shows neither
    its limits nor its bytes, but an export has given it ours, so an empty one can take them all."""
    there = (await amqp.call("queue.declare", queue=move.name, passive=True))["messages"]
    limits = await client.call("queue.drop_rules", name=move.name)
    if limits["window_ms"] and amqp.product == "mini-broker":
        raise ValueError(
            "the queue there could take these for duplicates: use --from on that cluster"
        )
    is_too_long = limits["messages"] is not None and there + move.left > limits["messages"]
    if there and (is_too_long or limits["bytes"] is not None):
        raise RemoteError(
            "with the length limit that it has here, the queue there would drop messages "
            "if these did not fit: consume those that wait there first"
        )


class _Sender:
    """AMQP can address one queue only through the default exchange, which costs a message its
    routing key. So most go through a fanout exchange that is bound to that queue alone."""

    def __init__(self, amqp: Amqp, client: Client, move: Move, stop: asyncio.Event) -> None:
        self._amqp = amqp
        self._client = client
        self._move = move
        self._stop = stop
        self._users: set[object] = {None}  # Each `user_id` that the other broker has been sent.
        self._own_route = encode_route("", move.name)
        self._exchange = f"{MOVED_PREFIX}{sha256(move.name.encode()).hexdigest()[:16]}"

    async def run(self) -> None:
        move, wanted = self._move, self._move.moved + self._move.left
        await self._declare_way(self._exchange, move.name)
        await self._send_waiting(wanted)
        await self._send_delayed()
        await self._send_waiting(wanted)  # Those that have fallen due meanwhile.
        await self._amqp.call("exchange.delete", name=self._exchange)

    async def _declare_way(self, exchange: str, queue: str) -> None:
        await self._amqp.call("exchange.declare", name=exchange, type="fanout", durable=True)
        await self._amqp.call("queue.bind", queue=queue, source=exchange)

    async def _send_waiting(self, wanted: int) -> None:
        while self._move.moved < wanted and not self._stop.is_set():
            step = await self._client.call("queue.next_waiting", name=self._move.name)
            if not step["numbers"]:
                return
            numbers = step["numbers"][: wanted - self._move.moved]  # Room was found for no more.
            await self._send(step, numbers, lambda _, it: self._addressed(it))

    def _addressed(self, message: Message, exchange: str | None = None) -> Message:
        route, properties, body = message
        if DELAY in properties:
            properties = _as_delayed_already(properties)
        # The default exchange would also route it by its CC header.
        if exchange is None and route == self._own_route and b"CC" not in properties:
            return route, properties, body
        original, key = decode_route(route)
        properties = with_headers(properties, {ORIGINAL_EXCHANGE: original})
        return encode_route(exchange or self._exchange, key), properties, body

    async def _send_delayed(self) -> None:
        """They wait out their time as a TTL, in a queue that dead-letters to their own. RabbitMQ
        expires only the first message of a queue, so they go in the order of their times."""
        clock, name = asyncio.get_running_loop().time, self._move.name
        numbers, dues = array("q"), array("d")
        listing = dict[str, Any]()  # The first, so that a repair after it stops the pass.
        while (
            step := await self._client.call(
                "queue.list_delayed", name=name, after=numbers[-1] if numbers else 0
            )
        )["rows"]:
            listing = listing or step
            numbers.extend(number for number, _ in step["rows"])
            dues.extend(clock() + wait_ms / 1000 for _, wait_ms in step["rows"])
        if not numbers or self._stop.is_set():
            return
        order, start = sorted(range(len(dues)), key=dues.__getitem__), 0
        while start < len(order) and not self._stop.is_set():
            holding = await self._holding_for(dues[order[start]], dues[order[-1]])
            # Later ones go behind their like, which keeps this queue open to short delays.
            ends = [it.last_due for it in self._move.holdings if it.last_due > dues[order[start]]]
            end = min([holding.usable_until, *ends])
            stop = bisect_right(order, end, start + 1, key=dues.__getitem__)
            due_at = {numbers[at]: dues[at] for at in order[start : min(stop, start + NUMBERS_MAX)]}
            holding.last_due = max(holding.last_due, *due_at.values())
            held = partial(self._held, holding.name, due_at)
            self._move.delayed += await self._send(listing, list(due_at), held)
            start += len(due_at)

    def _held(
        self, holding: str, due_at: dict[int, float], number: int, message: Message
    ) -> Message:
        route, properties, body = self._addressed(message, holding)
        ttl_ms = max(0, int((due_at[number] - asyncio.get_running_loop().time()) * 1000) + 1)
        fields = split_properties(properties) | {"expiration": b"%d" % ttl_ms}
        fields["headers"] = _without_cycle(fields["headers"], self._move.name)
        return route, join_properties(fields), body

    async def _holding_for(self, due: float, last_due: float) -> Holding:
        """An earlier one if that holds nothing later, or `--follow` would make one in each pass."""
        now, holdings = asyncio.get_running_loop().time(), self._move.holdings
        fitting = [
            it
            for it in holdings
            if it.last_due <= max(now, due) + _LATE_S_MAX and due <= it.usable_until
        ]
        if holding := max(fitting, key=lambda it: it.last_due, default=None):
            await self._check_policies(holding.name)
            holdings.remove(holding)  # For good, if it turns out to have been deleted.
            await self._amqp.call("queue.declare", queue=holding.name, passive=True)
            await self._declare_way(f"{holding.name}.due", self._move.name)
        else:
            name = f"{self._exchange}.{secrets.token_hex(4)}"
            holding = Holding(name, max(now, last_due) + _HOLDING_MARGIN_MS / 2 / 1000)
            await self._check_policies(name)
            await self._declare_holding(name, int((last_due - now) * 1000))
        holdings.append(holding)
        return holding

    async def _check_policies(self, holding: str) -> None:
        """AMQP does not show the other broker's policies, but an export has given it ours."""
        for operator in False, True:
            policies = [
                policy
                for policy in await self._client.call("policy.list", operator=operator)
                if policy["apply-to"] in ("all", "queues", "quorum_queues")
                and matches(policy["pattern"], holding)
            ]
            first = max(policies, key=lambda policy: policy["priority"], default=None)
            if first and not _CUT_A_DELAY_SHORT.isdisjoint(first["definition"]):
                raise PreconditionFailed(
                    f"its delayed messages stay, since policy {first['name']!r} would "
                    "limit the queue that they wait in: on both brokers, "
                    "outrank it with a policy for ^moved\\."
                )

    async def _declare_holding(self, name: str, longest_ms: int) -> None:
        arguments = {
            "x-queue-type": "quorum",
            "x-dead-letter-exchange": f"{name}.due",
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
            "x-expires": min(max(0, longest_ms) + _HOLDING_MARGIN_MS, _RABBITMQ_TTL_MS_MAX),
        }
        await self._declare_way(f"{name}.due", self._move.name)
        await self._amqp.call("queue.declare", queue=name, durable=True, arguments=arguments)
        await self._declare_way(name, name)

    async def _send(
        self,
        listing: dict[str, Any],
        numbers: Sequence[int],
        address: Callable[[int, Message], Message],
    ) -> int:
        """Returns how many it moved."""
        call, move, before = self._client.call, self._move, self._move.moved
        queue = {"name": move.name, "id": listing["id"], "incarnation": listing["incarnation"]}
        while numbers and not self._stop.is_set():
            read = await call("queue.read_waiting", **queue, numbers=numbers)
            batch = {n: tuple(it) for n, it in zip(numbers, read, strict=False) if it}
            numbers = numbers[len(read) :]
            move.with_own_ttl += sum(
                "expiration" in split_properties(it[1]) for it in batch.values()
            )
            confirmed = list[int]()
            try:
                for run in self._runs({n: address(n, it) for n, it in batch.items()}):
                    await self._publish(run, confirmed)
            except RemoteRefusal as error:
                raise ValueError(str(error)) from None  # So that it is not tried again.
            finally:
                await call("queue.remove_waiting", **queue, numbers=confirmed)
                move.advance(len(confirmed))
        return move.moved - before

    def _runs(self, batch: dict[int, Message]) -> Iterator[dict[int, Message]]:
        """A refused `user_id` closes the channel, and the confirms of earlier messages are lost
        with it. So the first message with each one waits for those."""
        run = dict[int, Message]()
        for number, message in batch.items():
            if (user := split_properties(message[1]).get("user_id")) not in self._users:
                self._users.add(user)
                yield run
                run = {}
            run[number] = message
        yield run

    async def _publish(self, batch: dict[int, Message], confirmed: list[int]) -> None:
        """Adds the number of each message that is confirmed, and raises unless that is all."""
        waiting = dict(enumerate(batch, self._amqp.published + 1))
        self._amqp.publish(batch.values())
        refused = 0
        while waiting:
            name, fields = (await self._amqp.receive()).method
            if name == "basic.return":  # Its confirm follows, and would mean nothing.
                raise RemoteError("the queue has been deleted there")
            last = fields["tag"]
            for tag in range(next(iter(waiting)), last + 1) if fields["multiple"] else [last]:
                if (number := waiting.pop(tag, None)) is not None and name == "basic.ack":
                    confirmed.append(number)
                else:
                    refused += number is not None
        if refused:
            raise RemoteError(f"it refused {refused:,} messages, as a full queue does")


def _as_delayed_already(properties: bytes) -> bytes:
    """A negative `x-delay` says so, to this broker and to RabbitMQ's plugin."""
    headers = split_table(split_properties(properties).get("headers", b""))
    with suppress(KeyError, ValueError):
        if (delay_ms := signed_delay_ms(headers)) > 0:
            return with_headers(properties, {"x-delay": -delay_ms})
    return properties


def _without_cycle(table: bytes, queue: str) -> bytes:
    """RabbitMQ may drop a dead letter that is bound for a queue which its history names."""
    headers = split_table(table)
    if queue.encode() in headers.get(b"x-death", b""):
        headers[b"x-earlier-death"] = headers.pop(b"x-death")
    return join_table(headers)
