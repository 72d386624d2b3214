"""What the catalog holds, and the form in which each record is logged and stored.

A packed record is its fields in order, with tables in AMQP's encoding, since msgpack has no
decimals or times. A field added at the end, with a default, leaves older records readable.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from sys import intern
from typing import Any, Literal, NamedTuple, Self

from broker.protocol.tables import decode_table, encode_table

QueueType = Literal["classic", "mirrored", "quorum"]
Access = Literal["configure", "write", "read"]
Packed = Sequence[Any]


class Owner(NamedTuple):
    """The connection that a queue is exclusive to."""

    client_id: bytes
    node: str
    boot: int
    session: int


class PolicyException(NamedTuple):
    """A policy that reaches a queue, or does not, as before the queue changed its type."""

    operator: bool
    name: str
    applies: bool


class QueueDefinition(NamedTuple):
    """Its own packed form. Most queues differ only in id and name, and share the rest in memory."""

    id: int  # The catalog index that created it.
    vhost: str
    name: str
    # As declared or converted. "mirrored" is classic, on all nodes while no `ha-mode` policy says.
    type: QueueType
    durable: bool
    auto_delete: bool
    table: bytes  # Its arguments.
    owner: Owner | None = None  # Set on an exclusive queue, which is never durable.
    # (node id, boot) of the first replicas, leader first. Never changes.
    founders: tuple[tuple[str, int], ...] = ()
    # The nodes that should hold it, and how many there should be.
    nodes: tuple[str, ...] = ()
    size: int = 1
    original_type: QueueType | None = None  # Set by its first conversion.
    # The catalog index that set `type`, until its replicas have caught up with that. Otherwise 0.
    conversion: int = 0
    # These two keep its settings through a conversion: the type whose rules merge its arguments
    # with its policy, and the policies for which its present type would decide otherwise.
    rules_type: QueueType | None = None
    policy_exceptions: tuple[PolicyException, ...] = ()
    # What it was declared as, if it had been converted in the cluster that exported it.
    former_type: QueueType | None = None
    incarnation: int = 0  # That of its last repair which has come to serve.

    @property
    def arguments(self) -> Mapping[str, Any]:
        return _arguments_in(self.table)

    @property
    def has_voters(self) -> bool:
        """Whether its replicas may elect their leader, as they do during any conversion."""
        return self.type == "quorum" or bool(self.conversion)

    @property
    def founded_type(self) -> QueueType:
        return self.original_type or self.type

    @property
    def declared_type(self) -> QueueType:
        return self.former_type or self.founded_type

    @classmethod
    def unpack(cls, packed: Packed, queue_id: int) -> Self:
        return tuple.__new__(cls, (queue_id, intern(packed[1]), packed[2], *_common(packed[3:])))


_new_queue = partial(tuple.__new__, QueueDefinition)


def pack_queues(queues: Collection[QueueDefinition]) -> Packed:
    """Many, by columns. What follows a name is written once for all the queues that share it."""
    kinds: dict[Packed, int] = {}
    numbers = [kinds.setdefault((it.vhost, it[3:]), len(kinds)) for it in queues]
    return [it.id for it in queues], [it.name for it in queues], numbers, list(kinds)


def unpack_queues(packed: Packed, first_id: int | None = None) -> list[QueueDefinition]:
    """With `first_id`, they are numbered from that."""
    ids, names, numbers, kinds = packed
    vhosts, rests = [intern(vhost) for vhost, _ in kinds], [_common(rest) for _, rest in kinds]
    rows = zip(ids if first_id is None else count(first_id), names, numbers, strict=False)
    return [_new_queue((id, vhosts[n], name, *rests[n])) for id, name, n in rows]


_arguments_in = lru_cache(256)(decode_table)


@lru_cache(256)
def _common(packed: Packed) -> tuple[Any, ...]:
    """The fields of a queue that follow its name."""
    queue = QueueDefinition(0, "", "", *packed)
    exceptions = tuple(PolicyException(*each) for each in queue.policy_exceptions)
    owner = queue.owner and Owner(*queue.owner)
    return queue._replace(owner=owner, policy_exceptions=exceptions)[3:]


@dataclass(frozen=True, slots=True)
class Mirroring:
    mode: Literal["all", "exactly", "nodes"]
    count: int = 0  # Under "exactly": replicas, the master included.
    names: tuple[str, ...] = ()  # Under "nodes".
    automatic_sync: bool = True
    promote_unsynced_on_failure: bool = False
    promote_unsynced_on_shutdown: bool = False


@dataclass(frozen=True, slots=True)
class Exchange:
    name: str
    type: str
    durable: bool
    auto_delete: bool
    internal: bool
    arguments: dict[str, Any]

    def pack(self) -> Packed:
        flags = (self.durable, self.auto_delete, self.internal)
        return (self.name, self.type, *flags, encode_table(self.arguments))

    @classmethod
    def unpack(cls, packed: Packed) -> Self:
        fields = list(packed)
        fields[5] = decode_table(fields[5])
        return cls(*fields)


class Binding(NamedTuple):
    """Its own identity and its own packed form."""

    source: str
    destination_type: str  # "queue" or "exchange".
    destination: str
    key: bytes
    table: bytes  # The arguments, sorted by name so that their order does not matter.

    @property
    def routing_key(self) -> str:
        return self.key.decode(errors="surrogateescape")

    @property
    def arguments(self) -> dict[str, Any]:
        return decode_table(self.table)


def pack_bindings(bindings: Collection[Binding]) -> Packed:
    """Many, by columns, which are quicker to read."""
    return list(zip(*bindings, strict=True))


def unpack_bindings(columns: Packed) -> Iterable[Binding]:
    names = [map(intern, column) for column in columns[:3]]
    return map(partial(tuple.__new__, Binding), zip(*names, *columns[3:], strict=True))


@dataclass(frozen=True, slots=True)
class Policy:
    name: str
    pattern: str
    definition: dict[str, Any]
    priority: int
    apply_to: str
    operator: bool = False  # An operator policy is chosen apart, and laid over the other.
    # Settles a tie of priorities as the RabbitMQ that it came from did. The lower wins.
    rank: int = field(default=0, compare=False)

    def pack(self) -> Packed:
        definition = encode_table(self.definition)
        return (
            self.name,
            self.pattern,
            definition,
            self.priority,
            self.apply_to,
            self.operator,
            self.rank,
        )

    @classmethod
    def unpack(cls, packed: Packed) -> Self:
        fields = list(packed)
        fields[2] = decode_table(fields[2])
        return cls(*fields)


class User(NamedTuple):
    id: int  # The catalog index that created it, which tells it from a later namesake.
    name: str
    password_hash: str
    tags: tuple[str, ...]

    def __repr__(self) -> str:
        return f"User({self.name!r}, tags={self.tags!r})"


class Permission(NamedTuple):
    """Patterns over queue and exchange names. An empty one grants nothing."""

    configure: str
    write: str
    read: str


class TopicPermission(NamedTuple):
    """Patterns over the routing keys of one topic exchange: to publish, and to bind."""

    write: str
    read: str
