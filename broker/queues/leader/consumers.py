"""The leader's list of consumers, and whose turn it is. None of this is replicated: after a
failover each node claims its consumers again."""

from broker.protocol.errors import AccessRefused
from broker.queues.wire import ConsumerOptions
from broker.ranges import Ranges

# Delivered and not yet written to the client's socket: all that a consumer which never reads costs.
WINDOW_BYTES = 2 << 20
_UNLIMITED = 1 << 30
_HORIZON_PER_CONSUMER_MAX = 2048

Key = tuple[str, int]


class Consumer:
    def __init__(self, node: str, options: ConsumerOptions) -> None:
        self.node = node
        self.options = options
        self.key = (node, options.id)
        self.subscribed = options.subscribed
        self.prefetch = options.prefetch
        self.held = Ranges()
        self.unreleased = 0  # Auto-acked deliveries that still count against the prefetch.
        self.window_bytes = WINDOW_BYTES
        self.is_halted = False  # It has been told to end, since it cannot take the next message.
        # A message on its last attempt travels alone, so that it cannot take others down with it.
        self.suspect: int | None = None

    @property
    def room(self) -> int:
        holds_suspect = self.suspect is not None and self.suspect in self.held
        if self.window_bytes <= 0 or holds_suspect or self.is_halted:
            return 0
        return self.prefetch - len(self.held) - self.unreleased if self.prefetch else _UNLIMITED


class Consumers:
    """Every consumer of one queue, on any node."""

    def __init__(self, queue_label: str, single_active: bool, was_active: Key | None) -> None:
        self._label = queue_label
        self._single_active = single_active
        self.by_key: dict[Key, Consumer] = {}
        self.subscribed: dict[Key, Consumer] = {}  # The longest unserved first.
        self.active = was_active
        self._have_priorities = False
        self.appetite = 0  # About how many messages the subscribers could take at once.

    def add(self, node: str, options: ConsumerOptions) -> Consumer:
        if options.subscribed and self.subscribed:
            first = next(iter(self.subscribed.values()))
            if options.exclusive or first.options.exclusive:
                raise AccessRefused(f"{self._label} in exclusive use")
        consumer = self.by_key[node, options.id] = Consumer(node, options)
        self._have_priorities |= options.priority != 0
        if options.subscribed:
            self.subscribed[consumer.key] = consumer
            self.appetite += _appetite_for(consumer.prefetch)
        return consumer

    def unsubscribe(self, consumer: Consumer) -> None:
        consumer.subscribed = False
        if self.subscribed.pop(consumer.key, None):
            self.appetite -= _appetite_for(consumer.prefetch)

    def remove(self, consumer: Consumer) -> None:
        self.unsubscribe(consumer)
        del self.by_key[consumer.key]

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(sorted({node for node, _ in self.by_key}))

    def held_count(self, queued: Ranges) -> int:
        """An ack from an earlier holder may have removed a message that a consumer still holds."""
        return sum(len(consumer.held & queued) for consumer in self.by_key.values())

    def set_prefetch(self, consumer: Consumer, prefetch: int) -> None:
        if consumer.subscribed:
            self.appetite += _appetite_for(prefetch) - _appetite_for(consumer.prefetch)
        consumer.prefetch = prefetch

    def with_room(self) -> list[Consumer]:
        """Those to serve now, in turn: the highest priority that has room."""
        if self._single_active:
            active = self._choose_active()
            return [active] if active and active.room > 0 else []
        able = [consumer for consumer in self.subscribed.values() if consumer.room > 0]
        if len(able) < 2 or not self._have_priorities:
            return able
        top = max(consumer.options.priority for consumer in able)
        return [consumer for consumer in able if consumer.options.priority == top]

    def note_served(self, consumer: Consumer) -> None:
        if not self._single_active:
            self.subscribed[consumer.key] = self.subscribed.pop(consumer.key)

    def _choose_active(self) -> Consumer | None:
        active = self.subscribed.get(self.active) if self.active else None
        best = max(self.subscribed.values(), key=lambda c: c.options.priority, default=None)
        if active and best and best.options.priority <= active.options.priority:
            return active
        if active and active.held:
            return None  # It makes way once it has settled what it holds.
        self.active = best.key if best else None
        return best


def _appetite_for(prefetch: int) -> int:
    return min(prefetch or _UNLIMITED, _HORIZON_PER_CONSUMER_MAX)
