"""Each part of the random workload passes as the broker is, and fails with a promise cut out."""

import asyncio
from dataclasses import replace
from unittest.mock import patch

import pytest

from broker.admin.monitor import Monitor
from broker.backup import saving
from broker.catalog.vhost import VirtualHost
from broker.client.requests import Requests
from broker.client.worker import Worker
from broker.control.bootstrap import Bootstrap
from broker.hosting.led_queue import LedQueue
from broker.metadata import copies
from broker.metadata.copies import Copies
from broker.peers import absences
from broker.protocol.message import Settlement
from broker.queues.jobs import backups, browsing, clearing
from broker.queues.leader.lifetime import Lifetime
from broker.sessions.quotas import Quotas
from tests.simulator.amqp_roles import AmqpRoles
from tests.simulator.attendance import Attendance
from tests.simulator.cast import Cast
from tests.simulator.cluster import simulate
from tests.simulator.faults.alarms import AlarmFaults
from tests.simulator.faults.directories import DirectoryFaults
from tests.simulator.faults.warden import Warden
from tests.simulator.patterns import (
    Backups,
    ConditionalDeletes,
    ConnectionLimits,
    DelayQueues,
    Discards,
    FanOut,
    QueueLimits,
    TemporaryQueues,
    Workers,
)
from tests.simulator.plans import declare_planned, draw_plan

SEEDS = range(1, 21)


async def play(cast, pattern, meanwhile):
    await pattern.start()
    await meanwhile
    await cast.stop()
    await pattern.reckon()


async def conditional_deletes(cluster):
    await play(cast := Cast(cluster), ConditionalDeletes(cast), asyncio.sleep(15))


async def delay_queues(cluster):
    await play(cast := Cast(cluster), DelayQueues(cast), asyncio.sleep(15))


async def fan_out(cluster):
    await play(cast := Cast(cluster), FanOut(cast, loses_disks=False), asyncio.sleep(15))


async def temporary_queues(cluster):
    async def pause_each():
        for name in cluster.names:
            await asyncio.sleep(1)
            cluster.pause(name)
            await asyncio.sleep(8)
            cluster.resume(name)

    await play(cast := Cast(cluster), TemporaryQueues(cast, Attendance(cluster)), pause_each())


def stirred(kind, *arguments):
    """For a pattern whose clients do their work when a fault is about to strike."""

    async def keep_stirring(cast):
        for _ in range(10):
            await asyncio.sleep(0.5)
            cast.stir()

    async def tell(cluster):
        await play(cast := Cast(cluster), kind(cast, *arguments), keep_stirring(cast))

    return tell


async def purges(cluster):
    plan = draw_plan(cluster.random, loses_disks=False)
    plan = replace(plan, speaks_amqp=True, purges=True, mortal=False, limits={}, auto_acks=False)
    cast, queue = Cast(cluster), await declare_planned(cluster, plan, 0)
    AmqpRoles(cast, queue).start()
    await asyncio.sleep(6)
    await cast.stop()
    await queue.drain()


async def alarms(cluster):
    orders = await cluster.declare("orders", type="quorum")
    faults = AlarmFaults(Cast(cluster), Warden(cluster), [orders])
    for _ in range(3):
        await faults.raise_one()
    await orders.confirm(1)


def wrong_directory(fault):
    async def tell(cluster):
        queues = [await cluster.declare(name, node=name) for name in cluster.names]
        faults = DirectoryFaults(cluster, Warden(cluster))
        for _ in range(3):
            await faults.back_up()
        for queue in queues:
            await queue.confirm(5)
        await fault(faults)
        for queue in queues:
            await queue.drain()

    return tell


async def count_nothing(*arguments, purge=clearing.purge):
    _, *stops = await purge(*arguments)
    return 0, *stops


async def take_nothing(*_):
    return 0, 0, 0


async def take_the_first(host, incarnation, bounds, discard=browsing.discard):
    return await discard(host, incarnation, [bounds[0], bounds[0] + 1])


async def take_a_neighbour(host, incarnation, bounds, discard=browsing.discard):
    count = await discard(host, incarnation, bounds)
    await discard(host, incarnation, [bounds[-1], bounds[-1] + 1])
    return count


