"""How many messages a connection and each of its channels have moved, and how fast."""

from typing import Any

from broker.meters import Meter, Meters

_NAMES = ("publish", "confirm", "deliver_get", "redeliver", "ack")
PUBLISH, CONFIRM, DELIVER_GET, REDELIVER, ACK = range(len(_NAMES))


class Traffic:
    """Counts since a connection or a channel opened. It is sampled only while they move."""

    __slots__ = ("counts", "meter")

    def __init__(self) -> None:
        self.counts = [0] * len(_NAMES)
        self.meter = Meter(self.counts.copy)

    def message_stats(self, now: float) -> dict[str, Any]:
        shown: dict[str, Any] = {}
        for name, count, rate in zip(_NAMES, self.counts, self.meter.rates(now), strict=True):
            shown[name] = count
            shown[f"{name}_details"] = {"rate": rate}
        return shown


class ChannelTraffic(Traffic):
    """It counts for its connection too, whose figures outlast the channel."""

    __slots__ = ("_busy", "_connection")

    def __init__(self, connection: Traffic, meters: Meters) -> None:
        super().__init__()
        self._connection = connection
        self._busy = meters.busy

    def add(self, kind: int, count: int) -> None:
        """Once for each batch."""
        connection = self._connection
        self.counts[kind] += count
        connection.counts[kind] += count
        self._busy[self.meter] = self._busy[connection.meter] = None
