"""Reads RabbitMQ's definitions JSON. What is wrong is an error; what is unsupported, a warning."""

import re
from base64 import b64decode
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, TypeVar, cast

from broker.catalog import commands, names, passwords
from broker.catalog.bundle import Bundle
from broker.catalog.catalog import Catalog
from broker.catalog.definitions import (
    Permission,
    Policy,
    PolicyException,
    QueueDefinition,
    QueueType,
    TopicPermission,
)
from broker.catalog.exchange_rules import (
    BUILT_IN_EXCHANGES,
    check_equivalent_exchange,
    new_binding,
    new_exchange,
)
from broker.catalog.json_tables import with_exact_values
from broker.catalog.limits import Holder, checked_limit
from broker.catalog.matchers import DELAYED, EXCHANGE_TYPES
from broker.catalog.names import describe, quoted
from broker.catalog.node_names import NodeNames
from broker.catalog.options import RETRY_KEYS, linear_backoff
from broker.catalog.policy_rules import (
    OPERATOR_KEYS,
    POLICY_KEYS,
    applies,
    choose_policy,
    new_policy,
)
from broker.catalog.queue_rules import check_equivalent, check_queue_type, new_queue
from broker.catalog.rabbitmq_policies import OWN_KEYS, adopted
from broker.protocol.errors import BrokerError, PreconditionFailed

T = TypeVar("T")
Row = dict[str, Any]

_TYPE_NAMES = {
    list: "a list",
    str: "a string",
    bool: "true or false",
    int: "an integer",
    dict: "an object",
}
# RabbitMQ's own bookkeeping, which nobody chose.
_BOOKKEEPING = ("internal_cluster_id", "imported_definition_hash_value")
_BUILT_IN = {exchange.name for exchange in BUILT_IN_EXCHANGES}
_CLUSTER_WIDE = ("vhosts", "users", "permissions", "topic_permissions")


def _field(row: Row, name: str, kind: type[T], default: T | None = None) -> T:
    value = row.get(name)
    if value is None or (kind is dict and value == []):  # Erlang's empty object.
        value = default
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not kind:
        raise PreconditionFailed(f"'{name}' must be {_TYPE_NAMES[kind]}")
    return value


def tags_from(value: object) -> tuple[str, ...]:
    """A list, or as older tools write it, one string with commas."""
    if isinstance(value, str):
        value = [tag.strip() for tag in value.split(",") if tag.strip()]
    if not isinstance(value, list | tuple) or not all(isinstance(tag, str) for tag in value):
        raise PreconditionFailed("'tags' must be a list of strings")
    return commands.checked_tags(value)


