"""A cluster whose nodes reach each other through relays, so that a test can cut their links."""

import socket
import threading
from contextlib import ExitStack, contextmanager, suppress

from tests.processes.harness import Cluster


class Relay:
    """Passes connections on to a port. While it is cut it drops their bytes, and closes nothing."""

    def __init__(self, port):
        self.is_cut = False
        self._port = port
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._server.accept()
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as far:
            back = threading.Thread(target=self._pump, args=[far, near], daemon=True)
            back.start()
            self._pump(near, far)
            back.join()

    def _pump(self, source, sink):
        has_gap = False
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if self.is_cut:
                    has_gap = True
                elif has_gap:  # A stream with a gap cannot go on.
                    break
                else:
                    sink.sendall(data)
        for each in source, sink:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


class RelayedCluster(Cluster):
    def relay(self, stack):
        self._relays = [Relay(node.port) for node in self.nodes]
        peers = ",".join(relay.address for relay in self._relays)
        for node, relay in zip(self.nodes, self._relays, strict=True):
            stack.callback(relay.close)
            node.settings |= {"advertise": relay.address, "peers": peers}

    @contextmanager
    def links_cut(self):
        """No node hears from another, though clients reach them all."""
        try:
            for relay in self._relays:
                relay.is_cut = True
            yield
        finally:
            for relay in self._relays:
                relay.is_cut = False


@contextmanager
def relayed_cluster(directory):
    with ExitStack() as stack, RelayedCluster(directory, http=True) as cluster:
        for zone in "abc":
            cluster.add(zone=zone)
        cluster.relay(stack)
        for node in cluster.nodes:
            node.start()
        cluster.wait_ready()
        yield cluster
