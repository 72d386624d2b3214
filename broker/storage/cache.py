"""The newest entries of a log, kept in memory so that steady traffic never reads the disk."""

from bisect import bisect_left, bisect_right

from broker.protocol.bulk import BULK_BYTES_MIN
from broker.ranges import Ranges
from broker.storage.entry import Bodies, Entry
from broker.storage.records import record_bytes

LOG_CACHE_BYTES_MAX = 16 * 1024 * 1024
ENTRY_OVERHEAD_BYTES = 400  # The Python objects around an entry's command and payload.


class CacheBudget:
    """The memory that all the logs of a node may spend on their newest entries."""

    def __init__(self, bytes_max: int) -> None:
        self.bytes_max = bytes_max
        self.used_bytes = 0
        self._holders: dict[int, int] = {}  # How many entries have each large payload, by its id.

    def charge(self, entry: Entry, sign: int) -> int:
        """Count an entry in or, with -1, out. Returns the change to its own log's share.

        A payload that several logs share counts once.
        """
        payload_bytes = len(entry.payload)
        size = sign * (ENTRY_OVERHEAD_BYTES + len(entry.command) + payload_bytes)
        self.used_bytes += size
        if payload_bytes >= BULK_BYTES_MIN:
            before = self._holders.pop(key := id(entry.payload), 0)
            if after := before + sign:
                self._holders[key] = after
            if before and after:
                self.used_bytes -= sign * payload_bytes
        return size


class TailCache:
    """Consecutive entries, up to the last of the log."""

    def __init__(self, budget: CacheBudget, next_index: int) -> None:
        self._budget = budget
        self._used_bytes = 0
        self._entries: dict[int, Entry] = {}
        self._first_index = next_index
        # The first number and the index of each entry with messages. Evicted ones linger here
        # until enough of them can be dropped at once.
        self._firsts: list[int] = []
        self._indexes: list[int] = []

    def append(self, entry: Entry) -> None:
        self._entries[entry.index] = entry
        if entry.size:
            self._firsts.append(entry.first)
            self._indexes.append(entry.index)
        self._used_bytes += self._budget.charge(entry, 1)

    def truncate(self, from_index: int) -> None:
        stop = self._first_index + len(self._entries)
        for index in range(max(from_index, self._first_index), stop):
            self._used_bytes += self._budget.charge(self._entries.pop(index), -1)
        self._first_index = min(self._first_index, from_index)
        kept = bisect_left(self._indexes, from_index)
        del self._firsts[kept:], self._indexes[kept:]

    def restart(self, next_index: int) -> None:
        for entry in self._entries.values():
            self._used_bytes += self._budget.charge(entry, -1)
        self._entries = {}
        self._firsts = []
        self._indexes = []
        self._first_index = next_index

    def entries(self, start: int, stop: int, bytes_max: int) -> list[Entry] | None:
        if start < self._first_index:
            return None
        found = []
        for index in range(start, min(stop, self._first_index + len(self._entries))):
            entry = self._entries[index]
            found.append(entry)
            bytes_max -= record_bytes(entry)
            if bytes_max <= 0:
                break
        return found

    def bodies(self, number: int) -> Bodies | None:
        position = bisect_right(self._firsts, number) - 1
        entry = self._entries.get(self._indexes[position]) if position >= 0 else None
        if entry is None or number >= entry.first + entry.size:
            return None
        return Bodies(entry.first, entry.size, entry.payload)

    def find(self, wanted: Ranges, from_index: int, bytes_max: int) -> list[Bodies]:
        """The records with the lowest wanted numbers, among the entries from `from_index` on."""
        found: list[Bodies] = []
        if not wanted:
            return found
        lowest = bisect_right(self._firsts, wanted.first) - 1
        for at in range(max(lowest, bisect_left(self._indexes, from_index)), len(self._indexes)):
            entry = self._entries[self._indexes[at]]
            if entry.first > wanted.last or (found and bytes_max <= 0):
                break
            if wanted.between(entry.first, entry.first + entry.size):
                found.append(Bodies(entry.first, entry.size, entry.payload))
                bytes_max -= len(entry.payload)
        return found

    def evict(self, index: int, needed_index: int, needed_number: int) -> None:
        """Drop entries up to `index`, stopping at a needed one unless memory is short."""
        budget = self._budget
        while self._first_index <= index and (entry := self._entries.get(self._first_index)):
            needed = entry.index >= needed_index or entry.first + entry.size > needed_number
            short = self._used_bytes > LOG_CACHE_BYTES_MAX or budget.used_bytes > budget.bytes_max
            if needed and not short:
                break
            del self._entries[entry.index]
            self._first_index += 1
            self._used_bytes += budget.charge(entry, -1)
        if len(self._indexes) > 2 * len(self._entries):
            evicted = bisect_left(self._indexes, self._first_index)
            del self._firsts[:evicted], self._indexes[:evicted]

    def make_room(self, index: int) -> None:
        """For an idle log: once half the budget is spent, leave it to the busy ones."""
        if 2 * self._budget.used_bytes > self._budget.bytes_max:
            self.evict(index, index + 1, 2**64)


def weight_of(entry: Entry) -> int:
    return ENTRY_OVERHEAD_BYTES + len(entry.command) + len(entry.payload)