class DefinitionsReader:
    """Turns a file's sections into a `Bundle`, with a warning for each entry that it skips."""

    def __init__(
        self, catalog: Catalog, into_vhost: str | None, nodes: NodeNames | None = None
    ) -> None:
        self._nodes = nodes or NodeNames({})
        self._catalog = catalog
        self._into_vhost = into_vhost
        self.bundle = Bundle()
        self.warnings: list[str] = []
        self.passwords: dict[str, str] = {}  # Those given in clear, for the caller to hash.
        self._skipped: set[tuple[str, str, str]] = set()
        self.major: int | None = None  # Of the RabbitMQ that wrote the file. None for our own.
        self._ties: Counter[tuple[str, bool, int]] = Counter()

    def read(self, document: Row) -> Iterator[None]:
        """Yields after each entry, so that the caller can let other work in."""
        sections: dict[str, Callable[[Row], None]] = {
            "vhosts": self._vhost,
            "users": self._user,
            "permissions": self._permission,
            "topic_permissions": self._topic_permission,
            "parameters": self._parameter,
            "global_parameters": self._global_parameter,
            "policies": self._policy,
            "broker_policies": self._policy,
            "broker_operator_policies": partial(self._policy, operator=True),
            "exchanges": self._exchange,
            "queues": self._queue,
            "bindings": self._binding,
        }
        if not any(section in document for section in sections):
            raise PreconditionFailed("these are not definitions: it has no queues, users or vhosts")
        self.major = _major_version(document)
        for section, rows in document.items():
            wanted = section in sections and not (self._into_vhost and section in _CLUSTER_WIDE)
            if not wanted and rows and isinstance(rows, list):
                self.warnings.append(f"skipped the section {quoted(section)}")
        for section, read_row in sections.items():
            if not (self._into_vhost and section in _CLUSTER_WIDE):
                yield from _read_section(section, document.get(section, []), read_row)
        self._name_our_nodes()
        if any(self._ties[key] > 1 for key in self._ties):
            yield from self._report_ties()

    def _vhost_of(self, row: Row) -> str:
        if self._into_vhost is None and "vhost" not in row:
            raise PreconditionFailed(
                "'vhost' is missing: import a single vhost's file with --vhost-only, "
                "or at /api/definitions/VHOST"
            )
        return self._into_vhost or _field(row, "vhost", str)

    def _vhost(self, row: Row) -> None:
        name = _field(row, "name", str)
        facts = _field(row, "metadata", dict, {}) | row
        queue_type = _field(facts, "default_queue_type", str, "undefined")
        if queue_type == "stream":
            self.warnings.append(f"vhost {quoted(name)} cannot default to streams")
        chosen = None if queue_type in ("undefined", "stream") else queue_type
        chosen = _field(row, "broker_default_queue_type", str, "") or chosen
        description = (
            None if facts.get("description") is None else _field(facts, "description", str)
        )
        tags = None if facts.get("tags") is None else tags_from(facts["tags"])
        commands.add_vhost(name, chosen, "", description)
        _add(self.bundle.vhosts, name, chosen)
        self.bundle.descriptions[name] = description, tags
        self._limits("vhost", name, _object(row, "limits", {}))

    def _limits(self, holder: Holder, name: str, given: Row) -> None:
        for limit, value in given.items():
            _add(self.bundle.limits, (holder, name, limit), checked_limit(holder, limit, value))

    def _user(self, row: Row) -> None:
        names.check_name("user", name := _field(row, "name", str))
        stored = passwords.from_rabbitmq(
            _field(row, "password_hash", str, ""), _field(row, "hashing_algorithm", str, "")
        ) or passwords.checked_own(_field(row, "broker_password_hash", str, ""))
        if password := _field(row, "password", str, ""):
            self.passwords[name] = password
        elif not stored:
            self.warnings.append(f"user {quoted(name)} has no password, and cannot log in")
        self._limits("user", name, _object(row, "limits", {}))
        _add(self.bundle.users, name, (stored, tags_from(row.get("tags") or ())))

    def _permission(self, row: Row) -> None:
        vhost = self._vhost_of(row)
        user = _field(row, "user", str)
        permission = Permission(*(_field(row, access, str) for access in Permission._fields))
        commands.set_permission(user, vhost, permission)
        _add(self.bundle.permissions, (vhost, user), permission)

    def _topic_permission(self, row: Row) -> None:
        vhost = self._vhost_of(row)
        user = _field(row, "user", str)
        exchange = _field(row, "exchange", str)
        permission = TopicPermission(_field(row, "write", str, ""), _field(row, "read", str, ""))
        commands.set_topic_permission(user, vhost, exchange, permission)
        _add(self.bundle.topic_permissions, (vhost, user, exchange), permission)

    def _parameter(self, row: Row) -> None:
        if row.get("component") == "operator_policy":
            self._policy(row | _field(row, "value", dict), operator=True)
            return
        if row.get("component") == "vhost-limits":
            self._limits("vhost", self._vhost_of(row), _object(row, "value"))
            return
        kind = f"the {quoted(row.get('component'))} parameter"
        self.warnings.append(
            f"skipped {describe(kind, _field(row, 'name', str), self._vhost_of(row))}"
        )

    def _global_parameter(self, row: Row) -> None:
        if (name := _field(row, "name", str)) not in _BOOKKEEPING and row.get("value"):
            self.warnings.append(f"skipped the global parameter {quoted(name)}")

    def _policy(self, row: Row, operator: bool = False) -> None:
        if _field(row, "broker_stand_in", bool, False):
            return  # The policy that it stands for is in the file too.
        vhost = self._vhost_of(row)
        name = _field(row, "name", str)
        given = _definition(row)
        subject = describe("operator policy" if operator else "policy", name, vhost)
        pattern = _field(row, "pattern", str)
        priority = _field(row, "priority", int, 0)
        definition = given
        rank = _field(row, "broker_rank", int, 0)
        apply_to = _field(row, "apply-to", str, "all")
        # Only a policy that was written for this broker has one of its own keys.
        if self.major is not None and given.keys().isdisjoint(OWN_KEYS):
            definition, narrowed = adopted(given, apply_to, self.major)
            if narrowed is None:
                why = "in RabbitMQ it applies to no exchange, classic queue or quorum queue"
                self.warnings.append(f"skipped {subject}: {why}")
                return
            # Of policies that tie, RabbitMQ next applies the one that it exports first.
            apply_to = narrowed
            rank = self._ties[vhost, operator, priority]
            self._ties[vhost, operator, priority] += 1
        if not 0 <= rank < 2**31:
            raise PreconditionFailed("'broker_rank' is out of range")
        known = OPERATOR_KEYS if operator else POLICY_KEYS
        if backoff := linear_backoff(given):
            definition = {"retry-backoff": backoff} | definition
        is_mapped = not operator and (backoff or given.get(RETRY_KEYS[0]) == "disabled")
        skipped = given.keys() - known - set(RETRY_KEYS if is_mapped else ())
        self.warnings += [f"skipped {quoted(key)} of {subject}" for key in given if key in skipped]
        definition = {key: value for key, value in definition.items() if key in known}
        may_be_empty = bool(given) or self.major is None
        policy = new_policy(
            name,
            pattern,
            definition,
            priority,
            apply_to,
            operator=operator,
            may_be_empty=may_be_empty,
        )
        table = self.bundle.operator_policies if operator else self.bundle.policies
        _add(table, (vhost, name), replace(policy, rank=rank))

    def _report_ties(self) -> Iterator[None]:
        """RabbitMQ may have settled one earlier, and otherwise. The file does not say."""
        tables: dict[tuple[str, bool], list[Policy]] = {}
        for (vhost, _), policy in self.bundle.all_policies():
            tables.setdefault((vhost, policy.operator), []).append(policy)
        found: dict[tuple[str, str, str], str] = {}
        for queue, operator in product(self.bundle.queues.values(), (False, True)):
            policies = tables.get((queue.vhost, operator), [])
            if winner := choose_policy(policies, queue):
                peers = [each for each in policies if each.priority == winner.priority]
                for each in peers:
                    if each.definition != winner.definition and applies(each, queue):
                        found.setdefault((queue.vhost, winner.name, each.name), queue.name)
            yield
        self.warnings += [
            f"policies {quoted(winner)} and {quoted(other)} tie for "
            f"{describe('queue', name, vhost)}: {quoted(winner)} applies here, "
            "so check that it did in RabbitMQ"
            for (vhost, winner, other), name in found.items()
        ]

    def _name_our_nodes(self) -> None:
        placing = [
            (describe("policy", name, vhost), policy.definition["ha-params"])
            for (vhost, name), policy in self.bundle.all_policies()
            if policy.definition.get("ha-mode") == "nodes"
        ]
        self._nodes.pair(name for _, named in placing for name in named)
        for subject, named in placing:
            self.warnings += [
                f"{subject} names {quoted(name)}, and no node here has that name or host"
                for name in named
                if self._nodes.ours(name) is None
            ]
            named[:] = [self._nodes.ours(name) or name for name in named]

    def _skip(self, kind: str, name: str, vhost: str, why: str) -> None:
        self._skipped.add((vhost, kind, name))
        self.warnings.append(f"skipped {describe(kind, name, vhost)} and its bindings: {why}")

    def _note_difference(self, check: Callable[[], None]) -> None:
        try:
            check()
        except BrokerError as error:
            self.warnings.append(f"kept what exists: {error}")

    def _exchange(self, row: Row) -> None:
        vhost = self._vhost_of(row)
        name = _field(row, "name", str)
        kind = _field(row, "type", str)
        if not name or name.startswith(names.RESERVED_PREFIX):
            return  # Every vhost has these.
        routing = str(_arguments(row).get("x-delayed-type")) if kind == DELAYED else kind
        if routing.startswith("x-") and routing not in EXCHANGE_TYPES:
            self._skip("exchange", name, vhost, f"the type {quoted(routing)} is not supported")
            return
        exchange = new_exchange(
            vhost,
            name,
            type=kind,
            durable=_field(row, "durable", bool, True),
            auto_delete=_field(row, "auto_delete", bool, False),
            internal=_field(row, "internal", bool, False),
            arguments=_arguments(row),
        )
        names.check_unreserved("exchange", exchange.name)
        if existing := self._catalog.find_exchange(vhost, exchange.name):
            self._note_difference(partial(check_equivalent_exchange, vhost, existing, exchange))
        _add(self.bundle.exchanges, (vhost, exchange.name), exchange)

    def _queue(self, row: Row) -> None:
        vhost = self._vhost_of(row)
        name = _field(row, "name", str)
        arguments = _arguments(row)
        # An export names every queue's type, which must not take its arguments over their limit.
        kind = arguments.pop("x-queue-type", row.get("type"))
        if kind == "stream" or name.startswith(names.RESERVED_PREFIX):
            why = "streams are not supported" if kind == "stream" else "its name is reserved"
            self._skip("queue", name, vhost, why)
            return
        host = self._catalog.vhosts.get(vhost)
        default_type = host.default_queue_type if host else "classic"
        queue = new_queue(
            vhost,
            name,
            type=kind,
            durable=_field(row, "durable", bool, True),
            exclusive=False,
            auto_delete=_field(row, "auto_delete", bool, False),
            server_named=False,
            arguments=arguments,
            default_type=self.bundle.vhosts.get(vhost) or default_type,
        )
        if conversion := _field(row, "broker_conversion", dict, {}):
            queue = _as_converted(queue, conversion)
        if existing := self._catalog.find_queue(vhost, queue.name):
            self._note_difference(partial(check_equivalent, existing, queue))
        _add(self.bundle.queues, (vhost, queue.name), queue)

    def _binding(self, row: Row) -> None:
        vhost = self._vhost_of(row)
        source = _field(row, "source", str)
        kind = _field(row, "destination_type", str)
        name = _field(row, "destination", str)
        for end in source, name if kind == "exchange" else "":
            is_foreign = end.startswith(names.RESERVED_PREFIX) and end not in _BUILT_IN
            if is_foreign and (vhost, "exchange", end) not in self._skipped:
                self._skip("exchange", end, vhost, "this broker does not have it")
        if source and self._skipped.isdisjoint([(vhost, "exchange", source), (vhost, kind, name)]):
            key = _routing_key(row)
            arguments = _arguments(row)
            binding = new_binding(source, name, kind, key, arguments)
            self.bundle.bindings.setdefault(vhost, {})[binding] = None


