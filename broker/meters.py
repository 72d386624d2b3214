"""Rates and latencies. Counting is an integer add; all the rest happens once a second."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

SAMPLE_S = 1.0
LATENCY_BOUNDS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
_SAMPLES_KEPT = 3


@dataclass(slots=True)
class Counters:
    """What this node's clients have done since it started, mostly under RabbitMQ's names."""

    publish: int = 0
    confirm: int = 0
    refuse: int = 0  # Or left unknown.
    drop_unroutable: int = 0
    return_unroutable: int = 0
    deliver_get: int = 0
    redeliver: int = 0
    ack: int = 0
    # The four parts of `deliver_get`: to consumers and by a get, with acks and without.
    deliver: int = 0
    deliver_no_ack: int = 0
    get: int = 0
    get_no_ack: int = 0
    get_empty: int = 0
    routed: int = 0  # Once for each queue that a message is sent to.
    channels_opened: int = 0
    channels_closed: int = 0
    queues_declared: int = 0  # Whether or not they existed.
    queues_created: int = 0
    queues_deleted: int = 0  # By a request, and not by themselves or with their vhost.


# The counters that the overview shows.
MESSAGE_STATS = (
    *("publish", "confirm", "refuse", "drop_unroutable", "return_unroutable"),
    *("deliver_get", "deliver", "deliver_no_ack", "get", "get_no_ack", "get_empty"),
    *("redeliver", "ack"),
)


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(LATENCY_BOUNDS_S) + 1)
        self.sum_s = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(LATENCY_BOUNDS_S, seconds)] += 1
        self.sum_s += seconds


class Meter:
    """How fast some numbers change, over the last few samples."""

    __slots__ = ("_read", "_resting_at", "_samples")

    def __init__(self, read: Callable[[], Sequence[int]]) -> None:
        self._read = read
        self._resting_at = read()
        self._samples: deque[tuple[float, Sequence[int]]] | None = None

    def sample(self, now: float) -> bool:
        """Returns whether anything is still moving. If not, it need not be sampled again."""
        values = self._read()
        if self._samples is None:
            self._samples = deque([(now - SAMPLE_S, self._resting_at)], _SAMPLES_KEPT)
        if all(earlier == values for _, earlier in self._samples):
            self._resting_at = values
            self._samples = None
            return False
        self._samples.append((now, values))
        return True

    def rates(self, now: float) -> list[float]:
        """For each number, its change per second."""
        then, before = self._samples[0] if self._samples else (now - SAMPLE_S, self._resting_at)
        pairs = zip(self._read(), before, strict=True)
        return [round((value - earlier) / (now - then), 1) for value, earlier in pairs]


class Meters:
    """What the parts of a node count and time, for the monitor to report."""

    def __init__(self) -> None:
        self.counters = Counters()
        self.takeovers = 0
        self.fsync = Histogram()
        self.commit = Histogram()
        self.loop_lag = Histogram()
        self.busy: dict[Meter, None] = {}  # A queue or a channel adds its own whenever it is used.

    def sample(self, now: float) -> None:
        for meter in list(self.busy):
            if not meter.sample(now):
                del self.busy[meter]
