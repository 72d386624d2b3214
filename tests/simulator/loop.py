"""An asyncio loop on virtual time, on which several processes run side by side.

Every callback belongs to the host that was current when its context was made, so tasks, timers
and future callbacks follow their process with no help from the code under test.
"""

import asyncio
import contextvars
from heapq import heappop, heappush
from itertools import count

TURN_S = 1e-5
# A loop that never goes idle for this many turns is spinning.
BUSY_TURNS_MAX = 300_000

_HOST = contextvars.ContextVar("host")


def current_host():
    return _HOST.get(None)


class Host:
    """One run of a process on the machine `name`. A restart makes a new one."""

    def __init__(self, loop, name):
        self.name = name
        self.alive = True
        self.running = True
        self._loop = loop
        self._waiting = []
        self.context = contextvars.Context()
        self.context.run(_HOST.set, self)

    def call(self, function, *arguments):
        """Run a function at once, so that whatever it schedules belongs to this host."""
        return self.context.copy().run(function, *arguments)

    def spawn(self, coroutine):
        return self._loop.create_task(coroutine, context=self.context.copy())

    def kill(self):
        self.alive = self.running = False

    def pause(self):
        self.running = False

    def resume(self):
        if self.alive:
            self.running = True
            self._loop.ready += self._waiting
            self._waiting = []


class Handle:
    __slots__ = ("arguments", "callback", "context", "due")

    def __init__(self, callback, arguments, context, due):
        self.callback = callback
        self.arguments = arguments
        self.context = context
        self.due = due

    def cancel(self):
        self.callback = self.arguments = None

    def cancelled(self):
        return self.callback is None

    def when(self):
        return self.due


class SimulatedLoop(asyncio.AbstractEventLoop):
    def __init__(self):
        self.network = None
        self.now = 0.0
        self.ready = []
        self.failure = None
        # Unfinished tasks. Were a killed host's collected, their `finally` blocks would run.
        self.tasks = {}
        self._timers = []
        self._order = count()
        self._raised = []
        self._hosts = []
        self._closed = False

    def add_host(self, name):
        self._hosts.append(host := Host(self, name))
        return host

    def fail(self, error):
        """End the run with this error, unless an earlier one has ended it."""
        if self.failure is None and not self._closed:
            self.failure = error

    def run(self, host, coroutine, seconds_max):
        """Run a coroutine to its end, or raise the first failure anywhere."""
        main = host.spawn(coroutine)
        asyncio._set_running_loop(self)
        try:
            busy_turns = 0
            while not main.done() and self.failure is None:
                busy_turns = busy_turns + 1 if self.ready else 0
                if busy_turns > BUSY_TURNS_MAX:
                    self.fail(AssertionError(f"the loop spins on {self.ready[0].callback}"))
                elif self.now > seconds_max or not (self.ready or self._timers):
                    self.fail(AssertionError(f"the story is stuck at {_waiting_at(main)}"))
                else:
                    self._advance()
                    self._run_ready()
            self._check_tasks(main)
            if self.failure is not None:
                raise self.failure
            return main.result()
        finally:
            self._unwind()
            asyncio._set_running_loop(None)

    def _advance(self):
        timers, ready = self._timers, self.ready
        now = self.now + TURN_S
        if not ready and timers[0][0] > now:
            now = timers[0][0]
        self.now = now
        while timers and timers[0][0] <= now:
            handle = heappop(timers)[2]
            if handle.callback is not None:
                ready.append(handle)

    def _run_ready(self):
        batch, self.ready = self.ready, []
        for handle in batch:
            if handle.callback is None:
                continue
            host = handle.context.get(_HOST)
            if host is not None and not host.running:
                host._waiting.append(handle)
                continue
            try:
                handle.context.run(handle.callback, *handle.arguments)
            except (Exception, asyncio.CancelledError) as error:
                error.add_note(f"in a callback on {host and host.name} at {self.now:.4f}")
                self.fail(error)

    def _check_tasks(self, main):
        """Fail on an exception that nobody took, without waiting for the garbage collector."""
        for task, host, ended in self._raised:
            if task is not main and task._log_traceback and (host is None or host.running):
                task.exception().add_note(f"in a task on {host and host.name} at {ended:.4f}")
                self.fail(task.exception())

    def _unwind(self):
        """After the verdict, let every coroutine finish, so that none is left to the collector."""
        self._closed = True
        for host in self._hosts:
            host.alive = True
            host.resume()
        for _ in range(200):
            if not self.tasks:
                break
            # Each takes a step first, or a coroutine that it was given would never be awaited.
            tasks = list(self.tasks)
            self._run_ready()
            for task in tasks:
                task.cancel()

    def _on_task_done(self, task):
        host = self.tasks.pop(task)
        if task._log_traceback:
            self._raised.append((task, host, self.now))

    # What asyncio and the broker call.

    def time(self):
        return self.now

    def call_soon(self, callback, *arguments, context=None):
        if context is None:
            context = contextvars.copy_context()
        self.ready.append(handle := Handle(callback, arguments, context, self.now))
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *arguments, context=None):
        if context is None:
            context = contextvars.copy_context()
        handle = Handle(callback, arguments, context, when)
        heappush(self._timers, (when, next(self._order), handle))
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.now + delay, callback, *arguments, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, *, name=None, context=None):
        task = asyncio.Task(coroutine, loop=self, name=name, context=context)
        self.tasks[task] = current_host() if context is None else context.get(_HOST)
        task.add_done_callback(self._on_task_done, context=contextvars.Context())
        return task

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    async def create_server(self, protocol_factory, host=None, port=None, **options):
        return self.network.listen(protocol_factory, port)

    async def create_connection(self, protocol_factory, host=None, port=None, **options):
        return await self.network.dial(protocol_factory, host, port)

    def call_exception_handler(self, context):
        error = AssertionError(context["message"])
        error.__cause__ = context.get("exception")
        self.fail(error)

    def get_debug(self):
        return False

    def is_running(self):
        return not self._closed

    def is_closed(self):
        return self._closed


def _waiting_at(task):
    places, coroutine = [], task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        places.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
        coroutine = coroutine.cr_await
    return " > ".join(places)
