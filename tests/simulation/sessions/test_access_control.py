"""Logins, permissions and tags, from the bundled client through a whole cluster."""

import asyncio
import logging
from itertools import product
from unittest.mock import patch

import pytest

from broker.catalog import passwords
from broker.client import AccessRefused, BrokerError, NotAllowed, PublishRefused
from tests.simulation.steps.accounts import add_user, grant, log_in
from tests.simulator.cluster import PASSWORD, USER, story

ACCESS = ("configure", "write", "read")


def users_on(cluster, name):
    return sorted(session.user for session in cluster[name].node.sessions if session.user != USER)


async def consume_one(client):
    async with client.queue("q").consume(idle=0.1) as messages:
        await anext(messages, None)


def calling(operation, **arguments):
    return lambda client: client.call(operation, **arguments)


TO_QUEUE = {"source": "x", "destination": "q"}
TO_EXCHANGE = {"source": "x", "destination": "y", "destination_type": "exchange"}
# Each request, with the one name that it needs under each permission.
NEEDS = [
    (calling("queue.declare", name="q"), {"configure": "q"}),
    (
        calling("queue.declare", name="r", arguments={"x-dead-letter-exchange": "x"}),
        {"configure": "r", "write": "x", "read": "r"},
    ),
    (calling("exchange.declare", name="x"), {"configure": "x"}),
    (
        calling("exchange.declare", name="y", arguments={"alternate-exchange": "x"}),
        {"configure": "y", "write": "x", "read": "y"},
    ),
    (calling("binding.add", **TO_QUEUE), {"write": "q", "read": "x"}),
    (calling("binding.remove", **TO_QUEUE), {"write": "q", "read": "x"}),
    (calling("binding.add", **TO_EXCHANGE), {"write": "y", "read": "x"}),
    (calling("binding.remove", **TO_EXCHANGE), {"write": "y", "read": "x"}),
    (lambda client: client.exchange("x").publish(b""), {"write": "x"}),
    (lambda client: client.queue("q").publish(b""), {"write": "amq.default"}),
    (consume_one, {"read": "q"}),
    (lambda client: client.queue("q").get(), {"read": "q"}),
    (calling("queue.purge", name="q"), {"read": "q"}),
    (calling("queue.delete", name="q"), {"configure": "q"}),
    (calling("exchange.delete", name="x"), {"configure": "x"}),
]


@story(nodes=1)
async def test_each_request_needs_its_permissions_and_no_others(cluster):
    await cluster.declare("q")
    await cluster.call("exchange.declare", name="x")
    await add_user(cluster)
    ann = await log_in()
    for request, needs in NEEDS:
        for lacking, name in needs.items():
            await grant(cluster, **dict.fromkeys(ACCESS, ".*") | {lacking: "^other$"})
            refusal = f"{lacking} access to \\w+ '{name}' in vhost '/' refused for user 'ann'"
            with pytest.raises((AccessRefused, PublishRefused), match=refusal):
                await request(ann)
        await grant(cluster, **{access: f"^{name}$" for access, name in needs.items()})
        await request(ann)


@story(nodes=1)
async def test_a_passive_declare_needs_any_one_permission(cluster):
    await cluster.declare("it")
    await cluster.call("exchange.declare", name="it")
    await add_user(cluster)
    ann = await log_in()
    for kind, access in product(("queue", "exchange"), ACCESS):
        await grant(cluster)
        with pytest.raises(AccessRefused):
            await ann.call(f"{kind}.declare", name="it", passive=True)
        await grant(cluster, **{access: "t"})
        await ann.call(f"{kind}.declare", name="it", passive=True)


TAGS = ("", "management", "monitoring", "policymaker", "administrator")
MANAGERS, POLICYMAKERS, ADMINISTRATORS = TAGS[1:], TAGS[3:], TAGS[4:]
BOB_IN_V = {"user": "bob", "vhost": "v"}
TAGGED_OPERATIONS = [
    ("queue.list", {}, MANAGERS),
    ("queue.show", {"name": "q"}, MANAGERS),
    ("exchange.list", {}, MANAGERS),
    ("binding.list", {}, MANAGERS),
    ("policy.list", {}, MANAGERS),
    ("vhost.list", {}, MANAGERS),
    ("policy.set", {"name": "p", "pattern": "", "definition": {"max-length": 1}}, POLICYMAKERS),
    ("policy.delete", {"name": "p"}, POLICYMAKERS),
    ("queue.rebalance", {}, ADMINISTRATORS),
    ("node.start", {"name": "a"}, ADMINISTRATORS),
    ("vhost.add", {"name": "v"}, ADMINISTRATORS),
    ("user.add", {"name": "bob", "password": "first"}, ADMINISTRATORS),
    ("user.set_password", {"name": "bob", "password": "second"}, ADMINISTRATORS),
    ("user.set_tags", {"name": "bob", "tags": []}, ADMINISTRATORS),
    ("user.list", {}, ADMINISTRATORS),
    ("permission.set", BOB_IN_V | dict.fromkeys(ACCESS, ""), ADMINISTRATORS),
    ("permission.list", {}, ADMINISTRATORS),
    ("permission.clear", BOB_IN_V, ADMINISTRATORS),
    ("user.delete", {"name": "bob"}, ADMINISTRATORS),
    ("vhost.delete", {"name": "v"}, ADMINISTRATORS),
]


