import random
import zlib

import pytest

from broker.peers.parcels import KEPT_BYTES_MAX, Packer, Unpacker
from broker.protocol.frames import FrameReader
from broker.protocol.message import pack_messages
from broker.protocol.sharing import fingerprint, share, shared_messages, sweep_shared
from broker.storage.cache import CacheBudget, TailCache
from broker.storage.checksums import shared_crc32
from broker.storage.entry import Entry

MIB = 1 << 20
LARGE = random.Random(1).randbytes(MIB)
LOOKALIKE = LARGE[:1000] + bytes([LARGE[1000] ^ 1]) + LARGE[1001:]


def copy_of(value):
    return bytes(bytearray(value))


def test_equal_values_are_one_object_for_as_long_as_it_is_in_use():
    held = share(LARGE + b"!")
    sweep_shared()
    assert share(copy_of(held)) is held
    del held
    sweep_shared()
    assert share(fresh := LARGE + b"!") is fresh


def test_values_with_one_fingerprint_are_told_apart():
    assert fingerprint(LARGE) == fingerprint(LOOKALIKE)
    for value in LARGE, LOOKALIKE, LARGE:
        assert share(value) == value
        assert shared_crc32(value, 7) == zlib.crc32(value, 7)


def test_a_body_is_shared_after_its_payload_has_gone():
    ((_, _, body),) = shared_messages(pack_messages([(b"", b"", LARGE + b"?")]))
    sweep_shared()
    assert shared_messages(pack_messages([(b"", b"", LARGE + b"?")]))[0][2] is body


@pytest.mark.parametrize("size", [0, 100, 32768, 32769, 77777, MIB])
def test_a_shared_checksum_is_the_usual_one_from_any_start(size):
    for start in 5, 0, 5, 0xFFFFFFFF, 0x80000000, 0x12345678:
        assert shared_crc32(LARGE[:size], start) == zlib.crc32(LARGE[:size], start)


def test_a_payload_in_many_caches_counts_once():
    budget = CacheBudget(4 * MIB)
    caches = [TailCache(budget, 1) for _ in range(10)]
    for cache in caches:
        cache.append(Entry(1, 1, 0, 1, 1, b"", LARGE))
    for cache in caches:
        assert MIB < budget.used_bytes < 2 * MIB
        cache.restart(1)
    assert budget.used_bytes == 0


class Link:
    def __init__(self):
        self.packer, self.unpacker, self.reader = Packer(), Unpacker(), FrameReader(1 << 30)
        self.sent_bytes = 0

    def write(self, *messages):
        for message in messages:
            self.packer.add(message)
        data = b"".join(self.packer.take_write())
        self.sent_bytes += len(data)
        arrived = (f if type(f) is tuple else self.unpacker.take(f) for f in self.reader.feed(data))
        assert sum(arrived, ()) == messages

    @property
    def kept_bytes(self):
        return sum(map(len, self.unpacker._kept.values()))


def test_a_link_carries_a_value_once_wherever_it_is_in_a_message():
    link = Link()
    link.write((1, LARGE), (2, ((copy_of(LARGE), 3), b"small"), None), (3, {"drop": (1,)}))
    link.write((4, LARGE, LARGE))
    assert MIB < link.sent_bytes < MIB + 1000
    link.write((5, LOOKALIKE, LARGE), (6, LOOKALIKE))


def test_a_link_keeps_only_what_is_repeated_and_not_for_long():
    link = Link()
    link.write((1, LARGE))
    assert link.kept_bytes == 0
    for _ in range(5):
        link.write((1, LARGE))
    assert link.sent_bytes < 2 * MIB + 1000
    link.write(*[(1, bytes([number // 2]) + LARGE) for number in range(80)])
    assert 0 < link.kept_bytes <= KEPT_BYTES_MAX
    link.packer.age()
    link.packer.age()
    link.write()
    assert link.kept_bytes == 0
