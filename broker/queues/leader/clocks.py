"""The clocks that only a queue's leader keeps."""

from typing import NamedTuple


class Clocks(NamedTuple):
    """A new leader starts them afresh. But one that ends the queue's sleep carries them on, or a
    queue that sleeps often would never expire, and would never forget a producer."""

    unused_s: float = 0.0  # For `x-expires`.
    unswept_s: float = 0.0  # Since producers were last looked over,
    idle_producers: tuple[bytes, ...] = ()  # and those that have sent nothing since.

    def after(self, seconds: float) -> "Clocks":
        return Clocks(self.unused_s + seconds, self.unswept_s + seconds, self.idle_producers)
