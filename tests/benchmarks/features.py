"""The rate of a quorum queue with each feature that RabbitMQ lacks, beside a plain one's."""

import time
from contextlib import contextmanager

from broker.client.blocking import connect
from broker.protocol.properties import Properties, encode_properties
from tests.benchmarks.brokers import retry
from tests.benchmarks.driver import PERSISTENT, STAMP, Consumer, Publisher, Retrier, drive
from tests.benchmarks.report import Figure
from tests.benchmarks.workloads import queues

KEYS = 1000
BACKLOG = 50_000


def described(**properties):
    return encode_properties(Properties(delivery_mode=2, **properties))


def rate(broker, plan, properties=PERSISTENT, arguments=None, consumer=Consumer, **options):
    with queues(broker, "quorum", arguments=arguments) as (name,):
        consuming = consumer(broker.amqp_ports[0], name, 1000, **options)
        publisher = Publisher(broker.amqp_ports[0], name, 1024, 1000, properties)
        return drive([publisher], [consuming], seconds=plan.seconds).per_second


def flowing(broker, plan):
    """One function, so that the features take turns with the plain queue."""
    with_ids = [described(message_id=STAMP.decode())]
    with_keys = [described(headers={"x-order-key": f"customer {key}"}) for key in range(KEYS)]
    return {
        "Plain (msg/s)": rate(broker, plan),
        "Plain, each message with its own id (msg/s)": rate(broker, plan, with_ids),
        "Deduplication (msg/s)": rate(broker, plan, with_ids, {"x-dedup-window": 60_000}),
        "Delay of 50 ms (msg/s)": rate(broker, plan, [described(headers={"x-delay": 50})]),
        "Back-off, every message retried once (msg/s)": rate(
            broker, plan, arguments={"x-retry-backoff": [50]}, consumer=Retrier
        ),
        "Order by key, 1,000 keys (msg/s)": rate(broker, plan, with_keys, lanes=KEYS),
    }


@contextmanager
def _backlog(broker, plan):
    """A client, a queue with a backlog, its length, and a function that times work on it."""
    count = round(BACKLOG * plan.scale)

    def per_second(work):
        began = time.perf_counter()
        work()
        return count / (time.perf_counter() - began)

    with queues(broker, "quorum") as (name,), connect(broker.cluster.nodes[0].url) as client:
        drive([Publisher(broker.amqp_ports[0], name, 1024, 1000)], [], count=count)
        queue = client.queue(name)
        yield client, queue, count, per_second
        assert queue.show()["messages"] == count


def dead_letters(broker, plan):
    plain = rate(broker, plan)
    with (
        queues(broker, "quorum") as (grave,),
        _backlog(broker, plan) as (client, queue, count, per_second),
    ):
        dead = client.queue(grave)

        def all_buried():
            assert dead.show()["messages"] == count

        def bury():
            dying = {"max-length": 0, "dead-letter-exchange": "", "dead-letter-routing-key": grave}
            client.call("policy.set", name="dying", pattern=f"^{queue.name}$", definition=dying)
            retry(all_buried)
            client.call("policy.delete", name="dying")

        def redrive():
            assert dead.redrive().moved == count

        rates = {"dead-lettering": per_second(bury), "redrive": per_second(redrive)}
    figures = {}
    for work, value in rates.items():
        share = f"`dead_letters`: {work}, as a share of the plain rate"
        figures[f"`dead_letters`: {work} (msg/s)"] = value
        figures[Figure(share, at_least=0.33, absolute=True)] = value / plain
    return figures


def on_a_backlog(broker, plan):
    with _backlog(broker, plan) as (_, queue, count, per_second):

        def peek():
            assert len(queue.peek(count)) == count

        peeking = per_second(peek)
        queue.convert("classic")
        converting = per_second(lambda: queue.convert("quorum"))
    return {"Peek (msg/s)": peeking, "Conversion from classic to quorum (msg/s)": converting}


WORK = [flowing, on_a_backlog]
