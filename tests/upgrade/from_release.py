"""Upgrades a cluster of the last release, which `make upgrade` installs in `build/release`.

The release's own nodes say what is right. They fill a cluster and stop. One copy of their
directories is opened by the release again and one by this version, and the release's client must
find the same in both.
"""

import json
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from itertools import zip_longest
from pathlib import Path

import pytest

from broker.client import BrokerError, blocking
from broker.local_cluster import environment
from tests.processes.harness import Cluster, wait_until
from tests.processes.load import Load, take
from tests.upgrade.program import TYPES

RELEASE = Path(__file__).parents[2] / "build" / "release" / "bin"
PROGRAM = Path(__file__).with_name("program.py")
FILE_SIZES = {"in logs": {}, "in checkpoints": {"segment_bytes_max": 2000, "checkpoint_bytes": 500}}


def run_release(name, *arguments, stdin=b""):
    command = [RELEASE / name, *arguments]
    result = subprocess.run(command, input=stdin, env=environment(), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def start_release(cluster):
    for node in cluster.nodes:
        node.settings["peers"] = ",".join(each.address for each in cluster.nodes)
        with node.log_path.open("ab") as log:
            node.process = subprocess.Popen(
                [RELEASE / "broker", "start"], env=environment(**node.settings), stderr=log
            )
    cluster.wait_ready()


def stop_all(cluster, number):
    for node in cluster.nodes:
        node.send(number)
    for node in cluster.nodes:
        node.wait_exit()


def stop_in_use(cluster, number):
    """Stop while publishes are in flight and deliveries unacked. Returns the confirmed counts."""
    with suppress(BrokerError), ExitStack() as stack:
        client = stack.enter_context(blocking.connect(cluster.url, timeout=5))
        loads = {}
        for kind in TYPES:
            queue = client.declare_queue(f"busy {kind}", type=kind)
            loads[queue.name] = stack.enter_context(Load(cluster.url, queue.name, timeout=5))
            assert queue.get()
        for load in loads.values():
            load.wait_progress()
        stop_all(cluster, number)
    assert not cluster.running()
    return {name: load.confirmed for name, load in loads.items()}


def contents(cluster, confirmed):
    wait_until(lambda: all(queue["state"] == "running" for queue in cluster.call("queue.list")))
    # What was still in flight may be there or not, so these queues cannot be compared.
    for name, count in confirmed.items():
        assert take(cluster.url, name, count) == list(range(count))
        cluster.call("queue.delete", name=name)
    return json.loads(run_release("python", PROGRAM, "empty", cluster.url))


def differences(before, after, path=""):
    """This version may show further fields."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key, value in before.items():
            yield from differences(value, after.get(key), f"{path}/{key}")
    elif isinstance(before, list) and isinstance(after, list):
        for position, pair in enumerate(zip_longest(before, after)):
            yield from differences(*pair, f"{path}/{position}")
    elif before != after:
        yield f"{path}: {before!r:.300} became {after!r:.300}"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
@pytest.mark.parametrize("where", FILE_SIZES)
def test_what_the_release_stored_opens_whole(tmp_path, where, number):
    with Cluster(tmp_path / "cluster", **FILE_SIZES[where]) as cluster:
        for node_type in "disc", "disc", "ram":
            cluster.add(node_type=node_type)
        start_release(cluster)
        run_release("python", PROGRAM, "fill", cluster.url)
        confirmed = stop_in_use(cluster, number)
        for node in cluster.nodes:
            shutil.copytree(node.data_dir, tmp_path / node.name)
        start_release(cluster)
        before = contents(cluster, confirmed)
        stop_all(cluster, signal.SIGKILL)

        for node in cluster.nodes:
            shutil.rmtree(node.data_dir)
            (tmp_path / node.name).rename(node.data_dir)
        # Twice, so that what the first start has rewritten is read too.
        cluster.found()
        stop_all(cluster, number)
        cluster.found()
        after = contents(cluster, confirmed)

    assert len(before["queues"]["quorum plain"]["taken"]) == 135
    assert after["queues"].keys() == before["queues"].keys()
    # The release drops a mirrored queue's transient messages in a restart of every node.
    assert len(before["queues"].pop("mirrored mixed")["taken"]) == 1
    kept = [message["body"] for message in after["queues"]["mirrored mixed"]["taken"]]
    assert kept == ["b'transient'", "b'persistent'"]
    assert not "\n".join(differences(before, after))


def test_the_releases_command_works_against_this_version(tmp_path):
    with Cluster(tmp_path) as cluster:
        for _ in range(3):
            cluster.add()
        cluster.found()

        def broker(words, stdin=b""):
            return run_release("broker", *words.split(), "--url", cluster.url, stdin=stdin)

        broker("queue declare jobs --type quorum --arg x-max-length=9")
        broker("exchange declare news --type topic")
        broker("binding add news jobs --routing-key a.#")
        broker('policy set caps . {"message-ttl":600000}')
        broker("vhost add other")
        broker("user add ada lovelace")
        broker("user set-permissions ada .* .* .*")
        broker("publish --exchange news a.b --lines -", b"one\r\ntwo\n")
        for words in "convert jobs --type mirrored", "sync jobs", "rebalance", "redrive jobs":
            broker(f"queue {words}")
        broker("definitions import -", broker("definitions export -"))
        for words, expected in {
            "status": b"node3",
            "queue list": b"mirrored",
            "queue show jobs": b"caps",
            "queue peek jobs": b"one",
            "exchange list": b"news",
            "binding list": b"a.#",
            "policy list": b"message-ttl",
            "vhost list": b"other",
            "user list": b"ada",
            "user list-permissions": b"ada",
        }.items():
            assert expected in broker(words)
            assert expected in broker(f"{words} --json")
        assert broker("consume jobs --count 2") == b"one\r\ntwo\n"
        assert json.loads(broker("bench --count 1000 --json"))["messages"] == 1000
        for words in "queue purge jobs", "queue delete jobs", "node stop node3", "node start node3":
            broker(words)
