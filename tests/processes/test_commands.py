"""The admin commands, run as a user runs them."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import pytest

from broker.client.blocking import connect
from tests.processes.harness import error_line, run_broker, spawn_broker


def rows(output):
    """A table's rows, by their first column."""
    return {line.split()[0]: line.split()[1:] for line in output.decode().splitlines() if line}


def test_status_lists_the_nodes(shared_cluster):
    listed = rows(shared_cluster.output("status"))
    for node in shared_cluster.nodes:
        assert listed[node.name][:3] == ["disc", node.address, "running"]
    from_variable = run_broker("status", "--json", settings={"url": shared_cluster.nodes[1].url})
    assert json.loads(from_variable.stdout)["node"] == "node2"


def test_a_queue_from_declare_to_delete(shared_cluster):
    run, as_json = shared_cluster.output, shared_cluster.json
    declare = ("queue", "declare", "life", "--type", "quorum", "--node", "node2")
    run(*declare, "--arg", "x-max-length=5", "--arg", "x-overflow=reject-publish")
    run("publish", "life", "--lines", "-", stdin=b"a\nb\n")
    shared_cluster.wait_replicas("life", 3)
    assert " ".join(rows(run("queue", "list"))["life"]) == "quorum running node2 2 0 0 0 0 +2"
    shown = as_json("queue", "show", "life")
    assert (shown["leader"], shown["arguments"]["x-max-length"]) == ("node2", 5)
    assert "not empty" in error_line(shared_cluster.run("queue", "delete", "life", "--if-empty"))
    assert as_json("queue", "purge", "life")["messages"] == 2
    run("queue", "delete", "life")
    assert "life" in error_line(shared_cluster.run("queue", "show", "life"))


def test_names_stay_text(shared_cluster):
    name = "[bold]x[/]\x1b[2J\x9b"
    for command in (("declare", name), ("list",), ("show", name)):
        assert rb"[bold]x[/]\x1b[2J\x9b" in shared_cluster.output("queue", *command)
    assert "\x1b" not in error_line(shared_cluster.run("queue", "show", name + "\nmissing"))


def test_exchanges_and_bindings_route(shared_cluster):
    run = shared_cluster.output
    shared_cluster.call("queue.declare", name="routed")
    run("exchange", "declare", "events", "--type", "topic")
    run("binding", "add", "events", "routed", "--routing-key", "order.*")
    assert rows(run("exchange", "list"))["events"][0] == "topic"
    assert rows(run("binding", "list"))["events"][:3] == ["routed", "queue", "order.*"]
    run("publish", "order.new", "hello", "--exchange", "events", "--header", "n=1")
    got = shared_cluster.json("consume", "routed", "--count", 1)
    assert (got["body"], got["routing_key"], got["headers"]) == ("hello", "order.new", {"n": 1})
    run("binding", "remove", "events", "routed", "--routing-key", "order.*")
    unrouted = shared_cluster.run("publish", "order.new", "hello", "--exchange", "events")
    assert "no queue" in error_line(unrouted)
    run("exchange", "delete", "events")
    assert shared_cluster.call("queue.show", name="routed")["messages"] == 0


def test_a_policy_mirrors_a_queue_and_sync_fills_the_mirrors(shared_cluster):
    run = shared_cluster.output
    shared_cluster.call("queue.declare", name="synced", type="classic")
    run("publish", "synced", "old")
    manual = '{"ha-mode": "all", "ha-sync-mode": "manual"}'
    run("policy", "set", "ha", "^synced$", manual, "--priority", 3)
    assert rows(run("policy", "list"))["ha"][:3] == ["^synced$", "all", "3"]
    shared_cluster.wait_queue("synced", lambda shown: len(shown["online"]) == 3)
    listed = rows(run("queue", "list"))["synced"]
    assert listed[0] == "mirrored" and listed[8:10] == ["+0", "(unsynchronised:"]
    run("queue", "sync", "synced", "--cancel")
    assert len(shared_cluster.json("queue", "sync", "synced")["synchronised"]) == 3
    run("policy", "delete", "ha")
    assert not shared_cluster.wait_replicas("synced", 1)["mirrored"]


def test_replicas_are_added_and_removed(shared_cluster):
    shared_cluster.call("queue.declare", name="members", type="quorum", node="node1")
    shared_cluster.output("queue", "remove-member", "members", "node3")
    assert "node3" not in shared_cluster.wait_replicas("members", 2)["members"]
    shared_cluster.output("queue", "add-member", "members", "node3")
    shared_cluster.wait_replicas("members", 3)


