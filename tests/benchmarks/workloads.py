"""The work that is measured. Each function takes a broker and returns its figures by name."""

import itertools
import json
import signal
import statistics
import subprocess
import time
from contextlib import closing, contextmanager

from broker_cli.local_cluster import COMMAND
from tests.benchmarks.brokers import NODES, MiniBroker, retry
from tests.benchmarks.driver import Consumer, Publisher, command, drive

RUN_S = 4
MIB = 1 << 20
_serial = itertools.count()


@contextmanager
def queues(broker, kind, count=1, *, spread=False, cleaner=0, arguments=None):
    """New queues, led by node 0 unless `spread`. They are deleted through node `cleaner`."""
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
    time.sleep(0.5)  # RabbitMQ starts mirrors after it has answered.
    yield names
    with closing(broker.wire(cleaner)) as wire:
        for name in names:
            wire.delete(name)


def flow(broker, kind="quorum", *, size=1024, window=1000, publish_on=0, consume_on=0):
    with queues(broker, kind) as (name,):
        consumer = Consumer(broker.amqp_ports[consume_on], name, 1000)
        publisher = Publisher(broker.amqp_ports[publish_on], name, size, window)
        return drive([publisher], [consumer], seconds=RUN_S)


def quorum(broker):
    return {"Quorum, AMQP (msg/s)": flow(broker).per_second}


def bundled_client(broker):
    """RabbitMQ has no such client, so its side is the AMQP run."""
    if isinstance(broker, MiniBroker):
        url = broker.cluster.nodes[0].url
        bench = [*COMMAND, "bench", "--type=quorum", f"--duration={RUN_S}", "--json", "--url", url]
        rate = json.loads(subprocess.check_output(bench))["per_second"]
    else:
        rate = flow(broker).per_second
    return {"Quorum, bundled client (msg/s)": rate}


def mirrored(broker):
    return {"Mirrored on all, AMQP (msg/s)": flow(broker, "mirrored").per_second}


def classic(broker):
    return {"Classic, AMQP (msg/s)": flow(broker, "classic").per_second}


def followers(broker):
    rate = flow(broker, publish_on=1, consume_on=2).per_second
    return {"Quorum, clients on followers' nodes (msg/s)": rate}


def many_queues(broker):
    with queues(broker, "quorum", 100, spread=True) as names:
        placed = [(broker.amqp_ports[at % 3], name) for at, name in enumerate(names)]
        consumers = [Consumer(port, name, 1000) for port, name in placed]
        publishers = [Publisher(port, name, 1024, 10) for port, name in placed]
        rate = drive(publishers, consumers, seconds=RUN_S).per_second
    return {"100 quorum queues, 10 in flight each (msg/s)": rate}


def large(broker):
    return {"Quorum, 64 KiB messages (msg/s)": flow(broker, size=64 << 10).per_second}


def latency(broker):
    cuts = statistics.quantiles(flow(broker, window=1).waits_s, n=100)
    return {f"Confirm latency, p{at} (ms)": cuts[at - 1] * 1000 for at in (50, 99)}


def _pause_s(broker, fault, recover):
    with queues(broker, "quorum", cleaner=1) as (name,):
        publisher = Publisher(broker.amqp_ports[1], name, 1024, 1)
        waits_s = drive([publisher], [], seconds=3, midway=fault).waits_s
        recover()
        retry(lambda: broker.wire(0).close())
        time.sleep(2)
    return max(waits_s)


def killed_leader(broker):
    pause_s = _pause_s(broker, lambda: broker.kill(0), lambda: broker.start(0))
    return {"Pause after kill -9 of the leader (s)": pause_s}


def frozen_leader(broker):
    signals = (lambda n=number: broker.send(0, n) for number in (signal.SIGSTOP, signal.SIGCONT))
    return {"Pause when the leader freezes (s)": _pause_s(broker, *signals)}


def restart_s(broker, queue):
    def exists():
        with closing(broker.wire(2)) as wire:
            wire.ask(command(50, 10, b"\0\0", queue, b"\x01", {}))

    broker.kill(2)
    began = time.perf_counter()
    broker.start(2)
    retry(exists)
    return time.perf_counter() - began


def start_up(broker):
    with queues(broker, "quorum") as (name,):
        return {"Node start to serving (s)": restart_s(broker, name)}


def backlog(broker):
    with queues(broker, "quorum") as (name,):
        drive([Publisher(broker.amqp_ports[0], name, 1024, 1000)], [], count=1_000_000)
        return {
            "Largest node's memory, 1,000,000 queued (MiB)": max(map(broker.resident_bytes, NODES))
            / MIB,
            "Node start with that backlog (s)": restart_s(broker, name),
        }


def idle_queues(broker):
    began = time.perf_counter()
    with queues(broker, "quorum", 1000, spread=True):
        declare_s = time.perf_counter() - began - 0.5
        time.sleep(5)
        before = list(map(broker.cpu_s, NODES))
        time.sleep(10)
        busiest = max(broker.cpu_s(node) - before[node] for node in NODES) / 10
    return {
        "Declaring 1,000 quorum queues (s)": declare_s,
        "Their idle CPU, busiest node (%)": busiest * 100,
    }


REPEATED = [quorum, bundled_client, classic, followers, many_queues, large, latency]
# Slow ones, and those that restart a node, run once and last.
ONCE = [killed_leader, frozen_leader, start_up, idle_queues, backlog]
