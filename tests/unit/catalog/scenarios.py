"""Random definitions, and how RabbitMQ would choose policies for them."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

from broker.catalog import commands
from broker.catalog.definitions import TopicPermission
from broker.catalog.exchange_rules import new_binding
from broker.catalog.policy_rules import new_policy
from broker.catalog.rabbitmq_import import DefinitionsReader
from broker.protocol.documents import read_json
from broker.protocol.errors import PreconditionFailed
from tests.unit.catalog.driver import Driver

TYPES = ["classic", "mirrored", "quorum"]
NAMES = ["a", "ab", "b.c", "bxc", "c", "ca (é)"]
PATTERNS = ["", "", "^a", "b", "c$"]
TARGETS = ["all", "all", "queues", "queues", "classic_queues", "quorum_queues", "exchanges"]
CEILINGS = [
    *({"max-length": 5}, {"max-length": 9}, {"message-ttl": 7000}, {"expires": 9_000_000}),
    *({"delivery-limit": 3}, {"delivery-limit": -1}, {"overflow": "reject-publish"}),
    *({"ha-mode": "all"}, {"ha-mode": "exactly", "ha-params": 2}, {"queue-version": 2}),
    {"max-in-memory-length": 4},
]
RULES = [
    *CEILINGS,
    *({"dead-letter-exchange": "dlx"}, {"dead-letter-strategy": "at-least-once"}),
    *({"overflow": "reject-publish-dlx"}, {"queue-mode": "lazy"}, {"consumer-timeout": 600_000}),
    *({"queue-leader-locator": "balanced"}, {"queue-master-locator": "min-masters"}),
    *({"alternate-exchange": "one"}, {"alternate-exchange": "two"}),
]
OWN_RULES = [{"retry-backoff": [1, 2]}, {"dedup-window": 5}]
ARGUMENTS = [
    *({"x-overflow": "drop-head"}, {"x-overflow": "reject-publish-dlx"}, {"x-max-length": 7}),
    *({"x-expires": 8_000_000}, {"x-delivery-limit": 2}, {"x-single-active-consumer": True}),
    *({"x-max-priority": 3}, {"x-queue-leader-locator": "balanced"}),
]
VALUES = [
    *(float("nan"), float("inf"), -float("inf"), -0.0, 1.0, 1, 2**63 - 1, True, None, "", "nan"),
    *("\udcff", "\ufffd", "\x00", b"text", b"\xff", Decimal("1.50"), [], {}),
    datetime(2020, 1, 1, tzinfo=UTC),
]
KEYS = ["k", "", "é", "\udcff", "\udcfe", "\ufffd"]


def merged(random, choices, low=0):
    parts = random.sample(choices, random.randint(low, 3))
    table = {key: value for part in parts for key, value in part.items()}
    if table.get("ha-mode") == "all":
        table.pop("ha-params", None)
    return table


def odd_table(random, depth=0):
    def value():
        if depth < 2 and random.random() < 0.3:
            inner = odd_table(random, depth + 1)
            return random.choice([inner, list(inner.values())])
        return random.choice(VALUES)

    return {key: value() for key in random.sample(KEYS, random.randint(0, 3))}


def set_random_policy(driver, random):
    operator = random.random() < 0.25
    rules = merged(random, CEILINGS if operator else RULES + OWN_RULES, 1)
    rule = random.choice(PATTERNS), rules, random.randint(0, 2), random.choice(TARGETS)
    name = random.choice(["named", "defaults", *"pqrstu"])
    driver.apply(commands.set_policy("/", new_policy(name, *rule, operator=operator)))


def convert(driver, queue_id, type):
    """Unless a policy mirrors it, and it is to be classic."""
    with suppress(PreconditionFailed):
        driver.apply(commands.convert_queue(queue_id, type, ["node"]))


def random_cluster(random):
    driver = Driver()
    driver.apply(commands.SetPassword("admin", "scrypt$2$1$1$c2FsdA==$a2V5"))
    topics = TopicPermission("^{username}", "")
    driver.apply(commands.set_topic_permission("admin", "/", random.choice(NAMES), topics))
    for _ in range(random.randint(0, 7)):
        set_random_policy(driver, random)
    for name in NAMES:
        arguments = merged(random, ARGUMENTS) | odd_table(random)
        queue_id = driver.queue(name, arguments, type=random.choice(TYPES))
        if random.random() < 0.3:
            convert(driver, queue_id, random.choice(TYPES))
        driver.exchange(name, random.choice(["direct", "headers"]), arguments=odd_table(random))
        for _ in range(2):
            binding = new_binding(name, name, "queue", random.choice(KEYS), odd_table(random))
            driver.apply(commands.Bind("/", binding))
    return driver


def imported(document, nodes=None, vhost=None, driver=None):
    """A catalog with this in it, by way of strict JSON, and the warnings."""
    driver = driver or Driver()
    reader = DefinitionsReader(driver.catalog, vhost, nodes)
    list(reader.read(read_json(json.dumps(document, allow_nan=False).encode())))
    driver.index += len(reader.bundle.queues)
    driver.apply(commands.merge(reader.bundle))
    return driver.catalog, reader.warnings


_STREAM_KEYS = {"max-age", "initial-cluster-size"}
_NOT_CLASSIC = {
    "delivery-limit",
    "dead-letter-strategy",
    "target-group-size",
    "max-in-memory-length",
}
_NOT_QUORUM = {"ha-mode", "queue-mode", "queue-master-locator"}


def rabbitmq_chooses(policies, name, kind, major):
    """The first row of the highest priority. `kind` is classic, quorum or exchange."""
    targets = ["all", "exchanges"] if kind == "exchange" else ["all", "queues", f"{kind}_queues"]
    unfit = {
        "classic": _STREAM_KEYS | _NOT_CLASSIC | ({"queue-leader-locator"} if major < 4 else set()),
        "quorum": _STREAM_KEYS | _NOT_QUORUM,
        "exchange": set(),
    }[kind]
    fitting = [
        row
        for row in policies
        if row["apply-to"] in targets
        and unfit.isdisjoint(dict(row["definition"]))
        and re.search(row["pattern"], name)
    ]
    return max(fitting, key=lambda row: row["priority"], default=None)


def carried(definition, kind, with_mirrors=True):
    """The keys of a definition that make a difference, and that both brokers have for the kind."""
    keys = ["max-length", "message-ttl", "expires", "overflow", "dead-letter-exchange"]
    keys += ["consumer-timeout"]
    if kind == "quorum":
        keys += ["delivery-limit", "dead-letter-strategy"]
    elif with_mirrors:
        keys += ["ha-mode", *(["ha-params"] if definition.get("ha-mode") != "all" else [])]
    defaults = (-1, 2**31 - 1, "at-most-once", None)
    return {key: definition[key] for key in keys if definition.get(key) not in defaults}


def behaviour(definition, arguments, kind, with_mirrors, ours=None):
    """`carried`, with the arguments that can beat a policy. `ours` are a queue's settings here,
    and without them RabbitMQ's rules decide."""
    found = carried(definition, kind, with_mirrors)
    by_policy, by_argument = found.get("overflow"), arguments.get("x-overflow")
    theirs = (by_policy or by_argument) if kind == "quorum" else (by_argument or by_policy)
    overflow = ours.overflow if ours else theirs or "drop-head"
    if kind == "quorum" and overflow == "reject-publish-dlx":
        overflow = "reject-publish" if ours else "drop-head"
    expiries = [each for each in (found.get("expires"), arguments.get("x-expires")) if each]
    expires = expiries[:1] if kind == "quorum" and with_mirrors and not ours else expiries
    return found | {"overflow": overflow, "expires": min(expires, default=None)}
