"""What an import would change, and how its queues behave otherwise than they did in RabbitMQ."""

from collections.abc import Iterator, Mapping
from typing import Any

from broker.catalog.bundle import Bundle
from broker.catalog.catalog import Catalog
from broker.catalog.definitions import Policy, QueueDefinition
from broker.catalog.matchers import CONSISTENT_HASH, DELAYED
from broker.catalog.names import describe, quoted
from broker.catalog.options import merge_settings
from broker.catalog.policy_rules import effective_definition

_NAMED_MAX = 5


class Differences:
    """Each way in which some queues differ, with how many do and the first few."""

    def __init__(self, catalog: Catalog, bundle: Bundle, major: int, node_count: int) -> None:
        self._catalog = catalog
        self._bundle = bundle
        self._major = major
        self._node_count = node_count
        self.found: dict[str, dict[str, Any]] = {}

    def find(self) -> Iterator[None]:
        """Yields after each entry, so that the caller can let other work in."""
        bundle, tables = self._bundle, dict[str, list[list[Policy]]]()
        for (vhost, name), queue in bundle.queues.items():
            if vhost not in tables:
                tables[vhost] = [self._policies(vhost, operator) for operator in (False, True)]
            for text in self._of_queue(queue, effective_definition(queue, *tables[vhost])):
                self._note(text, "queue", vhost, name)
            yield
        for (vhost, name), exchange in bundle.exchanges.items():
            if exchange.type == CONSISTENT_HASH:
                self._note("a key may hash to another queue than it did", "exchange", vhost, name)
            elif exchange.type == DELAYED:
                text = "a message is routed when it is published, and waits in its queues"
                self._note(text, "exchange", vhost, name)
            yield

    def _policies(self, vhost: str, operator: bool) -> list[Policy]:
        host = self._catalog.vhosts.get(vhost)
        given = self._bundle.operator_policies if operator else self._bundle.policies
        new = {name: policy for (where, name), policy in given.items() if where == vhost}
        return list(((host.policy_table(operator) if host else {}) | new).values())

    def _note(self, text: str, kind: str, vhost: str, name: str) -> None:
        row = self.found.setdefault(text, {"text": text, "kind": kind, "count": 0, "first": []})
        row["count"] += 1
        if row["count"] <= _NAMED_MAX:
            row["first"].append({"vhost": vhost, "name": name})

    def _of_queue(self, queue: QueueDefinition, policy: Mapping[str, Any]) -> Iterator[str]:
        settings, arguments = merge_settings(queue, policy), queue.arguments

        def lacks(option: str) -> bool:
            return option not in policy and f"x-{option}" not in arguments

        if lacks("consumer-timeout"):
            yield "a consumer may hold a message for over 30 minutes"
        if queue.type == "quorum":
            if self._major >= 4 and lacks("delivery-limit"):
                yield "a message is redelivered without limit, and not 20 times at most"
            if self._node_count > 3 and "x-quorum-initial-group-size" not in arguments:
                yield "there are up to 5 replicas, and not 3"
            yield "priorities are strict, with 32 levels"
        elif "ha-mode" in policy:
            if "ha-sync-mode" not in policy:
                yield "new mirrors synchronise by themselves"
            if "ha-promote-on-failure" not in policy:
                yield "only a synchronised mirror replaces a failed master"
        if settings.message_ttl_ms is not None:
            yield "the TTL of a moved message starts again"
        if settings.expires_ms is not None:
            yield "x-expires starts again, and deletes moved messages too if no consumer comes"
        if settings.delivery_limit is not None:
            yield "a moved message has all its delivery attempts again"
        if settings.dead_letter_exchange is not None and not settings.keeps_unroutable_dead_letters:
            yield "a dead letter waits for a target that is full or down, and is not dropped"
        if settings.backoff_ms:
            yield "every requeue waits for the back-off, whether a nack or a lost connection"


def changes(catalog: Catalog, bundle: Bundle) -> dict[str, Any]:
    """How many entries of each kind are new, and which existing ones would be replaced."""
    new = dict.fromkeys(bundle.counts(), 0)
    replaced = []

    def compare(section: str, subject: str, old: object, given: object) -> None:
        new[section] += old is None
        if old is not None and old != given:
            replaced.append(subject)

    hosts = catalog.vhosts
    new["vhosts"] = len(bundle.vhosts.keys() - hosts.keys())
    new["queues"] = sum(catalog.find_queue(*key) is None for key in bundle.queues)
    new["exchanges"] = sum(catalog.find_exchange(*key) is None for key in bundle.exchanges)
    for vhost, bindings in bundle.bindings.items():
        known = hosts[vhost].bindings if vhost in hosts else {}
        new["bindings"] += sum(binding not in known for binding in bindings)
    for name, fields in bundle.users.items():
        user = catalog.users.get(name)
        compare("users", f"user {quoted(name)}", user and (user.password_hash, user.tags), fields)
    for (vhost, name), permission in bundle.permissions.items():
        old = hosts[vhost].permissions.get(name) if vhost in hosts else None
        compare("permissions", describe("the permissions of", name, vhost), old, permission)
    for (vhost, name, exchange), topics in bundle.topic_permissions.items():
        had = hosts[vhost].topic_permissions.get((name, exchange)) if vhost in hosts else None
        compare("topic_permissions", describe("topic permissions of", name, vhost), had, topics)
    for (vhost, name), policy in bundle.all_policies():
        section = "operator_policies" if policy.operator else "policies"
        was = hosts[vhost].policy_table(policy.operator).get(name) if vhost in hosts else None
        compare(section, describe("policy", name, vhost), was, policy)
    for (holder, name, limit), value in bundle.limits.items():
        before = catalog.limits_of(holder, name).get(limit)
        compare("limits", f"the limit {limit} of {holder} {quoted(name)}", before, value)
    return {"new": new, "replaced": replaced}