async def read_all_but_the_first(host, incarnation, start, *arguments, read=backups.read):
    start = host.state.live.first + 1 if host.state.live and not start else start
    return await read(host, incarnation, start, *arguments)


async def read_once(cursor, perform, letters_only, read=saving._Cursor.read):
    if not letters_only:
        async for each in read(cursor, perform, letters_only):
            yield each


async def begin_again(host, token, claims, begin=backups.begin):
    await begin(host, token, claims)
    return 0


def answer_the_oldest(requests, queue_id, delivery, on_delivery=Requests.on_delivery):
    waiting = [call for call in requests._calls.values() if not call.reply.done()]
    with patch.object(requests, "_calls", dict.fromkeys(requests._calls, waiting and waiting[0])):
        on_delivery(requests, queue_id, delivery)


async def ack_a_failure(worker, message, error, on_failure=Worker._on_failure):
    await on_failure(worker, message, error)
    return Settlement.ACK


async def ask_nobody(*_):
    return []


def never(*_):
    return None


CUTS = {
    "the condition of a delete": (
        conditional_deletes,
        (Lifetime, "_objection_to", never),
        "deleted with confirmed messages",
    ),
    "the wait for dead letters": (
        delay_queues,
        (LedQueue, "on_dead_letters", lambda led: led.state.outbox and led.on_tombstone()),
        "lost \\d+ confirmed",
    ),
    "unbinding": (fan_out, (VirtualHost, "unbind", never), "while it was unbound"),
    "the patience with a silent node": (
        temporary_queues,
        (absences, "GONE_AFTER_S", 1),
        "was cancelled|has gone",
    ),
    "the work of a purge": (purges, (clearing, "purge", take_nothing), "outlived a purge"),
    "the count of a purge": (purges, (clearing, "purge", count_nothing), "lost \\d+ confirmed"),
    "the aim of a discard": (
        stirred(Discards, False),
        (browsing, "discard", take_a_neighbour),
        "lost \\d+ confirmed|dropped messages",
    ),
    "the work of a discard": (
        stirred(Discards, False),
        (browsing, "discard", take_the_first),
        "outlived Discard",
    ),
    "the start of a backup": (
        stirred(Backups),
        (backups, "read", read_all_but_the_first),
        "a backup of saved lacks",
    ),
    "a backup's catching up": (
        stirred(Backups),
        (saving._Cursor, "read", read_once),
        "a backup of saved lacks",
    ),
    "the place of a restore": (
        stirred(Backups),
        (backups, "begin", begin_again),
        "forgot its restore",
    ),
    "the id of a reply": (
        stirred(Workers, False),
        (Requests, "on_delivery", answer_the_oldest),
        "the answer to another request",
    ),
    "the retry of a job": (
        stirred(Workers, False),
        (Worker, "_on_failure", ack_a_failure),
        "of its key|to be done",
    ),
    "the limit on queues": (
        stirred(QueueLimits),
        (VirtualHost, "check_room_for_queue", never),
        "over the limit",
    ),
    "the count of other nodes' connections": (
        stirred(ConnectionLimits),
        (Quotas, "_usages_elsewhere", ask_nobody),
        "over the limit",
    ),
    "the return of a connection's place": (
        stirred(ConnectionLimits),
        (Quotas, "give_back", never),
        "places to be free",
    ),
    "the alarms": (alarms, (Monitor, "_raised_alarms", lambda *_: ()), "in spite of its alarm"),
    "the wait of an empty namesake": (
        wrong_directory(DirectoryFaults.start_empty),
        (Bootstrap, "_why_to_wait", never),
        "to drain",
    ),
    "the refusal of an old copy": (
        wrong_directory(DirectoryFaults.start_stale),
        (Copies, "objection_to", never),
        "lacks committed entry|led twice",
    ),
    "the refusal of a clone": (
        wrong_directory(DirectoryFaults.start_clone),
        (copies, "_is_a_copy", never),
        "serves|led twice|logs differ|exits: this data directory is out of date",
    ),
}


@pytest.mark.parametrize("promise", CUTS)
def test_the_workload_notices_the_loss_of(promise):
    tell, cut, breach = CUTS[promise]
    with patch.object(*cut), pytest.raises(AssertionError, match=breach):
        for seed in SEEDS:
            simulate(tell, seed)
    simulate(tell, seed)
