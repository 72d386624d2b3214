import copy
import random
from decimal import Decimal

import pytest

from broker.catalog import commands
from broker.catalog.catalog import Catalog
from broker.catalog.definitions import Permission
from broker.catalog.exchange_rules import new_binding, new_exchange
from broker.catalog.matchers import MATCHERS
from broker.catalog.policy_rules import new_policy
from broker.protocol.errors import BrokerError, NotFound, PreconditionFailed
from broker.protocol.tables import encode_table
from tests.unit.catalog.driver import Driver, definition, owner_named, through_msgpack

EVERYTHING = Permission(".*", ".*", ".*")
NAMES = ["a", "b", "c"]
KEYS = ["", "a", "#", "*.a", "\udcff"]
TABLES = [{}, {"n": Decimal("1.5")}, {"x-match": "any", "n": float("nan")}, {"x-match": []}]


def random_command(chance, catalog):
    """Any command that an operation can build, over few enough names that they collide."""
    pick, flip = chance.choice, lambda: chance.random() < 0.5
    vhost, name, user = pick(["/"] * 6 + ["v"]), pick(NAMES), pick(["admin", "u"])
    queue_id, owner = pick([0, *catalog.queues]), pick([None, None, owner_named(b"me")])
    alternate = pick([{}, {"alternate-exchange": pick(["", *NAMES])}])
    exchange = new_exchange(
        vhost, name, type=pick(list(MATCHERS)), auto_delete=flip(), arguments=alternate
    )
    kind = pick(["queue", "exchange"])
    binding = new_binding(name, pick(NAMES), kind, pick(KEYS), pick(TABLES))
    existing = pick([binding, *catalog.vhost("/").bindings])
    rules = pick([{"max-length": 1}, {"ha-mode": "all"}, {"alternate-exchange": "a"}])
    queue = definition(name, pick(TABLES[:2]), vhost=vhost, owner=owner)
    tags = pick([(), ("administrator",)])
    common = [
        commands.declare_queue(queue._replace(founders=(("n", 1),), nodes=("n",))),
        commands.declare_exchange(vhost, exchange),
        *[commands.Bind(vhost, binding)] * 3,
    ]
    rare = [
        commands.Noop(),
        commands.initialise(user, "other"),
        commands.UpdateQueue(queue_id, nodes=["n", "m"], size=2, owner=owner),
        commands.DeleteQueue(queue_id, owner),
        commands.DeleteExchange(vhost, name, flip()),
        commands.Unbind(vhost, existing),
        commands.set_policy(vhost, new_policy(name, pick(["", "a"]), rules, pick([0, 1]))),
        commands.delete_policy(vhost, name),
        commands.add_vhost(pick(["/", "v"]), pick([None, "quorum"]), user),
        commands.DeleteVhost("v"),
        commands.add_user(user, pick(NAMES), tags),
        commands.DeleteUser(user),
        commands.SetPassword(user, pick(NAMES)),
        commands.set_tags(user, tags),
        commands.set_permission(user, vhost, EVERYTHING),
        commands.ClearPermission(user, vhost),
    ]
    return pick(common if flip() else rare)


def outcome(catalog, index, command):
    try:
        return catalog.apply(index, command)
    except BrokerError as error:
        return error.code, str(error)


def behaviour(catalog):
    headers = encode_table({"n": 1.5})
    routes = [sorted(catalog.route("/", name, [key], headers)) for name in NAMES for key in KEYS]
    assert all(queue_id in catalog.queues for route in routes for queue_id in route)
    return routes, [(catalog.settings(q), catalog.mirroring(q)) for q in catalog.queues]


@pytest.mark.parametrize("seed", range(8))
def test_a_restored_copy_keeps_step_and_retries_and_refusals_change_nothing(seed):
    chance, original, restored = random.Random(seed), Driver().catalog, Catalog()
    for index in range(2, 600, 2):
        before = original.dump()
        untouched = copy.deepcopy(before)
        if index % 40 == 2:
            restored.load(through_msgpack(before))
        command = random_command(chance, original)
        result = outcome(original, index, through_msgpack(command))
        assert outcome(restored, index, through_msgpack(command)) == result
        after = original.dump()
        assert before == untouched
        if result and isinstance(result[0], str):
            assert after == before
        outcome(original, index + 1, through_msgpack(command))
        assert original.dump() == restored.dump() == after
        assert original.queues == restored.queues
        assert behaviour(original) == behaviour(restored)


