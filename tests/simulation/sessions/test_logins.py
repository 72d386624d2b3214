"""Logins at a node that is starting, behind or flooded; the default user; a browser's logout."""

import asyncio
from unittest.mock import patch

import pytest

from broker.catalog import passwords
from broker.client import AccessRefused, ConnectionFailed
from broker.sessions.access.source import Source
from broker.sessions.access.tokens import Unchecked
from tests.simulation.steps.accounts import add_user, log_in
from tests.simulation.steps.raw import HELLO, PREAMBLE, Raw, frame
from tests.simulator.amqp import AMQP_PORT, AmqpClosed
from tests.simulator.cluster import PASSWORD, USER, story

AS_GUEST = {"default_user": "guest", "default_password": "guest"}
BROWSER = Source("192.0.2.1", 1)


def hello(**login):
    return PREAMBLE + frame("hello", HELLO | login)


async def first_method(machine):
    """The class and method ids with which the AMQP port answers a protocol header."""
    answer = asyncio.get_running_loop().create_future()

    class Listener(asyncio.Protocol):
        data = b""

        def data_received(self, data):
            self.data += data
            if len(self.data) >= 11 and not answer.done():
                answer.set_result((self.data[8], self.data[10]))

    transport, _ = await answer.get_loop().create_connection(Listener, machine, AMQP_PORT)
    transport.write(b"AMQP\0\0\x09\x01")
    try:
        return await answer
    finally:
        transport.close()


START, CLOSE = (10, 10), (10, 50)


@story(started=False)
async def test_a_node_that_cannot_serve_asks_for_no_amqp_login(cluster):
    await cluster.start("a")
    assert await first_method("a") == CLOSE
    with pytest.raises(AmqpClosed, match="the node is starting: waiting for b"):
        await cluster.amqp("a")
    early = cluster.background(cluster.amqp("a"))
    await cluster.start("bc")
    await early
    await cluster.ready()
    await cluster.call("node.stop", via="a", name="c")
    await cluster.until(lambda: not cluster["c"].node.gate.in_service)
    assert await first_method("c") == CLOSE
    await cluster.call("node.start", via="a", name="c")
    await cluster.ready()
    assert await first_method("c") == START


@story()
async def test_a_node_that_is_behind_calls_no_login_wrong(cluster):
    await cluster.stop("c")
    await add_user(cluster)
    await cluster.call("vhost.add", name="shop")
    cluster.isolate("c")
    await cluster.start("c")
    for attempt in log_in(via="c"), log_in(USER, PASSWORD, via="c", vhost="shop"):
        with pytest.raises(ConnectionFailed):
            await attempt
    cluster.heal()
    await cluster.ready()
    await log_in(via="c")
    with pytest.raises(AccessRefused):
        await log_in(password="wrong", via="c")


def slow_hashes(cluster):
    """Makes each take 50 ms, as a real one does."""
    run = cluster.loop.run_in_executor

    async def run_slowly(executor, function, *arguments):
        await asyncio.sleep(0.05)
        return await run(executor, function, *arguments)

    return patch.object(cluster.loop, "run_in_executor", run_slowly)


@story(nodes=1)
@pytest.mark.parametrize("flood", ["one old password", "abandoned guesses", "unknown users"])
async def test_a_flood_of_wrong_logins_costs_few_hashes_before_a_right_one(cluster, flood):
    await add_user(cluster)
    login = {
        "one old password": lambda _: hello(user="ann", password="old"),
        "abandoned guesses": lambda n: hello(user="ann", password=f"old {n}"),
        "unknown users": lambda n: hello(user=f"user {n}"),
    }[flood]
    counting = patch.object(passwords, "_scrypt", wraps=passwords._scrypt)
    with slow_hashes(cluster), counting as scrypt:
        crowd = await asyncio.gather(*(Raw.open(login(n)) for n in range(300)))
        if flood == "abandoned guesses":
            for raw in crowd:
                raw.transport.close()
        await log_in()
        assert 0 < scrypt.call_count < 15
        await asyncio.sleep(30)
        assert scrypt.call_count < 15 + (len(crowd) if flood == "unknown users" else 0)


@story(nodes=1, **AS_GUEST)
async def test_a_proxy_names_its_client_who_is_never_local(cluster):
    async def answer_to(header):
        loop = asyncio.get_running_loop()
        transport, raw = await loop.create_connection(Raw, "127.0.0.1", 7670)
        transport.write(header + hello(user="guest", password="guest"))
        return await raw.next()

    spawn = cluster["a"].host.spawn
    assert (await spawn(answer_to(b"")))[0] == "welcome"
    for header in b"PROXY TCP4 127.0.0.1 127.0.0.1 1 2\r\n", b"PROXY UNKNOWN\r\n":
        assert "only connect via localhost" in (await spawn(answer_to(header)))[2]
    assert await spawn(answer_to(b"PROXY nonsense\r\n")) is None


def users_on(cluster, name):
    return sorted(cluster[name].node.metadata.catalog.users)


async def as_guest(cluster, operation, password="guest", /, **arguments):
    async def call():
        async with log_in("guest", password, via="127.0.0.1") as guest:
            return await guest.call(operation, **arguments)

    return await cluster["a"].host.spawn(call())


