"""A request or a connection whose password was checked by a node that was cut off."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from broker.admin.messages import get_some, publish_one
from broker.client import BrokerError
from broker.listeners.http import call as calls
from broker.listeners.http.call import BACKEND, Call
from broker.protocol.message import Settlement, encode_route
from broker.sessions.access.login import NotAuthenticated
from broker.sessions.access.source import Source
from tests.simulation.steps.accounts import add_user, log_in
from tests.simulation.steps.messages import drain
from tests.simulator.cluster import story

WRITES = {
    "purge": lambda call: call.perform("queue.purge", name="q"),
    "get": lambda call: get_some(call.admin, call.in_vhost, "q", 1, Settlement.ACK),
    "publish": lambda call: publish_one(
        call.admin, call.in_vhost, (encode_route("", "q"), b"\0\0", b"new")
    ),
}


@pytest.fixture(autouse=True)
def source(monkeypatch):
    monkeypatch.setattr(calls, "source_of", lambda _: Source("127.0.0.1", 1))


async def cut_off(cluster):
    await add_user(cluster, configure=".*", write=".*", read=".*")
    await cluster.call("user.set_tags", name="ann", tags=["administrator"])
    await cluster.declare("q", node="a")
    client = await cluster.client("a")
    await client.queue("q").publish(b"kept")
    cluster.isolate("c")
    await cluster.until(cluster["c"].node.backend.unready_reason)
    return client


def admitted(cluster, **path):
    """As it is once node c has found ann's password right."""
    app = web.Application()
    app[BACKEND] = lambda: cluster["c"].node.backend
    return Call(make_mocked_request("POST", "/", app=app, match_info=path), "ann")


async def error_of(cluster, write, call):
    async def run():
        try:
            await write(call)
        except BrokerError as error:
            return error

    return await cluster["c"].host.spawn(run())


async def heal(cluster):
    cluster.heal()
    await cluster.until(lambda: not cluster["c"].node.backend.unready_reason())


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("when", ["waiting", "caught up"])
@story()
async def test_an_old_password_changes_nothing_as_the_partition_heals(cluster, write, when):
    client = await cut_off(cluster)
    await client.call("user.set_password", name="ann", password="new")
    call = admitted(cluster, vhost="/")
    if when == "caught up":  # Its body was slow to come.
        await heal(cluster)
    error, _ = await asyncio.gather(error_of(cluster, write, call), heal(cluster))
    assert await drain(client.queue("q")) == [b"kept"]
    assert isinstance(error, NotAuthenticated)


@story()
async def test_a_password_that_proves_current_lasts_for_the_whole_request(cluster):
    async def write(call):
        await call.perform("user.set_password", name="ann", password="new")
        await call.perform("vhost.add", name="more")

    await cut_off(cluster)
    call = admitted(cluster)
    await heal(cluster)
    assert await error_of(cluster, write, call) is None


@story()
async def test_a_node_that_is_cut_off_can_still_be_managed(cluster):
    await cut_off(cluster)
    stop = admitted(cluster)
    assert await error_of(cluster, lambda call: call.perform("node.stop", name="c"), stop) is None
    assert not cluster["c"].node.backend.admin.links.in_service


@pytest.mark.parametrize("is_old", [True, False])
@story()
async def test_a_connection_ends_only_if_its_password_was_old_when_it_came(cluster, is_old):
    client = await cut_off(cluster)
    if is_old:
        await client.call("user.set_password", name="ann", password="new")
    async with log_in(via="c"):
        (session,) = [it for it in cluster["c"].node.sessions if it.user == "ann"]
        cluster.heal()
        await cluster.ready()
        await client.call("user.set_password", name="ann", password="newer")
        assert session.closed == is_old
