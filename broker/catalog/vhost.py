"""One virtual host: its names, the bindings between them, and the way a message takes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby, islice
from typing import Any, Self

from broker.catalog import limits, names
from broker.catalog.definitions import Binding, Exchange, Permission, Policy, TopicPermission
from broker.catalog.exchange_rules import BUILT_IN_EXCHANGES, check_equivalent_exchange
from broker.catalog.matchers import (
    Destination,
    Matcher,
    new_matcher,
    reads_headers,
    reads_properties,
)
from broker.catalog.policy_rules import choose_policy
from broker.protocol.errors import PreconditionFailed


class VirtualHost:
    """Only the catalog changes it. A method that raises has changed nothing."""

    def __init__(self, id: int, name: str, default_queue_type: str) -> None:
        self.id = id  # The catalog index that created it, which tells it from a later namesake.
        self.name = name
        self.default_queue_type = default_queue_type
        self.description = ""
        self.tags: tuple[str, ...] = ()
        self.limits: limits.Limits = {}
        self.queue_ids: dict[str, int] = {}
        self.exchanges: dict[str, Exchange] = {}
        self.bindings: dict[Binding, None] = {}
        self.policies: dict[str, Policy] = {}
        self.operator_policies: dict[str, Policy] = {}
        self.permissions: dict[str, Permission] = {}  # By user name.
        self.topic_permissions: dict[tuple[str, str], TopicPermission] = {}  # By user and exchange.
        # Derived from the above, so that no change or route has to search.
        self._matchers: dict[str, Matcher] = {}
        # Bindings that came in bulk, and that the matchers are yet to be given.
        self.unindexed: dict[Binding, Destination] = {}
        self._alternates: dict[str, str | None] = {}
        self._bindings_from: dict[str, dict[Binding, Destination]] = {}
        self._bindings_to: dict[Destination, dict[Binding, None]] = {}
        self.header_bindings = self.property_bindings = 0  # How many route by each.
        for exchange in BUILT_IN_EXCHANGES:
            self._add_exchange(exchange)

    def route(self, exchange: str, keys: Sequence[str], headers: bytes) -> list[int]:
        """The ids of the queues that a message reaches. Each exchange is visited once."""
        queues: dict[int, None] = {}
        pending = [exchange]
        seen = {exchange}
        for name in pending:
            for destination in self._next_hops(name, keys, headers):
                if isinstance(destination, int):
                    queues[destination] = None
                elif destination not in seen:
                    seen.add(destination)
                    pending.append(destination)
        return list(queues)

    def _next_hops(self, name: str, keys: Sequence[str], headers: bytes) -> Iterable[Destination]:
        if name == "":
            return [self.queue_ids[key] for key in keys if key in self.queue_ids]
        if name not in self._matchers:
            return ()
        if self.unindexed:
            self.index(len(self.unindexed))
        hops = list(self._matchers[name].match(keys, headers))
        if not hops and (alternate := self._alternate_of(name)) is not None:
            hops.append(alternate)
        return hops

    def index(self, count: int) -> None:
        for binding in list(islice(self.unindexed, count)):
            self._matchers[binding.source].add(binding, self.unindexed.pop(binding))

    def _alternate_of(self, name: str) -> str | None:
        if name not in self._alternates:
            exchange = self.exchanges[name]
            policy = choose_policy(self.policies.values(), exchange)
            options = (policy.definition if policy else {}) | exchange.arguments
            self._alternates[name] = options.get("alternate-exchange")
        return self._alternates[name]

    def describe(self, description: str | None, tags: tuple[str, ...] | None) -> None:
        """None leaves either as it is."""
        self.description = self.description if description is None else description
        self.tags = self.tags if tags is None else tags

    def check_room_for_queue(self, name: str) -> None:
        limit = limits.in_force(self.limits, limits.QUEUES)
        if limit is not None and len(self.queue_ids) >= limit:
            raise PreconditionFailed(
                f"cannot declare queue {names.quoted(name)}: "
                f"queue limit in vhost {names.quoted(self.name)} ({limit}) is reached"
            )

    def policy_table(self, operator: bool) -> dict[str, Policy]:
        return self.operator_policies if operator else self.policies

    def all_policies(self) -> list[Policy]:
        return [*self.policies.values(), *self.operator_policies.values()]

    def replace_policy(self, name: str, operator: bool, policy: Policy | None) -> None:
        self.policy_table(operator).pop(name, None)
        if policy is not None:
            self.policy_table(operator)[name] = policy
        self._alternates.clear()

    def clear_topic_permissions(self, user: str, exchange: str | None = None) -> None:
        for key in list(self.topic_permissions):
            if key[0] == user and exchange in (None, key[1]):
                del self.topic_permissions[key]

    def declare_exchange(self, exchange: Exchange) -> None:
        if existing := self.exchanges.get(exchange.name):
            check_equivalent_exchange(self.name, existing, exchange)
        else:
            names.check_unreserved("exchange", exchange.name)
            self._add_exchange(exchange)

    def _add_exchange(self, exchange: Exchange) -> None:
        self.exchanges[exchange.name] = exchange
        self._matchers[exchange.name] = new_matcher(exchange)
        self._bindings_from[exchange.name] = {}

    def delete_exchange(self, name: str, if_unused: bool) -> None:
        if name not in self.exchanges:
            return
        if if_unused and self._bindings_from[name]:
            raise PreconditionFailed(f"{names.describe('exchange', name, self.name)} in use")
        self._unindex(name)
        for binding in list(self._bindings_from[name]):
            self._unlink(binding)
        self._remove_bindings(self._drop_exchange(name))

    def _unindex(self, name: str) -> None:
        """Before most of an exchange's bindings go. It is quicker than taking out each."""
        self._matchers[name] = new_matcher(self.exchanges[name])
        self.unindexed |= self._bindings_from[name]

    def _drop_exchange(self, name: str) -> list[Binding]:
        """Forget an exchange that is the source of nothing. Returns the bindings that led to it."""
        del self.exchanges[name], self._matchers[name], self._bindings_from[name]
        self._alternates.pop(name, None)
        return list(self._bindings_to.get(name, ()))

    def delete_queue(self, name: str) -> None:
        self._remove_bindings(list(self._bindings_to.get(self.queue_ids[name], ())))
        del self.queue_ids[name]

    def bind(self, binding: Binding) -> None:
        if binding in self.bindings:
            return
        if binding.source not in self.exchanges:
            raise names.not_found("exchange", binding.source, self.name)
        known = self.queue_ids if binding.destination_type == "queue" else self.exchanges
        if binding.destination not in known:
            raise names.not_found(binding.destination_type, binding.destination, self.name)
        destination = self._destination_of(binding)
        self._matchers[binding.source].add(binding, destination)
        self._link({binding: destination})

    def bind_all(self, bindings: Iterable[Binding]) -> None:
        """They must have been checked. The matchers are given them later."""
        new = {it: self._destination_of(it) for it in bindings if it not in self.bindings}
        self.unindexed |= new
        self._link(new)

    def _link(self, new: dict[Binding, Destination]) -> None:
        self.bindings |= dict.fromkeys(new)
        for source, pairs in groupby(new.items(), lambda pair: pair[0].source):
            same_source = dict(pairs)
            self._bindings_from[source] |= same_source
            self._count(source, len(same_source))
        for destination, bindings in groupby(new, new.__getitem__):
            self._bindings_to.setdefault(destination, {}).update(dict.fromkeys(bindings))

    def _count(self, source: str, added: int) -> None:
        if reads_headers(exchange := self.exchanges[source]):
            self.header_bindings += added
            self.property_bindings += added * reads_properties(exchange)

    def unbind(self, binding: Binding) -> None:
        if binding in self.bindings:
            self._remove_bindings([binding])

    def _remove_bindings(self, doomed: list[Binding]) -> None:
        """An auto-delete exchange goes with its last binding, and may take others with it."""
        for source, count in Counter(binding.source for binding in doomed).items():
            if 2 * count > len(self._bindings_from[source]):
                self._unindex(source)
        while doomed:
            binding = doomed.pop()
            self._unlink(binding)
            source = binding.source
            if self.exchanges[source].auto_delete and not self._bindings_from[source]:
                doomed += self._drop_exchange(source)

    def _unlink(self, binding: Binding) -> None:
        destination = self._bindings_from[binding.source].pop(binding)
        if self.unindexed.pop(binding, None) is None:
            self._matchers[binding.source].remove(binding)
        self._count(binding.source, -1)
        del self.bindings[binding]
        del self._bindings_to[destination][binding]
        if not self._bindings_to[destination]:
            del self._bindings_to[destination]

    def _destination_of(self, binding: Binding) -> Destination:
        if binding.destination_type == "queue":
            return self.queue_ids[binding.destination]
        return binding.destination

    def dump(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": self.name,
            "default_queue_type": self.default_queue_type,
            "description": self.description,
            "tags": self.tags,
            "limits": dict(self.limits),
            "exchanges": [
                exchange.pack()
                for exchange in self.exchanges.values()
                if exchange not in BUILT_IN_EXCHANGES
            ],
            "bindings": list(self.bindings),
            "policies": [policy.pack() for policy in self.all_policies()],
            "permissions": dict(self.permissions),
            "topic_permissions": list(self.topic_permissions.items()),
        }

    @classmethod
    def load(cls, state: dict[str, Any], queue_ids: dict[str, int]) -> Self:
        vhost = cls(state["id"], state["name"], state["default_queue_type"])
        vhost.describe(state.get("description"), state.get("tags"))
        vhost.limits = dict(state.get("limits", {}))
        vhost.queue_ids = queue_ids
        for packed in state["exchanges"]:
            vhost._add_exchange(Exchange.unpack(packed))
        vhost.bind_all(map(Binding._make, state["bindings"]))
        for policy in map(Policy.unpack, state["policies"]):
            vhost.replace_policy(policy.name, policy.operator, policy)
        vhost.permissions = {user: Permission(*row) for user, row in state["permissions"].items()}
        for (user, exchange), row in state.get("topic_permissions", ()):
            vhost.topic_permissions[user, exchange] = TopicPermission(*row)
        return vhost
