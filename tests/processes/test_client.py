"""The client on real sockets and threads: the blocking twin, TLS, and a real `kill -9`."""

import inspect
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import trustme

from broker import client as aio
from broker.client import ConnectionFailed, HandlerFailed, NotFound, PublishRefused, blocking
from tests.processes.api import Api
from tests.processes.harness import wait_until

BODIES = [b"%d" % number for number in range(5000)]


@pytest.fixture
def client(shared_cluster):
    with blocking.connect(shared_cluster.url) as connected:
        yield connected
    assert "broker-client" not in [thread.name for thread in threading.enumerate()]


@pytest.fixture
def queue(client, request):
    declared = client.declare_queue(request.node.name, type="quorum")
    yield declared
    declared.delete()


def drain(queue, count):
    with queue.consume(prefetch=1000) as messages:
        for message in itertools.islice(messages, count):
            with message.process():
                yield message.body


@pytest.mark.parametrize("name", blocking.__all__)
def test_the_blocking_client_mirrors_the_asyncio_one(name):
    def shape(thing):
        if inspect.isclass(thing):
            return {key: shape(getattr(thing, key)) for key in dir(thing) if key[0] != "_"}
        if not inspect.isfunction(thing):
            return None
        return [(p.name, p.kind, p.default) for p in inspect.signature(thing).parameters.values()]

    assert shape(getattr(blocking, name)) == shape(getattr(aio, name))


def test_blocking_publish_consume_and_get(client, queue):
    assert queue.publish_many(iter(BODIES)) == len(BODIES)
    assert list(drain(queue, 4000)) == BODIES[:4000]
    assert queue.show()["messages_ready"] == 1000
    queue.get().nack()
    assert queue.purge() == 1000
    exchange = client.declare_exchange(queue.name, type="fanout")
    queue.bind(exchange)
    exchange.publish(b"one", headers={"region": "eu"}, mandatory=True)
    exchange.publish_many([b"two", b"three"])
    queue.unbind(exchange)
    exchange.delete()
    message = queue.get()
    assert (message.body, message.headers) == (b"one", {"region": "eu"})
    message.ack()
    with queue.consume(auto_ack=True, prefetch=1, idle=0.5) as messages:
        assert [next(messages).body, next(messages).body] == [b"two", b"three"]
        assert list(messages) == []
    assert queue.show()["messages"] == 0


def test_a_blocking_input_is_read_in_the_callers_thread_and_sent_as_it_comes(queue):
    def trickle():
        yield threading.current_thread().name.encode()
        wait_until(lambda: queue.show()["messages"] == 1)
        yield b"second"
        raise OSError("the input broke")

    with pytest.raises(OSError, match="the input broke"):
        queue.publish_many(trickle())
    assert queue.show()["messages"] == 2
    assert queue.get().body.decode() == threading.current_thread().name


def test_a_refused_blocking_stream_accounts_for_all_that_it_read(client):
    numbers = itertools.count()
    with pytest.raises(PublishRefused) as caught:
        client.queue("missing").publish_many(b"%d" % number for number in numbers)
    assert caught.value.positions == list(range(next(numbers)))
    with pytest.raises(NotFound):
        client.queue("missing").get()


def test_threads_share_a_client(queue):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(queue.publish, BODIES[:200]))
    assert sorted(drain(queue, 200)) == sorted(BODIES[:200])


def test_closing_ends_a_consumer_in_another_thread(shared_cluster, queue):
    other = blocking.connect(shared_cluster.url)
    with ThreadPoolExecutor(1) as pool, other.queue(queue.name).consume() as messages:
        waiting = pool.submit(list, messages)
        other.close()
        assert waiting.result() == []
    with pytest.raises(ConnectionFailed, match="closed"):
        other.call("status")


def test_the_wrong_port_is_named_as_such(shared_cluster):
    with pytest.raises(ConnectionFailed, match="not mini-broker's native port"):
        blocking.connect(f"broker://127.0.0.1:{shared_cluster.nodes[0].amqp_port}")


def test_a_kill_during_publish_many_and_another_during_a_handler(cluster):
    first = cluster.nodes[0]
    bodies = [b"%d" % number for number in range(30_000)]

    def killing_halfway():
        yield from bodies[:15_000]
        first.kill()
        yield from bodies[15_000:]

    with blocking.connect(cluster.url) as client:
        queue = client.declare_queue("q", type="quorum", node=first.name)
        assert queue.publish_many(killing_halfway()) == len(bodies)
        assert list(drain(queue, len(bodies))) == bodies
        assert queue.get() is None
        cluster.restart(first)
        cluster.wait_replicas("q", 3)
        queue.publish(b"slow")
        with queue.consume() as messages, next(messages).process():
            used = client.node
            cluster.node(used).kill()
            # The caller's thread makes no call here: the client's own does the reconnecting.
            wait_until(lambda: client.node not in (used, None))
        assert queue.show()["messages"] == 0


