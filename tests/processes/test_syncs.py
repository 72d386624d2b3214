"""What a real node asks of the kernel, as strace sees it."""

import re
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

from broker.client.blocking import connect

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


@contextmanager
def tracing(node, output, calls):
    command = ["strace", "-f", "-y", "-s", "400", "-e", f"trace={calls}", "-o", output]
    with subprocess.Popen([*command, "-p", str(node.process.pid)], stderr=subprocess.PIPE) as it:
        try:
            if b"attached" not in (line := it.stderr.readline()):
                pytest.skip(f"strace cannot attach here: {line}")
            yield
        finally:
            it.send_signal(signal.SIGINT)
            it.communicate(timeout=30)


def events(trace):
    """The bodies that were durable at each write to a socket."""
    written, syncing, durable = {}, {}, set()
    for line in trace.splitlines():
        thread, call = line.split(maxsplit=1)
        file = match[1] if (match := re.match(r"\w+\(\d+<(.*?)>", call)) else ""
        if call.startswith("pwrite"):
            written.setdefault(file, set()).update(re.findall(r"body-\d+-", call))
        elif call.startswith("fdatasync"):
            syncing[thread] = set(written.get(file, ()))
        elif file.startswith(("socket", "TCP")) and not re.search(r', "\\0", 1\b', call):
            yield set(durable)  # Not the one byte with which a thread wakes the loop.
        if "fdatasync" in call and call.endswith("= 0"):
            durable |= syncing.pop(thread, set())


@pytest.mark.parametrize("padding", [0, 100_000], ids=["journal", "segment"])
def test_a_sync_precedes_each_confirm(start_cluster, tmp_path, padding):
    (node,) = start_cluster(nodes=1).nodes
    bodies = [f"body-{number}-" for number in range(30)]
    with connect(node.url) as client:
        queue = client.declare_queue("orders", type="quorum")
        queue.publish(b"first")
        calls = "pwritev,pwritev2,fdatasync,sendto,sendmsg,write,writev"
        with tracing(node, tmp_path / "trace", calls):
            for body in bodies:
                queue.publish(body.encode() + bytes(padding))
    # One message is out at a time, so the nth reply must find the nth body durable.
    replies = list(events((tmp_path / "trace").read_text()))
    assert len(replies) >= len(bodies) - 1  # The last may outrun the trace.
    assert all(body in durable for body, durable in zip(bodies, replies, strict=False))


def test_an_exclusive_queue_never_meets_the_disk(start_cluster, tmp_path):
    (node,) = start_cluster(nodes=1).nodes
    with tracing(node, tmp_path / "trace", "%file,pwritev,pwritev2"), connect(node.url) as client:
        queue = client.declare_queue("replies", type="classic", exclusive=True)
        for _ in range(300):
            queue.publish(b"fleeting")
            queue.get().ack()
        queue.delete()
    trace = (tmp_path / "trace").read_text()
    assert ".journal" in trace  # The catalog's changes.
    assert "fleeting" not in trace and "/transient" not in trace
