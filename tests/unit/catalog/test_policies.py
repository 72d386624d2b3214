import pytest

from broker.catalog import commands
from broker.catalog.definitions import Mirroring
from broker.catalog.policy_rules import new_policy
from broker.protocol.errors import PreconditionFailed
from broker.queues.settings import QueueSettings
from tests.unit.catalog.driver import definition, owner_named

LIMIT = {"max-length": 1}
ALL = {"ha-mode": "all"}


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ({"name": ""}, "policy name"),
        ({"pattern": "("}, "invalid pattern '\\(': missing \\)"),
        ({"pattern": r"(a)\1"}, "back-references"),
        ({"pattern": "a" * 5000}, "at most 4096 bytes"),
        ({"pattern": "\\pL{1000}" * 100}, "too large"),
        ({"pattern": "\udcff"}, "UTF-8"),
        ({"priority": 2**63}, "priority"),
        ({"apply_to": "streams"}, "apply-to"),
        ({"definition": {}}, "empty"),
        ({"definition": {"max-lenght": 1}}, "'max-lenght' is not a recognised"),
        ({"definition": {"max-priority": 1}}, "not a recognised"),
        ({"definition": {"max-length": "1"}}, "for max-length, expected an integer"),
        ({"definition": {"alternate-exchange": 1}}, "expected a string"),
        ({"definition": {"ha-mode": "some"}}, "one of all, exactly, nodes"),
        ({"definition": {"ha-mode": ["all"]}}, "one of all, exactly, nodes"),
        ({"definition": {"ha-mode": "all", "ha-params": 2}}, "expected none"),
        ({"definition": {"ha-mode": "exactly"}}, "ha-params.*at least 1, got none"),
        ({"definition": {"ha-mode": "exactly", "ha-params": 0}}, "at least 1"),
        ({"definition": {"ha-mode": "nodes", "ha-params": []}}, "node names"),
        ({"definition": {"ha-mode": "nodes", "ha-params": "a"}}, "node names"),
        ({"definition": {"ha-mode": "nodes", "ha-params": [1]}}, "node names"),
        ({"definition": {"ha-sync-mode": "automatic"}}, "needs ha-mode"),
        ({"definition": {"ha-params": 2}}, "needs ha-mode"),
        ({"definition": ALL | {"ha-promote-on-failure": "never"}}, "always, when-synced"),
    ],
)
def test_an_invalid_policy_is_refused_with_the_reason(given, text, capfd):
    with pytest.raises(PreconditionFailed, match=text):
        new_policy(**{"name": "p", "pattern": "", "definition": LIMIT} | given)
    assert capfd.readouterr().err == ""


def test_a_pattern_that_would_backtrack_for_ever_is_answered(driver):
    driver.policy(LIMIT, pattern="^(a+)+$")
    assert driver.catalog.policy_of(definition("a" * 200 + "!")) is None
    assert driver.catalog.policy_of(definition("a" * 200)).name == "p"


def test_a_policy_applies_live_and_reports_only_the_queues_it_touches(driver):
    catalog = driver.catalog
    orders, mail, _ = driver.queue("my.orders"), driver.queue("mail"), driver.queue("other")
    assert catalog.settings(orders) == QueueSettings()
    assert catalog.mirroring(orders) is None
    catalog.take_changed_queues()
    driver.policy(LIMIT | ALL, pattern="order")
    assert catalog.take_changed_queues() == [orders]
    assert (catalog.settings(orders).length_max, catalog.mirroring(orders).mode) == (1, "all")
    driver.policy(LIMIT, pattern="^mail$")
    assert catalog.take_changed_queues() == [orders, mail]
    assert (catalog.settings(orders).length_max, catalog.settings(mail).length_max) == (None, 1)
    driver.apply(commands.delete_policy("/", "p"))
    assert catalog.take_changed_queues() == [mail]
    assert catalog.settings(mail) == QueueSettings()


def test_one_policy_wins_whole_by_priority_and_then_by_name(driver):
    driver.policy({"message-ttl": 5}, "a", priority=-1)
    driver.policy({"max-length": 3}, "c")
    driver.policy({"max-length": 2}, "b")
    assert driver.catalog.settings(driver.queue()) == QueueSettings(length_max=2)


@pytest.mark.parametrize(
    ("rules", "apply_to", "types"),
    [
        (LIMIT, "all", ["classic", "mirrored", "quorum"]),
        (LIMIT, "queues", ["classic", "mirrored", "quorum"]),
        (LIMIT, "classic_queues", ["classic", "mirrored"]),
        (LIMIT, "quorum_queues", ["quorum"]),
        (LIMIT, "exchanges", []),
        (LIMIT | ALL, "all", ["classic", "mirrored"]),
        (LIMIT | {"queue-mode": "lazy"}, "queues", ["classic", "mirrored"]),
    ],
)
def test_which_types_a_policy_matches(driver, rules, apply_to, types):
    driver.policy({"expires": 1}, "fallback", priority=-1)
    driver.policy(rules, apply_to=apply_to)
    for type in ("classic", "mirrored", "quorum"):
        policy = driver.catalog.policy_of(definition(type=type))
        assert policy.name == ("p" if type in types else "fallback")