def test_tls(start_cluster, tmp_path):
    authority, pem, ca_file = trustme.CA(), tmp_path / "node.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca_file)
    node = start_cluster(nodes=0).add(tls_cert=pem, tls_key=pem, tls_ca=ca_file)
    node.start()
    url = f"brokers://{node.address}"
    with wait_until(lambda: blocking.connect(url, ca_file=ca_file)) as client:
        queue = client.declare_queue("q")
        queue.publish_many(BODIES)
        assert list(drain(queue, len(BODIES))) == BODIES
    with pytest.raises(ConnectionFailed, match="certificate is not trusted"):
        blocking.connect(url)
    with pytest.raises(ConnectionFailed, match="needs brokers://"):
        blocking.connect(node.url)


def test_tls_to_a_plain_node_says_so(shared_cluster):
    with pytest.raises(ConnectionFailed, match="needs broker://"):
        blocking.connect(f"brokers://{shared_cluster.nodes[0].address}")


@contextmanager
def serving(queue, handler, **options):
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(queue.serve, handler, stop=stop, **options)
        try:
            yield
        finally:
            stop.set()
        worker.result()


def test_blocking_handlers_run_on_threads_and_may_use_the_client(queue):
    together = threading.Barrier(4, timeout=30)

    def handle(message):
        together.wait()
        return {"in": queue.show()["name"], "half": 2 / message.json()}

    with serving(queue, handle, concurrency=4), ThreadPoolExecutor(4) as callers:
        asked = [callers.submit(queue.request, json=number) for number in (0, 1, 2, 4)]
        assert [each.result().json()["half"] for each in asked[1:]] == [2, 1, 0.5]
        with pytest.raises(HandlerFailed, match="ZeroDivisionError"):
            asked[0].result()
    assert queue.show()["messages"] == 0


def test_a_blocking_handler_s_nack_is_never_overtaken_by_its_return(client, queue):
    handled = []

    def postpone(message):
        message.nack(delay=600_000)
        handled.append(message.json())

    queue.publish_many(json=range(2000))
    with serving(queue, postpone, concurrency=8):
        wait_until(lambda: len(handled) == 2000)
    assert queue.show()["messages_delayed"] == 2000


def test_a_handler_that_would_never_run_is_refused(queue):
    async def coroutine(message): ...

    def generator(message):
        yield

    for handler in (coroutine, generator, None):
        with pytest.raises(TypeError, match="handler"):
            queue.serve(handler)


def test_a_handler_that_exits_ends_the_worker_and_keeps_its_message(queue):
    queue.publish(b"job")
    with pytest.raises(SystemExit, match="enough"):
        queue.serve(lambda message: sys.exit("enough"))
    assert queue.show()["messages"] == 1


def test_another_thread_stops_a_consumer_whose_handler_then_acks(queue):
    queue.publish_many(BODIES[:10])
    with queue.consume() as messages, ThreadPoolExecutor(1) as other:
        for message in messages:
            other.submit(messages.stop).result()
            message.ack()
    assert [message.body for message in queue.peek(20)] == BODIES[1:10]


def test_a_connection_is_listed_by_its_name(shared_cluster):
    with blocking.connect(shared_cluster.url, name="thumbnails") as client:
        assert client.connected
        listing = Api(shared_cluster.nodes[0]).get("connections")
    assert "thumbnails" in [each["user_provided_name"] for each in listing]
    assert not client.connected


def test_the_client_needs_nothing_of_linux_or_of_a_node(shared_cluster):
    program = f"""if True:
        import sys
        absent = "uvloop fcntl resource psutil aiohttp re2 opentelemetry"
        sys.modules.update(dict.fromkeys(absent.split()))
        from broker.client.blocking import connect
        with connect({shared_cluster.url!r}) as client:
            queue = client.declare_queue(exclusive=True)
            queue.publish(json=1)
            with queue.get().process() as message:
                print(message.json(), message.headers)
    """
    assert subprocess.check_output([sys.executable, "-c", program]) == b"1 {}\n"
