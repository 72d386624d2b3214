"""Workers `serve` a queue that gets both requests and plain jobs, and some handlers raise.

The promise: a request ends by its deadline, with its own reply or its own handler's error, and one
that was refused is never handled. A confirmed job is tried until its handler returns. A worker
outlasts any outage, keeps to its concurrency, and runs one job of a key at a time, in order.
"""

import asyncio
from functools import partial

from broker.client import HandlerFailed, NoReply, PublishError, PublishRefused, Unavailable
from broker.protocol.message import Outcome

LATE_S = 0.01  # A few turns of the loop.
RETRY_S_MAX = 60


class Mishap(Exception):
    """What a handler raises on purpose."""


class Workers:
    waits = True

    def __init__(self, cast, loses_disks):
        self._cast, self._cluster, self._random = cast, cast.cluster, cast.random
        self._types = ("quorum", "mirrored") + (() if loses_disks else ("classic",))
        self._worker_count = self._random.choice((1, 1, 2))
        self._queue = self._caller = None
        self._requests, self._refused, self._raised = set(), set(), set()
        self._keys = {}  # By line.
        self._latest_in_key = {}

    async def start(self):
        cluster, random = self._cluster, self._random
        cluster.expect_traceback(r"the handler of 'calls' failed \[Mishap")
        self._queue = await cluster.declare(
            "calls",
            via=random.choice(cluster.names),
            type=random.choice(self._types),
            arguments=random.choice(({}, {"x-retry-backoff": [100]})),
        )
        for _ in range(self._worker_count):
            await self._cast.play_with_client(self._work_a_while)
        self._caller = await cluster.client()
        self._cast.play(self._call, rounds=12)
        await self._cast.play_with_client(self._publish, rounds=8)

    async def _work_a_while(self, client):
        async def a_while():
            for _ in range(self._random.choice((1, 5, 30))):
                await self._cast.until_stirred(10)

        await self._serve(client, a_while())

    async def _serve(self, client, meanwhile):
        stop, concurrency = asyncio.Event(), self._random.choice((1, 3))
        running, done = [], []
        handler = partial(self._handle, self._queue.ledger.reader(), concurrency, running, done)

        async def serve():
            try:
                await client.queue(self._queue.name).serve(
                    handler, concurrency=concurrency, stop=stop
                )
                self._queue.ledger.committed(done)
            except Unavailable as error:
                assert stop.is_set(), f"a worker did not outlast an outage: {error}"
            assert stop.is_set(), "a worker stopped unasked"
            assert not running, f"a worker left its handlers of {running} behind"

        serving = self._cluster.background(serve())
        await meanwhile
        stop.set()
        await serving

    async def _handle(self, reader, concurrency, running, done, message):
        random, line = self._random, reader.receive(message)
        assert len(running) < concurrency, f"a worker runs {line} beside {running}"
        if line in self._keys:
            self._check_key(line, running)
        running.append(line)
        await self._cast.until_stirred(random.uniform(0, random.choice((0.01, 0.01, 1))))
        await asyncio.sleep(random.uniform(0, random.choice((0.02, 0.3))))
        running.remove(line)
        if not (line in self._raised or self._cast.stopping) and random.random() < 0.2:
            self._raised.add(line)
            raise Mishap(message.body.decode())
        line.settled = True
        if line not in self._requests:  # A request is retried if its reply may be lost.
            done.append(line)
        return b"to " + message.body

    def _check_key(self, line, running):
        """A worker that has lost its node cannot know what another one has done since."""
        key = self._keys[line]
        if self._worker_count == 1:
            rivals = [it for it in running if self._keys.get(it) == key]
            assert not rivals, f"a worker runs {line} beside {rivals} of its key"
        if line is not (latest := self._latest_in_key.get(key)) and not line.settled:
            is_next = latest is None or (latest.settled and latest.number < line.number)
            assert is_next, f"a worker got {line} after {latest} of its key"
            self._latest_in_key[key] = line

    async def _publish(self, client):
        await self._cast.until_stirred(2)
        await asyncio.gather(*(self._publish_one(client) for _ in range(3)))

    async def _publish_one(self, client):
        ledger = self._queue.ledger
        line = ledger.new_line("job", 0)
        line.lane, self._keys[line] = None, self._random.randrange(2)
        try:
            await client.queue(self._queue.name).publish(line.body, order_key=self._keys[line])
        except PublishError as error:
            ledger.resolve(line, Outcome.UNKNOWN if error.unknown else Outcome.REFUSED)
        else:
            ledger.resolve(line, Outcome.CONFIRMED)

    async def _call(self):
        await self._cast.until_stirred(2)
        timeouts_s = self._random.choices((0.1, 1, 6), k=self._random.choice((1, 3)))
        await asyncio.gather(*map(self._is_answered, timeouts_s))

    async def _is_answered(self, timeout_s):
        # It may expire, so it is never owed.
        line = self._queue.ledger.new_line("request", 0, persistent=False)
        line.lane, deadline = None, line.sent_at + timeout_s
        self._requests.add(line)
        try:
            reply = await self._caller.queue(self._queue.name).request(
                line.body, timeout=timeout_s, persistent=self._random.random() < 0.3
            )
        except HandlerFailed as error:
            is_own = line in self._raised and str(error).endswith(line.body.decode())
            assert is_own, f"{line} got the answer to another request: {error}"
        except NoReply:
            return False
        except PublishRefused:
            self._refused.add(line)
            return False
        else:
            is_own = line.settled and reply.body == b"to " + line.body
            assert is_own, f"{line} got the answer to another request: {reply.body}"
        finally:
            late_s = self._cluster.loop.now - deadline
            assert late_s < LATE_S, f"{line} outlived its deadline by {late_s:.3f} s"
        return True

    async def reckon(self):
        cluster, queue = self._cluster, self._queue

        def undone():
            return [it for it in queue.ledger.owed() if it.confirmed_at or it.first_seen_at]

        async def finish():
            await cluster.until(
                lambda: not undone(), lambda: f"{undone()} to be done", within_s=2 * RETRY_S_MAX
            )
            assert await self._is_answered(30), "a request is not answered, with no fault left"

        await self._serve(await queue.client(), finish())
        await self._caller.close()
        handled = [it for it in self._refused if it.first_seen_at is not None]
        assert not handled, f"requests were refused, and handled: {handled}"
        queue.ledger.check()
