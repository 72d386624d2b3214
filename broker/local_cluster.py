"""Nodes as child processes on this machine: for `cluster up`, `demo` and tests."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from broker.client import BrokerError
from broker.client.blocking import connect
from broker.config import variable_for

# -P keeps a `broker` directory in the working directory from being imported.
COMMAND = (sys.executable, "-P", "-m", "broker_cli")

_HOST = "127.0.0.1"
_READY_TIMEOUT_S = 60.0
_STOP_TIMEOUT_S = 30.0
_POLL_S = 0.05


def url_of(nodes: Sequence["LocalNode"]) -> str:
    return f"broker://guest:guest@{','.join(node.address for node in nodes)}/"


def environment(**settings: object) -> dict[str, str]:
    """This process's variables, with the BROKER_* ones replaced by these settings."""
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("BROKER_")}
    return inherited | {variable_for(key): str(value) for key, value in settings.items()}


class LocalNode:
    """One `broker start`. It keeps its ports and its data from one start to the next."""

    def __init__(
        self, directory: Path, name: str, port: int, amqp_port: int, http_port: int = 0
    ) -> None:
        self.name = name
        self.port = port
        self.amqp_port = amqp_port
        self.http_port = http_port
        self.http_url = f"http://{_HOST}:{http_port}"
        self.address = f"{_HOST}:{port}"
        self.url = url_of([self])
        self.amqp_url = f"amqp://guest:guest@{_HOST}:{amqp_port}/"
        self.data_dir = directory / name
        self.log_path = directory / f"{name}.log"
        self.settings: dict[str, object] = {
            "name": name,
            "data_dir": self.data_dir,
            "port": port,
            "amqp_port": amqp_port,
            "http_port": http_port,
        }
        self.process: subprocess.Popen[bytes] | None = None

    def __repr__(self) -> str:
        return f"<{self.name} at {self.address}>"

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self) -> None:
        """Returns at once: a node is not ready until enough others have started."""
        assert not self.running
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "start", "--stop-with", str(os.getpid())],
                env=environment(**self.settings),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def stop(self) -> int | None:
        """SIGTERM, then wait. Returns the exit code."""
        self.send(signal.SIGTERM)
        self.thaw()
        return self.wait_exit()

    def kill(self) -> None:
        self.send(signal.SIGKILL)
        self.wait_exit()

    def freeze(self) -> None:
        self.send(signal.SIGSTOP)

    def thaw(self) -> None:
        self.send(signal.SIGCONT)

    def send(self, number: signal.Signals) -> None:
        if self.process:
            self.process.send_signal(number)

    def wait_exit(self) -> int | None:
        """The exit code. A node that outstays the time limit is killed."""
        if not self.process:
            return None
        try:
            return self.process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def call(self, operation: str, /, **arguments: Any) -> Any:
        """Perform one operation on a connection of its own."""
        with connect(self.url) as client:
            return client.call(operation, **arguments)

    def wait_ready(self, nodes_seen: int = 1) -> None:
        """Wait until it can serve, and sees that many nodes running, itself included."""
        deadline = time.monotonic() + _READY_TIMEOUT_S
        while reason := self._unready_reason(nodes_seen):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.name} is still not ready: {reason}")
            time.sleep(_POLL_S)

    def _unready_reason(self, nodes_seen: int) -> str | None:
        if not self.running:
            last_line = self.log().rstrip().rpartition("\n")[2].removeprefix("Error: ")
            raise ChildProcessError(f"{self.name} exited: {last_line}")
        try:
            status = self.call("status")
        except BrokerError as error:
            return str(error)
        if not status["ready"]:
            return str(status["reason"])
        seen = sum(node["running"] for node in status["nodes"])
        return f"it sees {seen} of {nodes_seen} nodes" if seen < nodes_seen else None


class LocalCluster:
    """Leaving the `with` block stops every node. The caller owns the directory."""

    def __init__(self, directory: Path, *, http: bool = False, **settings: object) -> None:
        self._http = http
        self.directory = directory
        self.settings = {"cluster_secret": secrets.token_hex(16), **settings}
        self.nodes: list[LocalNode] = []
        self._reservations: list[socket.socket] = []
        directory.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        return url_of(self.nodes)

    def node(self, name: str) -> LocalNode:
        return {node.name: node for node in self.nodes}[name]

    def add(
        self, port: int = 0, amqp_port: int = 0, http_port: int = 0, **settings: object
    ) -> LocalNode:
        """A node that has not started yet. A port of 0 stands for any free one."""
        name = f"node{len(self.nodes) + 1}"
        http_port = self._reserve(http_port) if self._http else 0
        node = LocalNode(
            self.directory, name, self._reserve(port), self._reserve(amqp_port), http_port
        )
        node.settings |= self.settings | settings
        self.nodes.append(node)
        return node

    def found(self) -> None:
        """Start the nodes added so far as one cluster, and wait until each is ready."""
        for node in self.nodes:
            node.settings["peers"] = ",".join(each.address for each in self.nodes)
            node.start()
        self.wait_ready()

    def wait_ready(self) -> None:
        """Wait until the nodes that should be running are ready and see each other."""
        started = [node for node in self.nodes if node.process and node.process.returncode is None]
        for node in started:
            node.wait_ready(nodes_seen=len(started))

    def close(self) -> None:
        for node in self.nodes:
            node.send(signal.SIGTERM)
            node.thaw()
        try:
            for node in self.nodes:
                node.wait_exit()
        finally:  # A second Ctrl-C must leave no process behind.
            for node in self.nodes:
                node.kill()
            for reservation in self._reservations:
                reservation.close()

    def _reserve(self, port: int) -> int:
        # A socket that is bound but never listens keeps the kernel from handing the port to
        # anyone else, even while the node is down. SO_REUSEADDR lets the node itself listen.
        reservation = socket.socket()
        self._reservations.append(reservation)
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            reservation.bind(("", port))
        except OSError as error:
            raise OSError(f"cannot listen on port {port}: {error.strerror}") from error
        return int(reservation.getsockname()[1])
