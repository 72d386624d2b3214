"""A burst of sockets at a node that may open few files."""

import resource
import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import trustme

from broker.client.blocking import connect
from broker.storage.local_disk import DESCRIPTORS_MAX
from tests.processes.harness import wait_until

FILES_MAX = 1024
SOCKETS = 1100


@contextmanager
def silent_sockets(port):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2 * SOCKETS), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(SOCKETS):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        yield


def tls_files(directory):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := directory / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(cert := directory / "cert.pem")
    return {"tls_cert": cert, "tls_ca": ca}


@pytest.mark.parametrize(
    ("port", "tls"), [("port", False), ("amqp_port", False), ("http_port", False), ("port", True)]
)
def test_a_burst_of_sockets_leaves_descriptors_for_storage_and_peers(
    start_cluster, tmp_path, port, tls
):
    def client_of(node):
        url = node.url.replace("broker://", "brokers://" if tls else "broker://")
        return connect(url, ca_file=settings.get("tls_ca"))

    settings = tls_files(tmp_path) if tls else {}
    cluster = start_cluster(nodes=0, http=port == "http_port", handshake_timeout_s=120, **settings)
    crowded = cluster.add()
    crowded.start()
    with wait_until(lambda: client_of(crowded)) as client:
        wait_until(lambda: client.call("status")["ready"])
        resource.prlimit(crowded.process.pid, resource.RLIMIT_NOFILE, (FILES_MAX, FILES_MAX))
        with silent_sockets(getattr(crowded, port)):
            wait_until(lambda: "turning clients away" in crowded.log())
            for number in range(20):
                client.declare_queue(f"orders-{number}").publish(b"stored")
            open_files = list(Path(f"/proc/{crowded.process.pid}/fd").iterdir())
            assert len(open_files) < FILES_MAX - DESCRIPTORS_MAX
            cluster.add(join=crowded.address).start()
            wait_until(lambda: sum(it["running"] for it in client.call("status")["nodes"]) == 2)
    with wait_until(lambda: client_of(crowded)) as client:
        assert client.queue("orders-19").get().body == b"stored"
    assert "fenced" not in crowded.log()
