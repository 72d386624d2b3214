"""Scenarios for `make overload`: each operation at many times its usual size."""

import asyncio
import struct
import time
from contextlib import suppress

from broker.client import blocking, connect
from tests.benchmarks.brokers import retry
from tests.benchmarks.driver import Consumer, Publisher, command, drive
from tests.benchmarks.growth import import_rows, until_dormant
from tests.chaos.crowds import with_limits
from tests.processes.harness import wait_until

QUORUM = {"x-queue-type": "quorum"}


def call(broker, operation, **arguments):
    with blocking.connect(broker.cluster.nodes[0].url, timeout=120) as client:
        return client.call(operation, **arguments)


def run(broker, work):
    async def main():
        async with connect(broker.cluster.nodes[1].url, timeout=120) as client:
            await work(client)

    asyncio.run(main())


def every_other_message_of_200_000_is_acked(broker):
    call(broker, "queue.declare", name="heavy", type="quorum", node="node1")
    drive([Publisher(broker.amqp_ports[0], "heavy", 16, 1000)], [], count=200_000)
    consumer = Consumer(broker.amqp_ports[1], "heavy", 0)
    consumer.socket.settimeout(1)
    with suppress(TimeoutError):
        while consumer.socket.recv(1 << 20):
            pass
    assert call(broker, "queue.show", name="heavy")["messages_unacknowledged"] == 200_000
    consumer.socket.settimeout(60)
    acks = (command(60, 80, tag.to_bytes(8), b"\0") for tag in range(1, 200_000, 2))
    consumer.socket.sendall(b"".join(acks))
    wait_until(lambda: call(broker, "queue.show", name="heavy")["messages"] == 100_000)
    consumer.close()
    wait_until(lambda: call(broker, "queue.show", name="heavy")["messages_ready"] == 100_000)
    assert call(broker, "queue.purge", name="heavy") == 100_000


def consume_all(broker, names):
    """A connection that has a consumer on each of these queues."""
    wire, no_wait = broker.wire(1), b"\x08"
    requests = (command(60, 20, b"\0\0", it, f"c{at}", no_wait, {}) for at, it in enumerate(names))
    wire.socket.sendall(b"".join(requests))
    return wire


def fifty_thousand_bindings_are_imported_listed_and_deleted(broker):
    call(broker, "queue.declare", name="heavy", type="quorum")
    call(broker, "exchange.declare", name="wide", type="topic")
    binding = {"source": "wide", "destination": "heavy", "destination_type": "queue"}
    for owner in "exchange", "queue":
        rows = [binding | {"routing_key": f"eu.{number}.#"} for number in range(50_000)]
        import_rows(broker, "bindings", rows)
        assert len(call(broker, "binding.list")) >= 50_000
        assert len(broker.api("bindings")) >= 50_000
        assert len(broker.api("definitions")["bindings"]) == 50_000
        call(broker, f"{owner}.delete", name="wide" if owner == "exchange" else "heavy")
        call(broker, "exchange.declare", name="wide", type="topic")


def five_thousand_consumers_start_and_leave(broker):
    call(broker, "queue.declare", name="heavy", type="quorum", node="node1")
    wire = consume_all(broker, ["heavy"] * 5000)
    wait_until(lambda: call(broker, "queue.show", name="heavy")["consumers"] == 5000, timeout_s=60)
    wire.socket.close()
    wait_until(lambda: not call(broker, "queue.show", name="heavy")["consumers"], timeout_s=60)


def a_backlog_has_mixed_priorities_and_ttls(broker):
    call(
        broker,
        "queue.declare",
        name="heavy",
        type="quorum",
        node="node1",
        arguments={"x-max-priority": 9},
    )
    flags = 1 << 12 | 1 << 11 | 1 << 8  # The delivery mode, the priority and the expiration.
    mixed = [
        struct.pack(">HBBB5s", flags, 2, at % 10, 5, b"%d" % (60_000 + 997 * (at % 7)))
        for at in range(70)
    ]
    drive([Publisher(broker.amqp_ports[0], "heavy", 16, 1000, mixed)], [], count=900_000)
    call(broker, "queue.peek", name="heavy", count=100)
    wait_until(lambda: not call(broker, "queue.show", name="heavy")["messages"], timeout_s=180)


def fifty_messages_have_18_000_headers_each(broker):
    async def work(client):
        to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
        dead = await client.declare_queue("dead", type="quorum")
        queue = await client.declare_queue("heavy", type="quorum", arguments=to_dead)
        headers = [{f"{at:x}": None for at in range(n, 18_000 + n)} for n in range(50)]
        await asyncio.gather(*(queue.publish(b"wide", headers=each) for each in headers))
        for message in [await queue.get() for _ in headers]:
            await message.nack(requeue=False)
        while (await dead.show())["messages"] < 50:
            await asyncio.sleep(0.1)

    run(broker, work)


@with_limits(lost_links_max=2, elects=True, growth_mib_max=400)
def a_peer_goes_and_comes_beside_10_000_queues_with_consumers(broker):
    import_rows(broker, "queues", queue_rows(10_000))
    wires = [consume_all(broker, (f"q{at}" for at in range(n, 10_000, 50))) for n in range(50)]

    def check_consumers():
        assert broker.api("overview")["object_totals"]["consumers"] == 10_000

    def check_health():
        assert not any(broker.api("overview")["queue_health"].values())

    retry(check_consumers, pause_s=1)
    broker.kill(2)
    retry(check_consumers, pause_s=1)
    broker.start(2)
    time.sleep(3)
    retry(check_health, pause_s=1)
    for wire in wires:
        wire.close()


def queue_rows(count):
    return [{"name": f"q{at}", "durable": True, "arguments": QUORUM} for at in range(count)]


@with_limits(lost_links_max=2, elects=True, growth_mib_max=600)
def a_hundred_thousand_queues_are_imported_listed_and_deleted(broker):
    call(broker, "vhost.add", name="many")
    import_rows(broker, "queues", [row | {"vhost": "many"} for row in queue_rows(100_000)], False)
    until_dormant(broker, 100_000)
    for path in (
        "queues?page=1&page_size=50&sort=messages",
        "queues?page=1&page_size=50&sort=state&name=9",
        "vhosts",
        "nodes",
        "bindings",
        "definitions",
        "health/checks/node-is-quorum-critical",
    ):
        broker.api(path)
    assert len(broker.api("queues/many?columns=name,messages")) == 100_000
    assert len(broker.fetch("metrics/per-object")) > 10**6
    broker.api("policies/many/all", "PUT", {"pattern": ".*", "definition": {"max-length": 9}})
    call(broker, "queue.rebalance")
    broker.kill(2)
    broker.start(2)
    until_dormant(broker, 100_000)
    call(broker, "vhost.delete", name="many")
    wait_until(lambda: all(it["replicas"] < 5 for it in broker.api("nodes")), timeout_s=300)


SCENARIOS = [
    every_other_message_of_200_000_is_acked,
    fifty_thousand_bindings_are_imported_listed_and_deleted,
    five_thousand_consumers_start_and_leave,
    a_backlog_has_mixed_priorities_and_ttls,
    fifty_messages_have_18_000_headers_each,
    a_peer_goes_and_comes_beside_10_000_queues_with_consumers,
    a_hundred_thousand_queues_are_imported_listed_and_deleted,
]
