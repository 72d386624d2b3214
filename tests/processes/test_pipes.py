"""`publish` and `consume` at the ends of real pipes."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from broker.client.blocking import connect
from broker.local_cluster import environment
from tests.processes.harness import TIMEOUT_S, error_line, run_broker, spawn_broker, wait_until

FILES = {
    "日志": "第一行\n\n\n  spaces \t\nlast\n".encode(),
    "windows": b"\xef\xbb\xbfone\r\n\r\ntwo\r\nno newline",
    "mixed": b"unix\nwindows\r\nold mac\rlatin \xe9\xff\x00\n\xef\xbb\xbfnot first\r\r\n\r",
    "utf-16": "one\r\ntwo\r\n".encode("utf-16"),
    "long": b"x" * 700_000 + b"\r\n" + b"".join(b"%d\r\n" % n for n in range(3000)),
}


@pytest.fixture
def queue(shared_cluster, request):
    return shared_cluster.call("queue.declare", name=request.node.name, type="quorum")["name"]


@pytest.mark.parametrize("name", FILES)
def test_a_file_comes_out_byte_for_byte(shared_cluster, name):
    shared_cluster.call("queue.declare", name=name, type="quorum")
    count = shared_cluster.json("publish", name, "--lines", "-", stdin=FILES[name])["confirmed"]
    assert shared_cluster.output("consume", name, "--count", count) == FILES[name]
    assert shared_cluster.call("queue.show", name=name)["messages"] == 0


def test_other_consumers_see_clean_bodies(shared_cluster, queue, tmp_path):
    (tmp_path / "in.txt").write_bytes(FILES["windows"])
    shared_cluster.output("publish", queue, "--lines", tmp_path / "in.txt")
    with connect(shared_cluster.url) as client:
        bodies = [client.queue(queue).get().body for _ in range(4)]
    assert bodies == [b"one", b"", b"two", b"no newline"]


def test_bodies_stay_on_lines_of_their_own(shared_cluster, queue):
    shared_cluster.output("publish", queue, "--lines", "-", stdin=b"unended")
    shared_cluster.output("publish", queue, "--file", "-", stdin=b"whole\nfile")
    shared_cluster.output("publish", queue, "")
    assert shared_cluster.output("consume", queue, "--count", 2) == b"unended\nwhole\nfile\n"
    assert shared_cluster.output("consume", queue, "--idle", 0.5) == b"\n"


def test_lines_flow_as_they_arrive_and_a_signal_ends_both_commands(shared_cluster, queue):
    url = ("--url", shared_cluster.url)
    with (
        spawn_broker("publish", queue, "--lines", "-", *url, bufsize=0) as publisher,
        spawn_broker("consume", queue, *url) as consumer,
    ):
        try:
            publisher.stdin.write(b"first\nsec")
            assert consumer.stdout.readline() == b"first\n"
            publisher.stdin.write(b"ond\n")
            assert consumer.stdout.readline() == b"second\n"
        finally:
            publisher.send_signal(signal.SIGINT)
            consumer.send_signal(signal.SIGTERM)
        assert (publisher.wait(30), consumer.wait(30)) == (130, 130)
    shared_cluster.wait_queue(queue, messages=0, consumers=0)


def test_what_a_closed_pipe_did_not_take_stays_in_the_queue(shared_cluster, queue):
    big = b"x" * 2_000_000  # More than a pipe holds.
    shared_cluster.output("publish", queue, "--lines", "-", stdin=b"small\n%b\nafter\n" % big)
    with spawn_broker("consume", queue, "--idle", 10, "--url", shared_cluster.url) as consumer:
        assert consumer.stdout.readline() == b"small\n"
        consumer.stdout.close()
        result = subprocess.CompletedProcess((), consumer.wait(30), b"", consumer.stderr.read())
    assert "Broken pipe" in error_line(result)
    assert shared_cluster.output("consume", queue, "--count", 2) == big + b"\nafter\n"


@pytest.mark.parametrize("command", ["publish q --lines -", "user add ann", "definitions import -"])
def test_a_closed_standard_input_is_one_line_of_error(shared_cluster, command):
    result = run_broker(
        *command.split(), "--url", shared_cluster.url, preexec_fn=lambda: os.close(0)
    )
    assert "standard input is closed" in error_line(result)


@pytest.mark.parametrize("text", [b"1\n2\n3\n4\n", b"1\r\n2\n3\r\n4"], ids=["uniform", "mixed"])
def test_a_refusal_names_the_line(shared_cluster, request, text):
    name = request.node.name
    limit = {"x-max-length": 2, "x-overflow": "reject-publish"}
    shared_cluster.call("queue.declare", name=name, arguments=limit)
    refused = shared_cluster.run("publish", name, "--lines", "-", stdin=text)
    assert "line 3, with 2 lines confirmed" in error_line(refused)


def test_a_message_that_cannot_be_written_uses_no_attempt(shared_cluster, request):
    name = request.node.name
    shared_cluster.call("queue.declare", name=name, arguments={"x-delivery-limit": 0})
    with spawn_broker("consume", name, "--url", shared_cluster.url) as consumer:
        consumer.stdout.close()
        shared_cluster.output("publish", name, "kept")
        result = subprocess.CompletedProcess((), consumer.wait(30), b"", consumer.stderr.read())
    assert "stay in the queue" in error_line(result)
    assert shared_cluster.call("queue.show", name=name)["messages_ready"] == 1


# The command on a disk whose every sync says how much it has made durable, and then does `{then}`.
_ON_WATCHED_DISK = """
import os, signal, sys
from broker.storage import system
from broker_cli.main import main

