"""Counts and slows the fsyncs and fdatasyncs of running nodes, through a preloaded library.

The library and this module share a sparse file of 64-bit slots. Slot 0 is the least time that a
sync takes, in nanoseconds, and slot n counts the syncs of process n.
"""

import mmap
import subprocess
from contextlib import contextmanager
from pathlib import Path

PIDS_MAX = 1 << 22  # Linux's own ceiling.


class Syncs:
    def __init__(self, directory):
        library, slots, source = directory / "syncs.so", directory / "syncs", Path(__file__)
        compiler = "cc", "-O2", "-shared", "-fPIC"
        subprocess.run([*compiler, "-o", library, source.with_suffix(".c")], check=True)
        with slots.open("w+b") as file:
            file.truncate(8 * PIDS_MAX)
            self._slots = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
        self.variables = {"LD_PRELOAD": str(library), "BENCH_SYNCS": str(slots)}

    def made_by(self, pid):
        return self._slots[pid]

    @contextmanager
    def taking(self, seconds):
        self._slots[0] = round(seconds * 1e9)
        try:
            yield
        finally:
            self._slots[0] = 0
