"""One simulated run: its loop, its network, its log, and all its randomness."""

import asyncio
import gc
import hashlib
import logging
import random
import re
from contextlib import ExitStack, suppress
from unittest.mock import patch

import msgpack

from tests.simulator.loop import SimulatedLoop, current_host
from tests.simulator.network import Network

# The machine on which the story and its clients run.
STORY_HOST = "client"
LOG_LINES_SHOWN = 150


class Journal(logging.Handler):
    """Keeps every log line, and fails the run on a traceback that the story did not expect."""

    def __init__(self, loop, echo):
        super().__init__()
        self.lines = []
        self.expected = []
        self._loop = loop
        self._echo = echo
        self.written_at = 0.0
        self._written = asyncio.Event()

    def note(self, text, *, keep=True):
        if self._loop.is_closed():
            return
        host = current_host()
        line = f"{self._loop.now:9.4f} {host.name if host else '-':6} {text}"
        if self._echo:
            print(line)
        if keep:
            self.lines.append(line)
            self.written_at = self._loop.now
            self._written.set()

    async def wait_for(self, pattern, *, within_s):
        """Return just after the next line that matches, or when the time is up."""
        start = len(self.lines)
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                while not any(re.search(pattern, line) for line in self.lines[start:]):
                    start = len(self.lines)
                    self._written.clear()
                    await self._written.wait()

    def emit(self, record):
        text = f"{record.levelname} {record.getMessage()}"
        cause = record.exc_info[1] if record.exc_info else None
        if cause is not None:
            text += f" [{cause!r}]"
        # Runs react to what is kept, and must not change when they are made verbose.
        self.note(text, keep=record.levelno > logging.DEBUG)
        if cause is None or record.levelno < logging.ERROR:
            return
        if not any(re.search(pattern, text) for pattern in self.expected):
            error = AssertionError(f"unexpected traceback: {self.lines[-1:]}")
            error.__cause__ = cause
            self._loop.fail(error)


class World:
    def __init__(self, seed, *, verbose=False):
        self.seed = seed
        self.loop = SimulatedLoop()
        self.network = self.loop.network = Network(self.loop, self.random_for("network"))
        self.journal = Journal(self.loop, echo=verbose)
        self.resident_bytes = {}  # By machine, the memory that its node finds itself using.
        self._log_level = logging.DEBUG if verbose else logging.INFO

    def random_for(self, purpose):
        """A stream of its own, so that one more draw elsewhere does not disturb it."""
        return random.Random(f"{self.seed}/{purpose}")

    def add_host(self, name):
        self.network.add_machine(name)
        self.network.power_on(name)
        return self.loop.add_host(name)

    def run(self, coroutine, *, seconds_max=1800):
        with ExitStack() as stack:
            self._take_over(stack)
            try:
                return self.loop.run(self.add_host(STORY_HOST), coroutine, seconds_max)
            except BaseException as error:
                tail = "\n".join(self.journal.lines[-LOG_LINES_SHOWN:])
                error.add_note(f"The log ends:\n{tail}\nSeed {self.seed}, at {self.loop.now:.4f} s")
                raise

    def _resident(self):
        return self.resident_bytes.get(current_host().name, 0)

    def _take_over(self, stack):
        entropy = self.random_for("entropy").randbytes
        stack.enter_context(patch("os.urandom", entropy))
        stack.enter_context(patch("random._urandom", entropy))  # What `secrets` draws on.
        stack.enter_context(patch("hashlib.scrypt", _cheap_scrypt))
        stack.enter_context(patch("broker.admin.memory.resident_bytes", self._resident))
        stack.enter_context(patch("broker.admin.memory.reclaim", lambda: None))
        # With one thread, one packer will do, and making one for each call is slow.
        stack.enter_context(patch("msgpack.packb", msgpack.Packer().pack))
        stack.callback(random.setstate, random.getstate())
        random.seed(self.seed)
        root = logging.getLogger()
        stack.enter_context(patch.object(root, "handlers", [self.journal]))
        stack.callback(root.setLevel, root.level)
        root.setLevel(self._log_level)
        # When the collector runs depends on what ran before, and finalisers can be seen.
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()


def _cheap_scrypt(password, *, salt, dklen=64, **cost):
    return hashlib.shake_128(salt + password).digest(dklen)