def _major_version(document: Row) -> int | None:
    """A file that names no version, as one written by hand, is read as RabbitMQ 4 would."""
    if "broker_policies" in document:
        return None
    found = re.match(
        r"[0-9]{1,3}\b", str(document.get("rabbit_version", document.get("rabbitmq_version")))
    )
    return int(found[0]) if found else 4


def _object(row: Row, name: str, default: Row | None = None) -> Row:
    """rabbitmqctl 3 writes some objects as lists of pairs."""
    given = row.get(name)
    if isinstance(given, list) and all(
        isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str) for pair in given
    ):
        return dict(given)
    return _field(row, name, dict, default)


def _definition(row: Row) -> Row:
    return _object(row, "definition") | _field(row, "broker_definition", dict, {})


def _arguments(row: Row) -> Row:
    shown = _field(row, "arguments", dict, {}) | _field(row, "broker_arguments", dict, {})
    return with_exact_values(shown, _field(row, "broker_exact_arguments", str, ""))


def _routing_key(row: Row) -> str:
    shown = _field(row, "routing_key", str, "")
    try:
        exact = b64decode(_field(row, "broker_exact_routing_key", str, ""), validate=True)
    except ValueError:
        raise PreconditionFailed("'broker_exact_routing_key' is not base64") from None
    return exact.decode(errors="surrogateescape") if names.plain(exact) == shown else shown


