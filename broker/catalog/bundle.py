"""Many definitions as one change, which is made whole or not at all.

Users, permissions, policies and limits replace their namesakes. A queue or an exchange that exists
stays.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Self

from broker.catalog.definitions import (
    Binding,
    Exchange,
    Permission,
    Policy,
    QueueDefinition,
    TopicPermission,
    pack_bindings,
    pack_queues,
    unpack_bindings,
    unpack_queues,
)
from broker.catalog.exchange_rules import BUILT_IN_EXCHANGES
from broker.catalog.limits import QUEUES, Holder, in_force
from broker.catalog.matchers import CONSISTENT_HASH, new_matcher, routing_type
from broker.catalog.names import describe, quoted
from broker.catalog.queue_rules import locked
from broker.protocol.errors import PreconditionFailed

if TYPE_CHECKING:
    from broker.catalog.catalog import Catalog


@dataclass
class Bundle:
    """The definitions that one import adds."""

    vhosts: dict[str, str | None] = field(default_factory=dict)  # To the default queue type.
    users: dict[str, tuple[str, tuple[str, ...]]] = field(default_factory=dict)  # Hash and tags.
    # By vhost, user and exchange.
    topic_permissions: dict[tuple[str, str, str], TopicPermission] = field(default_factory=dict)
    # The rest are by (vhost, name).
    permissions: dict[tuple[str, str], Permission] = field(default_factory=dict)
    policies: dict[tuple[str, str], Policy] = field(default_factory=dict)
    operator_policies: dict[tuple[str, str], Policy] = field(default_factory=dict)
    exchanges: dict[tuple[str, str], Exchange] = field(default_factory=dict)
    queues: dict[tuple[str, str], QueueDefinition] = field(default_factory=dict)
    bindings: dict[str, dict[Binding, None]] = field(default_factory=dict)  # By vhost alone.
    limits: dict[tuple[Holder, str, str], int] = field(default_factory=dict)  # By name and limit.
    # The description and tags of some of `vhosts`. None leaves either as it is.
    descriptions: dict[str, tuple[str | None, tuple[str, ...] | None]] = field(default_factory=dict)

    def all_policies(self) -> list[tuple[tuple[str, str], Policy]]:
        return [*self.policies.items(), *self.operator_policies.items()]

    def counts(self) -> dict[str, int]:
        sizes = {table.name: len(getattr(self, table.name)) for table in fields(self)}
        del sizes["descriptions"]  # They are parts of the vhosts.
        return sizes | {"bindings": sum(map(len, self.bindings.values()))}

    def pack(self) -> Sequence[Any]:
        return (
            list(self.vhosts.items()),
            list(self.users.items()),
            list(self.permissions.items()),
            [(key, policy.pack()) for key, policy in self.all_policies()],
            [(key, exchange.pack()) for key, exchange in self.exchanges.items()],
            (),  # Format 1 has its queues here,
            (),  # and its bindings here.
            list(self.topic_permissions.items()),
            pack_queues(self.queues.values()),
            [(vhost, pack_bindings(bindings)) for vhost, bindings in self.bindings.items()],
            list(self.limits.items()),
            list(self.descriptions.items()),
        )

    @classmethod
    def unpack(cls, packed: Sequence[Any], index: int) -> Self:
        """Its queues take their ids from the empty entries before `index`."""
        vhosts, users, permissions, policies, exchanges, queues, bindings, *more = packed
        topics = more[0] if more else ()
        if len(more) > 1:
            new = unpack_queues(more[1], index - len(more[1][0]))
            bound = {vhost: dict.fromkeys(unpack_bindings(columns)) for vhost, columns in more[2]}
        else:
            bound = {}
            for vhost, row in bindings:
                bound.setdefault(vhost, {})[Binding(*row)] = None
            numbered = enumerate(queues, index - len(queues))
            new = [QueueDefinition.unpack(row, queue_id) for queue_id, (_, row) in numbered]
        rules = [(key, Policy.unpack(row)) for key, row in policies]
        return cls(
            dict(vhosts),
            dict(users),
            {key: TopicPermission(*row) for key, row in topics},
            {key: Permission(*row) for key, row in permissions},
            {key: policy for key, policy in rules if not policy.operator},
            {key: policy for key, policy in rules if policy.operator},
            {key: Exchange.unpack(row) for key, row in exchanges},
            {(queue.vhost, queue.name): queue for queue in new},
            bound,
            *map(dict, more[3:]),
        )

    def drop_user(self, name: str) -> None:
        del self.users[name]
        self.limits = {key: each for key, each in self.limits.items() if key[:2] != ("user", name)}
        self.permissions = {key: each for key, each in self.permissions.items() if key[1] != name}
        self.topic_permissions = {
            key: each for key, each in self.topic_permissions.items() if key[1] != name
        }

    def check(self, catalog: "Catalog") -> None:
        """Raises BrokerError unless every part can be added to this catalog."""
        if missing := next(self._missing(catalog), None):
            raise _dangling(missing)
        self._check_queue_limits(catalog)
        for vhost, bindings in self.bindings.items():
            self._check_bindings(catalog, vhost, bindings)
        users = {name: (user.password_hash, user.tags) for name, user in catalog.users.items()}
        users |= self.users
        permitted = [user for vhost in catalog.vhosts.values() for user in vhost.permissions]
        permitted += [user for _, user in self.permissions]
        if not any(users[name][0] and "administrator" in users[name][1] for name in permitted):
            raise PreconditionFailed(
                "this would leave no administrator with a password and permissions in a vhost"
            )

    def _missing(self, catalog: "Catalog") -> Iterator[str]:
        grants = [*self.permissions, *self.topic_permissions]
        rules = [*self.policies, *self.operator_policies]
        keys = (*grants, *rules, *self.exchanges, *self.queues)
        limited = [name for holder, name, _ in self.limits if holder == "vhost"]
        for vhost in dict.fromkeys([*map(itemgetter(0), keys), *self.bindings, *limited]):
            if vhost not in self.vhosts and vhost not in catalog.vhosts:
                yield f"vhost {quoted(vhost)}"
        for _, user, *_ in grants:
            if user not in self.users and user not in catalog.users:
                yield f"user {quoted(user)}"

    def _check_queue_limits(self, catalog: "Catalog") -> None:
        """A limit that comes with the queues does not bind them. A vhost may be over a limit that
        was set later, and its export must still load."""
        limits = {
            name: limit
            for name, vhost in catalog.vhosts.items()
            if (limit := in_force(vhost.limits, QUEUES)) is not None
            and ("vhost", name, QUEUES) not in self.limits
        }
        new = (key for key in self.queues if key[0] in limits and not catalog.find_queue(*key))
        for name, count in Counter(map(itemgetter(0), new)).items():
            if len(catalog.vhosts[name].queue_ids) + count > limits[name]:
                raise PreconditionFailed(
                    f"adding {count} queue(s) to vhost {quoted(name)} "
                    f"would exceed its limit of {limits[name]} queue(s)"
                )

    def _check_bindings(
        self, catalog: "Catalog", vhost: str, bindings: Collection[Binding]
    ) -> None:
        """Each end is checked once, however many bindings have it."""
        names = dict.fromkeys(it.source for it in bindings)
        sources = {name: self._exchange(catalog, vhost, name) for name in names}
        hashing = {name for name, it in sources.items() if routing_type(it) == CONSISTENT_HASH}
        # A type may have rules for the arguments, or for the key.
        kinds = {(it.source, it.table, it.source in hashing and it.key): it for it in bindings}
        for binding in kinds.values():
            new_matcher(sources[binding.source]).add(binding, 0)
        for kind, name in {(it.destination_type, it.destination): None for it in bindings}:
            if kind == "exchange":
                self._exchange(catalog, vhost, name)
            elif queue := catalog.find_queue(vhost, name):
                if queue.owner is not None:
                    raise locked(queue)
            elif (vhost, name) not in self.queues:
                raise _dangling(describe("queue", name, vhost))

    def _exchange(self, catalog: "Catalog", vhost: str, name: str) -> Exchange:
        built_in = next((each for each in BUILT_IN_EXCHANGES if each.name == name), None)
        found = built_in or catalog.find_exchange(vhost, name) or self.exchanges.get((vhost, name))
        if found is None:
            raise _dangling(describe("exchange", name, vhost))
        return found


def _dangling(subject: str) -> PreconditionFailed:
    return PreconditionFailed(f"the definitions refer to {subject}, which does not exist")
