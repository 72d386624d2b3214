"""Disk jobs for coroutines."""

import asyncio
from collections.abc import Callable
from typing import TypeVar, cast

from broker.storage.disk import Disk

T = TypeVar("T")


async def run_job(disk: Disk, job: Callable[[], T]) -> T:
    """The job's result or exception. Cancelling the caller does not stop the job."""
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def done(result: T | None, error: BaseException | None) -> None:
        if future.cancelled():
            return
        if error is None:
            future.set_result(cast(T, result))
        else:
            future.set_exception(error)

    disk.run(job, done)
    return await future
