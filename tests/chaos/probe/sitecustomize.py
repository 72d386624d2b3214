"""A node that has this directory on its PYTHONPATH logs each long turn of its event loop.

It counts the loop thread's own CPU time, so other processes on the machine do not lengthen a turn.
"""

import asyncio
import gc
import sys
import threading
import time
import traceback

from broker.server import Server

REPORTED_S = 0.1
TICK_S = 0.005
_start = Server.start


def _watch_turns():
    loop, thread = asyncio.get_running_loop(), threading.get_ident()
    clock, places = time.pthread_getcpuclockid(thread), []
    began_s, collecting_s = time.clock_gettime(clock), 0

    def on_collection(phase, _):
        nonlocal collecting_s
        collecting_s += time.clock_gettime(clock) * (1 if phase == "stop" else -1)

    def tick():
        nonlocal began_s, collecting_s
        if (used_s := time.clock_gettime(clock) - began_s) > REPORTED_S:
            place = max(places, key=places.count, default="")
            if collecting_s > used_s / 2:
                place = "the garbage collector"
            print(f"long turn: {used_s:.3f} s in {place}", file=sys.stderr, flush=True)
        places.clear()
        collecting_s = 0
        began_s = time.clock_gettime(clock)
        loop.call_later(TICK_S, tick)

    def sample():
        while True:
            time.sleep(0.03)
            if time.clock_gettime(clock) - began_s > 0.02:
                frames = traceback.walk_stack(sys._current_frames()[thread])
                names = [
                    it.f_code.co_qualname for it, _ in frames if "/broker/" in it.f_code.co_filename
                ]
                places.append(" < ".join(names[:9:2]))

    gc.callbacks.append(on_collection)
    threading.Thread(target=sample, daemon=True).start()
    tick()


async def _start_watched(server):
    await _start(server)
    _watch_turns()


Server.start = _start_watched
