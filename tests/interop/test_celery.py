"""A stock Celery worker on one node, and its caller on another."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from tests.interop import celery_app
from tests.interop.clients import TIMEOUT_S
from tests.processes.api import Api
from tests.processes.harness import wait_until

# The type that the app asks for, and the vhost's default.
SETUPS = [(kind, "classic") for kind in ("default", "mirrored", "quorum")] + [("default", "quorum")]


@contextmanager
def running(shared_cluster, directory, queue_type, vhost_default, heartbeat_s=120):
    vhost = directory.name
    shared_cluster.call("vhost.add", name=vhost, default_queue_type=vhost_default)
    caller_url, worker_url = (node.amqp_url + vhost for node in shared_cluster.nodes[:2])
    log = directory / "worker.log"
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("CELERY_")}
    with log.open("wb") as output:
        worker = subprocess.Popen(
            [sys.executable, "-P", celery_app.__file__, str(heartbeat_s)],
            env=inherited | {"INTEROP_URL": worker_url, "INTEROP_QUEUE_TYPE": queue_type},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        wait_until(lambda: " ready." in log.read_text(), "the worker to start", 2 * TIMEOUT_S)
        with celery_app.make_app(caller_url, queue_type) as caller:
            yield caller
    finally:
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
        print(log.read_text())
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module", params=SETUPS, ids="-in-".join)
def app(request, shared_cluster, tmp_path_factory):
    with running(shared_cluster, tmp_path_factory.mktemp("celery"), *request.param) as caller:
        yield caller


def test_a_countdown_outlasts_the_heartbeat_timeout_three_times(shared_cluster, tmp_path):
    """The worker holds the task unacked meanwhile. A lost connection would log a traceback."""
    with running(shared_cluster, tmp_path, "default", "classic", heartbeat_s=2) as app:
        result = app.tasks["add"].apply_async((2, 2), countdown=3 * 4)
        connections = Api(shared_cluster.nodes[0]).get("connections")
        assert 2 in [each["timeout"] for each in connections if each["vhost"] == tmp_path.name]
        assert result.get(TIMEOUT_S) == 4


def test_tasks_return_their_results(app):
    results = [app.tasks["add"].delay(number, 1) for number in range(10)]
    assert [result.get(TIMEOUT_S) for result in results] == list(range(1, 11))


def test_a_countdown_runs_once_it_is_due(app):
    started = time.time()
    # With quorum queues, three seconds are two dead-letterings through Celery's delay queues.
    assert app.tasks["add"].apply_async((2, 2), countdown=3).get(TIMEOUT_S) == 4
    assert time.time() - started >= 3


def test_the_worker_answers_a_ping(app):
    replies = app.control.inspect(timeout=TIMEOUT_S, limit=1).ping()
    assert list(replies.values()) == [{"ok": "pong"}]


def test_long_countdowns_do_not_stall_an_immediate_task(app):
    for _ in range(20):
        app.tasks["add"].apply_async((0, 0), countdown=3600)
    assert app.tasks["add"].delay(20, 1).get(TIMEOUT_S) == 21
