"""A stock Celery worker's tasks a second. Run as a module, this is the worker."""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from celery import Celery
from kombu import Exchange, Queue

from tests.benchmarks.brokers import retry
from tests.benchmarks.report import EVERYDAY, Figure

CALLERS, UNFINISHED_MAX = 4, 200
RECORD_BYTES = 8


def _app(url, ledger):
    app = Celery("bench", broker=url, set_as_current=False)
    exchange = Exchange("tasks", type="topic")
    app.conf.update(
        task_queues=[Queue("tasks", exchange, "tasks", queue_arguments={"x-queue-type": "quorum"})],
        task_default_queue="tasks",
        task_acks_late=True,
        broker_transport_options={"confirm_publish": True},
    )

    @app.task(name="record", shared=False)
    def record(number):
        with open(ledger, "ab", buffering=0) as file:
            file.write(number.to_bytes(RECORD_BYTES))

    return app


@contextmanager
def _worker(url, ledger):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("CELERY_")}
    with ledger.with_name("log").open("w+") as log:
        worker = subprocess.Popen(
            [sys.executable, "-m", __name__, url, ledger],
            env=inherited,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            yield
        except Exception as error:
            error.add_note(Path(log.name).read_text())
            raise
        finally:
            os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()


def _rate(broker, record, ledger, seconds):
    def finished():
        return ledger.stat().st_size // RECORD_BYTES

    def expect(count):
        assert finished() >= count, f"{finished()} of {count} tasks ran"

    def call(_):
        while time.perf_counter() < began + seconds:
            record.delay(number := next(numbers))
            retry(lambda: expect(number - UNFINISHED_MAX), 60)

    record.delay(0)
    retry(lambda: expect(1), 60)
    broker.settle()
    began, numbers = time.perf_counter(), itertools.count(1)
    with ThreadPoolExecutor(CALLERS) as callers:
        list(callers.map(call, range(CALLERS)))
    total = next(numbers)
    retry(lambda: expect(total), 60, pause_s=0.005)
    rate, data = (total - 1) / (time.perf_counter() - began), ledger.read_bytes()
    ran = [int.from_bytes(data[at : at + RECORD_BYTES]) for at in range(0, len(data), RECORD_BYTES)]
    assert sorted(ran) == list(range(total)), "a task was lost or repeated"
    return rate


def celery(broker, plan):
    """In a vhost of its own, so that all the queues that Celery declares go with it."""
    vhost, everything = uuid.uuid4().hex, dict.fromkeys(("configure", "write", "read"), ".*")
    broker.api(f"vhosts/{vhost}", "PUT")
    try:
        broker.api(f"permissions/{vhost}/guest", "PUT", everything)
        urls = [f"amqp://guest:guest@127.0.0.1:{port}/{vhost}" for port in broker.amqp_ports]
        with tempfile.TemporaryDirectory() as directory:
            (ledger := Path(directory, "ledger")).touch()
            with _worker(urls[1], ledger), _app(urls[0], ledger) as app:
                rate = _rate(broker, app.tasks["record"], ledger, plan.seconds)
    finally:
        broker.api(f"vhosts/{vhost}", "DELETE")
    return {Figure("`celery`: a stock worker on a quorum queue (tasks/s)", EVERYDAY): rate}


if __name__ == "__main__":
    _app(*sys.argv[1:]).worker_main(["worker", "--concurrency=2", "--without-mingle"])
