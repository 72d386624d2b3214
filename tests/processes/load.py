"""Numbered messages, to show that a fault loses, doubles and reorders nothing."""

import asyncio
import threading
from itertools import islice

from broker.client import blocking, connect
from tests.processes.harness import TIMEOUT_S, wait_until

_BURST = 50


def publish(url, queue, numbers):
    with blocking.connect(url) as client:
        client.queue(queue).publish_many([b"%d" % number for number in numbers])


def take(url, queue, count):
    """Consume and ack this many messages, and return their numbers."""
    numbers = []
    with (
        blocking.connect(url) as client,
        client.queue(queue).consume(prefetch=1000, idle=TIMEOUT_S) as messages,
    ):
        for message in islice(messages, count):
            numbers.append(int(message.body))
            message.ack()
    return numbers


def assert_holds(cluster, queue, numbers):
    """The queue holds exactly these, in order. It is empty afterwards."""
    cluster.wait_queue(queue, state="running")
    assert take(cluster.url, queue, len(numbers)) == list(numbers)
    cluster.wait_queue(queue, messages=0)


class Load:
    """Publishes 0, 1, 2... throughout a `with` block, which raises if any publish fails."""

    def __init__(self, url, queue, **options):
        self.confirmed = 0
        self._options = options
        self._url, self._queue = url, queue
        self._error = None
        self._stopping = False
        self._thread = threading.Thread(target=lambda: asyncio.run(self._publish()), daemon=True)

    def __enter__(self):
        self._thread.start()
        self.wait_progress()
        return self

    def __exit__(self, *_):
        self._stopping = True
        self._thread.join()
        if self._error:
            raise self._error

    @property
    def numbers(self):
        return range(self.confirmed)

    def wait_progress(self):
        """Wait for the confirm of a message that is published from now on."""
        target = self.confirmed + 2 * _BURST
        wait_until(lambda: self._error or self.confirmed >= target, "confirms")
        if self._error:
            raise self._error

    async def _publish(self):
        try:
            async with connect(self._url, **self._options) as client:
                while not self._stopping:
                    numbers = range(self.confirmed, self.confirmed + _BURST)
                    await client.queue(self._queue).publish_many(b"%d" % n for n in numbers)
                    self.confirmed += _BURST
        except Exception as error:
            self._error = error