@story(nodes=1)
async def test_each_operation_needs_its_tag(cluster):
    await cluster.declare("q")
    await add_user(cluster)
    ann = await log_in()
    for tag in TAGS:
        await cluster.call("user.set_tags", name="ann", tags=tag.split())
        for operation, arguments, allowed in TAGGED_OPERATIONS:
            if tag in allowed:
                await ann.call(operation, **arguments)
            else:
                with pytest.raises(AccessRefused, match="user 'ann'"):
                    await ann.call(operation, **arguments)


@story(nodes=1)
async def test_a_tag_opens_no_vhost_from_which_its_user_has_been_put_out(cluster):
    await cluster.declare("q")
    await add_user(cluster)
    ann = await log_in()
    await cluster.call("permission.clear", user="ann")
    kinds = "queue.list", "queue.show", "exchange.", "binding.", "policy."
    for tag in MANAGERS:
        await cluster.call("user.set_tags", name="ann", tags=[tag])
        for operation, arguments, allowed in TAGGED_OPERATIONS:
            if not operation.startswith(kinds):
                continue
            if tag in allowed and tag in ("monitoring", "administrator"):
                await ann.call(operation, **arguments)
            else:
                with pytest.raises(AccessRefused, match="user 'ann'"):
                    await ann.call(operation, **arguments)


@story()
async def test_only_an_administrator_may_touch_nodes_and_replicas(cluster):
    await cluster.declare("q", type="quorum")
    await add_user(cluster, **dict.fromkeys(ACCESS, ".*"))
    await cluster.call("user.set_tags", name="ann", tags=["monitoring", "policymaker"])
    ann = await log_in()
    for request in (
        *(calling(f"node.{verb}", name="c") for verb in ("stop", "remove", "reset")),
        calling("node.set_type", name="c", type="ram"),
        *(calling(f"queue.{verb}", name="q") for verb in ("sync", "cancel_sync", "repair")),
        *(calling(f"queue.{verb}_member", name="q", node="c") for verb in ("add", "remove")),
    ):
        with pytest.raises(AccessRefused, match="needs the administrator tag"):
            await request(ann)


@story()
async def test_a_node_that_is_behind_does_not_act_on_a_tag_that_was_taken_away(cluster):
    await add_user(cluster)
    await cluster.call("user.set_tags", name="ann", tags=["administrator"])
    ann = await log_in(via="c")
    cluster.isolate("c")
    await cluster.until(lambda: cluster["c"].node.backend.unready_reason())
    await cluster.ready("ab")
    await cluster.call("user.set_tags", via="a", name="ann", tags=[])
    request = asyncio.create_task(ann.call("vhost.add", name="late"))
    cluster.heal()
    with pytest.raises(AccessRefused):
        await request


@story(nodes=1)
async def test_only_an_impersonator_may_publish_as_another_user(cluster):
    await cluster.declare("q")
    await add_user(cluster, write=".*")
    await cluster.call("user.set_tags", name="ann", tags=["administrator"])
    queue = (await log_in()).queue("q")
    await queue.publish(b"", user_id="ann")
    with pytest.raises(PublishRefused, match="user_id"):
        await queue.publish(b"", user_id="bob")
    await cluster.call("user.set_tags", name="ann", tags=["impersonator"])
    await queue.publish(b"", user_id="bob")


@story(nodes=1)
async def test_a_vhost_is_a_world_of_its_own(cluster):
    await cluster.declare("q")
    await cluster.call("vhost.add", name="shop", default_queue_type="quorum")
    await add_user(cluster, vhost="shop", **dict.fromkeys(ACCESS, ".*"))
    with pytest.raises(NotAllowed, match="access to vhost '/' refused for user 'ann'"):
        await log_in()
    with pytest.raises(NotAllowed, match="vhost 'nowhere' not found"):
        await log_in(vhost="nowhere")
    ann = await log_in(vhost="shop")
    queue = await ann.declare_queue("q")
    await queue.publish(b"")
    assert (await queue.show())["type"] == "quorum"
    await cluster.until_shown("q", type="classic", messages=0)
    for tag, visible in (("management", ["shop"]), ("monitoring", ["/", "shop"])):
        await cluster.call("user.set_tags", name="ann", tags=[tag])
        assert [vhost["name"] for vhost in await ann.call("vhost.list")] == visible


