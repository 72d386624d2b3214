"""The blocking client as a program ends, or as its main thread does."""

import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import pytest

from broker.client.blocking import connect
from tests.processes.harness import TIMEOUT_S


@contextmanager
def program(url, source):
    prelude = f"""
        import signal, sys, threading
        from broker.client.blocking import connect

        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = connect({url!r})
        queue = client.declare_queue("q")
    """
    command = [sys.executable, "-u", "-c", textwrap.dedent(prelude) + textwrap.dedent(source)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


def test_a_worker_on_a_thread_outlives_the_main_thread_and_finds_its_node_by_name(start_cluster):
    source = """
        def announce():
            threading.main_thread().join()
            print("main has returned")
            threading.Event().wait()

        def serve():
            queue.serve(lambda message: print(message.json()))

        threading.Thread(target=announce).start()
        threading.Thread(target=serve).start()
        while not queue.show()["consumers"]:
            pass
    """
    cluster = start_cluster(nodes=1)
    with program(cluster.url.replace("127.0.0.1", "localhost"), source) as child:
        assert child.stdout.readline() == "main has returned\n"
        cluster.restart(*cluster.nodes)
        with connect(cluster.url) as client:
            client.queue("q").publish(json="handled")
        assert child.stdout.readline() == "handled\n"


@pytest.mark.parametrize("is_repeated", [False, True])
def test_ctrl_c_waits_for_a_handler_unless_it_is_repeated(start_cluster, is_repeated):
    source = """
        import os
        with client:
            queue.publish(b"job")
            queue.serve(lambda message: (print("begun"), os.read(0, 1)))
    """
    cluster = start_cluster(nodes=1)
    with program(cluster.url, source) as child:
        assert child.stdout.readline() == "begun\n"
        child.send_signal(signal.SIGINT)
        cluster.wait_queue("q", consumers=0, messages_unacknowledged=1)
        if is_repeated:
            child.send_signal(signal.SIGINT)
        else:
            print(file=child.stdin, flush=True)
        assert child.wait(TIMEOUT_S) == -signal.SIGINT
    cluster.wait_queue("q", messages=int(is_repeated), messages_unacknowledged=0)