@story(**AS_GUEST)
async def test_a_default_user_that_is_set_after_founding_replaces_guest(cluster):
    await as_guest(cluster, "vhost.add", name="shop")
    await cluster.restart("b", default_user=USER, default_password=PASSWORD)
    await log_in(USER, PASSWORD, via="b", vhost="shop")
    assert [users_on(cluster, name) for name in "abc"] == [[USER]] * 3
    await cluster.restart("ac")
    with pytest.raises(AccessRefused):
        await as_guest(cluster, "status")


@story(nodes=1, **AS_GUEST)
async def test_a_default_password_that_is_set_after_founding_replaces_only_guests_own(cluster):
    await cluster.restart("a", default_password="first")
    with pytest.raises(AccessRefused):
        await as_guest(cluster, "status")
    await as_guest(cluster, "user.set_password", "first", name="guest", password="chosen")
    await cluster.restart("a", default_password="second")
    await as_guest(cluster, "status", "chosen")


@story(nodes=1, **AS_GUEST)
async def test_a_default_user_that_exists_keeps_its_password_as_guest_goes(cluster):
    await as_guest(cluster, "user.add", name="ann", password="hunter2", tags=["administrator"])
    everything = dict.fromkeys(("configure", "write", "read"), ".*")
    await as_guest(cluster, "permission.set", user="ann", vhost="/", **everything)
    await cluster.restart("a", default_user="ann", default_password="another")
    await log_in()
    assert users_on(cluster, "a") == ["ann"]


@story(nodes=1)
async def test_a_guest_that_was_added_beside_the_default_user_stays(cluster):
    await cluster.call("user.add", name="guest", password="guest")
    await cluster.restart("a")
    await log_in(USER, PASSWORD)
    assert users_on(cluster, "a") == [USER, "guest"]


@story(nodes=1, default_password="change-me")
@pytest.mark.parametrize("user", [USER, "ann"])
async def test_any_published_password_gives_way_to_the_settings(cluster, user):
    await cluster.restart("a")
    await log_in(USER, "change-me")
    await cluster.restart("a", default_user=user, default_password="chosen")
    await log_in(user, "chosen")
    assert users_on(cluster, "a") == [user]
    with pytest.raises(AccessRefused):
        await log_in(USER, "change-me")


@story(nodes=1, **AS_GUEST)
async def test_the_only_administrator_does_not_give_way_to_a_lesser_user(cluster):
    await as_guest(cluster, "user.add", name="ann", password="hunter2")
    await cluster.restart("a", default_user="ann", default_password="hunter2")
    await as_guest(cluster, "status")
    assert cluster.logged("the default user cannot replace 'guest'")


def issue(cluster, name):
    return cluster[name].node.backend.tokens.issue(USER, published=False)


async def honouring(cluster, ticket, names="abc"):
    async def honours(machine):
        try:
            return await machine.node.backend.tokens.holder(ticket, BROWSER) == USER
        except (AccessRefused, Unchecked):
            return False

    return "".join([n for n in names if await cluster[n].host.spawn(honours(cluster[n]))])


async def log_out(cluster, name, ticket):
    return await cluster[name].host.spawn(cluster[name].node.backend.tokens.revoke(ticket))


@story()
@pytest.mark.parametrize("absence", ["cut off", "frozen", "restarted alone"])
async def test_a_logout_holds_on_a_node_that_missed_it(cluster, absence):
    ticket, other = issue(cluster, "c"), issue(cluster, "c")
    assert await honouring(cluster, ticket) == "abc"
    if absence == "frozen":
        cluster.pause("c")
    else:
        cluster.isolate("c")
    await cluster.until(lambda: log_out(cluster, "a", ticket))
    if absence == "frozen":
        cluster.resume("c")
    elif absence == "restarted alone":
        cluster.kill("c")
        await cluster.start("c")
    assert await honouring(cluster, ticket, "cab") == ""
    cluster.heal()
    await cluster.restart("ab")
    await cluster.ready()
    assert (await honouring(cluster, ticket), await honouring(cluster, other)) == ("", "abc")


@story()
async def test_a_node_that_is_cut_off_takes_a_new_login_and_passes_its_logout_on(cluster):
    cluster.isolate("c")
    await cluster.until(lambda: cluster["c"].node.backend.unready_reason())
    ticket = issue(cluster, "c")
    assert await honouring(cluster, ticket, "c") == "c"
    assert not await log_out(cluster, "c", ticket)
    assert await honouring(cluster, ticket, "c") == ""
    cluster.heal()
    await cluster.until(lambda: cluster["a"].node.metadata.catalog.logouts.pack())
    await cluster.ready()
    assert await honouring(cluster, ticket) == ""


@story(nodes=1)
async def test_a_ticket_that_is_altered_or_old_is_refused(cluster):
    name, body, signature = issue(cluster, "a").split(".")
    other_body = issue(cluster, "a").split(".")[1]
    for text in f"{name}.{other_body}.{signature}", f"{name}.{body}.", name, "é.é.é":
        assert await honouring(cluster, text, "a") == ""
    assert await honouring(cluster, f"{name}.{body}.{signature}", "a") == "a"
    cluster.jump_clock("a", 8 * 3600 + 1)
    assert await honouring(cluster, f"{name}.{body}.{signature}", "a") == ""
