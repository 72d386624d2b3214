"""Real nodes in real processes, and the `broker` command, for tests.

Everything here blocks, and works in plain and async tests alike. While an async test has work in
flight, call the slow helpers through `asyncio.to_thread`.
"""

import json
import subprocess
import time

from broker.client import BrokerError
from broker.local_cluster import COMMAND, LocalCluster, environment

TIMEOUT_S = 30


def wait_until(condition, what="the condition", timeout_s=TIMEOUT_S):
    """Return the first true result of `condition()`. A BrokerError counts as "not yet"."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            if last := condition():
                return last
        except BrokerError as error:
            last = error
        assert time.monotonic() < deadline, f"gave up waiting for {what}; last saw {last!r}"
        time.sleep(0.05)


def spawn_broker(*arguments, settings=None, **options):
    """Start the command with pipes, and with `settings` as its only BROKER_* variables."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.Popen(command, env=environment(**settings or {}), **pipes | options)


def run_broker(*arguments, stdin=b"", timeout_s=2 * TIMEOUT_S, **options):
    """Run the command to its end. Its output is bytes."""
    with spawn_broker(*arguments, **options) as process:
        try:
            stdout, stderr = process.communicate(stdin, timeout_s)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def error_line(result):
    """The cause that a failed command gave, having checked that it is a single line."""
    assert result.returncode > 0, result
    lines = result.stderr.decode().splitlines()
    assert len(lines) == 1 and lines[0].startswith("Error: "), lines
    return lines[0]


class Cluster(LocalCluster):
    def join(self, **settings):
        """Add an empty node to the running cluster, and wait until every node sees it."""
        node = self.add(join=self.running()[0].address, **settings)
        node.start()
        self.wait_ready()
        return node

    def restart(self, *nodes):
        """Start these nodes again, after SIGTERM if they are running, and wait for readiness."""
        for node in nodes:
            node.stop()
        for node in nodes:
            node.start()
        self.wait_ready()

    def running(self):
        return [node for node in self.nodes if node.running]

    def others(self, *nodes):
        return [node for node in self.running() if node not in nodes]

    def call(self, operation, /, **arguments):
        """Through the first running node. While that one is frozen, use `node.call`."""
        return self.running()[0].call(operation, **arguments)

    def wait_queue(self, name, condition=None, *, via=None, **fields):
        """Wait until `queue.show` has these fields and meets the condition, and return it."""
        shown = {}

        def matches():
            shown.update((via or self).call("queue.show", name=name))
            wanted = all(shown[field] == value for field, value in fields.items())
            return wanted and (condition is None or condition(shown))

        try:
            wait_until(matches, f"the queue {name} to match {fields or 'the condition'}")
        except AssertionError as error:
            error.add_note(f"queue.show last gave {shown}")
            raise
        return shown

    def wait_replicas(self, name, count):
        """Wait until the queue has exactly this many replicas, all online and synchronised."""
        lists = ("members", "online", "synchronised")
        return self.wait_queue(name, lambda shown: all(len(shown[key]) == count for key in lists))

    def leader_of(self, name):
        return self.node(self.wait_queue(name, state="running")["leader"])

    def run(self, *arguments, url=None, **options):
        """Run a command against this cluster, whatever its outcome."""
        return run_broker(*arguments, "--url", url or self.url, **options)

    def output(self, *arguments, **options):
        """The standard output of a command that must succeed."""
        result = self.run(*arguments, **options)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout

    def json(self, *arguments, **options):
        return json.loads(self.output(*arguments, "--json", **options))

    def close(self):
        """Kill the nodes and print their logs, which pytest shows if the test failed."""
        for node in self.nodes:
            node.kill()
        super().close()
        logs = {node.name: node.log() for node in self.nodes if node.process}
        for name, log in logs.items():
            print(f"--- {name} ---\n{log[-20_000:]}")
        crashed = [name for name, log in logs.items() if "Traceback (most recent" in log]
        assert not crashed, f"a traceback in the log of {', '.join(crashed)}"