@story()
async def test_deleting_a_user_closes_their_connections_everywhere(cluster):
    await add_user(cluster, configure=".*")
    await add_user(cluster, "bob")
    anns = [await log_in(via=name) for name in "abc"]
    await log_in("bob", via="b")
    await anns[2].declare_queue("private", exclusive=True)
    await cluster.call("user.delete", via="a", name="ann")
    assert [users_on(cluster, name) for name in "abc"] == [[], ["bob"], []]
    await cluster.until(lambda: not cluster["a"].node.metadata.catalog.queues)
    for ann in anns:
        with pytest.raises(BrokerError, match="Login was refused"):
            await ann.declare_queue("again")


@story()
async def test_deleting_a_vhost_closes_its_connections_and_takes_its_messages(cluster):
    await cluster.call("vhost.add", name="shop")
    await add_user(cluster, vhost="shop", **dict.fromkeys(ACCESS, ".*"))
    await add_user(cluster, "bob")
    ann, _bob = await log_in(via="c", vhost="shop"), await log_in("bob", via="c")
    await (await ann.declare_queue("q", type="quorum")).publish(b"old")
    await cluster.call("vhost.delete", via="a", name="shop")
    assert users_on(cluster, "c") == ["bob"]
    with pytest.raises(BrokerError, match="vhost 'shop' not found"):
        await ann.declare_queue("q")
    await cluster.call("vhost.add", name="shop")
    with pytest.raises(NotAllowed):
        await log_in(vhost="shop")
    admin = await log_in(USER, PASSWORD, vhost="shop")
    assert await (await admin.declare_queue("q", type="quorum")).get() is None


@story()
async def test_a_namesake_does_not_keep_a_deleted_user_connected(cluster):
    await add_user(cluster)
    await log_in(via="c")
    cluster.isolate("c")
    await cluster.until(lambda: cluster["c"].node.backend.unready_reason())
    await cluster.ready("ab")
    await cluster.call("user.delete", via="a", name="ann")
    await cluster.call("user.add", via="a", name="ann", password="another")
    assert users_on(cluster, "c") == ["ann"]
    cluster.heal()
    await cluster.until(lambda: users_on(cluster, "c") == [])


@story()
async def test_a_new_password_replaces_a_remembered_one(cluster):
    await add_user(cluster)
    await log_in(via="b")
    await cluster.call("user.set_password", via="a", name="ann", password="changed")
    with pytest.raises(AccessRefused):
        await log_in(via="b")
    await log_in(password="changed", via="b")
    assert users_on(cluster, "b") == ["ann", "ann"]


@story(nodes=1)
async def test_a_crowd_of_logins_shares_the_slow_hash(cluster):
    await add_user(cluster)
    with patch.object(passwords, "verify_password", wraps=passwords.verify_password) as verify:
        await asyncio.gather(*(log_in() for _ in range(20)))
    assert 1 <= verify.call_count <= 2


@story(nodes=1, connections_max=2)
async def test_connections_past_the_limit_are_refused_until_one_closes(cluster):
    first, _second = await log_in(USER, PASSWORD), await log_in(USER, PASSWORD)
    with pytest.raises(BrokerError, match="connections_max"):
        await log_in(USER, PASSWORD)
    await first.close()
    await cluster.until(lambda: len(cluster["a"].node.sessions) == 1)
    await log_in(USER, PASSWORD)


@story(nodes=1, default_user="guest", default_password="guest")
async def test_guest_connects_over_loopback_only(cluster):
    with pytest.raises(AccessRefused, match="can only connect via localhost"):
        await log_in("guest", "guest")

    async def from_the_same_machine():
        async with log_in("guest", "guest", via="127.0.0.1") as guest:
            return await guest.call("user.list")

    users = await cluster["a"].host.spawn(from_the_same_machine())
    assert users == [{"name": "guest", "tags": ["administrator"]}]


@story(cluster_secret="hunter0")
async def test_no_secret_shows_in_a_log_an_error_or_a_listing(cluster):
    logging.getLogger().setLevel(logging.DEBUG)  # The simulator restores it.
    await add_user(cluster)
    errors = []
    for attempt in (
        log_in("ann", "hunter3"),
        log_in("hunter2", "ann"),
        cluster.call("user.add", name="ann", password="hunter4"),
        cluster.call("user.add", name="bob", password=b"hunter5"),
        cluster.call("user.set_password", name="ann", password="hunter6" * 200),
        cluster.call("user.set_password", name="nobody", password="hunter7"),
    ):
        with pytest.raises(BrokerError) as refusal:
            await attempt
        errors.append(str(refusal.value))
    assert errors[0] == errors[1]
    assert cluster.logged("refused a login by 'ann'")
    listings = [await cluster.call(name) for name in ("user.list", "permission.list", "status")]
    everything = repr([errors, listings, cluster.world.journal.lines])
    for secret in ("hunter", "scrypt", PASSWORD):
        assert secret not in everything
