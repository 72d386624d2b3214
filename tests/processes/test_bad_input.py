"""Each mistake gives one line that names the cause, and harms nothing."""

import json
import socket

import pytest

from tests.processes.harness import error_line, run_broker, wait_until


@pytest.fixture
def idle_node(start_cluster):
    """Ports and a directory of our own, with nothing running on them."""
    return start_cluster(nodes=0).add()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("publish", "missing", "x"), "no queue 'missing'"),
        (("consume", "missing"), "no queue 'missing'"),
        (("publish", "q"), "give one of"),
        (("publish", "q", "--lines", "no/such/file"), "no/such/file"),
        (("queue", "declare", "q", "--arg", "x-max-length"), "not KEY=VALUE"),
        (("queue", "declare", "q", "--arg", "x-max-length=many"), "x-max-length"),
        (("queue", "declare", "q", "--node", "nowhere"), "nowhere"),
        (("policy", "set", "p", ".*", "{ha-mode: all}"), "not valid JSON"),
        (("node", "set-type", "node1"), "disc, ram"),
        (("status", "broker://ann:hush@misplaced"), "ann:***@"),
    ],
)
def test_a_bad_command(shared_cluster, arguments, cause):
    assert cause in error_line(shared_cluster.run(*arguments))


def test_a_wrong_password(shared_cluster):
    url = shared_cluster.url.replace("guest@", "hush-hush@")
    refusal = error_line(shared_cluster.run("status", url=url))
    assert "password" in refusal
    assert "hush-hush" not in refusal + "".join(node.log() for node in shared_cluster.nodes)


def test_an_unreachable_node(idle_node):
    refusal = error_line(run_broker("status", "--url", idle_node.url))
    assert f"{idle_node.address}: connection refused" in refusal


def test_the_amqp_port_in_a_native_url(shared_cluster):
    url = f"broker://127.0.0.1:{shared_cluster.nodes[0].amqp_port}"
    assert "native port" in error_line(shared_cluster.run("status", url=url))


@pytest.mark.parametrize("setting", ["port", "amqp_port"])
def test_a_taken_port(idle_node, setting):
    port = idle_node.settings[setting]
    with socket.create_server(("127.0.0.1", port)):
        result = run_broker("start", settings=idle_node.settings | {"log_level": "error"})
    assert f"127.0.0.1:{port} ({setting}): Address already in use" in error_line(result)


def test_a_locked_data_directory(shared_cluster, idle_node):
    owner = shared_cluster.nodes[0]
    refusal = error_line(
        run_broker("start", "--data-dir", owner.data_dir, settings=idle_node.settings)
    )
    assert str(owner.data_dir) in refusal and "locked" in refusal
    assert owner.call("status")["ready"]


def test_bad_settings(idle_node, tmp_path):
    (tmp_path / "broker.toml").write_text("amqp-port = 1")
    from_file = run_broker(
        "start", "--config", tmp_path / "broker.toml", settings=idle_node.settings
    )
    assert "did you mean amqp_port" in error_line(from_file)
    no_certificate = run_broker("start", settings=idle_node.settings | {"tls_cert": "no.pem"})
    assert "no.pem" in error_line(no_certificate)


def test_a_wrong_secret_keeps_a_node_out(shared_cluster, idle_node):
    idle_node.settings |= {"join": shared_cluster.nodes[0].address, "name": "stranger"}
    idle_node.start()
    wait_until(lambda: not idle_node.running or "secret" in idle_node.log(), "a complaint")
    assert "secret" in idle_node.log()
    assert "secret" in error_line(run_broker("status", "--url", idle_node.url))
    assert len(shared_cluster.call("status")["nodes"]) == 3
    for secret in (idle_node.settings["cluster_secret"], shared_cluster.settings["cluster_secret"]):
        assert secret not in idle_node.log() + shared_cluster.nodes[0].log()


def test_a_data_directory_from_a_different_cluster(shared_cluster, start_cluster):
    (loner,) = start_cluster(nodes=1, **shared_cluster.settings).nodes
    loner.call("queue.declare", name="kept")
    assert loner.stop() == 0
    elsewhere = {"peers": "", "join": shared_cluster.nodes[0].address, "log_level": "error"}
    result = run_broker("start", settings=loner.settings | elsewhere)
    assert result.returncode == 1 and "cluster" in result.stderr.decode().splitlines()[-1]
    loner.start()
    loner.wait_ready()
    listed = json.loads(run_broker("queue", "list", "--json", "--url", loner.url).stdout)
    assert [each["name"] for each in listed] == ["kept"]
    assert len(shared_cluster.call("status")["nodes"]) == 3
