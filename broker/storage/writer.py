"""The queue of work between a log on the loop and its store in a writer thread."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from broker.storage.disk import Disk
from broker.storage.store import Store

logger = logging.getLogger("broker.storage")


@dataclass(slots=True)
class Job:
    """All the work that was asked for while the previous job ran."""

    steps: list[tuple[Callable[[], Any], Callable[[Any], None] | None]] = field(
        default_factory=list
    )
    sync: bool = False
    waiters: list[Callable[[], None]] = field(default_factory=list)


class Writer:
    """Runs one job at a time. The store is the loop's to look at only between jobs."""

    def __init__(
        self,
        disk: Disk,
        store: Store,
        defer: Callable[[Callable[[], None]], object],
        *,
        on_start: Callable[[], None],
        on_done: Callable[[], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._disk, self._store, self._defer = disk, store, defer
        self._on_start, self._on_done, self._on_failure = on_start, on_done, on_failure
        self.busy = False
        self.jobs_done = 0
        self.stopped = False  # Failed or closing: no new work, and no more callbacks.
        self._next: Job | None = None
        self._closers: list[Callable[[], None]] = []

    def next_job(self) -> Job:
        """The job that is still taking work. Once stopped, it is one that will never run."""
        if self.stopped:
            return Job()
        if self._next is None:
            self._next = Job()
            self._wake()
        return self._next

    def add(self, step: Callable[[], Any], done: Callable[[Any], None] | None = None) -> None:
        self.next_job().steps.append((step, done))

    def close(self, done: Callable[[], None]) -> None:
        """Finish the queued work in silence, release the files, and call `done`."""
        self.stopped = True
        self._closers.append(done)
        self._wake()

    def _wake(self) -> None:
        if not self.busy:
            self.busy = True
            self._defer(self._start)

    def _start(self) -> None:
        job, self._next = self._next, None
        if job is None:
            self._disk.run(self._store.close, self._closed)
            return
        self._on_start()
        if job.steps or not self._store.is_synced:
            self._disk.run(partial(self._perform, job), partial(self._finish, job))
        else:
            self._finish(job, [], None)

    # The durability order: write, sync once, and only then tell anybody.

    def _perform(self, job: Job) -> list[Any]:
        results = [step() for step, _ in job.steps]
        if job.sync:
            self._store.sync()
        return results

    def _finish(self, job: Job, results: list[Any] | None, error: BaseException | None) -> None:
        self.jobs_done += 1
        if error is None:
            try:
                self._announce(job, results or [])
            except Exception as raised:  # The owner is in an unknown state, and must be fenced.
                error = raised
        try:
            if error is not None:
                self._fail(error)
        finally:
            self.busy = False
            if self._next is not None or self._closers:
                self._wake()

    def _announce(self, job: Job, results: list[Any]) -> None:
        calls = [self._on_done]
        for (_, done), result in zip(job.steps, results, strict=True):
            if done is not None:
                calls.append(partial(done, result))
        for call in calls + job.waiters:
            if not self.stopped:  # Any of them may close the log.
                call()

    def _fail(self, error: BaseException) -> None:
        """Nothing is retried: after a failed fsync, a second one succeeds without the data."""
        self._next = None
        if self.stopped:
            logger.error("could not close %s cleanly: %s", self._store.manifest.path, error)
        else:
            self.stopped = True
            self._on_failure(error)

    def _closed(self, result: None, error: BaseException | None) -> None:
        if error is not None:
            self._fail(error)
        closers, self._closers, self.busy = self._closers, [], False
        for done in closers:
            done()
