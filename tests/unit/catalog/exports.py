"""Definitions as RabbitMQ exports them."""

import hashlib
from base64 import b64encode

PASSWORD = "pässword"


def rabbitmq_hash(password):
    return b64encode(b"salt" + hashlib.sha256(b"salt" + password.encode()).digest()).decode()


def rabbitmq_export():
    """In the shape that RabbitMQ 4 writes."""
    shop, lasting = {"vhost": "shop"}, {"vhost": "shop", "durable": True, "auto_delete": False}
    bound = shop | {"source": "sales", "destination_type": "queue", "arguments": {}}
    return {
        "rabbit_version": "4.2.5",
        "users": [
            {
                "name": "clerk",
                "password_hash": rabbitmq_hash(PASSWORD),
                "hashing_algorithm": "rabbit_password_hashing_sha256",
                "tags": ["management"],
                "limits": {},
            }
        ],
        "vhosts": [{"name": "shop", "metadata": {"default_queue_type": "quorum"}}],
        "permissions": [shop | {"user": "clerk", "configure": "", "write": ".*", "read": ".*"}],
        "topic_permissions": [
            shop | {"user": "clerk", "exchange": "sales", "write": "^sale", "read": ""}
        ],
        "global_parameters": [{"name": "internal_cluster_id", "value": "x"}],
        "policies": [shop | {"name": "cap", "pattern": "", "definition": {"max-length": 9}}],
        "queues": [
            lasting | {"name": "zamówienia", "arguments": {}},
            lasting | {"name": "receipts", "arguments": {"x-queue-type": "classic"}},
        ],
        "exchanges": [lasting | {"name": "sales", "type": "topic", "arguments": {}}],
        "bindings": [
            bound | {"destination": "zamówienia", "routing_key": "sale.*"},
            bound | {"destination": "receipts", "routing_key": "#"},
        ],
    }