def sync_data(file):
    print(os.fstat(file).st_size, file=sys.stderr, flush=True)
    {then}

system.sync_data = sync_data
main()
"""


def consume_to_file(cluster, path, *arguments, then="pass"):
    command = [sys.executable, "-c", _ON_WATCHED_DISK.format(then=then), "consume"]
    with path.open("ab") as file:
        return subprocess.run(
            [*command, *map(str, arguments), "--url", cluster.url],
            stdout=file,
            stderr=subprocess.PIPE,
            env=environment(),
            timeout=TIMEOUT_S,
        )


def test_a_file_is_synced_a_batch_at_a_time(shared_cluster, queue, tmp_path):
    text = b"".join(b"%04d\n" % number for number in range(3000))
    shared_cluster.output("publish", queue, "--lines", "-", stdin=text)
    result = consume_to_file(shared_cluster, tmp_path / "out", queue, "--count", 2500)
    synced = list(map(int, result.stderr.split()))
    assert (result.returncode, (tmp_path / "out").read_bytes()) == (0, text[: 5 * 2500])
    assert 0 < len(synced) < 100 and synced[-1] == 5 * 2500
    assert shared_cluster.call("queue.show", name=queue)["messages"] == 500


def test_what_a_file_has_not_synced_stays_in_the_queue(shared_cluster, request, tmp_path):
    name = request.node.name
    shared_cluster.call("queue.declare", name=name, arguments={"x-delivery-limit": 0})
    shared_cluster.output("publish", name, "--lines", "-", stdin=b"1\n2\n")
    failing = "raise OSError(5, 'Input/output error')"
    result = consume_to_file(shared_cluster, tmp_path / "out", name, "--count", 2, then=failing)
    assert shared_cluster.call("queue.show", name=name)["messages_ready"] == 2
    assert result.returncode == 1 and b"Input/output error" in result.stderr


def test_an_interrupted_sync_doubles_no_line(shared_cluster, queue, tmp_path):
    # With one key, each message comes only after the ack of the one before.
    shared_cluster.output("publish", queue, "--lines", "-", "--order-key", "k", stdin=b"1\n2\n3\n")
    out, interrupt = tmp_path / "out", "os.kill(os.getpid(), signal.SIGINT)"
    assert (
        consume_to_file(shared_cluster, out, queue, "--count", 3, then=interrupt).returncode == 130
    )
    consume_to_file(shared_cluster, out, queue, "--count", 2)
    assert out.read_bytes() == b"1\n2\n3\n"


@pytest.mark.parametrize("has_writer", [False, True])
def test_a_named_pipe_is_awaited_until_a_writer_or_a_signal(
    shared_cluster, queue, tmp_path, has_writer
):
    def has_begun_to_open():  # Which it does on a second thread.
        return psutil.Process(publisher.pid).num_threads() > 1

    os.mkfifo(fifo := tmp_path / "fifo")
    with spawn_broker("publish", queue, "--lines", fifo, "--url", shared_cluster.url) as publisher:
        try:
            wait_until(has_begun_to_open)
            fifo.write_bytes(b"1\n2\n") if has_writer else publisher.send_signal(signal.SIGINT)
            assert publisher.wait(TIMEOUT_S) == (0 if has_writer else 130)
        finally:
            publisher.kill()
    assert shared_cluster.call("queue.show", name=queue)["messages"] == 2 * has_writer
