"""Time and turns for a fake host. Nothing happens until a test lets it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Timer:
    due_at: float
    callback: Callable[[], object] | None

    def cancel(self):
        self.callback = None


class Clock:
    def __init__(self):
        self._now = 0.0
        self._timers = []

    def now(self):
        return self._now

    def later(self, delay_s, callback):
        self._timers.append(Timer(self._now + delay_s, callback))
        return self._timers[-1]

    def soon(self, callback):
        self.later(0, callback)

    at_end_of_turn = soon

    @property
    def has_timers(self):
        return any(timer.callback for timer in self._timers)

    def wait(self, seconds=0.0):
        """Run all that falls due in this time, in order. With no time, that ends the turn."""
        until = self._now + seconds
        while due := [timer for timer in self._timers if timer.due_at <= until]:
            timer = min(due, key=lambda timer: timer.due_at)
            self._timers.remove(timer)
            self._now = timer.due_at
            if timer.callback:
                timer.callback()
        self._now = until
