"""A program written from the manual of 0.1, and run with that release's client.

`fill URL` stores every queue type with every feature. `empty URL` takes all of it out again, and
prints what it saw as JSON.
"""

import json
import sys

from broker.client.blocking import connect

TYPES = "classic", "mirrored", "quorum"
DAY_MS = 86_400_000
PROPERTIES = {
    "headers": {"région": "eu", "nested": {"list": [1, 2.5, None, True]}, "raw": b"\xff\x00"},
    "content_type": "text/plain",
    "content_encoding": "utf-8",
    "priority": 3,
    "correlation_id": "c",
    "reply_to": "r",
    "expiration": DAY_MS,
    "message_id": "m",
    "timestamp": 1_700_000_000,
    "type": "t",
    "user_id": "guest",
    "app_id": "a",
}
SHOWN = (
    *("type", "durable", "auto_delete", "arguments", "policy", "messages_ready"),
    *("messages_delayed", "messages_dead_lettering", "messages_unacknowledged"),
)


def numbered(count):
    return [b"%d" % number * 20 for number in range(count)]


def fill_definitions(client):
    client.call("vhost.add", name="tenant é", default_queue_type="quorum")
    client.call("user.add", name="ada", password="lovelace", tags=["monitoring"])
    client.call("user.add", name="gone", password="forgotten")
    client.call("user.delete", name="gone")
    client.call("permission.set", user="ada", configure="^$", write="^news", read=".*")
    for kind in "direct", "fanout", "topic", "headers":
        client.declare_exchange(kind, type=kind, arguments={"alternate-exchange": "amq.fanout"})
    client.declare_exchange("inner", type="topic", internal=True).bind("topic", routing_key="in.#")
    client.declare_exchange("failed", type="fanout")
    client.declare_queue("failed", type="quorum").bind("failed")
    for name, definition in {
        "all": {"ha-mode": "all", "ha-sync-mode": "automatic"},
        "exactly": {"ha-mode": "exactly", "ha-params": 2, "max-length": 50},
        "nodes": {"ha-mode": "nodes", "ha-params": ["node2", "node3"], "message-ttl": DAY_MS},
    }.items():
        client.call("policy.set", name=name, pattern=f"^ha-{name}$", definition=definition)
        client.declare_queue(f"ha-{name}", node="node2").publish_many(numbered(60))


def fill_queues(client, kind):
    def declare(feature, **arguments):
        arguments = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
        return client.declare_queue(f"{kind} {feature}", type=kind, arguments=arguments)

    declare("empty", expires=DAY_MS, single_active_consumer=True, consumer_timeout=DAY_MS)

    plain = declare("plain")
    plain.bind("direct", routing_key=kind)
    plain.bind("inner", routing_key="*.b")
    plain.bind("headers", arguments={"x-match": "any", "colour": "red"})
    for _ in range(30):
        plain.publish_many(numbered(10))
    held = [plain.get() for _ in range(200)]
    for position, message in enumerate(held):
        message.ack() if position % 7 else message.nack()
    plain.publish(b"every property", **PROPERTIES)
    plain.publish_many([b"", bytes(range(256)) * 8192])

    mixed = declare("mixed")
    mixed.publish(b"transient", persistent=False)
    mixed.publish(b"persistent")

    purged = declare("purged")
    purged.publish_many(numbered(50))
    purged.purge()
    purged.publish(b"after the purge")

    declare("deleted").publish(b"of the first queue by this name")
    client.queue(f"{kind} deleted").delete()
    declare("deleted").publish(b"of the second")

    declare("priorities", max_priority=5).publish_many(
        (b"%d" % number, {"priority": number % 7}) for number in range(30)
    )
    declare("capped", max_length=5, dead_letter_exchange="failed").publish_many(numbered(8))
    declare("full", max_length_bytes=100, overflow="reject-publish").publish_many(numbered(5))

    retried = declare("retried", delivery_limit=2, dead_letter_exchange="failed")
    retried.publish_many([b"used up", b"tried once", b"untried"])
    for _ in range(4):
        retried.get().nack()

    waiting = declare("waiting", retry_backoff=[DAY_MS], message_ttl=2 * DAY_MS)
    waiting.publish(b"backed off")
    waiting.get().nack()
    waiting.publish(b"delayed", delay=DAY_MS)
    waiting.publish_many([b"first", b"second"], order_key="k")

    unique = declare("unique", dedup_window=DAY_MS)
    unique.publish_many([(b"consumed", {"message_id": "a"}), (b"kept", {"message_id": "b"})])
    unique.get().ack()

    strategy = {"dead_letter_strategy": "at-least-once", "overflow": "reject-publish"}
    stuck = declare("stuck", dead_letter_exchange="late", dead_letter_routing_key=kind, **strategy)
    stuck.publish(b"a dead letter without a route")
    stuck.get().nack(requeue=False)

    for target in TYPES:
        if target != kind:
            converted = declare(f"to {target}")
            converted.publish_many(numbered(20))
            converted.convert(target)
            converted.publish(b"after the conversion")


def fill(url):
    with connect(url) as client:
        fill_definitions(client)
        for kind in TYPES:
            fill_queues(client, kind)
    with connect(f"{url}tenant%20%C3%A9") as client:
        client.declare_queue("of the tenant").publish(b"hers")


def describe(message):
    fields = "body", "exchange", "routing_key", "persistent", *PROPERTIES
    return {field: repr(getattr(message, field)) for field in fields}


def empty_queue(queue):
    shown = queue.show()
    seen = {field: shown[field] for field in SHOWN}
    seen["peeked"] = [(each.state, describe(each)) for each in queue.peek(3)]
    seen["taken"] = []
    while queue.show()["messages_ready"]:
        message = queue.get()
        seen["taken"].append(describe(message))
        message.ack()
    return seen


def empty(url):
    with connect(url.replace("guest:guest", "ada:lovelace")) as client:
        assert client.queue("failed").show()["messages"]
    with connect(url) as client:
        seen = {name: client.call(f"{name}.list") for name in ("user", "permission", "policy")}
        seen |= {name: client.call(f"{name}.list") for name in ("vhost", "exchange", "binding")}
        for kind in TYPES:
            client.exchange("direct").publish(b"routed", routing_key=kind, mandatory=True)
            client.queue(f"{kind} unique").publish_many(
                (name.encode(), {"message_id": name}) for name in "abc"
            )
        client.exchange("topic").publish(b"by two hops", routing_key="in.b", mandatory=True)
        client.exchange("headers").publish(b"by header", headers={"colour": "red"}, mandatory=True)
        names = [queue["name"] for queue in client.call("queue.list")]
        seen["queues"] = {name: empty_queue(client.queue(name)) for name in names}
        client.declare_exchange("late", type="fanout")
        late = client.declare_queue("late")
        late.bind("late")
        with late.consume() as messages:
            letters = [describe(next(messages)) for _ in TYPES]
        seen["late"] = sorted(letters, key=lambda letter: letter["routing_key"])
    with connect(f"{url}tenant%20%C3%A9") as client:
        seen["tenant"] = empty_queue(client.queue("of the tenant"))
    json.dump(seen, sys.stdout)


if __name__ == "__main__":
    {"fill": fill, "empty": empty}[sys.argv[1]](sys.argv[2])
