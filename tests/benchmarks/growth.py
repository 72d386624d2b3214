"""Whether costs stay flat at ten times the size. Each figure is taken small, then large."""

import asyncio
import json
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from broker.client import connect as connect_async
from broker.client.blocking import connect
from broker.protocol.document_parts import parts_of
from broker.protocol.documents import DEFINITIONS_BYTES_MAX, DEFINITIONS_ENTRIES_MAX
from tests.benchmarks.brokers import NODES, MiniBroker, resident_bytes, retry
from tests.benchmarks.driver import Consumer, Publisher, drive
from tests.benchmarks.moving import run_command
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


def backing_up(broker, plan):
    """A million messages of 1 KiB in a quorum queue, out to a file and back."""
    node, figures = broker.cluster.nodes[0], {}
    node.call("queue.declare", name="saved", type="quorum", node=node.name)
    drive([Publisher(broker.amqp_ports[0], "saved", 1024, 1000)], [], count=10**6)
    with tempfile.TemporaryDirectory() as directory:
        for verb in "backup", "restore":
            broker.settle()
            seconds, peak_bytes = run_command(verb, f"{directory}/file", "--url", node.url)
            figures[f"`broker {verb}` of a million (s)"] = seconds
            figures[f"`broker {verb}`: the command's memory (MiB)"] = peak_bytes / MIB
            figures[f"`broker {verb}`: a node's memory (MiB)"] = _largest_mib(broker)
            assert node.call("queue.delete", name="saved") == 10**6
    return figures


def import_rows(broker, section, rows, vhost_only=True):
    """As `broker definitions import` does."""
    with connect(broker.cluster.nodes[0].url, timeout=120) as client:
        for part in parts_of({section: rows}, DEFINITIONS_ENTRIES_MAX, DEFINITIONS_BYTES_MAX):
            client.call("definitions.import", document=part, vhost_only=vhost_only)


def until_dormant(broker, total):
    """Until every queue is listed as whole, and the nodes have nothing left to do."""

    def are_all_whole():
        overview = broker.api("overview")
        assert overview["object_totals"]["queues"] >= total
        assert not any(overview["queue_health"].values())

    retry(are_all_whole, timeout_s=900, pause_s=1)
    for _ in range(60):
        if _idle_percent(broker, 3) < 15:
            return


def _idle_percent(broker, seconds):
    before = list(map(broker.cpu_s, NODES))
    time.sleep(seconds)
    return max(broker.cpu_s(node) - before[node] for node in NODES) / seconds * 100


def _pause_s(broker, name):
    """The longest that a publish waits, through node 2, when node 1 is killed."""
    with connect(broker.cluster.nodes[1].url) as client:
        queue = client.declare_queue(name, type="quorum", node="node1")
        queue.publish(b"before")
        broker.kill(0)
        pause_s = max(_timed(lambda: queue.publish(b"after")) for _ in range(200))
        queue.delete()
    broker.start(0)
    retry(lambda: broker.api("health/checks/is-in-service"))
    return pause_s


def _wake_ms(broker, names):
    with connect(broker.cluster.nodes[1].url) as client:
        waits = [_timed(lambda it=it: client.queue(it).publish(b"wake")) for it in names]
    return median(waits) * 1000


def _disk_use(broker):
    stats = [path.stat() for path in broker.cluster.nodes[2].data_dir.rglob("*")]
    return len(stats), sum(each.st_blocks * 512 for each in stats)


def _busy_percent(broker, plan):
    """In turns with an empty cluster, since the machine's own speed drifts."""
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(MiniBroker(Path(directory), broker.syncs)) as empty,
    ):
        empty.open()

        def rate(side):
            broker.settle()
            return flow(side, plan).per_second

        return 100 * median(rate(broker) / rate(empty) for _ in range(5))


def many_idle_queues(broker, plan):
    """Each size is imported, but for its last 2,000 queues, which clients declare and use."""
    figures, made = {}, 0
    inodes_before, bytes_before = _disk_use(broker)
    for total in 20_000, 100_000:
        size, quorum = f"{total:,} queues", {"x-queue-type": "quorum"}
        names = [f"idle-{number}" for number in range(made, total)]
        began = time.perf_counter()
        rows = [{"name": it, "durable": True, "arguments": quorum} for it in names[:-SAMPLED]]
        import_rows(broker, "queues", rows)
        figures[f"{size}: importing one (ms)"] = (time.perf_counter() - began) / len(rows) * 1000
        until_dormant(broker, total - SAMPLED)
        wanted = [{"name": name, "type": "quorum"} for name in names[-SAMPLED:]]
        seconds = _call_many(broker, "queue.declare", wanted)
        figures[f"{size}: declaring one (ms)"] = seconds / SAMPLED * 1000
        time.sleep(65)  # The last few hundred are in no crowd, and stay awake for a minute.
        until_dormant(broker, total)
        inodes, disk_bytes = _disk_use(broker)
        figures[f"{size}: inodes for each"] = (inodes - inodes_before) / total
        figures[f"{size}: disk for each (bytes)"] = (disk_bytes - bytes_before) / total
        figures[f"{size}: memory (MiB)"] = _largest_mib(broker)
        figures[f"{size}: idle CPU (%)"] = _idle_percent(broker, 20)
        figures[f"{size}: one more, busy (% of its rate alone)"] = _busy_percent(broker, plan)
        figures[f"{size}: a publish that wakes one (ms)"] = _wake_ms(broker, names[:50])
        figures[f"{size}: pause when a leader's node is killed (s)"] = _pause_s(broker, "in-use")
        until_dormant(broker, total)
        figures[f"{size}: node start to serving (s)"] = restart_s(broker, names[-1])
        until_dormant(broker, total)
        made = total
    return figures


def more_nodes(broker, plan):
    """CPU for each message, summed over the nodes, with six busy queues of three replicas."""
    figures = {}
    for count in 3, 6:
        with tempfile.TemporaryDirectory() as directory:
            cluster = MiniBroker(Path(directory), count=count)
            for at, node in enumerate(cluster.cluster.nodes):
                node.settings["zone"] = f"zone{at % 3}"
            with closing(cluster):
                cluster.open()
                figures |= _cpu_for_each_message(cluster, count, plan)
    return figures


def _cpu_for_each_message(broker, count, plan):
    publishers, consumers = [], []
    for at in range(6):
        node, three = broker.cluster.nodes[at % count], {"x-quorum-initial-group-size": 3}
        node.call("queue.declare", name=f"q{at}", type="quorum", node=node.name, arguments=three)
        # Clients are spread by a load balancer, which knows nothing of leaders.
        publishers.append(Publisher(broker.amqp_ports[(at + 1) % count], f"q{at}", 1024, 200))
        consumers.append(Consumer(broker.amqp_ports[at % count], f"q{at}", 200))
    before = list(map(broker.cpu_s, range(count)))
    drive(publishers, consumers, seconds=3 * plan.seconds)
    used_s = [broker.cpu_s(at) - before[at] for at in range(count)]
    each_us = 10**6 / sum(publisher.confirmed for publisher in publishers)
    return {
        f"{count} nodes: CPU for each message, all nodes (µs)": sum(used_s) * each_us,
        f"{count} nodes: CPU for each message, busiest node (µs)": max(used_s) * each_us,
    }


WORK = [
    exclusive_queues,
    long_queue,
    one_at_a_time,
    backing_up,
    many_bindings,
    many_idle_queues,
    more_nodes,
]
