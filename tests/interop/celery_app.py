"""The application that test_celery.py runs a stock worker for."""

import os
import sys

from celery import Celery
from kombu import Exchange, Queue


def make_app(url, queue_type):
    app = Celery("interop", broker=url, backend="rpc://", set_as_current=False)
    if queue_type != "default":
        exchange = Exchange("tasks", type="topic")
        app.conf.update(
            task_queues=[
                Queue("tasks", exchange, "tasks", queue_arguments={"x-queue-type": queue_type})
            ],
            task_default_queue="tasks",
            task_default_exchange="tasks",
            task_default_exchange_type="topic",
            task_default_routing_key="tasks",
            broker_transport_options={"confirm_publish": True},
        )

    @app.task(name="add", shared=False)
    def add(left, right):
        return left + right

    return app


if __name__ == "__main__":
    worker_app = make_app(os.environ["INTEROP_URL"], os.environ["INTEROP_QUEUE_TYPE"])
    worker_app.conf.broker_heartbeat = int(sys.argv[1])
    worker_app.worker_main(["worker", "--concurrency=1", "--task-events", "--loglevel=INFO"])
