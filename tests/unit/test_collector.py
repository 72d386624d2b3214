"""The collector is set for a whole process, so each test has a process of its own."""

import subprocess
import sys

SCRIPT = """
import asyncio, gc, weakref
from broker import collector

class Replica:
    def __init__(self):
        self.cycle, self.parts = self, [[] for _ in range(300)]

async def main():
    collector.SLOW_S, collector.LOOK_S = -1, 0
    running = []
    keeper = collector.Collector(lambda: len(running))
    keeper.install()
    running += [Replica() for _ in range(2000)]
    first = weakref.ref(running[0])
    gc.collect()
    task = asyncio.create_task(keeper.keep())
    for left in 1999, 0:
        del running[: len(running) - left]
        for _ in range(10):
            await asyncio.sleep(0)
        gc.collect()
        print(first() is None)

asyncio.run(main())
"""


def test_frozen_cycles_are_collected_once_the_crowd_has_left():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert printed.split() == ["False", "True"]


TURNOVER = """
import gc, weakref
from broker import collector

class Replica:
    def __init__(self):
        self.cycle, self.parts = self, [[] for _ in range(300)]

collector.SLOW_S = -1
collector.Collector(lambda: 0).install()
gc.disable()
running = [Replica() for _ in range(200)]
for _ in range(3):
    first = weakref.ref(running[0])
    running = [Replica() for _ in range(400)]
    gc.collect()
    print(first() is None)
"""


def test_replicas_that_come_and_go_are_never_frozen():
    printed = subprocess.check_output([sys.executable, "-c", TURNOVER], text=True)
    assert printed.split() == ["True"] * 3
