"""The blocking client across a fork."""

import os
import socket
import subprocess
import sys
import textwrap
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from broker.client.blocking import connect


def run(source, url):
    """Run a program that has `client`, `queue` and `in_child`. It must print no complaint."""
    prelude = f"""
        import gc, logging, os, sys, warnings
        from broker.client import ConnectionFailed
        from broker.client.blocking import connect

        warnings.filterwarnings("ignore", ".*multi-threaded.*")
        logging.basicConfig(level="INFO")  # A lost connection would show.
        client = connect({url!r}, timeout=20)
        queue = client.declare_queue()

        def in_child(work):
            if (pid := os.fork()) == 0:
                work()
                gc.collect()
                sys.exit()  # With every finaliser, unlike os._exit.
            assert os.waitpid(pid, 0)[1] == 0
    """
    program = textwrap.dedent(prelude) + textwrap.dedent(source)
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr.decode()) == (0, "")


def test_children_publish_as_producers_of_their_own(shared_cluster):
    source = """
        queue.publish(b"parent")
        for name in (b"one", b"two"):
            in_child(lambda: (queue.publish(name), in_child(lambda: queue.publish(name * 2))))
        queue.publish(b"parent again")
        bodies = [message.body for message in queue.peek(10)]
        assert bodies == [b"parent", b"one", b"oneone", b"two", b"twotwo", b"parent again"], bodies
    """
    run(source, shared_cluster.url)


def test_a_child_cannot_disturb_what_its_parent_holds(shared_cluster):
    source = """
        def meddle():
            for attempt in (held.ack, lambda: next(messages)):
                try:
                    attempt()
                except ConnectionFailed as error:
                    assert "forked" in str(error)
                else:
                    sys.exit("it was allowed")

        queue.publish_many([b"0", b"1"])
        with client, queue.consume() as messages:
            held = next(messages)
            in_child(meddle)
            in_child(client.close)
            assert queue.show()["messages_unacknowledged"] == 2
            following = next(messages)
            assert (following.body, following.redelivered) == (b"1", False)
    """
    run(source, shared_cluster.url)


def test_a_child_lets_go_of_its_parent_s_socket(shared_cluster):
    """Or the node would keep a dead parent's messages until it noticed the silence."""
    source = """
        import psutil

        def sockets():
            return psutil.Process().net_connections("tcp")

        assert len(sockets()) == 1
        in_child(lambda: sys.exit(len(sockets())))
    """
    run(source, shared_cluster.url)


def test_gunicorn_workers_share_a_client_that_was_made_before_them(start_cluster, tmp_path):
    cluster = start_cluster(nodes=1)
    (tmp_path / "site_app.py").write_text(
        textwrap.dedent(f"""
            import os
            from broker.client.blocking import connect

            queue = connect({cluster.url!r}).declare_queue("hits", type="quorum")

            def app(environ, respond):
                queue.publish(json=[os.getpid(), environ["QUERY_STRING"]])
                respond("200 OK", [])
                return []
        """)
    )

    def hit(number):
        urllib.request.urlopen(f"http://127.0.0.1:{port}/?{number}", timeout=60).close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        options = [
            "--preload",
            "--workers=2",
            "--max-requests=20",
            f"--bind=fd://{listener.fileno()}",
        ]
        command = [sys.executable, "-m", "gunicorn", *options, "site_app:app"]
        environment = os.environ | {"HOME": str(tmp_path)}
        with subprocess.Popen(
            command, cwd=tmp_path, env=environment, pass_fds=[listener.fileno()]
        ) as server:
            try:
                with ThreadPoolExecutor(4) as pool:
                    list(pool.map(hit, range(60)))
                    cluster.nodes[0].kill()
                    during_the_outage = pool.map(hit, range(60, 120))
                    cluster.restart(*cluster.nodes)
                    list(during_the_outage)
            finally:
                server.terminate()
    with connect(cluster.url) as client:
        hits = [message.json() for message in client.queue("hits").peek(200)]
    assert sorted(int(number) for _, number in hits) == list(range(120))
    assert len({pid for pid, _ in hits}) >= 4
