"""The collector is set for a whole process, so each test has a process of its own."""

import subprocess
import sys

PRELUDE = """
import asyncio, gc, weakref
from broker import collector

class Replica:
    def __init__(self):
        self.cycle, self.parts = self, [[] for _ in range(300)]
"""


def words_printed_by(script):
    return subprocess.check_output([sys.executable, "-c", PRELUDE + script], text=True).split()


CROWD = """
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
    assert words_printed_by(CROWD) == ["False", "True"]


TURNOVER = """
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
    assert words_printed_by(TURNOVER) == ["True"] * 3
