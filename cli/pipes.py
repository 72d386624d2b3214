"""Files and pipes, used so that a slow one never holds up heartbeats or Ctrl-C.

A pipe is read or written only when that will not block. Making it non-blocking instead would also
change it for the other processes that share it, and a thread stuck in it could not be stopped.
"""

import asyncio
import os
import select
import sys
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future

_BLOCK_BYTES = 256 * 1024
_STANDARD_INPUT = 0


async def read_blocks(path: str) -> AsyncIterator[bytes]:
    """Yield what has arrived, as it arrives. A path of `-` is standard input."""
    import aiofiles

    if path == "-" and sys.stdin is None:
        raise OSError("standard input is closed")
    source = _STANDARD_INPUT if path == "-" else await _open_to_read(path)
    async with aiofiles.open(source, "rb", buffering=0, closefd=path != "-") as file:
        while True:
            await _until_ready(file.fileno(), writing=False)
            if not (block := await file.read(_BLOCK_BYTES)):
                return
            yield block


async def _open_to_read(path: str) -> int:
    """Opening a named pipe waits for a writer. Python does not exit while a thread of its own pools
    is waiting, so this has a daemon thread."""
    opened = Future[int]()

    def run() -> None:
        if opened.set_running_or_notify_cancel():
            try:
                opened.set_result(os.open(path, os.O_RDONLY))
            except OSError as error:
                opened.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(opened)


async def write_all(descriptor: int, data: bytes) -> None:
    written = 0
    while written < len(data):
        await _until_ready(descriptor, writing=True)
        written += os.write(descriptor, data[written : written + select.PIPE_BUF])


async def _until_ready(descriptor: int, *, writing: bool) -> None:
    # A regular file is always ready, and is the one thing that the loop cannot watch.
    readers, writers = ([], [descriptor]) if writing else ([descriptor], [])
    if any(select.select(readers, writers, [], 0)):
        return
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    (loop.add_writer if writing else loop.add_reader)(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(descriptor)
