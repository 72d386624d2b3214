"""`broker.testing` and the `mini_broker` fixture, as another project's tests use them."""

import subprocess
import sys
import textwrap

import psutil

from broker import testing
from broker.client.blocking import connect
from tests.processes.harness import wait_until

PYTEST = [sys.executable, "-m", "pytest", "-q"]


def write(directory, source):
    (directory / "test_app.py").write_text(textwrap.dedent(source))


def test_a_node_of_three_can_be_killed_and_started_again():
    with testing.start(nodes=3) as broker, connect(broker.url) as client:
        first = broker.nodes[0]
        queue = client.declare_queue("q", type="quorum", node=first.name)
        queue.publish(b"before")
        first.kill()
        queue.publish(b"after")
        first.start()
        with connect(first.url) as returned:
            assert [each.body for each in returned.queue("q").peek(5)] == [b"before", b"after"]


def test_each_test_has_an_empty_vhost_under_xdist_too(tmp_path):
    source = """
        import urllib.request
        import pika
        import pytest
        from broker.client.blocking import connect

        @pytest.mark.parametrize("number", range(6))
        def test_it(mini_broker, number):
            with connect(mini_broker.url) as client:
                assert client.call("queue.list") == []
                client.declare_queue("jobs").publish(b"hello")
            with pika.BlockingConnection(pika.URLParameters(mini_broker.amqp_url)) as connection:
                assert connection.channel().basic_get("jobs")[2] == b"hello"
            assert urllib.request.urlopen(mini_broker.http_url).status == 200
            if number == 1:
                mini_broker.nodes[0].kill()
    """
    write(tmp_path, source)
    result = subprocess.run([*PYTEST, "-n", "2"], cwd=tmp_path, capture_output=True, text=True)
    assert "6 passed" in result.stdout and result.returncode == 0, result.stdout


def test_a_run_that_is_killed_leaves_no_node(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    write(tmp_path, "def test_it(mini_broker): print('started', flush=True); input()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*PYTEST, "-s"], cwd=tmp_path, **pipes) as run:
        assert b"started" in run.stdout.readline()
        (node,) = psutil.Process(run.pid).children()
        run.kill()

    def has_ended():
        try:
            return node.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, "the node to end")


def test_the_plugin_imports_nothing_until_it_is_used(tmp_path):
    source = """
        import sys

        def test_it():
            assert "pytest_mini_broker" in sys.modules and "broker" not in sys.modules
    """
    write(tmp_path, source)
    result = subprocess.run(PYTEST, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
