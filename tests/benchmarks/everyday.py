"""Work shaped like an application's: many connections, small prefetches, one ack a message."""

import uuid
from argparse import Namespace
from contextlib import closing, contextmanager

from tests.benchmarks.brokers import NODES
from tests.benchmarks.crowd import (
    EXCLUSIVE,
    NO_ACK,
    Caller,
    Crowd,
    Sender,
    Server,
    Worker,
    message,
    repeat,
)
from tests.benchmarks.driver import command
from tests.benchmarks.report import EVERYDAY, LOAD, Figure
from tests.benchmarks.workloads import each_node

DURABLE, QUORUM = b"\x02", {"x-queue-type": "quorum"}
SLOW_SYNC_S = 0.002
LONG_RUN_FACTOR = 8


def _fresh(prefix):
    return f"{prefix}-{uuid.uuid4().hex}"


def _declaration(name, arguments):
    return command(50, 10, b"\0\0", name, DURABLE, arguments)


@contextmanager
def _crowd(broker, count=1, arguments=QUORUM):
    """A crowd and its new queues. Declaring each queue takes a turn of the nodes."""
    names = [_fresh("shape") for _ in range(count)]
    each_node(broker, names, lambda wire, name: wire.ask(_declaration(name, arguments)))
    try:
        with closing(Crowd(broker, first_node=count)) as crowd:
            yield crowd, names
    finally:
        each_node(broker, names, lambda wire, name: wire.delete(name))


def _figures(outcome, name, work, at_least=None, unit="msg/s"):
    return {
        Figure(f"`{name}`: {work} ({unit})", EVERYDAY, at_least): outcome.per_second,
        Figure(f"`{name}`", LOAD): outcome.cpu_percent,
    }


def _run(broker, crowd, plan, copies=1):
    """Also returns the syncs that each node made, for each message."""
    broker.settle()
    before = list(map(broker.sync_count, NODES))
    outcome = crowd.run(plan.seconds, copies)
    return outcome, [(broker.sync_count(node) - before[node]) / crowd.sent for node in NODES]


def _tasks(broker, plan, arguments=QUORUM, sync_s=0):
    with _crowd(broker, 1, arguments) as (crowd, names):
        for _ in range(12):
            crowd.add(Worker, names, 4)
        for _ in range(30):
            crowd.add(Sender, [(names[0], "")])
        with broker.syncs.taking(sync_s):
            return _run(broker, crowd, plan)


def _queues(broker, plan, sync_s=0):
    with _crowd(broker, 150) as (crowd, names):
        for worker in range(6):
            crowd.add(Worker, names[worker::6], 10)
        for sender in range(30):
            crowd.add(Sender, [(name, "") for name in names[sender::30]])
        with broker.syncs.taking(sync_s):
            return _run(broker, crowd, plan)


def tasks(broker, plan):
    outcome, _ = _tasks(broker, plan)
    return _figures(outcome, "tasks", "30 publishers, 12 workers, one quorum queue", 1.6)


def classic(broker, plan):
    outcome, _ = _tasks(broker, plan, {})
    return _figures(outcome, "classic", "the same on a classic queue", 1.6)


def fair(broker, plan):
    with _crowd(broker) as (crowd, names):
        for _ in range(6):
            crowd.add(Worker, names, 1)
        crowd.add(Sender, [(names[0], "")], 20)
        outcome, _ = _run(broker, crowd, plan)
    return _figures(outcome, "fair", "6 workers with a prefetch of 1", 3)


def queues(broker, plan):
    outcome, syncs = _queues(broker, plan)
    assert all(syncs), "a node's syncs were not counted"
    label = "`queues`: the busiest node's syncs for each message"
    return _figures(outcome, "queues", "150 quorum queues", 1.5) | {
        Figure(label, EVERYDAY, at_most=0.2, absolute=True): max(syncs)
    }


def long_queues(broker, plan):
    """A short run ends before the journal rolls over, which syncs each queue's own files."""
    seconds = LONG_RUN_FACTOR * plan.seconds
    outcome, syncs = _queues(broker, Namespace(seconds=seconds))
    name = f"`queues` for {seconds:g} s"
    label = f"{name}: the busiest node's syncs for each message"
    return {
        Figure(f"{name} (msg/s)", EVERYDAY): outcome.per_second,
        Figure(label, EVERYDAY, at_most=0.2, absolute=True): max(syncs),
    }


def fanout(broker, plan):
    exchange = _fresh("shape")
    with _crowd(broker, 20) as (crowd, names), closing(broker.wire()) as wire:
        wire.ask(command(40, 10, b"\0\0", exchange, "fanout", b"\x06", {}))  # Auto-delete.
        for name in names:
            wire.ask(command(50, 20, b"\0\0", name, exchange, "", b"\0", {}))
            crowd.add(Worker, [name], 50)
        for _ in range(3):
            crowd.add(Sender, [("", exchange)], 5)
        outcome, _ = _run(broker, crowd, plan, copies=len(names))
    return _figures(outcome, "fanout", "to 20 quorum queues", 3, "deliveries/s")


def rpc(broker, plan):
    with _crowd(broker, 1, {}) as (crowd, names):
        for _ in range(3):
            crowd.add(Server, names, 10)
        for _ in range(12):
            crowd.add(Caller, names[0], _fresh("reply"))
        outcome, _ = _run(broker, crowd, plan)
    return _figures(outcome, "rpc", "12 callers, 3 servers, transient", 1.2, "round trips/s")


def connect(broker, plan):
    with _crowd(broker) as (crowd, (name,)):
        declaration, confirming = _declaration(name, QUORUM), command(85, 10, b"\0")
        goodbye = command(10, 50, (200).to_bytes(2), "", bytes(4))

        def script():
            with closing(crowd.connect()) as wire:
                wire.ask(declaration)
                wire.ask(confirming)
                crowd.confirm(wire, message(crowd.new_id(), name, body=b"hello"))
                wire.ask(goodbye)

        broker.settle()
        outcome = repeat(script, plan.seconds)
        crowd.add(Worker, [name], 1000)
        crowd.run(0)
    return _figures(outcome, "connect", "connect, declare, publish, close", 1.5, "connections/s")


def temporary(broker, plan):
    with closing(broker.wire()) as wire:

        def subscriber():
            name = _fresh("temporary")
            wire.ask(command(50, 10, b"\0\0", name, EXCLUSIVE, {}))
            wire.ask(command(50, 20, b"\0\0", name, "amq.topic", name, b"\0", {}))
            wire.ask(command(60, 20, b"\0\0", name, "t", NO_ACK, {}))
            wire.ask(command(60, 30, "t", b"\0"))
            wire.delete(name)

        outcome = repeat(subscriber, plan.seconds)
    return _figures(outcome, "temporary", "an exclusive queue's life", 1.5, "queues/s")


def _on_slow_disks(shape, name, broker, plan):
    outcome, syncs = shape(broker, plan, sync_s=SLOW_SYNC_S)
    assert all(syncs), "a node's syncs were not slowed"
    assert min(outcome.waits_s) >= SLOW_SYNC_S, "a confirm came sooner than a sync can end"
    return {Figure(f"`{name}` where a sync takes 2 ms (msg/s)", EVERYDAY): outcome.per_second}


def slow_tasks(broker, plan):
    return _on_slow_disks(_tasks, "tasks", broker, plan)


def slow_queues(broker, plan):
    return _on_slow_disks(_queues, "queues", broker, plan)


SHAPES = [tasks, classic, fair, queues, fanout, rpc, connect, temporary]
ON_SLOW_DISKS = [slow_tasks, slow_queues]
