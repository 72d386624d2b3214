"""What a session can ask of the broker, besides publishing and consuming.

Importing a module registers its operations, so all of them are imported here.
"""

from broker.admin import (
    accounts,
    backups,
    browsing,
    clients,
    dead_letter_routes,
    definitions,
    edits,
    exchanges,
    handover,
    limits,
    lookups,
    nodes,
    overview,
    policies,
    policy_preview,
    queues,
    replicas,
)
from broker.admin.registry import perform

__all__ = [
    "accounts",
    "backups",
    "browsing",
    "clients",
    "dead_letter_routes",
    "definitions",
    "edits",
    "exchanges",
    "handover",
    "limits",
    "lookups",
    "nodes",
    "overview",
    "perform",
    "policies",
    "policy_preview",
    "queues",
    "replicas",
]
