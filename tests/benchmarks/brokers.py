"""Three nodes of either broker on loopback, behind the same few verbs."""

import base64
import compileall
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import broker
import broker_cli
from broker.local_cluster import LocalCluster
from tests.benchmarks.driver import Wire

NODES = range(3)


def retry(attempt, timeout_s=180, pause_s=0.02):
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return attempt()
        except (OSError, AssertionError):
            if time.monotonic() > deadline:
                raise
            time.sleep(pause_s)


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class Broker:
    """Subclasses set `amqp_ports`, `http_ports` and `syncs`, and start and find processes."""

    def api(self, path, method="GET", body=None, node=0):
        return json.loads(self.fetch(f"api/{path}", method, body, node) or "null")

    def fetch(self, path, method="GET", body=None, node=0):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.http_ports[node]}/{path}",
            json.dumps(body).encode() if body else None,
            {
                "Authorization": "Basic " + base64.b64encode(b"guest:guest").decode(),
                "Content-Type": "application/json",
            },
            method=method,
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.read()

    def wire(self, node=0):
        return Wire(self.amqp_ports[node])

    def send(self, node, number):
        os.kill(self.pid(node), number)

    def resident_bytes(self, node):
        return resident_bytes(self.pid(node))

    def cpu_s(self, node):
        fields = Path(f"/proc/{self.pid(node)}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def sync_count(self, node):
        return self.syncs.made_by(self.pid(node))

    def settle(self):
        """Give the nodes up to 5 s to finish what earlier work left them to do."""
        for _ in range(25):
            before = sum(map(self.cpu_s, NODES))
            time.sleep(0.2)
            if sum(map(self.cpu_s, NODES)) - before < 0.035:
                return


class MiniBroker(Broker):
    label = "mini-broker"

    def __init__(self, directory, syncs=None, *, variables=None, count=3):
        self.syncs = syncs
        self._variables = syncs.variables if syncs else variables or {}
        self.cluster = LocalCluster(directory, http=True)
        nodes = [self.cluster.add() for _ in range(count)]
        self.amqp_ports = [node.amqp_port for node in nodes]
        self.http_ports = [node.http_port for node in nodes]

    def open(self):
        for package in broker, broker_cli:  # As installing does, or each start would compile it.
            compileall.compile_dir(package.__path__[0], quiet=1)
        with patch.dict(os.environ, self._variables):
            self.cluster.found()

    def start(self, node):
        with patch.dict(os.environ, self._variables):
            self.cluster.nodes[node].start()

    def kill(self, node):
        self.cluster.nodes[node].kill()

    def pid(self, node):
        return self.cluster.nodes[node].process.pid

    def close(self):
        self.cluster.close()


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


class RabbitMQ(Broker):
    """conda-forge's build, installed under `installs` by micromamba if it is not there."""

    label = "RabbitMQ"

    def __init__(self, directory, syncs, installs, version):
        self._directory, self.syncs, self._prefix = directory, syncs, installs / version
        if not self._prefix.exists():
            create = "micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"
            subprocess.run(
                [*create, "--prefix", self._prefix, f"rabbitmq-server={version}"], check=True
            )
        self._epmd_port, *ports = free_ports(10)
        self.amqp_ports, self.http_ports, self._peer_ports = ports[:3], ports[3:6], ports[6:]
        self._processes = {}

    def _settings(self, node):
        settings = {
            "listeners.tcp.local": f"127.0.0.1:{self.amqp_ports[node]}",
            "management.tcp.ip": "127.0.0.1",
            "management.tcp.port": self.http_ports[node],
            "distribution.listener.interface": "127.0.0.1",
            "cluster_formation.peer_discovery_backend": "classic_config",
        }
        if self._prefix.name.startswith("4."):
            # A channel's default window of 32 commands would limit the messages in each fsync.
            settings["quorum_queue.commands_soft_limit"] = 1024
        for peer in range(node + 1):
            settings[f"cluster_formation.classic_config.nodes.{peer + 1}"] = (
                f"bench{peer}@localhost"
            )
        return "".join(f"{key} = {value}\n" for key, value in settings.items())

    def _spawn(self, key, *command, **variables):
        path = f"{self._prefix}/lib/rabbitmq/sbin:{self._prefix}/bin:{os.environ['PATH']}"
        common = {"PATH": path, "HOME": self._directory, "LANG": "C.UTF-8"}
        common |= {"ERL_EPMD_ADDRESS": "127.0.0.1", "ERL_EPMD_PORT": self._epmd_port}
        with (self._directory / f"{key}.out").open("ab") as out:
            self._processes[key] = subprocess.Popen(
                command,
                env={name: str(value) for name, value in (common | variables).items()},
                cwd=self._directory,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )

    def open(self):
        self._directory.mkdir(parents=True)
        (self._directory / "plugins").write_text("[rabbitmq_management].")
        self._spawn("epmd", "epmd")
        for node in NODES:
            (self._directory / f"{node}.conf").write_text(self._settings(node))
            self.start(node)
            retry(partial(self._check_serving, node))

    def _check_serving(self, node):
        if self._processes[node].poll() is not None:
            raise RuntimeError((self._directory / f"{node}.out").read_text())
        self.api("overview", node=node)

    def start(self, node):
        self._spawn(
            node,
            "rabbitmq-server",
            RABBITMQ_NODENAME=f"bench{node}@localhost",
            RABBITMQ_DIST_PORT=self._peer_ports[node],
            RABBITMQ_CONFIG_FILE=self._directory / f"{node}.conf",
            RABBITMQ_ENABLED_PLUGINS_FILE=self._directory / "plugins",
            RABBITMQ_MNESIA_BASE=self._directory / "data",
            RABBITMQ_LOG_BASE=self._directory / "logs",
            RABBITMQ_PID_FILE=self._directory / f"{node}.pid",
            # Schedulers that spin while idle would take the other nodes' cores.
            RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS="+sbwt none +sbwtdcpu none +sbwtdio none",
            **self.syncs.variables,
        )

    def pid(self, node):
        return int((self._directory / f"{node}.pid").read_text())

    def kill(self, node):
        with suppress(ProcessLookupError):
            os.killpg(self._processes[node].pid, signal.SIGKILL)
        self._processes.pop(node).wait()

    def close(self):
        for key in list(self._processes):
            self.kill(key)
