"""The client on real sockets and threads: the blocking twin, TLS, and a real `kill -9`."""

import inspect
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from broker import client as aio
from broker.client import ConnectionFailed, NotFound, PublishRefused, blocking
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
