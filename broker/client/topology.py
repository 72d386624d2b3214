"""What belongs to a connection and must be declared again on the next: its exclusive queues."""

from typing import Any

from broker.client.connection import Connection
from broker.client.link import Party, logger
from broker.protocol.errors import BrokerError, NotFound, Unavailable

Arguments = dict[str, Any]

# The old connection's end can delete an auto-delete queue just after the new one has declared it.
_REPAIRS_MAX = 4


class Topology(Party):
    """Remembers the declares and bindings of exclusive queues, and repeats them."""

    def __init__(self) -> None:
        self._queues: dict[str, Arguments] = {}
        self._bindings: dict[str, list[Arguments]] = {}  # By exclusive queue.
        # An auto-delete exchange may vanish along with the queue that was bound to it.
        self._exchanges: dict[str, Arguments] = {}
        self._errors: dict[str, BrokerError] = {}
        self._repairs: dict[str, int] = {}  # Declares left for each queue on this connection.

    def record(self, operation: str, arguments: Arguments, result: Any) -> None:
        """Take note of an operation that succeeded."""
        if arguments.get("passive"):
            return
        if operation == "queue.declare":
            self._errors.pop(result["name"], None)
            if arguments.get("exclusive"):
                self._queues[result["name"]] = arguments | {"name": result["name"]}
                self._bindings.setdefault(result["name"], [])
        elif operation == "queue.delete":
            self._forget(arguments["name"])
        elif operation == "exchange.declare" and arguments.get("auto_delete"):
            self._exchanges[arguments["name"]] = arguments
        elif operation == "exchange.delete":
            self._exchanges.pop(arguments["name"], None)
            for bindings in self._bindings.values():
                bindings[:] = [b for b in bindings if b["source"] != arguments["name"]]
        elif operation in ("binding.add", "binding.remove"):
            self._record_binding(arguments, added=operation == "binding.add")

    def on_consumer_gone(self, queue: str) -> None:
        if self._queues.get(queue, {}).get("auto_delete"):
            self._forget(queue)

    def on_deleting(self, queue: str) -> None:
        self._repairs.pop(queue, None)

    def check(self, queue: str) -> None:
        """Raises if the queue could not be restored whole, so its consumer would wait in vain."""
        if queue in self._errors:
            raise self._errors[queue]

    def may_repair(self, queue: str) -> bool:
        """Whether a missing queue may be the work of the old connection's clean-up."""
        return self._repairs.get(queue, 0) > 0

    async def restore(self, connection: Connection) -> None:
        self._repairs = dict.fromkeys(self._queues, _REPAIRS_MAX)
        for name in list(self._queues):
            await self.repair(connection, name)

    async def repair(self, connection: Connection, queue: str) -> None:
        while self.may_repair(queue):
            self._repairs[queue] -= 1
            self._errors.pop(queue, None)
            try:
                await connection.request("call", "queue.declare", self._queues[queue])
                for binding in list(self._bindings.get(queue, ())):
                    if exchange := self._exchanges.get(binding["source"]):
                        await connection.request("call", "exchange.declare", exchange)
                    await connection.request("call", "binding.add", binding)
            except Unavailable:
                raise
            except BrokerError as error:
                if isinstance(error, NotFound) and self.may_repair(queue):
                    continue
                logger.warning("could not restore the exclusive queue %r: %s", queue, error)
                self._errors[queue] = error
            return

    def _record_binding(self, arguments: Arguments, *, added: bool) -> None:
        binding: Arguments = {"destination_type": "queue", "routing_key": ""} | arguments
        binding["arguments"] = arguments.get("arguments") or {}
        bindings = self._bindings.get(binding["destination"])
        if bindings is not None and binding["destination_type"] == "queue":
            if binding in bindings:
                bindings.remove(binding)
            if added:
                bindings.append(binding)

    def _forget(self, queue: str) -> None:
        for known in (self._queues, self._bindings, self._errors, self._repairs):
            known.pop(queue, None)