def test_vhosts_users_and_permissions(shared_cluster):
    run, attempt = shared_cluster.output, shared_cluster.run
    url = f"broker://ann:s3cret@{shared_cluster.nodes[0].address}/shop"
    run("vhost", "add", "shop", "--default-queue-type", "quorum")
    run("user", "add", "ann", stdin=b"s3cret\r\n")
    run("user", "set-tags", "ann", "management")
    run("user", "set-permissions", "ann", "^mine", ".*", ".*", "--vhost", "shop")
    assert rows(run("vhost", "list"))["shop"] == ["quorum", "-", "-"]
    assert rows(run("user", "list"))["ann"] == ["management"]
    assert rows(run("user", "list-permissions"))["ann"] == ["shop", "^mine", ".*", ".*"]
    shared_cluster.json("queue", "declare", "mine", url=url)
    assert shared_cluster.json("queue", "show", "mine", url=url)["type"] == "quorum"
    assert "refused" in error_line(attempt("queue", "declare", "theirs", url=url))
    run("user", "clear-permissions", "ann", url=url.replace("ann:s3cret", "guest:guest"))
    assert "shop" in error_line(attempt("queue", "list", url=url))
    run("user", "set-password", "ann", "changed")
    assert "password" in error_line(attempt("queue", "list", url=url))
    run("user", "delete", "ann")
    run("vhost", "delete", "shop")
    assert "shop" not in rows(run("vhost", "list"))


@pytest.mark.parametrize(
    "options", [("--type", "quorum", "--count", 2000), ("--type", "mirrored", "--duration", 0.2)]
)
def test_bench_reports_and_leaves_no_queue(shared_cluster, options):
    result = shared_cluster.json("bench", "--size", 64, "--in-flight", 100, *options)
    if "--count" in options:
        assert result["messages"] == 2000
    else:
        assert result["messages"] > 0 and result["seconds"] >= 0.2
    assert result["per_second"] == pytest.approx(result["messages"] / result["seconds"], rel=0.05)
    assert 0 < result["latency_ms"]["p50"] <= result["latency_ms"]["p99"]
    assert not [q for q in shared_cluster.call("queue.list") if q["name"].startswith("bench")]


def test_progress_shows_on_a_terminal_only(shared_cluster, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    shared_cluster.call("queue.declare", name="watched")
    command = ("publish", "watched", "--lines", "-")
    assert shared_cluster.run(*command, stdin=b"a\n").stderr == b""
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        shared_cluster.output(*command, stdin=b"a\n", stderr=stderr)
        assert b"Publishing" in shown.read(65536)


def test_help_loads_neither_the_server_nor_rich():
    script = (
        "import sys; from broker_cli.main import broker; "
        "broker.main(['--help'], standalone_mode=False); "
        "print({'rich', 'uvloop', 'broker.server', 'broker.node'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).endswith(b"set()\n")


def test_demo_loses_nothing_and_cleans_up(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    result = run_broker("demo", "--count", 5000, "--json")
    assert result.returncode == 0, result.stderr.decode()
    report = json.loads(result.stdout)
    assert report["confirmed"] == report["consumed"] == 5000
    assert report["leader"] not in (None, report["killed"])
    assert not list(tmp_path.iterdir())


@contextmanager
def cluster_up(*flags, cwd):
    free_ports = "--port", 0, "--amqp-port", 0
    with spawn_broker("cluster", "up", *flags, *free_ports, "--json", cwd=cwd) as up:
        try:
            lines = takewhile(lambda line: line != b"}\n", up.stdout)
            yield json.loads(b"".join(lines) + b"}")
        finally:
            up.send_signal(signal.SIGTERM)
        assert up.wait(60) == 0


def test_a_temporary_cluster_serves_until_it_is_terminated_and_leaves_nothing(tmp_path):
    with cluster_up("--nodes", 1, "--temporary", cwd=tmp_path) as described:
        assert run_broker("status", "--url", described["url"]).returncode == 0
    assert not Path(described["directory"]).exists() and not list(tmp_path.iterdir())
    for node in described["nodes"]:
        with pytest.raises(ProcessLookupError):
            os.kill(node["pid"], 0)


def test_cluster_up_keeps_its_messages_for_the_next_start(tmp_path):
    with cluster_up("--nodes", 2, cwd=tmp_path) as described, connect(described["url"]) as client:
        client.declare_queue("orders", type="quorum").publish(b"kept")
    assert described["directory"] == str(tmp_path / "broker-cluster")
    assert "of 2 nodes" in error_line(run_broker("cluster", "up", "--nodes", 1, cwd=tmp_path))
    with cluster_up(cwd=tmp_path) as described, connect(described["url"]) as client:
        assert len(described["nodes"]) == 2
        assert client.queue("orders").get().body == b"kept"
