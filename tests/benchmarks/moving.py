"""`broker queue move --from`, beside the rate at which RabbitMQ hands the same backlog out."""

import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from broker.local_cluster import COMMAND
from tests.benchmarks.brokers import MiniBroker
from tests.benchmarks.driver import Consumer, Publisher, drive
from tests.benchmarks.workloads import MIB, queues


def _hand_out_s(broker, name, count):
    began = time.perf_counter()
    with closing(Consumer(broker.amqp_ports[0], name, 2000)) as consumer:
        while consumer.received < count:
            consumer.on_readable()
    return time.perf_counter() - began


def run_command(*arguments):
    """Returns the seconds that the `broker` command took, and its peak memory."""
    began, peak_bytes = time.perf_counter(), 0
    with psutil.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.05)
    return time.perf_counter() - began, peak_bytes


def moving(broker, plan):
    """On RabbitMQ's turn, into three fresh nodes of ours."""
    if isinstance(broker, MiniBroker):
        return {}
    count = round(100_000 * plan.scale)
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(MiniBroker(Path(directory))) as ours,
        queues(broker, "quorum") as (name,),
    ):

        def fill():
            drive([Publisher(broker.amqp_ports[0], name, 1024, 1000)], [], count=count)
            broker.settle()

        ours.open()
        node = ours.cluster.nodes[0]
        node.call("queue.declare", name=name, type="quorum")
        fill()
        hand_out_s = _hand_out_s(broker, name, count)
        fill()
        source = f"amqp://guest:guest@127.0.0.1:{broker.amqp_ports[0]}/"
        move_s, peak_bytes = run_command("queue", "move", name, "--from", source, "--url", node.url)
        assert node.call("queue.show", name=name)["messages"] == count
    return {
        "Handing a backlog to a consumer that only acks (msg/s)": count / hand_out_s,
        "Moving it to mini-broker (msg/s)": count / move_s,
        "The command's peak memory (MiB)": peak_bytes / MIB,
    }