def test_a_load_reports_the_queues_that_came_and_went(driver):
    first = driver.queue("first")
    state = driver.catalog.dump()
    driver.apply(commands.DeleteQueue(first))
    second = driver.queue("second")
    assert driver.catalog.take_changed_queues() == [first, second]
    version = driver.catalog.version
    driver.catalog.load(state)
    assert sorted(driver.catalog.take_changed_queues()) == [first, second]
    assert driver.catalog.version > version
    assert driver.catalog.take_changed_queues() == []


def test_a_queue_is_named_by_its_index_and_updated_field_by_field(driver):
    queue_id = driver.queue(type="quorum")
    assert queue_id == driver.index
    driver.apply(commands.UpdateQueue(queue_id, nodes=["a", "b"]))
    queue = driver.catalog.find_queue("/", "q")
    assert (queue.id, queue.nodes, queue.size) == (queue_id, ("a", "b"), 5)


def test_an_earlier_owner_cannot_delete_a_queue_that_has_a_new_one(driver):
    queue_id = driver.queue(owner=owner_named(b"me", 1))
    driver.apply(commands.UpdateQueue(queue_id, owner=owner_named(b"me", 2)))
    driver.apply(commands.DeleteQueue(queue_id, owner=owner_named(b"me", 1)))
    assert queue_id in driver.catalog.queues
    driver.apply(commands.DeleteQueue(queue_id, owner=owner_named(b"me", 2)))
    assert queue_id not in driver.catalog.queues


def test_vhosts_keep_names_apart_and_take_their_queues_with_them(driver):
    driver.apply(commands.add_vhost("shop", "quorum", "admin"))
    driver.apply(commands.add_vhost("shop", None, "admin"))
    assert driver.catalog.default_queue_type("shop") == "quorum"
    kept, doomed = driver.queue(), driver.queue(vhost="shop")
    driver.catalog.take_changed_queues()
    driver.apply(commands.DeleteVhost("shop"))
    assert list(driver.catalog.queues) == [kept]
    assert driver.catalog.take_changed_queues() == [doomed]
    with pytest.raises(NotFound, match="no vhost 'shop'"):
        driver.queue(vhost="shop")


def test_only_the_first_initialisation_counts(driver):
    driver.apply(commands.initialise("late", "hash"))
    assert list(driver.catalog.users) == ["admin"]


@pytest.mark.parametrize(
    "command",
    [
        commands.DeleteUser("admin"),
        commands.set_tags("admin", ["monitoring"]),
        commands.ClearPermission("admin", "/"),
        commands.DeleteVhost("/"),
    ],
)
def test_the_last_administrator_cannot_be_locked_out(driver, command):
    driver.apply(commands.add_user("deputy", "hash", ["administrator"]))
    with pytest.raises(PreconditionFailed, match="no administrator"):
        driver.apply(command)
    driver.apply(commands.add_vhost("spare", None, "deputy"))
    before = driver.catalog.dump()
    driver.apply(command)
    assert driver.catalog.dump() != before


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda: commands.add_user("admin", "another"), PreconditionFailed, "already exists"),
        (lambda: commands.add_user("", "hash"), PreconditionFailed, "user name"),
        (lambda: commands.set_tags("admin", [""]), PreconditionFailed, "tag name"),
        (lambda: commands.set_tags("admin", ["t"] * 33), PreconditionFailed, "at most 32"),
        (lambda: commands.set_tags("nobody", []), NotFound, "no user 'nobody'"),
        (lambda: commands.SetPassword("nobody", "hash"), NotFound, "no user 'nobody'"),
        (lambda: commands.add_vhost("", None, "admin"), PreconditionFailed, "vhost name"),
        (lambda: commands.add_vhost("v", "stream", "admin"), PreconditionFailed, "queue type"),
        (lambda: commands.set_permission("nobody", "/", EVERYTHING), NotFound, "no user"),
        (lambda: commands.set_permission("admin", "v", EVERYTHING), NotFound, "no vhost"),
        (
            lambda: commands.set_permission("admin", "/", Permission("", "*", "")),
            PreconditionFailed,
            "invalid pattern",
        ),
    ],
)
def test_a_bad_account_change_is_refused_with_the_reason(driver, build, error, text):
    with pytest.raises(error, match=text):
        driver.apply(build())
