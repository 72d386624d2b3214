"""Many definitions as one change, which is made whole or not at all.

Users, permissions and policies replace their namesakes. A queue or an exchange that exists stays.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Self

from broker.catalog.definitions import (
    Binding,
    Exchange,
    Permission,
    Policy,
    QueueDefinition,
    TopicPermission,
)
from broker.catalog.exchange_rules import BUILT_IN_EXCHANGES
from broker.catalog.matchers import MATCHERS
from broker.catalog.names import describe, quoted
from broker.catalog.queue_rules import locked
from broker.protocol.errors import PreconditionFailed

if TYPE_CHECKING:
    from broker.catalog.catalog import Catalog


@dataclass
class Bundle:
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
    bindings: dict[tuple[str, Binding], None] = field(default_factory=dict)

    def all_policies(self) -> list[tuple[tuple[str, str], Policy]]:
        return [*self.policies.items(), *self.operator_policies.items()]

    def pack(self) -> Sequence[Any]:
        return (
            list(self.vhosts.items()),
            list(self.users.items()),
            list(self.permissions.items()),
            [(key, policy.pack()) for key, policy in self.all_policies()],
            [(key, exchange.pack()) for key, exchange in self.exchanges.items()],
            list(self.queues.items()),
            list(self.bindings),
            list(self.topic_permissions.items()),
        )

    @classmethod
    def unpack(cls, packed: Sequence[Any], index: int) -> Self:
        """Its queues take their ids from the empty entries before `index`."""
        vhosts, users, permissions, policies, exchanges, queues, bindings, *more = packed
        topics = more[0] if more else ()
        rules = [(key, Policy.unpack(fields)) for key, fields in policies]
        return cls(
            dict(vhosts),
            dict(users),
            {key: TopicPermission(*fields) for key, fields in topics},
            {key: Permission(*fields) for key, fields in permissions},
            {key: policy for key, policy in rules if not policy.operator},
            {key: policy for key, policy in rules if policy.operator},
            {key: Exchange.unpack(fields) for key, fields in exchanges},
            {
                key: QueueDefinition.unpack(fields, queue_id)
                for queue_id, (key, fields) in enumerate(queues, index - len(queues))
            },
            {(vhost, tuple.__new__(Binding, fields)): None for vhost, fields in bindings},
        )

    def drop_user(self, name: str) -> None:
        del self.users[name]
        self.permissions = {key: each for key, each in self.permissions.items() if key[1] != name}
        self.topic_permissions = {
            key: each for key, each in self.topic_permissions.items() if key[1] != name
        }

    def check(self, catalog: "Catalog") -> None:
        """Raises BrokerError unless every part can be added to this catalog."""
        if missing := next(self._missing(catalog), None):
            raise _dangling(missing)
        self._check_bindings(catalog)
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
        keys = (*grants, *rules, *self.exchanges, *self.queues, *self.bindings)
        for vhost in dict.fromkeys(map(itemgetter(0), keys)):
            if vhost not in self.vhosts and vhost not in catalog.vhosts:
                yield f"vhost {quoted(vhost)}"
        for _, user, *_ in grants:
            if user not in self.users and user not in catalog.users:
                yield f"user {quoted(user)}"

    def _check_bindings(self, catalog: "Catalog") -> None:
        """Each end is checked once, however many bindings have it."""
        sources = {(vhost, it.source, it.table): it for vhost, it in self.bindings}
        for (vhost, source, _), binding in sources.items():
            # Its type may have rules for the arguments.
            MATCHERS[self._exchange(catalog, vhost, source).type]().add(binding, 0)
        ends = {(vhost, it.destination_type, it.destination): None for vhost, it in self.bindings}
        for vhost, kind, name in ends:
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
