"""What a session can ask of the broker, besides publishing and consuming.

Importing a module registers its operations, so all of them are imported here.
"""

from broker.admin import (
    accounts,
    backups,
    browsing,
    clients,
    definitions,
    exchanges,
    handover,
    limits,
    lookups,
    nodes,
    overview,
    policies,
    queues,
    replicas,
)
from broker.admin.registry import perform

__all__ = [
    "accounts",
    "backups",
    "browsing",
    "clients",
    "definitions",
    "exchanges",
    "handover",
    "limits",
    "lookups",
    "nodes",
    "overview",
    "perform",
    "policies",
    "queues",
    "replicas",
]
