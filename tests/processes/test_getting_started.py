"""The files that docs/getting-started.md prints, run as it says."""

import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from tests.processes.harness import TIMEOUT_S, error_line, run_broker, wait_until

PAGE = (Path(__file__).parents[2] / "docs/getting-started.md").read_text()


@pytest.fixture
def files(tmp_path, monkeypatch):
    for name, source in re.findall(r"^```python\n# (\w+\.py)\n(.*?)^```", PAGE, re.M | re.S):
        (tmp_path / name).write_text(source)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@contextmanager
def running(*arguments):
    with subprocess.Popen([sys.executable, *arguments], start_new_session=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def test_its_tests_pass(files):
    result = subprocess.run([sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True)
    assert "2 passed" in result.stdout and result.returncode == 0, result.stdout


def test_the_service_and_the_worker_outlive_an_outage(files, start_cluster, monkeypatch):
    cluster = start_cluster(nodes=1)
    monkeypatch.setenv("SHOP_BROKER", cluster.url)
    order, impossible = {"items": 6, "per_parcel": 2}, {"items": 6, "per_parcel": 0}
    with running("worker.py") as worker, TestClient(runpy.run_path("service.py")["app"]) as web:
        cluster.wait_queue("shipping", consumers=1)
        assert web.post("/orders", json=impossible).status_code == 202
        cluster.nodes[0].kill()
        wait_until(lambda: web.get("/health").json() == {"broker": False})
        assert web.post("/orders", json=order).json() == {"error": "publish_refused"}
        cluster.restart(*cluster.nodes)
        cluster.wait_queue("shipping", consumers=1)
        assert web.post("/orders/now", json=order).json() == {"parcels": 3}
        cluster.wait_queue("failed", messages=1)
        assert web.post("/orders/now", json=impossible).json() == {"error": "handler_failed"}
        worker.terminate()
        assert worker.wait(TIMEOUT_S) == 0


def test_celery_delays_in_the_broker_and_has_its_results_mirrored(files, cluster):
    tasks = files / "tasks.py"
    tasks.write_text(tasks.read_text().replace(":5672", f":{cluster.nodes[0].amqp_port}"))
    cluster.output(*shlex.split(re.search(r"^broker (policy set results .*)", PAGE, re.M)[1]))
    call = shlex.split(re.search(r"^python (-c 'import tasks.*)", PAGE, re.M)[1])
    call[1] += "; tasks.add.apply_async((0, 0), countdown=1024); input()"
    with running("-m", "celery", "-A", "tasks", "worker", "--concurrency=1", "--without-mingle"):
        cluster.wait_queue("celery", consumers=1)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-u", *call], **pipes) as caller:
            assert caller.stdout.readline() == b"5\n"
            cluster.wait_queue("celery_delayed_10", messages=1)
            mirrored = [each for each in cluster.call("queue.list") if each["policy"] == "results"]
            (results,) = mirrored
            cluster.wait_replicas(results["name"], 3)
            caller.communicate(b"\n")


def test_a_bad_url_says_where_it_came_from():
    from_celery = run_broker("status", settings={"url": "amqp://guest:secret@127.0.0.1/"})
    assert "the variable BROKER_URL: the URL must start with broker://" in error_line(from_celery)
    assert "--url: each address" in error_line(run_broker("status", "--url", "broker://:"))
