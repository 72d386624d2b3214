"""What differs from message to message in a batch. The leader reads it out of the properties and
logs it beside them, so that no replica has to read a message."""

from array import array
from typing import NamedTuple

from broker.protocol.properties import inspect_properties
from broker.protocol.sharing import shared_messages
from broker.protocol.tables import split_table
from broker.queues.marks import Marks, delay_ms_of, key_of
from broker.queues.replicated.dedup import NO_ID, digest_of

_NO_KEY = bytes(8)


class Columns(NamedTuple):
    """Each has a value for every message of the batch, or is empty."""

    window_ms: int = 0
    ids: bytes = b""  # Digests, as in dedup.py.
    dues: bytes = b""  # 64-bit times.
    keys: bytes = b""  # 64-bit hashes.


def read_columns(payload: bytes, marks: Marks, now_ms: int, window_ms: int) -> Columns | None:
    """None for the usual batch, which needs none."""
    delays = keyed = False
    for _, mark in marks:
        delays |= "delayed" in mark
        keyed |= "keyed" in mark
    if not (window_ms or delays or keyed):
        return None
    properties = [each for _, each, _ in shared_messages(payload)]
    traits = {each: inspect_properties(each) for each in set(properties)}
    ids = bytearray()
    dues = array("q")
    keys = bytearray()
    start = 0
    for count, mark in marks:
        run = properties[start : start + count]
        start = start + count
        # A moved message may have left this very queue within the window, and is its own only copy.
        if window_ms and "moved" in mark:
            ids += NO_ID * count
        elif window_ms:
            ids += b"".join([digest_of(traits[each].message_id) for each in run])
        tables = {each: split_table(traits[each].headers) for each in set(run) if delays or keyed}
        if "delayed" in mark:  # `now_ms` is rounded down, and a message is never early.
            due_ms = {each: now_ms + 1 + delay_ms_of(table) for each, table in tables.items()}
            dues.extend(map(due_ms.__getitem__, run))
        elif delays:
            dues.extend([0] * count)
        if "keyed" in mark:
            keys += b"".join([key_of(tables[each]) for each in run])
        elif keyed:
            keys += _NO_KEY * count
    return Columns(window_ms, bytes(ids), dues.tobytes(), bytes(keys))
