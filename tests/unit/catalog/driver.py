"""A catalog driven as a node drives it: every command goes through msgpack first."""

import msgpack

from broker.catalog import commands
from broker.catalog.catalog import Catalog
from broker.catalog.definitions import Owner
from broker.catalog.exchange_rules import new_binding, new_exchange
from broker.catalog.policy_rules import new_policy
from broker.catalog.queue_rules import new_queue
from broker.protocol.tables import encode_table
from broker.records import flatten


def through_msgpack(value):
    return msgpack.unpackb(msgpack.packb(value, default=flatten), use_list=False)


def owner_named(client_id, session=1):
    return Owner(client_id, "node", 1, session)


def definition(name="q", arguments=None, *, vhost="/", owner=None, **given):
    defaults = {
        "type": None,
        "durable": True,
        "exclusive": owner is not None,
        "auto_delete": False,
        "server_named": False,
        "default_type": "classic",
    }
    return new_queue(vhost, name, arguments=arguments, **defaults | given)._replace(owner=owner)


class Driver:
    def __init__(self):
        self.catalog = Catalog()
        self.index = 0
        self.apply(commands.initialise("admin", "hash"))

    def apply(self, command):
        self.index += 1
        return self.catalog.apply(self.index, through_msgpack(command))

    def queue(self, *args, **given):
        return self.apply(commands.declare_queue(definition(*args, **given)))[0]

    def exchange(self, name, type="direct", **given):
        self.apply(commands.declare_exchange("/", new_exchange("/", name, type=type, **given)))

    def bind(self, source, queue, key="", arguments=None):
        """Declares the queue too."""
        self.queue(queue)
        self.apply(commands.Bind("/", new_binding(source, queue, "queue", key, arguments)))

    def unbind(self, source, queue, key="", arguments=None):
        self.apply(commands.Unbind("/", new_binding(source, queue, "queue", key, arguments)))

    def link(self, source, exchange, key=""):
        self.apply(commands.Bind("/", new_binding(source, exchange, "exchange", key)))

    def policy(self, rules, name="p", pattern="", **given):
        self.apply(commands.set_policy("/", new_policy(name, pattern, rules, **given)))

    def route(self, exchange, *keys, headers=None):
        ids = self.catalog.route("/", exchange, keys or [""], encode_table(headers or {}))
        return sorted(self.catalog.queues[queue_id].name for queue_id in ids)
