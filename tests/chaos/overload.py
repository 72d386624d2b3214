"""`make overload`: heavy use must cost no election, no unbounded memory, no long turn of the loop
and no stall of another queue. Each scenario gets three fresh nodes, and prints what it saw."""

import argparse
import asyncio
import logging
import os
import re
import resource
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from broker.client import blocking, connect
from tests.benchmarks.brokers import NODES, MiniBroker
from tests.benchmarks.driver import Consumer, Publisher, Wire, drive
from tests.chaos import crowds, sizes
from tests.processes.harness import wait_until

MIB = 1 << 20
GROWTH_MIB_MAX = 250
PAUSE_S_MAX = 1.0
TURN_S_MAX = 0.25
PROBE = Path(__file__).with_name("probe")
MILLION = 1_000_000


class Bystander(threading.Thread):
    """Publishes to a quorum queue of its own, and watches the nodes' memory."""

    def __init__(self, broker):
        super().__init__(daemon=True)
        self._broker, self.stopping = broker, threading.Event()
        self.start_bytes = self.peak_bytes = self._resident_bytes()
        self.longest_pause_s = 0

    def _resident_bytes(self):
        sizes = [0]
        for node in NODES:
            with suppress(OSError):  # A scenario may have killed it.
                sizes.append(self._broker.resident_bytes(node))
        return max(sizes)

    def run(self):
        with blocking.connect(self._broker.cluster.nodes[0].url) as client:
            queue = client.declare_queue("bystander", type="quorum", node="node1")
            while not self.stopping.wait(0.02):
                began = time.monotonic()
                queue.publish(b"still here")
                self.longest_pause_s = max(self.longest_pause_s, time.monotonic() - began)
                self.peak_bytes = max(self.peak_bytes, self._resident_bytes())


def call(broker, operation, **arguments):
    return broker.cluster.nodes[0].call(operation, **arguments)


def until_shown(broker, condition):
    wait_until(lambda: condition(call(broker, "queue.show", name="heavy")), timeout_s=300)


def fill(broker, count, size=1024, kind="quorum"):
    call(broker, "queue.declare", name="heavy", type=kind, node="node1")
    drive([Publisher(broker.amqp_ports[0], "heavy", size, 1000)], [], count=count)


def a_backlog_of_a_million_and_its_purge(broker):
    fill(broker, MILLION)
    assert call(broker, "queue.purge", name="heavy") == MILLION


def a_backlog_of_a_million_syncs_to_two_mirrors(broker):
    fill(broker, MILLION, kind="classic")
    everywhere = {"ha-mode": "all", "ha-sync-mode": "automatic"}
    call(broker, "policy.set", name="ha", pattern="heavy", definition=everywhere)
    until_shown(broker, lambda queue: len(queue["synchronised"]) == 3)


def a_million_deliveries_are_requeued(broker):
    fill(broker, MILLION, size=16)
    consumer = Consumer(broker.amqp_ports[1], "heavy", 0)
    while call(broker, "queue.show", name="heavy")["messages_ready"]:
        consumer.socket.settimeout(0.2)
        try:
            while consumer.socket.recv(MIB):
                pass
        except TimeoutError:
            continue
    consumer.close()
    until_shown(broker, lambda queue: queue["messages_ready"] == MILLION)


def a_consumer_never_reads(broker):
    call(broker, "queue.declare", name="heavy", type="quorum", node="node1")
    consumer = Consumer(broker.amqp_ports[1], "heavy", 0)
    fill(broker, 500_000)
    until_shown(broker, lambda queue: queue["messages_ready"] > 450_000)
    consumer.close()


@crowds.with_limits(lost_links_max=4)  # Both ends log the loss of each of its two links.
def a_follower_is_frozen(broker):
    frozen = broker.cluster.nodes[2]
    wait_until(lambda: call(broker, "queue.show", name="bystander")["messages"])
    frozen.freeze()
    fill(broker, 500_000)
    frozen.thaw()
    until_shown(broker, lambda queue: len(queue["synchronised"]) == 3)


def five_thousand_connections(broker):
    wires = [Wire(broker.amqp_ports[0]) for _ in range(5000)]
    for wire in wires:
        wire.close()


def messages_of_16_mib(broker):
    with blocking.connect(broker.cluster.nodes[1].url) as client:
        queue = client.declare_queue("heavy", type="quorum", node="node1")
        queue.publish_many(bytes([number]) * (16 * MIB) for number in range(40))
        for number in range(40):
            message = queue.get()
            assert message.body == bytes([number]) * (16 * MIB)
            message.ack()


