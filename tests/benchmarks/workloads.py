"""Deep pipelines, failures and backlogs. A work takes a broker and a plan, and returns figures."""

import itertools
import json
import signal
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from broker.local_cluster import COMMAND
from tests.benchmarks.brokers import NODES, MiniBroker, retry
from tests.benchmarks.driver import Consumer, Publisher, command, drive
from tests.benchmarks.report import LOAD, Figure

MIRRORS_START_S = 0.5  # RabbitMQ starts mirrors after it has answered.
MIB = 1 << 20
_serial = itertools.count()


def each_node(broker, names, action):
    """Deal the names out to the nodes, which work through their shares at the same time."""

    def work(node):
        with closing(broker.wire(node)) as wire:
            for name in names[node :: len(NODES)]:
                action(wire, name)

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, NODES))


@contextmanager
def queues(broker, kind, count=1, *, spread=False, arguments=None):
    """New queues, led by node 0 unless `spread`."""
    names = [f"{kind}-{next(_serial)}" for _ in range(count)]
    if kind == "mirrored":
        policy = {"pattern": "^mirrored-", "definition": {"ha-mode": "all"}}
        broker.api("policies/%2F/mirrored", "PUT", policy)
    arguments = {
        **(arguments or {}),
        "x-queue-type": "quorum" if kind == "quorum" else "classic",
    }
    if kind != "mirrored" or isinstance(broker, MiniBroker):  # RabbitMQ 3 does so by default.
        arguments["x-queue-leader-locator"] = "client-local"
    for node in NODES:
        with closing(broker.wire(node)) as wire:
            for name in names[node::3] if spread else names * (node == 0):
                wire.ask(command(50, 10, b"\0\0", name, b"\x02", arguments))
    time.sleep(MIRRORS_START_S)
    try:
        yield names
    finally:
        each_node(broker, names, lambda wire, name: wire.delete(name))


def flow(broker, plan, kind="quorum", *, size=1024, window=1000, publish_on=0, consume_on=0):
    with queues(broker, kind) as (name,):
        consumer = Consumer(broker.amqp_ports[consume_on], name, 1000)
        publisher = Publisher(broker.amqp_ports[publish_on], name, size, window)
        return drive([publisher], [consumer], seconds=plan.seconds)


def _with_load(name, figure, outcome):
    return {figure: outcome.per_second, Figure(f"`{name}`", LOAD): outcome.cpu_percent}


def pipeline(broker, plan):
    figure = Figure("`pipeline`: a quorum queue, 1,000 in flight (msg/s)", at_least=6)
    return _with_load("pipeline", figure, flow(broker, plan))


def bundled_client(broker, plan):
    """RabbitMQ has no such client, so its side is the AMQP run."""
    if isinstance(broker, MiniBroker):
        url = broker.cluster.nodes[0].url
        bench = [
            *COMMAND,
            "bench",
            "--type=quorum",
            f"--duration={plan.seconds}",
            "--json",
            "--url",
            url,
        ]
        rate = json.loads(subprocess.check_output(bench))["per_second"]
    else:
        rate = flow(broker, plan).per_second
    return {Figure("Quorum, bundled client (msg/s)", at_least=5): rate}


def mirrored(broker, plan):
    return {
        Figure("Mirrored on all, AMQP (msg/s)", at_least=5): flow(
            broker, plan, "mirrored"
        ).per_second
    }


def classic_pipeline(broker, plan):
    return {Figure("Classic, AMQP (msg/s)", at_least=3): flow(broker, plan, "classic").per_second}


def followers(broker, plan):
    rate = flow(broker, plan, publish_on=1, consume_on=2).per_second
    return {Figure("Quorum, clients on followers' nodes (msg/s)", at_least=3): rate}


def many_queues(broker, plan):
    with queues(broker, "quorum", 100, spread=True) as names:
        placed = [(broker.amqp_ports[at % 3], name) for at, name in enumerate(names)]
        consumers = [Consumer(port, name, 1000) for port, name in placed]
        publishers = [Publisher(port, name, 1024, 10) for port, name in placed]
        rate = drive(publishers, consumers, seconds=plan.seconds).per_second
    return {Figure("100 quorum queues, 10 in flight each (msg/s)", at_least=1.5): rate}


