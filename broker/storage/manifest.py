"""The manifest: the one document that says which files make up a replica.

Every other file is only ever appended to, and counts only while the manifest names it. So a vote,
a truncation, a checkpoint, a snapshot and a rewrite are all atomic in the same way: prepare new
files, then `commit`. A crash leaves the old manifest or the new, and strays that `sweep` deletes.
"""

import heapq
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from broker.ranges import Ranges
from broker.storage.disk import Disk
from broker.storage.entry import Bodies, Checkpoint
from broker.storage.files import UNFINISHED, read_document, save_document, write_document
from broker.storage.records import record_of_bodies
from broker.storage.segment import Segment

MANIFEST = "manifest"
NUMBERED_FILE = re.compile(r"([0-9]{10})\.(segment|checkpoint)")
_SAVED_FIELDS = (
    "durable",
    "replica_id",
    "term",
    "vote",
    "next_serial",
    "checkpoint_serial",
    "base_index",
    "base_term",
    "tail_is_open",
)
LIVE_RUNS_MAX = 256


@dataclass
class Manifest:
    """Changes are made here in memory, and count once `commit` returns. Blocking."""

    disk: Disk
    path: str  # The replica's directory.
    durable: bool = True  # False: nothing is ever synced.
    replica_id: int = 0
    term: int = 0
    vote: str | None = None
    next_serial: int = 1
    checkpoint_serial: int = 0
    base_index: int = 0  # The entry just before the log.
    base_term: int = 0
    log: list[Segment] = field(default_factory=list)  # Consecutive entries, oldest first.
    tail_is_open: bool = False  # Whether the log's last segment may outgrow its size here.
    archives: list[Segment] = field(default_factory=list)  # Kept for their bodies alone.
    # For a salvage that has lost the checkpoint: how many messages are live in it, and the bounds
    # of ranges that include them all. None if unknown.
    live: tuple[int, list[int]] | None = None
    # For a salvage that has lost the log's end: the number after its last message, as last saved.
    next_number: int = 0
    position: int = 0  # How far these files have come in the log's changes; see pending.py.
    predates_journal: bool = False  # It was loaded in format 1.
    _has_new_files: bool = False
    _obsolete: list[str] = field(default_factory=list)

    def commit(self) -> None:
        """Make all that has been written or changed so far durable, as one step."""
        for segment in self.segments:  # First the content that the manifest will vouch for,
            self.sync(segment)
        if self._has_new_files and self.durable:  # then the names that it will use,
            self.disk.sync_directory(self.path)
        self._has_new_files = False
        save_document(self.disk, f"{self.path}/{MANIFEST}", self.dump(), durable=self.durable)
        while self._obsolete:  # and only then may go what the old manifest needed.
            self.disk.remove(self._obsolete.pop())

    def moved_to(self, path: str) -> None:
        """Its directory, with every name in it synced, was renamed."""
        for segment in self.segments:
            segment.path = path + segment.path.removeprefix(self.path)
        self.path = path
        self._has_new_files = False

    def sync(self, segment: Segment) -> None:
        if segment.synced < segment.size:
            if self.durable:
                self.disk.sync(segment.path)
            segment.synced = segment.size

    def dump(self) -> dict[str, Any]:
        saved = {name: getattr(self, name) for name in (*_SAVED_FIELDS, "live", "position")}
        saved["next_number"] = max(
            (it.numbers.last + 1 for it in self.log if it.numbers), default=0
        )
        for name, segments in (("log", self.log), ("archives", self.archives)):
            saved[name] = [(each.serial, each.marker, each.size) for each in segments]
        return saved

    @classmethod
    def load(cls, disk: Disk, path: str) -> "Manifest":
        """Its segments have yet to be scanned or restored. Raises Damaged or NewerFormat."""
        saved = read_document(disk, f"{path}/{MANIFEST}", _SAVED_FIELDS)
        manifest = cls(disk, path, **{name: saved[name] for name in _SAVED_FIELDS})
        manifest.live = saved.get("live")
        manifest.next_number = saved.get("next_number", 0)
        manifest.position = saved.get("position", 0)
        manifest.predates_journal = "position" not in saved
        manifest.log = [manifest.segment(*each) for each in saved["log"]]
        manifest.archives = [manifest.segment(*each) for each in saved["archives"]]
        return manifest

    @property
    def segments(self) -> list[Segment]:
        return self.archives + self.log

    @property
    def tail(self) -> Segment | None:
        """The segment that takes appends."""
        return self.log[-1] if self.tail_is_open else None

    @property
    def checkpoint_path(self) -> str:
        return f"{self.path}/{self.checkpoint_serial:010}.checkpoint"

    def numbers_held(self) -> Ranges:
        held = Ranges()
        for segment in self.segments:
            held |= segment.numbers
        return held

    def bodies(self, wanted: Ranges) -> Iterator[Bodies]:
        """Each record with a wanted number above those of the records before it, ascending."""
        if not wanted:
            return
        # A merge of all segments that starts reading one only when its lowest number comes up.
        lowest = wanted.first
        heap: list[tuple[int, int, Bodies | None, Iterator[Bodies]]] = [
            (segment.numbers.first, segment.serial, None, segment.bodies(wanted))
            for segment in self.segments
            if segment.numbers and segment.numbers.last >= lowest
        ]
        heapq.heapify(heap)
        covered = 0
        while heap:
            _, serial, bodies, rest = heapq.heappop(heap)
            if bodies and wanted.between(max(covered, bodies.first), bodies.first + bodies.size):
                covered = bodies.first + bodies.size
                yield bodies
            if following := next(rest, None):
                heapq.heappush(heap, (following.first, serial, following, rest))

    def note_live(self, live: Ranges) -> None:
        """Every commit saves this, so beyond a limit the narrowest breaks are filled in."""
        bounds = live.bounds
        breaks = range(1, len(bounds) - 1, 2)
        widest = heapq.nlargest(LIVE_RUNS_MAX - 1, breaks, lambda at: bounds[at + 1] - bounds[at])
        inner = [bound for at in sorted(widest) for bound in bounds[at : at + 2]]
        self.live = len(live), [*bounds[:1], *inner, *bounds[-1:]]

    def segment(self, serial: int, marker: bytes, synced: int) -> Segment:
        return Segment(self.disk, f"{self.path}/{serial:010}.segment", serial, marker, synced)

    def _take_serial(self) -> int:
        self._has_new_files = True
        self.next_serial += 1
        return self.next_serial - 1

    def new_segment(self) -> Segment:
        segment = self.segment(self._take_serial(), secrets.token_urlsafe(6).encode(), 0)
        segment.create()
        return segment

    def archive(
        self, bodies: Iterable[Bodies], size_max: int, last: Segment | None = None
    ) -> Segment | None:
        """Add to `last` while numbers rise and it has room, else to new archives.

        Returns the archive that took the last of them.
        """
        for each in sorted(bodies):
            if last is None or last.size >= size_max or each.first < last.next_number:
                last = self.new_segment()
                self.archives.append(last)
            last.append([record_of_bodies(each)], size_max)
        return last

    def discard(self, segments: Sequence[Segment]) -> None:
        """Drop these, and delete their files after the next commit."""
        gone = {segment.serial for segment in segments}
        self.log = [each for each in self.log if each.serial not in gone]
        self.archives = [each for each in self.archives if each.serial not in gone]
        self._obsolete += [segment.path for segment in segments]

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Also saves summaries of the segments that it covers, which a restart need not scan."""
        if self.checkpoint_serial:
            self._obsolete.append(self.checkpoint_path)
        self.checkpoint_serial = self._take_serial()
        covered = self.archives + self.sealed_up_to(checkpoint.index)
        saved = {
            **checkpoint._asdict(),
            "summaries": {segment.serial: segment.summary() for segment in covered},
        }
        write_document(self.disk, self.checkpoint_path, saved, durable=self.durable)

    def read_checkpoint(self) -> tuple[Checkpoint, dict[str, Any]]:
        """The checkpoint, and the whole document that holds it."""
        saved = read_document(self.disk, self.checkpoint_path, Checkpoint._fields)
        return Checkpoint._make(saved[name] for name in Checkpoint._fields), saved

    def sealed_up_to(self, index: int) -> list[Segment]:
        """The log's leading segments that take no more appends and hold no later entry."""
        sealed = self.log[:-1] if self.tail_is_open else self.log
        return [segment for segment in sealed if segment.last_index <= index]

    def sweep(self) -> None:
        """Delete what an interrupted change left behind. This manifest must be durable."""
        named = {self.checkpoint_path, *(segment.path for segment in self.segments)}
        for name in self.disk.list_directory(self.path):
            ours = NUMBERED_FILE.fullmatch(name) or name == MANIFEST + UNFINISHED
            if ours and f"{self.path}/{name}" not in named:
                self.disk.remove(f"{self.path}/{name}")
