"""Making disk use follow live data, once a checkpoint has said which messages are live."""

from collections import deque
from collections.abc import Callable, Iterator

from broker.protocol.message import pack_messages, unpack_messages
from broker.ranges import Ranges
from broker.storage.entry import Bodies
from broker.storage.manifest import Manifest
from broker.storage.records import HEADER_BYTES
from broker.storage.segment import RECORDS_START, Segment

KEPT_SEGMENTS_MAX = 32  # Of checkpointed entries, for followers that lag.
SMALL_ARCHIVES_MAX = 3
ARCHIVES_PER_REWRITE_MAX = 16


def retire_segments(manifest: Manifest, index: int, keep_from: int, live: Ranges) -> None:
    """Turn the log's checkpointed segments into archives, and discard every dead archive."""
    covered = manifest.sealed_up_to(index)
    unwanted = sum(segment.last_index < keep_from for segment in covered)
    for segment in covered[: max(unwanted, len(covered) - KEPT_SEGMENTS_MAX)]:
        if segment.terms:
            manifest.base_index = segment.last_index
            manifest.base_term = segment.terms[-1][1]
        manifest.archives.append(manifest.log.pop(0))
    manifest.discard([segment for segment in manifest.archives if not segment.numbers & live])


class Rewrite:
    """Copies the live messages out of sparse and small archives, a bounded amount at a time."""

    def __init__(
        self,
        manifest: Manifest,
        archives: list[Segment],
        live: Ranges,
        weigh: Callable[[Ranges], int],
        segment_bytes_max: int,
    ) -> None:
        self._manifest = manifest
        self._live = live
        self._segment_bytes_max = segment_bytes_max
        small = segment_bytes_max // 4
        merge = sum(segment.size < small for segment in archives) > SMALL_ARCHIVES_MAX
        self.waiting = deque(
            segment
            for segment in archives
            if (merge and segment.size < small) or _is_sparse(segment, live, weigh)
        )

    def step(self) -> None:
        manifest, size_max = self._manifest, self._segment_bytes_max
        if manifest.disk.free_bytes() < 3 * size_max:
            self.waiting.clear()  # The last of the space is for acks and checkpoints.
            return
        sources: list[Segment] = []
        kept: list[Bodies] = []
        kept_bytes = 0
        while self.waiting and kept_bytes < size_max and len(sources) < ARCHIVES_PER_REWRITE_MAX:
            if (source := self.waiting.popleft()).is_damaged:
                continue
            sources.append(source)
            for bodies in source.bodies(self._live):
                for part in live_parts(bodies, self._live):
                    kept.append(part)
                    kept_bytes += HEADER_BYTES + len(part.payload)
                # A second copy in a later source is not needed.
                self._live.remove(bodies.first, bodies.first + bodies.size)
        manifest.archive(kept, size_max)
        manifest.discard(sources)
        manifest.commit()


def _is_sparse(segment: Segment, live: Ranges, weigh: Callable[[Ranges], int]) -> bool:
    """Whether a rewrite would free over half of it. Never true of a fresh rewrite."""
    numbers = segment.numbers & live
    needed = segment.body_bytes
    if len(numbers) < len(segment.numbers):
        needed = min(needed, weigh(numbers) + HEADER_BYTES * len(numbers))
    return 2 * needed < segment.size - RECORDS_START


def live_parts(bodies: Bodies, live: Ranges) -> Iterator[Bodies]:
    """The runs of live messages in one record."""
    first, size, payload = bodies
    numbers = live.between(first, first + size)
    if len(numbers) == size:
        yield bodies
        return
    messages = unpack_messages(payload)
    for start, stop in numbers.runs():
        yield Bodies(start, stop - start, pack_messages(messages[start - first : stop - first]))
