"""Reading a replica's files back to find damage early, and mending an archive. Blocking."""

import errno
from collections.abc import Sequence
from typing import NamedTuple

from broker.ranges import Ranges
from broker.storage.entry import Bodies
from broker.storage.errors import Damaged, is_bad_block
from broker.storage.files import read_document
from broker.storage.manifest import MANIFEST, Manifest
from broker.storage.reclaim import live_parts
from broker.storage.remains import intact_bodies

STEP_BYTES = 1 << 20


class Place(NamedTuple):
    """How far a pass has come. Serial 0 stands for the manifest and the checkpoint."""

    serial: int = 0
    span: int = 0
    serial_stop: int = 0  # Files made since the pass began wait for the next, so that it ends.


class Step(NamedTuple):
    next_place: Place | None
    bytes_read: int
    damage: Damaged | None = None


def check(manifest: Manifest, place: Place) -> Step:
    """Check about STEP_BYTES. Damage is returned and not raised, since the replica can go on."""
    if not place.serial:
        return _check_documents(manifest)
    left = [it for it in manifest.segments if place.serial <= it.serial < place.serial_stop]
    if not left:
        return Step(None, 0)
    segment = min(left, key=lambda it: it.serial)
    span = place.span if segment.serial == place.serial else 0
    size = 0
    next_file = Place(segment.serial + 1, 0, place.serial_stop)
    try:
        if not span:
            segment.check_file()
            manifest.disk.evict(segment.path)
        while span < segment.span_count and size < STEP_BYTES:
            size += segment.check_span(span)
            span += 1
    except (Damaged, OSError) as error:
        segment.is_damaged = True
        return Step(next_file, size, _as_damage(segment.path, error))
    same_file = Place(segment.serial, span, place.serial_stop)
    return Step(same_file if span < segment.span_count else next_file, size)


def _check_documents(manifest: Manifest) -> Step:
    disk = manifest.disk
    size = 0
    segments = Place(1, 0, manifest.next_serial)
    for path in f"{manifest.path}/{MANIFEST}", manifest.checkpoint_path:
        try:
            disk.evict(path)
            read_document(disk, path)
            size += disk.size(path)
        except (Damaged, OSError) as error:
            return Step(segments, size, _as_damage(path, error))
    return Step(segments, size)


def _as_damage(path: str, error: Damaged | OSError) -> Damaged:
    if isinstance(error, Damaged):
        return error
    if not is_bad_block(error) and error.errno != errno.ENOENT:
        raise error
    return Damaged(path, str(error.strerror))


def mend(
    manifest: Manifest, live: Ranges, fetched: Sequence[Bodies], size_max: int
) -> Ranges | None:
    """Replace a damaged archive with its intact bodies and those fetched from other replicas.

    Returns the live messages that it still lacks, having changed nothing if there are any, or None
    if no archive is damaged.
    """
    archive = next((each for each in manifest.archives if each.is_damaged), None)
    if archive is None:
        return None
    lacking = archive.numbers & live
    kept: list[Bodies] = []
    for bodies in [*intact_bodies(manifest.disk, archive), *fetched]:
        kept += live_parts(bodies, lacking)
        lacking.remove(bodies.first, bodies.first + bodies.size)
    if not lacking:
        manifest.archive(kept, size_max)
        manifest.discard([archive])
        manifest.commit()
    return lacking