def large(broker, plan):
    figure = Figure("`large`: the same with 64 KiB messages (msg/s)", at_least=1.1)
    return _with_load("large", figure, flow(broker, plan, size=64 << 10))


def latency(broker, plan):
    cuts = statistics.quantiles(flow(broker, plan, window=1).waits_s, n=100)
    return {
        Figure(f"`latency`: one confirm, p{at} (ms)", at_most=0.6): cuts[at - 1] * 1000
        for at in (50, 99)
    }


def _expect_held(broker, queue, confirmed):
    def check():
        with closing(broker.wire(1)) as wire:
            assert (depth := wire.depth(queue)) >= confirmed, f"{depth} of {confirmed} are queued"

    retry(check, 60, pause_s=0.2)


def _pause_s(broker, fault, recover):
    with queues(broker, "quorum") as (name,):
        publisher = Publisher(broker.amqp_ports[1], name, 1024, 1)
        waits_s = drive([publisher], [], seconds=3, midway=fault).waits_s
        recover()
        retry(lambda: broker.wire(0).close())
        time.sleep(2)
        _expect_held(broker, name, publisher.confirmed)
    return max(waits_s)


def killed_leader(broker, plan):
    pause_s = _pause_s(broker, lambda: broker.kill(0), lambda: broker.start(0))
    return {Figure("Pause after kill -9 of the leader (s)", at_most=0.5, absolute=True): pause_s}


def frozen_leader(broker, plan):
    signals = (lambda n=number: broker.send(0, n) for number in (signal.SIGSTOP, signal.SIGCONT))
    return {
        Figure("Pause when the leader freezes (s)", at_most=2, absolute=True): _pause_s(
            broker, *signals
        )
    }


def restart_s(broker, queue):
    def exists():
        with closing(broker.wire(2)) as wire:
            wire.depth(queue)

    broker.kill(2)
    began = time.perf_counter()
    broker.start(2)
    retry(exists)
    return time.perf_counter() - began


def start_up(broker, plan):
    with queues(broker, "quorum") as (name,):
        return {Figure("Node start to serving (s)", at_most=0.25): restart_s(broker, name)}


def backlog(broker, plan):
    count = round(1_000_000 * plan.scale)
    memory = f"`backlog`: the largest node's memory, {count:,} queued (MiB)"
    start = "`backlog`: node start with that many (s)"
    with queues(broker, "quorum") as (name,):
        drive([Publisher(broker.amqp_ports[0], name, 1024, 1000)], [], count=count)
        figures = {
            Figure(memory, at_most=100, absolute=True): max(map(broker.resident_bytes, NODES))
            / MIB,
            Figure(start, at_most=3, absolute=True): restart_s(broker, name),
        }
        _expect_held(broker, name, count)
    return figures


def declaring(broker, plan):
    count, began = round(1000 * plan.scale), time.perf_counter()
    with queues(broker, "quorum", count, spread=True):
        declare_s = time.perf_counter() - began - MIRRORS_START_S
        time.sleep(plan.seconds / 4)
        before = list(map(broker.cpu_s, NODES))
        time.sleep(plan.seconds)
        busiest = max(broker.cpu_s(node) - before[node] for node in NODES) / plan.seconds
    idle = "`declaring`: the busiest node's CPU while they idle (%)"
    return {
        Figure(f"`declaring`: {count:,} quorum queues (s)", at_most=0.3): declare_s,
        Figure(idle, at_most=3, absolute=True): busiest * 100,
    }


# Work that restarts a node runs once, and last.
ONCE = [killed_leader, frozen_leader, start_up, backlog]
TARGETS = [pipeline, large, latency, declaring, backlog]
MORE = [
    bundled_client,
    classic_pipeline,
    followers,
    many_queues,
    killed_leader,
    frozen_leader,
    start_up,
]
