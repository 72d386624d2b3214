"""Finds message bodies for the leader: in the log's cached tail, or else on disk."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from broker.protocol.message import Message
from broker.protocol.sharing import share, shared_messages
from broker.queues.leader.host import QueueHost
from broker.ranges import Ranges
from broker.storage.entry import Bodies
from broker.storage.errors import StorageError

READ_AHEAD_MESSAGES = 4096
# A backlog this short is read in one go, not once for each priority in it.
SHORT_BACKLOG_MESSAGES = 64


class BodiesVanished(StorageError):
    """The log lacks a live message that it should hold."""


class BodyReader:
    """Fetches the bodies that the dispatcher needs next."""

    def __init__(self, host: QueueHost, live: Ranges, on_loaded: Callable[[], None]) -> None:
        self._host = host
        self._live = live
        self._on_loaded = on_loaded
        self._loading = False
        self._loaded: list[Bodies] = []
        self._first = 0
        self._messages: Sequence[Message] = ()
        self.bytes_each = 0  # The average in the record that `take` last drew on.

    def take(self, wanted: Ranges, count: int) -> Sequence[Message]:
        """Up to `count` messages from the first of `wanted` on. If it returns none, they are on
        their way: `on_loaded` follows, or the host reports that missing bodies arrived."""
        number = wanted.first
        if not 0 <= number - self._first < len(self._messages):
            record = self._find(number) or self._host.cached_bodies(number)
            if record is None:
                self._load(wanted)
                return ()
            self._first = record.first
            self._messages = shared_messages(record.payload)
            self.bytes_each = len(record.payload) // record.size
        return self._messages[number - self._first : number - self._first + count]

    def _find(self, number: int) -> Bodies | None:
        at = bisect_right(self._loaded, number, key=lambda record: record.first) - 1
        if at >= 0 and number < self._loaded[at].first + self._loaded[at].size:
            return self._loaded[at]
        return None

    def _load(self, wanted: Ranges) -> None:
        number = wanted.first
        if self._loading or number in self._host.missing:
            return

        ahead = wanted.head(READ_AHEAD_MESSAGES)

        def done(records: list[Bodies]) -> None:
            self._loading = False
            self._loaded = [record._replace(payload=share(record.payload)) for record in records]
            if number in self._live and not self._find(number):
                raise BodiesVanished(f"message {number} is in no segment")
            self._on_loaded()

        def done_with_all(records: list[Bodies]) -> None:
            self._loaded = records
            if self._find(number):
                done(records)
            else:  # Older messages filled the read.
                self._host.read_bodies(ahead, done)

        self._loading = True
        if len(ahead) < len(self._live) <= SHORT_BACKLOG_MESSAGES:
            self._host.read_bodies(self._live.copy(), done_with_all)
        else:
            self._host.read_bodies(ahead, done)

    def release(self) -> None:
        self._loaded = []
        self._messages = ()
