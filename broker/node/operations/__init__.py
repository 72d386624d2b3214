"""What a session can ask of the broker, besides publishing and consuming.

Importing a module registers its operations, so all of them are imported here.
"""

from broker.node.operations import (
    accounts,
    browsing,
    clients,
    definitions,
    exchanges,
    lookups,
    nodes,
    overview,
    policies,
    queues,
    removal,
    replicas,
)
from broker.node.operations.registry import perform

__all__ = [
    "accounts",
    "browsing",
    "clients",
    "definitions",
    "exchanges",
    "lookups",
    "nodes",
    "overview",
    "perform",
    "policies",
    "queues",
    "removal",
    "replicas",
]
