"""`broker migrate` and `broker queue move`.

The other broker is a second mini-broker, or each version of RabbitMQ that $RABBITMQ lists.
"""

import json
import os
import signal
import struct
import time
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pika
import pytest

from broker.client.blocking import connect
from broker.protocol.message import encode_route
from broker.protocol.properties import join_properties
from broker_cli.amqp import Amqp, Remote
from tests.benchmarks.brokers import MiniBroker, RabbitMQ
from tests.processes.harness import TIMEOUT_S, error_line, spawn_broker, wait_until

PASSWORD = "not-to-be-seen"
QUORUM = {"x-queue-type": "quorum"}
EVERYTHING = dict.fromkeys(("configure", "write", "read"), ".*")


@pytest.fixture(scope="module", params=os.environ.get("RABBITMQ", "mini-broker").split())
def other(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("other") / "nodes"
    if request.param == "mini-broker":
        broker = MiniBroker(directory, count=1)
    else:
        installs = Path("build/rabbitmq").resolve()
        broker = RabbitMQ(directory, SimpleNamespace(variables={}), installs, request.param)
    with closing(broker):
        broker.open()
        broker.version = request.param
        broker.api("users/mover", "PUT", {"password": PASSWORD, "tags": "administrator"})
        yield broker


@pytest.fixture
def there(other, name):
    """A vhost of the other broker's, with a channel."""
    other.api(f"vhosts/{name}", "PUT")
    for user in "guest", "mover":
        other.api(f"permissions/{name}/{user}", "PUT", EVERYTHING)
    url = f"amqp://mover:{PASSWORD}@127.0.0.1:{other.amqp_ports[0]}/{name}"
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield SimpleNamespace(
            url=url,
            vhost=name,
            channel=channel,
            migrate=("migrate", url, "--api", f"http://127.0.0.1:{other.http_ports[0]}"),
            depth=lambda queue: channel.queue_declare(queue, passive=True).method.message_count,
        )
    other.api(f"vhosts/{name}", "DELETE")


@pytest.fixture
def here(start_cluster):
    return start_cluster(nodes=1)


def fill(there, queue, count):
    """Without waiting for each confirm."""
    before = there.depth(queue)
    with there.channel.connection.channel() as channel:
        for number in range(before, before + count):
            channel.basic_publish("", queue, b"%d" % number, pika.BasicProperties(delivery_mode=2))
    wait_until(lambda: there.depth(queue) == before + count)


def numbers_in(client, queue):
    return [int(message.body) for message in client.queue(queue).peek(10**6)]


@contextmanager
def running(here, *arguments):
    with spawn_broker(*arguments, "--url", here.url) as command:
        try:
            yield command
        finally:
            command.kill()


def test_a_dry_run_changes_nothing_and_a_real_one_brings_all(other, there, here):
    channel, vhost = there.channel, there.vhost
    policy = {"pattern": r"^(?!amq\.).*", "definition": {"message-ttl": 600_000}}
    other.api(f"policies/{vhost}/all", "PUT", policy)
    channel.exchange_declare("events", "topic", durable=True)
    for queue, arguments in ("orders", QUORUM), ("audit", {}):
        channel.queue_declare(queue, durable=True, arguments=arguments)
        channel.queue_bind(queue, "events", "order.*")
    for number in range(3):
        channel.basic_publish("events", "order.made", b"%d" % number)
    wait_until(lambda: other.api(f"queues/{vhost}/orders").get("messages_ready") == 3)
    before = here.call("definitions.export")
    dry = here.run(*there.migrate, "--dry-run")
    assert dry.returncode == 0 and b"Would add: vhosts 1, users 1," in dry.stdout, dry
    assert [vhost, "orders", "3"] in [line.split() for line in dry.stdout.decode().splitlines()]
    if other.version != "mini-broker":
        assert b"Differs: the TTL of a moved message starts again (2 queues" in dry.stdout
    assert (here.call("definitions.export"), there.depth("orders")) == (before, 3)

    real = here.run(*there.migrate)
    assert real.returncode == 0 and real.stdout.endswith(b"Moved 6 messages.\n"), real
    assert PASSWORD.encode() not in dry.stdout + dry.stderr + real.stdout + real.stderr
    assert there.depth("orders") == there.depth("audit") == 0
    with connect(f"broker://mover:{PASSWORD}@{here.nodes[0].address}/{vhost}") as client:
        assert client.queue("orders").show()["policy"] == "all"
        for queue in "orders", "audit":
            moved = [(it.exchange, it.routing_key, it.body) for it in client.queue(queue).peek(9)]
            assert moved == [("events", "order.made", b"%d" % number) for number in range(3)]


def test_mirror_policies_come_and_go_back(other, there, cluster, tmp_path):
    if not other.version.startswith("3."):
        pytest.skip("only RabbitMQ 3 has them")
    policy = {"pattern": "^ha", "definition": {"ha-mode": "exactly", "ha-params": 2}}
    other.api(f"policies/{there.vhost}/ha", "PUT", policy)
    there.channel.queue_declare("ha", durable=True)
    fill(there, "ha", 10)
    assert b"only a synchronised mirror" in cluster.output(*there.migrate)
    with connect(cluster.url + there.vhost) as client:
        wait_until(lambda: len(client.queue("ha").show()["synchronised"]) == 2)
        back = client.call("definitions.export", vhost_only=True, rabbitmq=3)
    other.api(f"policies/{there.vhost}/ha", "DELETE")
    other.api(f"definitions/{there.vhost}", "POST", back)
    wait_until(lambda: len(other.api(f"queues/{there.vhost}/ha").get("slave_nodes", ())) == 1)


async def test_every_byte_of_the_properties_goes_both_ways(there, here):
    fields = [(b"i8", b"b\xff"), (b"u16", b"u\0\7"), (b"f32", b"f" + struct.pack(">f", 1.5))]
    fields += [(b"raw", b"x\0\0\0\1\xfe"), (b"void", b"V"), (b"CC", b"A\0\0\0\6S\0\0\0\1z")]
    table = b"".join(bytes([len(name)]) + name + value for name, value in sorted(fields))
    given = {"headers": table, "delivery_mode": 2, "user_id": b"mover", "timestamp": 7}
    sent = encode_route("amq.topic", "a.b"), join_properties(given), bytes(300_000)
    there.channel.queue_declare("q", durable=True)
    there.channel.queue_declare("z", durable=True)
    there.channel.queue_bind("q", "amq.topic", "a.*")
    amqp = await Amqp.connect(Remote.parse(there.url, None))
    amqp.publish([sent])
    assert (await amqp.receive()).method.name == "basic.ack"
    await amqp.close()
    for name in "qz":
        here.call("queue.declare", name=name)
    for direction in "--from", "--to", "--from":
        assert here.output("queue", "move", "q", direction, there.url).endswith(
            b"Moved 1 message.\n"
        )
        if direction == "--from":
            assert [tuple(row[0]) for row in here.call("queue.peek", name="q")] == [sent]
    assert there.depth("z") == here.call("queue.show", name="z")["messages"] == 0


def test_moved_dead_letters_can_be_redriven_and_die_again(there, here):
    channel, dying = (
        there.channel,
        {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"},
    )
    channel.queue_declare("dead", durable=True)
    channel.queue_declare("work", durable=True, arguments=dying)
    channel.queue_bind("work", "amq.direct", "jobs")
    channel.basic_publish("amq.direct", "jobs", b"job")
    channel.basic_reject(channel.basic_get("work")[0].delivery_tag, requeue=False)
    forged = pika.BasicProperties(headers={"x-death": ["nonsense"], "x-last-death-queue": "work"})
    wait_until(lambda: there.depth("dead") == 1)
    channel.basic_publish("", "dead", b"forged", forged)
    here.output(*there.migrate)
    with connect(here.url + there.vhost) as client:
        assert client.queue("dead").redrive()[:2] == (1, 1)
        job = client.queue("work").get()
        assert (job.exchange, job.routing_key) == ("amq.direct", "jobs")
        job.nack(requeue=False)
        again = wait_until(lambda: client.queue("dead").peek(position=1))[0]
        assert [death["count"] for death in again.headers["x-death"]] == [2]


@pytest.mark.parametrize(
    "options", [{"arguments": QUORUM}, {"auto_delete": True}], ids=["quorum", "auto-delete"]
)
def test_running_it_again_after_a_kill_loses_nothing(there, here, options):
    count = 20_000 if "arguments" in options else 2000
    there.channel.queue_declare("q", durable=True, **options)
    fill(there, "q", count)
    here.call("queue.declare", name="q", **options)
    move = "queue", "move", "q", "--from", there.url
    with connect(here.url) as client:
        with running(here, *move) as command:
            while not client.queue("q").show()["messages"]:
                assert command.poll() is None
        wait_until(lambda: there.depth("q") + client.queue("q").show()["messages"] >= count)
        assert there.depth("q") > 0, "it had finished before the kill"
        here.output(*move)
        numbers = numbers_in(client, "q")
    assert set(numbers) == set(range(count)) and len(numbers) <= count + 2000


def test_following_moves_what_comes_and_stops_without_doubling(there, here):
    there.channel.queue_declare("q", durable=True, arguments=QUORUM)
    with running(here, *there.migrate, "--follow", "--json") as command:
        wait_until(lambda: there.vhost in [row["name"] for row in here.call("vhost.list")])
        for number in range(300):
            there.channel.basic_publish("", "q", b"%d" % number)
            if number == 100:
                here.nodes[0].kill()
                here.restart(*here.nodes)
        with connect(here.url + there.vhost) as client:
            wait_until(lambda: client.queue("q").show()["messages"] == 300)
            command.send_signal(signal.SIGTERM)
            report = json.loads(command.communicate(timeout=TIMEOUT_S)[0])
            assert numbers_in(client, "q") == list(range(300))
    assert (command.returncode, [row["moved"] for row in report["queues"]]) == (0, [300])


@pytest.mark.parametrize("direction", ["--from", "--to"])
def test_what_a_full_queue_refuses_stays_at_its_source(there, here, direction):
    full = {"x-max-length": 5, "x-overflow": "reject-publish"}
    there.channel.queue_declare("q", durable=True, arguments=full if direction == "--to" else {})
    with connect(here.url) as client:
        queue = client.declare_queue("q", arguments={} if direction == "--to" else full)
        queue.publish_many([b"0"] * 8) if direction == "--to" else fill(there, "q", 8)
        result = here.run("queue", "move", "q", direction, there.url)
        assert "did not move in full" in error_line(result) and b"full" in result.stdout
        wanted = (3, 5) if direction == "--to" else (5, 3)
        wait_until(lambda: (queue.show()["messages"], there.depth("q")) == wanted)


def test_going_back_keeps_order_and_takes_delayed_messages_along(there, here):
    there.channel.queue_declare("q", durable=True, arguments=QUORUM)
    with connect(here.url) as client:
        queue = client.declare_queue("q", type="quorum", arguments={"x-delivery-limit": 0})
        queue.bind("amq.topic", routing_key="#")
        queue.publish(b"tomorrow", delay=86_400_000)
        queue.publish_many(b"%d" % number for number in range(3000))
        due_at = time.time() + 4
        client.exchange("amq.topic").publish(b"soon", routing_key="a.key", delay=4000)
        with queue.consume():
            refused = here.run("queue", "move", "q", "--to", there.url)
        assert refused.returncode and b"it has consumers here" in refused.stdout
        assert b"Moved 3,002 messages." in here.output("queue", "move", "q", "--to", there.url)
        assert queue.show()["messages"] == 0
    deliveries = there.channel.consume("q", auto_ack=True, inactivity_timeout=TIMEOUT_S)
    assert [int(next(deliveries)[2]) for _ in range(3000)] == list(range(3000))
    delivery, properties, body = next(deliveries)
    assert (body, delivery.routing_key, time.time() >= due_at) == (b"soon", "a.key", True)
    assert properties.headers["x-moved-from-exchange"] == "amq.topic"
    assert there.depth("q") == 0


def test_no_failure_shows_a_password(there, here):
    here.call("queue.declare", name="q")
    wrong, api = there.url.replace(PASSWORD, PASSWORD + "x"), there.migrate[3]
    for arguments, cause in [
        (("migrate", wrong, "--api", api), "refused user 'mover'"),
        (("migrate", there.url, "--api", f"http://a:{PASSWORD}/x@host"), "--api: expected"),
        (
            ("migrate", there.url, "--api", f"http://a:{PASSWORD}@{here.nodes[0].address}"),
            "127.0.0.1",
        ),
        (("queue", "move", "q", "--from", wrong), "ACCESS_REFUSED"),
        (("queue", "move", "q", "--from", there.url), "NOT_FOUND"),
        (("queue", "move", "q", "--to", f"amqp://mover:{PASSWORD}/@host"), "expected amqp://"),
    ]:
        result = here.run(*arguments)
        said = (result.stdout + result.stderr).decode()
        assert result.returncode and cause in said and PASSWORD not in said, said
        assert "Traceback" not in said


@pytest.mark.parametrize(
    "options",
    [{"auto_delete": True}, {"arguments": QUORUM | {"x-delivery-limit": 0}}],
    ids=["auto-delete", "one attempt"],
)
def test_a_fragile_source_keeps_what_a_full_queue_cannot_take(there, here, options):
    there.channel.queue_declare("q", durable=True, **options)
    fill(there, "q", 100)
    here.call(
        "queue.declare", name="q", arguments={"x-max-length": 5, "x-overflow": "reject-publish"}
    )
    assert b"the queue here is full" in here.run("queue", "move", "q", "--from", there.url).stdout
    assert (there.depth("q"), here.call("queue.show", name="q")["messages"]) == (95, 5)


def test_a_message_that_is_too_large_is_not_overtaken(there, here):
    there.channel.queue_declare("q", durable=True)
    spring = pika.BasicProperties(headers={"x-original-exchange": "its own"})
    for body in b"0", b"1" * 100, b"2":
        there.channel.basic_publish("", "q", body, spring)
    with connect(here.url) as client:
        queue = client.declare_queue(
            "q", arguments={"x-max-length-bytes": 50, "x-overflow": "reject-publish"}
        )
        assert b"too large" in here.run("queue", "move", "q", "--from", there.url).stdout
        assert [(it.body, it.exchange, it.headers) for it in queue.peek(9)] == [
            (b"0", "", spring.headers)
        ]
    wait_until(lambda: there.depth("q") == 2)


def test_a_queue_does_not_expire_while_it_is_followed(there, here):
    there.channel.queue_declare("q", durable=True)
    fill(there, "q", 3)
    with connect(here.url) as client:
        queue = client.declare_queue("q")
        with running(here, "queue", "move", "q", "--from", there.url, "--follow"):
            wait_until(lambda: queue.show()["messages"] == 3)
            client.call("policy.set", name="p", pattern="", definition={"expires": 1500})
            client.declare_queue("witness", arguments={"x-expires": 1500})
            wait_until(lambda: [row["name"] for row in client.call("queue.list")] == ["q"])


def test_delayed_messages_stay_if_a_policy_would_cut_their_wait_short(there, here):
    there.channel.queue_declare("q", durable=True)
    with connect(here.url) as client:
        client.call("policy.set", name="all", pattern=".*", definition={"message-ttl": 2000})
        client.declare_queue("q").publish(b"tomorrow", delay=86_400_000)
        assert b"policy 'all'" in here.run("queue", "move", "q", "--to", there.url).stdout
        client.call(
            "policy.set",
            name="own",
            pattern=r"^moved\.",
            definition={"delivery-limit": 9},
            priority=1,
        )
        assert b"Moved 1 message." in here.output("queue", "move", "q", "--to", there.url)


def test_a_queue_that_drops_its_head_gets_no_more_than_it_keeps(there, here):
    there.channel.queue_declare("q", durable=True)
    fill(there, "q", 8)
    with connect(here.url) as client:
        client.declare_queue("q", arguments={"x-max-length": 5})
        result = here.run("queue", "move", "q", "--from", there.url)
        assert (numbers_in(client, "q"), there.depth("q")) == ([0, 1, 2, 3, 4], 3)
        assert result.returncode and b"the queue here is full" in result.stdout


def test_a_message_that_the_other_broker_will_not_have_doubles_no_other(there, here):
    there.channel.queue_declare("q", durable=True, arguments=QUORUM)
    with connect(here.url) as client:
        queue = client.declare_queue("q")
        queue.publish_many([b"0", b"1", b"2", (b"3", {"user_id": "guest"}), b"4"])
        with running(here, "queue", "move", "q", "--to", there.url, "--follow") as command:
            warning = command.stderr.readline()
        assert b"user_id" in warning
        here.run("queue", "move", "q", "--to", there.url)
        assert (numbers_in(client, "q"), there.depth("q")) == ([3, 4], 3)
        assert b"leaving this queue" in warning


def test_following_delayed_messages_makes_no_queue_for_each(other, there, here):
    there.channel.queue_declare("q", durable=True)
    with connect(here.url) as client:
        queue = client.declare_queue("q")
        with running(here, "queue", "move", "q", "--to", there.url, "--follow"):
            for delays in *[(86_400_000, 3_600_000)] * 4, (1500,):
                queue.publish_many((b"", {"delay": delay}) for delay in delays)
                wait_until(lambda: queue.show()["messages"] == 0)
    wait_until(lambda: there.depth("q") == 1)  # It was behind no later one.
    assert len(other.api(f"queues/{there.vhost}")) <= 1 + 3


@pytest.mark.parametrize("attempts", [1, 2, 3])
def test_following_outwaits_a_byte_limit_and_uses_up_no_message(there, here, attempts):
    limit = QUORUM | {"x-delivery-limit": attempts - 1}
    there.channel.queue_declare("q", durable=True, arguments=limit)
    bodies = [b"%020d" % number for number in range(3 + 2 * attempts)]
    for body in bodies:
        there.channel.basic_publish("", "q", body)
    with connect(here.url) as client:
        queue, taken = client.declare_queue("q", arguments=limit | {"x-max-length-bytes": 50}), []
        with running(here, "queue", "move", "q", "--from", there.url, "--follow") as command:
            warning = command.stderr.readline()
            assert b"full" in warning and b"trying again" in warning
            with queue.consume(idle=10) as messages:
                for message in islice(messages, len(bodies)):
                    taken.append(message.body)
                    message.ack()
    assert sorted(taken) == bodies


def test_a_message_with_one_attempt_is_not_taken_unless_it_must_fit(there, here):
    limit = QUORUM | {"x-delivery-limit": 0}
    there.channel.queue_declare("q", durable=True, arguments=limit)
    for _ in range(3):
        there.channel.basic_publish("", "q", bytes(30))
    here.call("queue.declare", name="q", arguments=limit | {"x-max-length-bytes": 50})
    result = here.run("queue", "move", "q", "--from", there.url)
    assert (there.depth("q"), here.call("queue.show", name="q")["messages"]) == (2, 1)
    assert b"delivery-limit" in result.stdout


@pytest.mark.parametrize("limit", ["x-max-length", "x-max-length-bytes"])
def test_going_back_pushes_nothing_out_of_a_queue_that_drops_its_head(there, here, limit):
    there.channel.queue_declare("q", durable=True, arguments={limit: 5})
    fill(there, "q", 3)
    with connect(here.url) as client:
        client.declare_queue("q", arguments={limit: 5}).publish_many([b"3", b"4", b"5"])
        result = here.run("queue", "move", "q", "--to", there.url)
        assert (numbers_in(client, "q"), there.depth("q")) == ([3, 4, 5], 3)
        assert result.returncode and b"would drop" in result.stdout
        for _ in range(1 if limit == "x-max-length" else 3):
            there.channel.basic_get("q", auto_ack=True)
        assert b"Moved 3 messages." in here.output("queue", "move", "q", "--to", there.url)


def test_a_queue_is_not_moved_out_to_itself(here):
    with connect(here.url) as client:
        queue = client.declare_queue("q", dedup_window=600_000)
        queue.publish_many([(b"0", {"message_id": "a"}), (b"1", {"message_id": "b"})])
        result = here.run("queue", "move", "q", "--to", here.nodes[0].amqp_url)
        assert numbers_in(client, "q") == [0, 1]
        assert result.returncode and b"this very queue" in result.stdout


def test_a_queue_that_deduplicates_is_moved_out_only_to_a_broker_that_does_not(other, there, here):
    there.channel.queue_declare("q", durable=True)
    with connect(here.url) as client:
        client.declare_queue("q", dedup_window=600_000).publish(b"0", message_id="a")
        result = here.run("queue", "move", "q", "--to", there.url)
        is_refused = other.version == "mini-broker"
        assert (b"use --from" in result.stdout, bool(result.returncode)) == (is_refused, is_refused)
        assert (numbers_in(client, "q"), there.depth("q")) == (([0], 0) if is_refused else ([], 1))