def ten_thousand_queues_come_and_go(broker):
    async def churn(rounds, worker):
        async with connect(broker.cluster.nodes[worker % 3].url) as client:
            for number in range(rounds):
                kind = ("quorum", "classic", "mirrored")[number % 3]
                queue = await client.declare_queue(f"churn-{worker}-{number}", type=kind)
                await queue.publish(b"brief")
                await (await queue.get()).ack()
                await queue.delete()

    async def churn_all(rounds):
        await asyncio.gather(*(churn(rounds, worker) for worker in range(50)))

    def queues_on_disk():
        nodes = broker.cluster.nodes
        return {path.name for node in nodes for path in node.data_dir.glob("replicas/[0-9]*")}

    def open_files():
        return sum(len(os.listdir(f"/proc/{broker.pid(n)}/fd")) for n in NODES)

    wait_until(lambda: call(broker, "queue.show", name="bystander")["messages"])
    open_before = open_files()
    asyncio.run(churn_all(40))
    warm_bytes = max(map(broker.resident_bytes, NODES))
    asyncio.run(churn_all(160))
    # The bystander's queue may have a directory by now, or may still be in the journal alone.
    wait_until(lambda: len(queues_on_disk()) <= 1 and open_files() <= open_before + 10)
    grown_mib = (max(map(broker.resident_bytes, NODES)) - warm_bytes) / MIB
    assert grown_mib < 15, f"memory grew by {grown_mib:.0f} MiB over the last 8,000 rounds"


SCENARIOS = [
    a_backlog_of_a_million_and_its_purge,
    a_backlog_of_a_million_syncs_to_two_mirrors,
    a_million_deliveries_are_requeued,
    a_consumer_never_reads,
    a_follower_is_frozen,
    five_thousand_connections,
    messages_of_16_mib,
    ten_thousand_queues_come_and_go,
    crowds.a_fan_out_of_8_mib_to_200_queues_and_their_consumers,
    crowds.a_fan_out_of_3_mib_to_200_quorum_queues_and_their_consumers,
    crowds.a_fan_out_of_8_mib_is_read_back_from_200_queues,
    crowds.thirty_clients_send_16_mib_each_past_a_stalled_one,
    crowds.the_alarm_clears_when_200_stalled_consumers_leave,
    crowds.a_blocked_client_dies,
    *sizes.SCENARIOS,
]


@contextmanager
def fresh_broker(settings):
    with tempfile.TemporaryDirectory() as directory:
        broker = MiniBroker(Path(directory), variables={"PYTHONPATH": str(PROBE)})
        for node in broker.cluster.nodes:
            node.settings |= settings
        try:
            broker.open()
            yield broker
        finally:
            broker.close()


def times_logged(broker, text):
    return sum(node.log().count(text) for node in broker.cluster.nodes)


def passes(scenario):
    """An alarm holds the bystander too, so a scenario that raises one may pause it."""
    with fresh_broker(getattr(scenario, "settings", {})) as broker:
        bystander, began = Bystander(broker), time.monotonic()
        links_lost_before = times_logged(broker, "lost the link")
        bystander.start()
        scenario(broker)
        assert bystander.is_alive(), "the bystander's publish failed"
        bystander.stopping.set()
        bystander.join()
        elections = times_logged(broker, "leading queue")
        lost_links = times_logged(broker, "lost the link") - links_lost_before
        turns = [
            (float(seconds), place)
            for node in broker.cluster.nodes
            for seconds, place in re.findall(r"long turn: (\S+) s in (.*)", node.log())
        ]
    longest_turn_s = max(turns, default=(0, ""))[0]
    start_mib, peak_mib = bystander.start_bytes / MIB, bystander.peak_bytes / MIB
    pause_s_max = getattr(scenario, "pause_s_max", 0) or PAUSE_S_MAX
    links_held = lost_links <= getattr(scenario, "lost_links_max", 0)
    leaders_held = not elections or getattr(scenario, "elects", False)
    kept_up = bystander.longest_pause_s < pause_s_max and longest_turn_s <= TURN_S_MAX
    calm = leaders_held and links_held and kept_up
    passed = calm and peak_mib - start_mib < (
        getattr(scenario, "growth_mib_max", 0) or GROWTH_MIB_MAX
    )
    print(
        f"{'ok  ' if passed else 'FAIL'} {scenario.__name__.replace('_', ' ')}: "
        f"{time.monotonic() - began:.0f} s, memory {start_mib:.0f} to {peak_mib:.0f} MiB, "
        f"{elections} elections, {lost_links} lost links, "
        f"another queue paused {bystander.longest_pause_s:.2f} s at most, "
        f"longest turn {f'{longest_turn_s:.2f}' if turns else 'under 0.1'} s",
        flush=True,
    )
    for place, seconds in {place: seconds for seconds, place in sorted(turns)}.items():
        if seconds > TURN_S_MAX / 2:
            print(f"     {seconds:.2f} s in {place}")
    return passed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.overload", description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="run the scenarios named with this")
    word = parser.parse_args().word
    logging.getLogger("broker.client").setLevel(logging.ERROR)  # It reports each alarm.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 20_000), hard))
    results = [passes(scenario) for scenario in SCENARIOS if word in scenario.__name__]
    sys.exit(not results or not all(results))


if __name__ == "__main__":
    main()
