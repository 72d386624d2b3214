"""The rate of a quorum queue with each feature that RabbitMQ lacks, beside a plain one's."""

import time

from broker.client.blocking import connect
from broker.protocol.properties import Properties, encode_properties
from tests.benchmarks.driver import PERSISTENT, STAMP, Consumer, Publisher, Retrier, drive
from tests.benchmarks.workloads import RUN_S, queues

KEYS = 1000
BACKLOG = 50_000


def described(**properties):
    return encode_properties(Properties(delivery_mode=2, **properties))


def rate(broker, properties=PERSISTENT, arguments=None, consumer=Consumer, **options):
    with queues(broker, "quorum", arguments=arguments) as (name,):
        consuming = consumer(broker.amqp_ports[0], name, 1000, **options)
        publisher = Publisher(broker.amqp_ports[0], name, 1024, 1000, properties)
        return drive([publisher], [consuming], seconds=RUN_S).per_second


def flowing(broker):
    """One function, so that the features take turns with the plain queue."""
    with_ids = [described(message_id=STAMP.decode())]
    with_keys = [described(headers={"x-order-key": f"customer {key}"}) for key in range(KEYS)]
    return {
        "Plain (msg/s)": rate(broker),
        "Plain, each message with its own id (msg/s)": rate(broker, with_ids),
        "Deduplication (msg/s)": rate(broker, with_ids, {"x-dedup-window": 60_000}),
        "Delay of 50 ms (msg/s)": rate(broker, [described(headers={"x-delay": 50})]),
        "Back-off, every message retried once (msg/s)": rate(
            broker, arguments={"x-retry-backoff": [50]}, consumer=Retrier
        ),
        "Order by key, 1,000 keys (msg/s)": rate(broker, with_keys, lanes=KEYS),
    }


def _per_second(work):
    began = time.perf_counter()
    work()
    return BACKLOG / (time.perf_counter() - began)


def on_a_backlog(broker):
    with (
        queues(broker, "quorum") as (grave,),
        queues(broker, "quorum") as (name,),
        connect(broker.cluster.nodes[0].url) as client,
    ):
        queue, dead = client.queue(name), client.queue(grave)
        drive([Publisher(broker.amqp_ports[0], name, 1024, 1000)], [], count=BACKLOG)

        def peek():
            assert len(queue.peek(BACKLOG)) == BACKLOG

        def bury():
            dying = {"max-length": 0, "dead-letter-exchange": "", "dead-letter-routing-key": grave}
            client.call("policy.set", name="dying", pattern=f"^{name}$", definition=dying)
            while dead.show()["messages"] < BACKLOG:
                time.sleep(0.02)
            client.call("policy.delete", name="dying")

        def redrive():
            assert dead.redrive().moved == BACKLOG

        figures = {
            "Peek (msg/s)": _per_second(peek),
            "Dead-lettering (msg/s)": _per_second(bury),
            "Redrive (msg/s)": _per_second(redrive),
        }
        queue.convert("classic")
        figures["Conversion from classic to quorum (msg/s)"] = _per_second(
            lambda: queue.convert("quorum")
        )
        assert queue.show()["messages"] == BACKLOG
    return figures


WORK = [flowing, on_a_backlog]
