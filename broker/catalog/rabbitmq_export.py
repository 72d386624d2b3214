"""Writes RabbitMQ's definitions JSON.

RabbitMQ 4 refuses a file with settings that it lacks, but ignores fields that it does not know.
So those settings travel in fields named `broker_*`, which only our import reads.
"""

from base64 import b64encode
from typing import Any

from broker.catalog import names, passwords
from broker.catalog.catalog import Catalog
from broker.catalog.definitions import Binding, Policy, QueueDefinition, User
from broker.catalog.exchange_rules import BUILT_IN_EXCHANGES
from broker.catalog.json_tables import argument_fields
from broker.catalog.limits import Limits
from broker.catalog.policy_export import PolicyExport, Target
from broker.catalog.vhost import VirtualHost

Row = dict[str, Any]

_NOT_FOR_QUORUM = ("x-max-priority", "x-queue-mode", "x-queue-version", "x-queue-master-locator")
_NOT_FOR_CLASSIC = (
    *("x-delivery-limit", "x-dead-letter-strategy", "x-quorum-initial-group-size"),
    *("x-max-in-memory-length", "x-max-in-memory-bytes"),
)
_LOCATORS = ("client-local", "balanced")
_EITHER_VERSION = Target()


def export_cluster(catalog: Catalog, target: Target = _EITHER_VERSION) -> Row:
    vhosts = [catalog.vhosts[name] for name in sorted(catalog.vhosts)]
    document: Row = {
        "users": [
            user_row(catalog.users[name], catalog.limits_of("user", name))
            for name in sorted(catalog.users)
        ],
        "vhosts": [_vhost_row(vhost) for vhost in vhosts],
        "permissions": [
            {"user": user, "vhost": vhost.name, **permission._asdict()}
            for vhost in vhosts
            for user, permission in sorted(vhost.permissions.items())
        ],
        "topic_permissions": topic_permission_rows(catalog),
        "global_parameters": [],
    }
    for vhost in vhosts:
        for section, rows in export_vhost(catalog, vhost, target).items():
            document.setdefault(section, []).extend({"vhost": vhost.name} | row for row in rows)
    return document


def export_vhost(catalog: Catalog, vhost: VirtualHost, target: Target = _EITHER_VERSION) -> Row:
    """Leaves out exclusive and server-named queues, which belong to their clients."""
    queues = {
        name: catalog.queues[queue_id]
        for name, queue_id in sorted(vhost.queue_ids.items())
        if catalog.queues[queue_id].owner is None and not name.startswith(names.RESERVED_PREFIX)
    }
    own, imposed = (PolicyExport(catalog, vhost, target, operator=each) for each in (False, True))
    for each in own, imposed:
        each.translate(list(queues.values()))
    parameters = [
        {"component": "operator_policy", "name": row.pop("name"), **extras, "value": row}
        for row, extras in _rabbitmq_policies(imposed)
    ]
    if vhost.limits:
        parameters.append({"component": "vhost-limits", "name": "limits", "value": vhost.limits})
    return {
        "parameters": parameters,
        "policies": [row | extras for row, extras in _rabbitmq_policies(own)],
        "broker_policies": [_policy_row(each) | _rank(each) for each in own.replaced],
        "broker_operator_policies": [_policy_row(each) | _rank(each) for each in imposed.replaced],
        "queues": [_queue_row(queue, target) for queue in queues.values()],
        "exchanges": [
            {
                "name": name,
                "type": exchange.type,
                "durable": exchange.durable,
                "auto_delete": exchange.auto_delete,
                "internal": exchange.internal,
                **argument_fields(exchange.arguments),
            }
            for name, exchange in sorted(vhost.exchanges.items())
            if exchange not in BUILT_IN_EXCHANGES
        ],
        "bindings": [
            _binding_row(binding)
            for binding in sorted(vhost.bindings)
            if binding.destination_type == "exchange" or binding.destination in queues
        ],
    }


def topic_permission_rows(catalog: Catalog) -> list[Row]:
    return [
        {"user": user, "vhost": name, "exchange": exchange, **permission._asdict()}
        for name, vhost in sorted(catalog.vhosts.items())
        for (user, exchange), permission in sorted(vhost.topic_permissions.items())
    ]


def user_row(user: User, limits: Limits) -> Row:
    encoded, algorithm = passwords.for_rabbitmq(user.password_hash)
    row = {"name": user.name, "tags": list(user.tags), "limits": limits}
    row |= {"password_hash": encoded, "hashing_algorithm": algorithm}
    if user.password_hash and not encoded:
        row["broker_password_hash"] = user.password_hash
    return row


def _vhost_row(vhost: VirtualHost) -> Row:
    mirrored = vhost.default_queue_type == "mirrored"
    facts = {"default_queue_type": "classic" if mirrored else vhost.default_queue_type}
    metadata = {"description": vhost.description, "tags": list(vhost.tags), **facts}
    row = {"name": vhost.name, "metadata": metadata, **facts}
    return row | ({"broker_default_queue_type": "mirrored"} if mirrored else {})


def _rabbitmq_policies(export: PolicyExport) -> list[tuple[Row, Row]]:
    """Each with the fields that only our import reads."""
    stand_ins = [(_policy_row(each), {"broker_stand_in": True}) for each in export.stand_ins]
    return [*((_policy_row(each), _rank(each)) for each in export.unchanged), *stand_ins]


def _policy_row(policy: Policy) -> Row:
    return {
        "name": policy.name,
        "pattern": policy.pattern,
        "apply-to": policy.apply_to,
        "priority": policy.priority,
        "definition": names.plain(policy.definition),
    }


def _rank(policy: Policy) -> Row:
    return {"broker_rank": policy.rank} if policy.rank else {}


def _queue_row(queue: QueueDefinition, target: Target) -> Row:
    arguments = {**queue.arguments, "x-queue-type": queue.type}
    refused = list(_NOT_FOR_QUORUM if queue.type == "quorum" else _NOT_FOR_CLASSIC)
    if queue.type == "mirrored":
        refused.append("x-queue-type")
    if arguments.get("x-queue-leader-locator") not in _LOCATORS or (
        queue.type != "quorum" and target.major != 4
    ):
        refused.append("x-queue-leader-locator")
    if arguments.get("x-delivery-limit") == -1 and target.major == 3:
        refused.append("x-delivery-limit")  # There it is a limit that the first return exceeds.
    row: Row = {"name": queue.name, "durable": queue.durable, "auto_delete": queue.auto_delete}
    row |= argument_fields(arguments, refused)
    row["arguments"].setdefault("x-queue-type", "classic")
    rules_type = queue.rules_type or queue.type
    if queue.policy_exceptions or {queue.declared_type, rules_type} != {queue.type}:
        row["broker_conversion"] = {
            "declared_type": queue.declared_type,
            "rules_type": rules_type,
            "policy_exceptions": [each._asdict() for each in queue.policy_exceptions],
        }
    return row


def _binding_row(binding: Binding) -> Row:
    row = {
        "source": binding.source,
        "destination": binding.destination,
        "destination_type": binding.destination_type,
        "routing_key": names.plain(binding.key),
    }
    if row["routing_key"].encode() != binding.key:
        row["broker_exact_routing_key"] = b64encode(binding.key).decode()
    return row | argument_fields(binding.arguments)
