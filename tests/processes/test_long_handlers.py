"""A handler that keeps the blocking client's thread for longer than either end bears silence."""

import sys
import time
from contextlib import ExitStack

from broker import local_cluster
from broker.client import blocking
from broker.client import connection as client_end
from broker.listeners.native import connection as node_end
from broker.protocol import native

SILENCE_S = 1.5


def shorten_both_timeouts(monkeypatch):
    """They are no settings, and three times the node's would take a minute."""
    monkeypatch.setattr(native, "HEARTBEAT_S", SILENCE_S / client_end.SILENT_HEARTBEATS_MAX)
    node = (
        "from broker.protocol import native;"
        f"native.HEARTBEAT_S = {SILENCE_S / node_end.SILENT_HEARTBEATS_MAX};"
        "import broker_cli.__main__"
    )
    monkeypatch.setattr(local_cluster, "COMMAND", (sys.executable, "-P", "-c", node))


def test_a_handler_outlasts_the_timeouts_three_times(start_cluster, monkeypatch):
    shorten_both_timeouts(monkeypatch)
    with blocking.connect(start_cluster(nodes=1).url) as client, ExitStack() as stack:
        consumers = []
        for kind in ("classic", "mirrored", "quorum"):
            queue = client.declare_queue(kind, type=kind)
            queue.publish_many([b"slow", b"next"])
            consumers.append(stack.enter_context(queue.consume(prefetch=1, idle=30)))
        held = [next(messages) for messages in consumers]
        time.sleep(3 * SILENCE_S)
        for message, messages in zip(held, consumers, strict=True):
            message.ack()
            following = next(messages)  # A lost connection would have requeued the first.
            assert (following.body, following.redelivered) == (b"next", False)