@pytest.mark.parametrize(
    ("type", "option", "argument", "policy", "field", "merged"),
    [
        ("classic", "message-ttl", 0, 5, "message_ttl_ms", 0),
        ("classic", "expires", 9, 5, "expires_ms", 5),
        ("quorum", "max-length", 9, 0, "length_max", 0),
        ("quorum", "max-length-bytes", 4, 5, "bytes_max", 4),
        ("classic", "delivery-limit", -1, 5, "delivery_limit", 5),
        ("quorum", "delivery-limit", -1, -1, "delivery_limit", None),
        ("classic", "delivery-limit", 1, 5, "shows_delivery_count", True),
        ("classic", "overflow", "drop-head", "reject-publish", "overflow", "drop-head"),
        ("quorum", "overflow", "drop-head", "reject-publish-dlx", "overflow", "reject-publish-dlx"),
        ("quorum", "dead-letter-exchange", "", "dlx", "dead_letter_exchange", ""),
        ("classic", "consumer-timeout", 9, 5, "consumer_timeout_ms", 9),
    ],
)
def test_arguments_merge_with_a_policy(driver, type, option, argument, policy, field, merged):
    driver.policy({option: policy})
    queue_id = driver.queue(type=type, arguments={f"x-{option}": argument})
    assert getattr(driver.catalog.settings(queue_id), field) == merged


def test_what_a_quorum_queue_has_by_default(driver):
    assert driver.catalog.settings(driver.queue(type="quorum")) == QueueSettings(
        priority_max=31,
        priority_default=4,
        persists_all=True,
        keeps_deliveries=True,
        shows_delivery_count=True,
    )


@pytest.mark.parametrize("type", ["classic", "mirrored", "quorum"])
def test_declared_options_mean_the_same_on_every_type(driver, type):
    arguments = {"x-max-priority": 9, "x-single-active-consumer": True}
    settings = driver.catalog.settings(driver.queue(type=type, arguments=arguments))
    assert (settings.priority_max, settings.priority_default) == (9, 0)
    assert settings.single_active_consumer


def test_at_least_once_needs_an_exchange_and_an_overflow_that_refuses(driver):
    rules = {
        "dead-letter-strategy": "at-least-once",
        "dead-letter-exchange": "dlx",
        "overflow": "reject-publish",
    }
    queue_id = driver.queue()
    for left_out in (*rules, None):
        driver.policy({key: value for key, value in rules.items() if key != left_out})
        assert driver.catalog.settings(queue_id).keeps_unroutable_dead_letters == (left_out is None)


@pytest.mark.parametrize(
    ("rules", "mirroring"),
    [
        (ALL, Mirroring("all", 0, (), True, False, False)),
        ({"ha-mode": "exactly", "ha-params": 2}, Mirroring("exactly", count=2)),
        ({"ha-mode": "nodes", "ha-params": ("b", "a", "b")}, Mirroring("nodes", names=("b", "a"))),
        (ALL | {"ha-sync-mode": "manual"}, Mirroring("all", automatic_sync=False)),
        (
            ALL | {"ha-promote-on-failure": "always"},
            Mirroring("all", promote_unsynced_on_failure=True),
        ),
        (
            ALL | {"ha-promote-on-shutdown": "always"},
            Mirroring("all", promote_unsynced_on_shutdown=True),
        ),
        (
            ALL | {"ha-promote-on-shutdown": "always", "ha-promote-on-failure": "when-synced"},
            Mirroring("all", promote_unsynced_on_failure=False),
        ),
    ],
)
def test_ha_keys_mirror_all_but_exclusive_and_quorum_queues(driver, rules, mirroring):
    driver.policy(rules)
    mirroring_of = driver.catalog.mirroring_of
    assert mirroring_of(definition(durable=False)) == mirroring
    assert mirroring_of(definition(type="mirrored")) == mirroring
    assert mirroring_of(definition(type="quorum")) is None
    assert mirroring_of(definition(type="mirrored", owner=owner_named(b"me"))) is None


def test_a_queue_declared_mirrored_stays_so_under_an_unrelated_policy(driver):
    driver.policy(LIMIT)
    queue = definition(type="mirrored")
    assert driver.catalog.mirroring_of(queue) == Mirroring("all", automatic_sync=True)
    assert driver.catalog.effective_definition(queue).items() >= (LIMIT | ALL).items()


def test_the_leader_locator_comes_from_an_argument_or_else_a_policy(driver):
    locator_of = driver.catalog.leader_locator_of
    assert locator_of(definition()) is None
    driver.policy({"queue-master-locator": "min-masters"})
    assert locator_of(definition()) == "balanced"
    assert locator_of(definition("q", {"x-queue-leader-locator": "client-local"})) == "client-local"
    assert locator_of(definition(owner=owner_named(b"me"))) == "client-local"


@pytest.mark.parametrize(
    ("own", "imposed", "merged"),
    [
        ({"max-length": 1, "expires": 9}, {"max-length": 2}, {"max-length": 1, "expires": 9}),
        ({"delivery-limit": -1}, {"delivery-limit": 5}, {"delivery-limit": 5}),
        ({"overflow": "drop-head"}, {"overflow": "reject-publish"}, {"overflow": "reject-publish"}),
        (ALL, {"ha-mode": "exactly", "ha-params": 2}, ALL),
    ],
)
def test_an_operator_policy_is_laid_over_the_other(driver, own, imposed, merged):
    driver.policy(own)
    driver.policy(imposed, operator=True)
    assert driver.catalog.effective_definition(definition()) == merged
    driver.apply(commands.delete_policy("/", "p", operator=True))
    assert driver.catalog.effective_definition(definition()) == own