def _as_converted(queue: QueueDefinition, conversion: Row) -> QueueDefinition:
    def queue_type(name: str) -> QueueType:
        if wanted := check_queue_type(conversion.get(name)):
            raise PreconditionFailed(f"'{name}' must be {wanted}")
        return cast(QueueType, conversion[name])

    exceptions = []
    for row in _field(conversion, "policy_exceptions", list):
        if not isinstance(row, dict):
            raise PreconditionFailed("'policy_exceptions' must be a list of objects")
        operator = _field(row, "operator", bool)
        name = _field(row, "name", str)
        exceptions.append(PolicyException(operator, name, _field(row, "applies", bool)))
    return queue._replace(
        former_type=queue_type("declared_type"),
        rules_type=queue_type("rules_type"),
        policy_exceptions=tuple(exceptions),
    )


def _read_section(section: str, rows: object, read_row: Callable[[Row], None]) -> Iterator[None]:
    if not isinstance(rows, list):
        raise PreconditionFailed(f"'{section}' must be a list")
    for position, row in enumerate(rows):
        try:
            if not isinstance(row, dict):
                raise PreconditionFailed("expected an object")
            read_row(row)
        except BrokerError as error:
            raise PreconditionFailed(f"{section}[{position}]: {error}") from None
        yield


def _add(table: dict[Any, T], key: object, value: T) -> None:
    if table.setdefault(key, value) != value:
        raise PreconditionFailed("an earlier entry has the same name, and differs")
