"""One append-only file of records, and the little that is kept in memory to find things in it."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from broker.ranges import Ranges
from broker.storage.disk import Disk
from broker.storage.entry import Bodies, Entry
from broker.storage.errors import Damaged, Unreadable, is_bad_block
from broker.storage.files import FORMAT_VERSION, PREAMBLE, check_preamble, preamble
from broker.storage.records import (
    BODIES,
    HEADER_BYTES,
    MARKER_BYTES,
    Header,
    Record,
    decode_entry,
    decode_header,
    encode_header,
)

SEGMENT_MAGIC = b"MBROKSEG"
RECORDS_START = PREAMBLE.size + MARKER_BYTES
SPAN_BYTES = 256 * 1024
SPAN_RECORDS = 512


class Segment:
    """Indexes and message numbers both rise through the file, and no byte is ever overwritten.

    Marks divide it into spans, the unit of reading. A mark is (offset, index, number): where the
    span starts, the index there, and a number above all that earlier spans hold.
    """

    def __init__(self, disk: Disk, path: str, serial: int, marker: bytes, synced: int) -> None:
        self._disk = disk
        self.path = path
        self.serial = serial
        self.marker = marker
        self.synced = synced  # The file is durable up to this offset.
        self.is_old_format = False
        self.is_damaged = False  # As a scrub found. It is left alone until it can be mended.
        self._forget_records()

    def _forget_records(self) -> None:
        self.size = RECORDS_START
        self.numbers = Ranges()
        self.body_bytes = 0  # What its messages would take up without the commands.
        self.last_index = 0
        self.terms: list[tuple[int, int]] = []  # (index, term) where each term starts.
        self._marks: list[tuple[int, int, int]] = []
        self.next_number = 0
        self._span_records_left = 0

    def _note(self, entry: Entry) -> None:
        """Account for the record that starts at `self.size`."""
        index, term, kind, first, size, command, payload = entry
        if not self._span_records_left or self.size - self._marks[-1][0] >= SPAN_BYTES:
            self._marks.append((self.size, index, self.next_number))
            self._span_records_left = SPAN_RECORDS
        self._span_records_left -= 1
        if size:
            if first < self.next_number:
                raise ValueError(f"message number {first} does not rise in {self.path}")
            self.next_number = first + size
            self.numbers.add(first, first + size)
            self.body_bytes += HEADER_BYTES + len(payload)
        if kind != BODIES:
            self.last_index = index
            if not self.terms or self.terms[-1][1] != term:
                self.terms.append((index, term))
        self.size += HEADER_BYTES + len(command) + len(payload)

    def summary(self) -> list[Any]:
        """What `restore` needs in order to do without a scan."""
        bounds = self.numbers.bounds
        return [self.size, bounds, self.body_bytes, self.last_index, self.terms, self._marks]

    def restore(self, summary: list[Any]) -> None:
        self.size, bounds, self.body_bytes, self.last_index, terms, marks = summary
        self.numbers = Ranges(bounds)
        self.terms = list(map(tuple, terms))
        self._marks = list(map(tuple, marks))

    def create(self) -> None:
        self._disk.create(self.path)
        self._disk.write(self.path, 0, [preamble(SEGMENT_MAGIC), self.marker])

    def append(self, records: Sequence[Record], size_max: int) -> int:
        """Write at least one record, and more until the file is full. Returns how many."""
        offset = self.size
        marker = self.marker
        synced = self.synced
        buffers: list[bytes] = []
        for record in records:
            entry = record[0]
            self._note(entry)
            buffers += (encode_header(marker, synced, record), entry.command, entry.payload)
            if self.size >= size_max:
                break
        self._disk.write(self.path, offset, buffers)
        return len(buffers) // 3

    def check_file(self) -> int:
        """Check the header and that nothing synced is missing. Returns the file's length."""
        try:
            length = self._disk.size(self.path)
        except FileNotFoundError:
            raise Damaged(self.path, "it is missing") from None
        head = self._disk.read(self.path, 0, RECORDS_START)
        self.is_old_format = check_preamble(self.path, head, SEGMENT_MAGIC) < FORMAT_VERSION
        if head[PREAMBLE.size :] != self.marker:
            raise Damaged(self.path, "its header is not the one that the manifest names")
        if length < self.synced:
            raise Damaged(self.path, f"it has {length} bytes, but {self.synced} were synced")
        return length

    def scan(self, data: bytes) -> Iterator[Entry]:
        """Learn the records in the file's content, stopping before the first bad one.

        Raises Damaged if that one lies below the synced offset, or is whole but out of order.
        """
        while (header := decode_header(self.marker, data, self.size)) and (
            entry := decode_entry(header, data, self.size)
        ):
            skips = self.terms and entry.kind != BODIES and entry.index != self.last_index + 1
            if skips or (entry.size and entry.first < self.next_number):
                raise self.bad_record(self.size)
            self._note(entry)
            yield entry
        if self.size < self.synced:
            raise self.bad_record(self.size)

    def cut(self, from_index: int) -> None:
        """Forget the entries from this one on. The file keeps them until it is trimmed."""
        span = bisect_right(self._marks, from_index, key=itemgetter(1)) - 1
        self.synced = self._marks[span][0] + next(
            offset
            for header, _, offset in self._read_span(span)
            if header.entry_index == from_index
        )
        self._forget_records()
        for _ in self.scan(self._disk.read(self.path, 0, self.synced)):
            pass

    def entries(self, start: int) -> Iterator[Entry]:
        """From this index to the end of the file."""
        first_span = max(bisect_right(self._marks, start, key=itemgetter(1)) - 1, 0)
        for span in range(first_span, len(self._marks)):
            for header, data, offset in self._read_span(span):
                if header.entry_index >= start:
                    yield self._decode(span, header, data, offset)

    def bodies(self, wanted: Ranges) -> Iterator[Bodies]:
        """Each record that holds a wanted number, ascending."""
        left = self.numbers & wanted
        while left:
            lowest = left.first
            span = bisect_right(self._marks, lowest, key=itemgetter(2)) - 1
            for header, data, offset in self._read_span(span):
                stop = header.first + header.size
                if left and left.first < stop:
                    entry = self._decode(span, header, data, offset)
                    left.remove(0, stop)
                    yield Bodies(entry.first, entry.size, entry.payload)
            if lowest in left:
                raise Damaged(self.path, f"message {lowest} is not where it was written")

    @property
    def span_count(self) -> int:
        return len(self._marks)

    def check_span(self, span: int) -> int:
        """Returns its size. Raises Damaged."""
        size = 0
        for header, data, offset in self._read_span(span):
            self._decode(span, header, data, offset)
            size += header.record_bytes
        return size

    def _read_span(self, span: int) -> Iterator[tuple[Header, bytes, int]]:
        """Each record's header, with the span's content and the record's offset in that."""
        start, index, number = self._marks[span]
        stop = self._marks[span + 1][0] if span + 1 < len(self._marks) else self.size
        try:
            data = self._disk.read(self.path, start, stop - start)
        except FileNotFoundError:
            raise Damaged(self.path, "it is missing") from None
        except OSError as error:
            if not is_bad_block(error):
                raise
            raise Unreadable(error.errno, error.strerror, self.path) from error
        offset = 0
        while start + offset < stop:
            header = decode_header(self.marker, data, offset)
            # No checksum covers a record's place, so a misdirected write shows only in the order.
            if header is None or header.entry_index != index or self._strays(header, number):
                raise self.bad_record(start + offset)
            index += header.kind != BODIES
            number = header.first + header.size if header.size else number
            yield header, data, offset
            offset += header.record_bytes

    def _strays(self, header: Header, number: int) -> bool:
        """Whether its messages are not the next that this file holds, from `number` on."""
        if not header.size or header.first == number:
            return False
        return header.first < number or bool(self.numbers.between(number, header.first))

    def _decode(self, span: int, header: Header, data: bytes, offset: int) -> Entry:
        entry = decode_entry(header, data, offset)
        if entry is None:
            raise self.bad_record(self._marks[span][0] + offset)
        return entry

    def bad_record(self, offset: int) -> Damaged:
        return Damaged(self.path, f"the record at offset {offset} is not what was written")
