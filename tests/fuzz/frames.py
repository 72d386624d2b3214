"""Changes to the files of `journal/`. Damage breaks their checksums, and forgery keeps them."""

from itertools import pairwise
from unittest.mock import patch

import msgpack

from broker.storage.files import PREAMBLE, read_document, write_document
from broker.storage.journal_files import FRAMES_START, JOURNAL, JournalFile, frame_of, frames
from tests.unit.storage.harness import content, overwrite


def contents(disk):
    return {path: content(disk, path) for path in disk.paths() if path.startswith("journal/")}


def frames_in(data):
    return list(frames(data[PREAMBLE.size : FRAMES_START], data)) if data[:8] == b"MBROKJNL" else []


def replace(disk, path, data):
    disk.remove(path)
    if data is not None:
        disk.create(path)
        overwrite(disk, path, 0, data)
    disk.sync_directory(JOURNAL)


def damage(disk, paths, edits):
    """Up to three changes. Returns the paths whose content is now different."""
    original = contents(disk)
    changed = dict(original)
    for _ in range(edits.below(4)):
        path = edits.pick(paths)
        changed[path] = _damaged(changed[path] or b"", original, edits)
        replace(disk, path, changed[path])
    return {path for path in paths if changed[path] != original[path]}


def _damaged(data, others, edits):
    """Besides noise: a lost file, another in its place, and whole frames lost or misplaced."""
    if edits.one_in(16):
        return edits.pick([None, *others.values()])
    if not (found := frames_in(data)) or edits.one_in(8):
        return edits.of_bytes(data)
    # By frame, since most of a journal file can be the zeros that are written ahead.
    bounds = [0, *(start for start, _, _ in found), found[-1][1]]
    pieces, rest = [data[start:end] for start, end in pairwise(bounds)], data[bounds[-1] :]
    if edits.one_in(4):
        return b"".join(edits.of_list(pieces)) + rest
    at = edits.below(len(pieces))
    if edits.one_in(3):  # A lost block takes several frames with it.
        start, end = bounds[at], bounds[min(at + 1 + edits.below(6), len(pieces))]
        return data[:start] + bytes(end - start) + data[end:]
    size, noisy = len(pieces[at]), edits.of_bytes(pieces[at])
    pieces[at] = noisy if edits.one_in(4) else noisy[:size].ljust(size, b"\0")
    return b"".join(pieces) + rest


def forged(packed, edits):
    """Some msgpack with one value changed, or else some of its bytes."""
    if edits.one_in(8):
        return edits.of_bytes(packed)
    return edits.of_encoded(msgpack.unpackb(packed), _pack)


def _pack(value):
    return msgpack.Packer(unicode_errors="surrogateescape").pack(value)


def forge_frame(disk, path, edits, plain_bytes=0):
    """One frame, and any copy of it. Its content is msgpack after the first `plain_bytes`."""
    data = content(disk, path)
    found = [bytes(each) for _, _, each in frames_in(data)]
    old = edits.pick(found)
    new = old[:plain_bytes] + forged(old[plain_bytes:], edits)
    if edits.one_in(16):
        new = edits.of_bytes(old)
    file, pieces = JournalFile(0, data[PREAMBLE.size : FRAMES_START]), [data[:FRAMES_START]]
    for each in found:
        pieces += (frame := frame_of(file, new if each == old else each))
        file.size += sum(map(len, frame))
    replace(disk, path, b"".join(pieces))


def forge_document(disk, path, edits):
    packed = forged(_pack(read_document(disk, path)), edits)
    with patch("msgpack.packb", lambda _: packed):
        write_document(disk, path, None)
