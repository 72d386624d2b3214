"""Reading a replica's directory after a stop of any kind, and telling torn writes from damage."""

from collections.abc import Callable
from dataclasses import dataclass, field
from posixpath import dirname

from broker.storage.entry import CONFIG, Checkpoint
from broker.storage.errors import Damaged
from broker.storage.manifest import Manifest
from broker.storage.records import find_headers, record_bytes
from broker.storage.segment import Segment


@dataclass
class Recovered:
    """The checkpoint, and what is worth knowing about the entries after it."""

    checkpoint: Checkpoint
    configs: list[tuple[int, bytes]] = field(default_factory=list)
    bytes_since_checkpoint: int = 0


def recover(manifest: Manifest, verify: Callable[[Manifest], None]) -> Recovered:
    """Bring a loaded manifest's segments to life. `verify` may refuse what was read.

    Raises Damaged or NewerFormat, having changed no file.
    """
    recovered = read_segments(manifest)
    verify(manifest)
    _adopt(manifest)
    return recovered


def read_segments(manifest: Manifest) -> Recovered:
    """The part of `recover` that changes no file."""
    checkpoint, saved = manifest.read_checkpoint()
    recovered = Recovered(checkpoint)
    for segment in manifest.archives:
        if not _restore(segment, saved["summaries"]):
            for _ in segment.scan(manifest.disk.read(segment.path, 0, segment.synced)):
                pass
    last_index = manifest.base_index
    for segment in manifest.log:
        segment.last_index = last_index  # Stands if the segment is empty.
        if not _restore(segment, saved["summaries"]):
            _scan_log_segment(manifest, segment, recovered)
        last_index = segment.last_index
    return recovered


def _restore(segment: Segment, summaries: dict[int, list[object]]) -> bool:
    """Check the file, and take the checkpoint's word for its content if that is still current."""
    segment.check_file()
    summary = summaries.get(segment.serial)
    if summary is None or summary[0] != segment.synced:
        return False
    segment.restore(summary)
    return True


def _scan_log_segment(manifest: Manifest, segment: Segment, recovered: Recovered) -> None:
    disk = manifest.disk
    length = disk.size(segment.path) if segment is manifest.tail else segment.synced
    data = disk.read(segment.path, 0, length)
    expected = segment.last_index + 1
    for entry in segment.scan(data):
        if entry.index != expected:
            raise Damaged(segment.path, f"it has entry {entry.index} in place of {expected}")
        expected += 1
        manifest.position += segment.size > segment.synced  # Appended since the last commit.
        if entry.index > recovered.checkpoint.index:
            recovered.bytes_since_checkpoint += record_bytes(entry)
            if entry.kind == CONFIG:
                recovered.configs.append((entry.index, entry.command))
    # What is left is a torn write, unless a later record saw it synced.
    for _, header in find_headers(segment.marker, data, segment.size):
        if header.synced > segment.size:
            raise segment.bad_record(segment.size)


def _adopt(manifest: Manifest) -> None:
    """After kill -9 the page cache shows what was never synced. Sync it before relying on it."""
    disk = manifest.disk
    if manifest.durable:
        disk.sync_directory(dirname(manifest.path))
        disk.sync_directory(manifest.path)
    if tail := manifest.tail:
        if disk.size(tail.path) > tail.size:
            disk.truncate(tail.path, tail.size)
        # Even with no new record to adopt: if a trim were undone, the records that it removed
        # could reappear behind the next append.
        if manifest.durable:
            disk.sync(tail.path)
        tail.synced = tail.size
    manifest.sweep()
