"""The exchange and queue methods, each one an operation of the node.

Each first flushes the channel, so that it counts the channel's earlier publishes and cannot
overtake them.
"""

from typing import TYPE_CHECKING, Any

from broker.admin import exchanges, queues
from broker.listeners.amqp.errors import AmqpError, Reply

if TYPE_CHECKING:
    from broker.listeners.amqp.channel import AmqpChannel


class Topology:
    """A channel's methods that declare, bind and delete."""

    def __init__(self, channel: "AmqpChannel") -> None:
        self._channel = channel
        self._admin = channel.backend.admin
        self._session = channel.session
        self._last_declared = ""

    def queue_name(self, name: str) -> str:
        """An empty name stands for the queue that the channel declared last."""
        if not name and not self._last_declared:
            raise AmqpError(Reply.NOT_FOUND, "no previously declared queue")
        return name or self._last_declared

    async def declare_exchange(self, **fields: Any) -> None:
        await self._channel.flush()
        await exchanges.declare_exchange(self._admin, self._session, **fields)
        self._channel.reply("exchange.declare-ok")

    async def delete_exchange(self, **fields: Any) -> None:
        await self._channel.flush()
        await exchanges.delete_exchange(self._admin, self._session, **fields)
        self._channel.reply("exchange.delete-ok")

    async def bind_exchange(self, **fields: Any) -> None:
        await self._channel.flush()
        await exchanges.bind(self._admin, self._session, destination_type="exchange", **fields)
        self._channel.reply("exchange.bind-ok")

    async def unbind_exchange(self, **fields: Any) -> None:
        await self._channel.flush()
        await exchanges.unbind(self._admin, self._session, destination_type="exchange", **fields)
        self._channel.reply("exchange.unbind-ok")

    async def declare_queue(self, queue: str, passive: bool, **fields: Any) -> None:
        await self._channel.flush()
        name = self.queue_name(queue) if passive else queue
        declared = await queues.declare_queue(
            self._admin, self._session, name=name, passive=passive, **fields
        )
        self._last_declared = declared["name"]
        self._channel.reply(
            "queue.declare-ok",
            queue=declared["name"],
            messages=declared["messages"],
            consumers=declared["consumers"],
        )

    async def purge_queue(self, queue: str) -> None:
        await self._channel.flush()
        count = await queues.purge_queue(self._admin, self._session, name=self.queue_name(queue))
        self._channel.reply("queue.purge-ok", messages=count)

    async def delete_queue(self, queue: str, **fields: Any) -> None:
        await self._channel.flush()
        count = await queues.delete_queue(
            self._admin, self._session, name=self.queue_name(queue), **fields
        )
        self._channel.reply("queue.delete-ok", messages=count)

    async def bind_queue(self, **fields: Any) -> None:
        await self._channel.flush()
        await exchanges.bind(self._admin, self._session, **self._binding(**fields))
        self._channel.reply("queue.bind-ok")

    async def unbind_queue(self, **fields: Any) -> None:
        await self._channel.flush()
        await exchanges.unbind(self._admin, self._session, **self._binding(**fields))
        self._channel.reply("queue.unbind-ok")

    def _binding(self, queue: str, routing_key: str, **fields: Any) -> dict[str, Any]:
        """With neither a queue nor a key, the last declared queue is both."""
        name = self.queue_name(queue)
        key = routing_key if queue or routing_key else name
        return {"destination": name, "routing_key": key, **fields}
