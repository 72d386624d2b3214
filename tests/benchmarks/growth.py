"""Whether costs stay flat at ten times the size. Each figure is taken small, then large."""

import asyncio
import json
import os
import time

from broker.client import connect as connect_async
from broker.client.blocking import connect
from tests.benchmarks.brokers import NODES, resident_bytes, retry
from tests.benchmarks.driver import Consumer, Publisher, drive
from tests.benchmarks.workloads import MIB, flow, queues, restart_s
from tests.unit.queues.driver import Driver

SMALL_BYTES = 100  # So that ten million fit on a small disk three times.
SAMPLED, IMPORTED = 2000, 5000  # Bindings that are added singly, and in each import.


def _largest_mib(broker):
    return max(map(broker.resident_bytes, NODES)) / MIB


def _timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def long_queue(broker, plan):
    figures = {}
    with queues(broker, "quorum") as (name,):
        for count, total in (10**6, 10**6), (8 * 10**6, None), (10**6, 10**7):
            publisher = Publisher(broker.amqp_ports[0], name, SMALL_BYTES, 1000)
            rate = drive([publisher], [], count=count).per_second
            if total:
                figures[f"{total:,} queued: the last million published (msg/s)"] = rate
                figures[f"{total:,} queued: memory (MiB)"] = _largest_mib(broker)
                figures[f"{total:,} queued: node start (s)"] = restart_s(broker, name)
    return figures


def one_at_a_time(broker, plan):
    """Ten million confirms in turn would take hours, so this feeds one replica's state directly.
    It is all that a node keeps for a message once the message has left the log's cache."""
    driver, figures, before = Driver(), {}, resident_bytes(os.getpid())
    for million in range(1, 11):
        began = time.perf_counter()
        for number in range((million - 1) * 10**6 + 1, million * 10**6 + 1):
            driver.enqueue(number, number + 1, previous=number - 1, lowest=number, time_ms=number)
            driver.entries.clear()
        if million in (1, 10):
            size = f"{million * 10**6:,} queued singly"
            figures[f"{size}: applying one (µs)"] = time.perf_counter() - began
            figures[f"{size}: state (MiB)"] = (resident_bytes(os.getpid()) - before) / MIB
    return figures


def _call_many(broker, operation, each):
    async def run():
        async with connect_async(broker.cluster.nodes[0].url) as client:

            async def work(left):
                for arguments in left:
                    await client.call(operation, **arguments)

            left = iter(each)
            await asyncio.gather(*(work(left) for _ in range(16)))

    return _timed(lambda: asyncio.run(run()))


def many_bindings(broker, plan):
    figures, bound = {}, 0
    with queues(broker, "quorum", 2) as (name, other), connect(broker.cluster.url) as client:
        client.declare_exchange("wide", type="topic")
        client.queue(name).bind("wide", routing_key="eu.*.new")
        for total in 10_000, 100_000:
            wanted = [
                {"source": "wide", "destination": other, "routing_key": f"eu.{number}.#"}
                for number in range(bound, total)
            ]
            for start in range(SAMPLED, len(wanted), IMPORTED):
                rows = [row | {"destination_type": "queue"} for row in wanted[start:][:IMPORTED]]
                document = json.dumps({"bindings": rows}).encode()
                client.call("definitions.import", document=document, vhost_only=True)
            seconds = _call_many(broker, "binding.add", wanted[:SAMPLED])
            figures[f"{total:,} bindings: adding one (ms)"] = seconds / SAMPLED * 1000
            consumer, bound = Consumer(broker.amqp_ports[0], name, 1000), total
            publisher = Publisher(broker.amqp_ports[0], "eu.x.new", 1024, 1000, exchange="wide")
            rate = drive([publisher], [consumer], seconds=3).per_second
            figures[f"{total:,} bindings: routed (msg/s)"] = rate
            figures[f"{total:,} bindings: memory (MiB)"] = _largest_mib(broker)
        client.exchange("wide").delete()
    return figures


def exclusive_queues(broker, plan):
    figures = {}
    with connect(broker.cluster.nodes[2].url) as client:

        def churn():
            for _ in range(300):
                queue = client.declare_queue(exclusive=True)
                queue.publish(b"reply")
                queue.get().ack()
                queue.delete()

        for node_type, label in ("ram", "RAM"), ("disc", "disc"):
            client.call("node.set_type", name=client.node, type=node_type)
            figures[f"Exclusive queue made, used and deleted, {label} node (ms)"] = (
                _timed(churn) / 0.3
            )
    return figures


def _failover_s(broker, total):
    def all_led():
        checks = broker.api("queues?columns=state", node=1)
        assert [each["state"] for each in checks].count("running") == total

    def all_linked():
        assert all(node["running"] for node in broker.api("nodes"))

    broker.kill(0)
    began = time.perf_counter()
    time.sleep(0.3)
    retry(all_led, pause_s=0.3)
    seconds = time.perf_counter() - began
    broker.start(0)
    retry(all_linked, pause_s=0.3)
    return seconds


def many_idle_queues(broker, plan):
    figures, made = {}, 0
    for total in 1000, 10_000:
        leaders = ["node1"] if total == 1000 else ["node1", "node2", "node3"]
        wanted = (
            {"name": f"idle-{number}", "type": "quorum", "node": leaders[number % len(leaders)]}
            for number in range(made, total)
        )
        seconds = _call_many(broker, "queue.declare", wanted)
        time.sleep(3)
        figures[f"{total:,} queues: declaring one (ms)"] = seconds / (total - made) * 1000
        figures[f"{total:,} queues: memory (MiB)"] = _largest_mib(broker)
        figures[f"{total:,} queues: one more, busy (msg/s)"] = flow(broker, plan).per_second
        led = [each["node"] for each in broker.api("queues?columns=node")].count("node1")
        figures[f"{total:,} queues: failover of {led:,} (s)"] = _failover_s(broker, total)
        made = total
    return figures


WORK = [exclusive_queues, long_queue, one_at_a_time, many_bindings, many_idle_queues]
