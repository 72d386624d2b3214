"""What one HTTP request does while its client, its queue or its user changes under it."""

import asyncio

import pytest

from broker.admin import perform
from broker.admin.messages import Refused, get_some, publish_one
from broker.client import BrokerError, NotFound, Unavailable
from broker.protocol.message import Settlement, encode_route
from tests.simulation.steps.accounts import add_user, http_session
from tests.simulation.steps.messages import drain, numbered
from tests.simulation.steps.moments import until_at_once
from tests.simulator.cluster import story

COUNT = 50


def request(cluster, via, work, has_left=lambda: False):
    """Starts `work(admin, session)` in that node, as its HTTP listener would. An error is its
    result."""
    admin = cluster[via].node.backend.admin
    session = http_session(cluster[via].node, has_left=has_left)

    async def answer():
        try:
            return await work(admin, session)
        except BrokerError as error:
            return error

    return cluster[via].host.spawn(answer())


def getting(how):
    return lambda admin, session: get_some(admin, session, "q", COUNT, how)


def performing(operation, **arguments):
    return lambda admin, session: perform(admin, session, operation, arguments)


async def filled(cluster, **options):
    await cluster.declare("q", node="b", **options)
    queue = (await cluster.client("a")).queue("q")
    for body in numbered(COUNT):
        await queue.publish(body)
    return queue


@pytest.mark.parametrize("how", [Settlement.ACK, Settlement.REJECT, Settlement.REQUEUE])
@pytest.mark.parametrize("fetched", [5, COUNT])
@story()
async def test_a_get_takes_nothing_for_a_client_that_has_left(cluster, how, fetched):
    queue = await filled(cluster, type="quorum", arguments={"x-delivery-limit": 0})
    counters = cluster["a"].node.backend.admin.messaging.counters
    answer = await request(cluster, "a", getting(how), has_left=lambda: counters.get >= fetched)
    assert await drain(queue) == numbered(COUNT)
    assert isinstance(answer, Unavailable) and counters.get == fetched


@pytest.mark.parametrize("how", [Settlement.ACK, Settlement.REJECT])
@story(seeds=2)
async def test_a_get_across_a_failover_shows_once_each_message_that_it_took(cluster, how):
    queue = await filled(cluster, type="mirrored")
    get = request(cluster, "a", getting(how))
    counters = cluster["a"].node.backend.admin.messaging.counters
    await until_at_once(lambda: counters.get >= 30, every_s=0.0001)
    cluster.kill("b")
    fetched, is_settled = await get
    shown = [each.delivery.messages[0][2] for each in fetched]
    assert is_settled and shown + await drain(queue) == numbered(COUNT)


@story()
async def test_a_publish_that_a_cut_off_node_never_sent_is_refused(cluster):
    await cluster.declare("q")
    cluster.isolate("a")
    await cluster.until(cluster["a"].node.backend.unready_reason)
    message = encode_route("", "q"), b"\0\0", b""
    answer = await request(cluster, "a", lambda *parts: publish_one(*parts, message))
    assert isinstance(answer, Refused)


@story()
async def test_a_put_of_part_of_a_user_undoes_no_other_change(cluster):
    await add_user(cluster)

    async def race(other, **part):
        """Both read the user before either has changed it."""
        first = request(cluster, "a", other)
        second = request(cluster, "a", performing("user.put", name="ann", **part))
        assert await first is None
        return await second

    def ann():
        return cluster["a"].node.metadata.catalog.users.get("ann")

    await cluster.call("user.set_tags", name="ann", tags=["administrator"])
    await race(performing("user.set_tags", name="ann", tags=[]), password_hash="A" * 48)
    assert (ann().tags, ann().password_hash) == ((), "sha256$" + "A" * 48)
    await race(performing("user.put", name="ann", password_hash=""), tags="management")
    assert (ann().tags, ann().password_hash) == (("management",), "")
    assert isinstance(await race(performing("user.delete", name="ann"), tags=""), NotFound)
    assert ann() is None


@pytest.mark.parametrize(
    ("definition", "at_risk"),
    [
        (None, 3),
        ({"overflow": None}, 3),
        ({"dead-letter-exchange": None}, 3),
        ({"dead-letter-exchange": "nor-this"}, 0),
        ({"max-length": 9}, 0),
    ],
)
@story(nodes=1)
async def test_a_preview_counts_the_waiting_dead_letters_that_would_go(
    cluster, definition, at_risk
):
    kept = {"dead-letter-strategy": "at-least-once", "overflow": "reject-publish"}
    kept |= {"dead-letter-exchange": "absent", "message-ttl": 0}
    await cluster.call("policy.set", name="p", pattern="q", definition=kept)
    await cluster.declare("q")
    queue = (await cluster.client()).queue("q")
    for body in numbered(3):
        await queue.publish(body)
    await cluster.until_shown("q", messages_dead_lettering=3)
    changes = definition and {"definition": definition}
    preview = await request(cluster, "a", performing("policy.preview", name="p", changes=changes))
    change = ("policy.edit", {"changes": changes}) if changes else ("policy.delete", {})
    await request(cluster, "a", performing(change[0], name="p", **change[1]))
    await asyncio.sleep(10)
    assert 3 - (await queue.show())["messages"] == at_risk == preview["messages_at_risk"]
