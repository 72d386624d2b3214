"""Writes RabbitMQ's definitions JSON.

RabbitMQ 4 refuses a file with settings that it lacks, but ignores fields that it does not know.
So those settings travel in fields named `broker_*`, which only our import reads.
"""

from collections.abc import Callable
from typing import Any

from broker.catalog import names, passwords
from broker.catalog.catalog import Catalog
from broker.catalog.definitions import Policy, QueueDefinition, User
from broker.catalog.exchange_rules import BUILT_IN_EXCHANGES
from broker.catalog.vhost import VirtualHost

Row = dict[str, Any]

_RABBITMQ_POLICY_KEYS = (
    *("message-ttl", "expires", "max-length", "max-length-bytes", "overflow", "delivery-limit"),
    *("dead-letter-exchange", "dead-letter-routing-key", "dead-letter-strategy"),
    *("consumer-timeout", "queue-leader-locator", "queue-mode", "queue-version"),
    *("max-in-memory-length", "max-in-memory-bytes", "alternate-exchange"),
)
_NOT_FOR_QUORUM = ("x-max-priority", "x-queue-mode", "x-queue-version", "x-queue-master-locator")
_NOT_FOR_CLASSIC = (
    *("x-delivery-limit", "x-dead-letter-strategy", "x-quorum-initial-group-size"),
    *("x-max-in-memory-length", "x-max-in-memory-bytes"),
)
_LOCATORS = ("client-local", "balanced")


def export_cluster(catalog: Catalog) -> Row:
    vhosts = [catalog.vhosts[name] for name in sorted(catalog.vhosts)]
    document: Row = {
        "users": [user_row(catalog.users[name]) for name in sorted(catalog.users)],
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
        for section, rows in export_vhost(catalog, vhost).items():
            document.setdefault(section, []).extend({"vhost": vhost.name} | row for row in rows)
    return document


def export_vhost(catalog: Catalog, vhost: VirtualHost) -> Row:
    """Leaves out exclusive and server-named queues, which belong to their clients."""
    queues = {
        name: catalog.queues[queue_id]
        for name, queue_id in sorted(vhost.queue_ids.items())
        if catalog.queues[queue_id].owner is None and not name.startswith(names.RESERVED_PREFIX)
    }
    policies = [_policy_row(vhost.policies[name]) for name in sorted(vhost.policies)]
    return {
        "parameters": [],
        "policies": [row for row in policies if row["definition"]],
        "broker_policies": [row for row in policies if not row["definition"]],
        "queues": [_queue_row(queue) for queue in queues.values()],
        "exchanges": [
            {
                "name": name,
                "type": exchange.type,
                "durable": exchange.durable,
                "auto_delete": exchange.auto_delete,
                "internal": exchange.internal,
                "arguments": names.plain(exchange.arguments),
            }
            for name, exchange in sorted(vhost.exchanges.items())
            if exchange not in BUILT_IN_EXCHANGES
        ],
        "bindings": [
            {
                "source": binding.source,
                "destination": binding.destination,
                "destination_type": binding.destination_type,
                "routing_key": names.plain(binding.key),
                "arguments": names.plain(binding.arguments),
            }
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


def user_row(user: User) -> Row:
    encoded, algorithm = passwords.for_rabbitmq(user.password_hash)
    row = {"name": user.name, "tags": list(user.tags), "limits": {}}
    row |= {"password_hash": encoded, "hashing_algorithm": algorithm}
    if user.password_hash and not encoded:
        row["broker_password_hash"] = user.password_hash
    return row


def _vhost_row(vhost: VirtualHost) -> Row:
    mirrored = vhost.default_queue_type == "mirrored"
    facts = {"default_queue_type": "classic" if mirrored else vhost.default_queue_type}
    row = {"name": vhost.name, "metadata": {"description": "", "tags": [], **facts}, **facts}
    return row | ({"broker_default_queue_type": "mirrored"} if mirrored else {})


def _split(field: str, table: Row, rabbitmq_takes: Callable[[str], bool]) -> Row:
    def takes(key: str) -> bool:
        return rabbitmq_takes(key) and not (
            key.endswith("-locator") and table[key] not in _LOCATORS
        )

    row = {field: {key: value for key, value in table.items() if takes(key)}}
    if ours := {key: value for key, value in table.items() if not takes(key)}:
        row[f"broker_{field}"] = ours
    return row


def _policy_row(policy: Policy) -> Row:
    return {
        "name": policy.name,
        "pattern": policy.pattern,
        "apply-to": policy.apply_to,
        "priority": policy.priority,
        **_split("definition", names.plain(policy.definition), _RABBITMQ_POLICY_KEYS.__contains__),
    }


def _queue_row(queue: QueueDefinition) -> Row:
    refused = list(_NOT_FOR_QUORUM if queue.type == "quorum" else _NOT_FOR_CLASSIC)
    if queue.type == "mirrored":
        refused.append("x-queue-type")
    arguments = names.plain(queue.arguments) | {"x-queue-type": queue.type}
    row: Row = {"name": queue.name, "durable": queue.durable, "auto_delete": queue.auto_delete}
    row |= _split("arguments", arguments, lambda key: key not in refused)
    row["arguments"].setdefault("x-queue-type", "classic")
    return row
