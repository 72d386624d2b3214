"""The message ids that a queue has taken lately, in 18 bytes each."""

from collections import defaultdict
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

DIGEST_BYTES = 12
NO_ID = bytes(DIGEST_BYTES)
_TIME_BYTES = 6
_RECORD_BYTES = DIGEST_BYTES + _TIME_BYTES
# A full bucket forgets its oldest id. A million ids make 122 a bucket, give or take 11, so none
# is full before then, and all of them together never pass 29 MiB.
_BUCKETS = 8192
_BUCKET_BYTES_MAX = 200 * _RECORD_BYTES


def digest_of(message_id: bytes | None) -> bytes:
    return blake2b(message_id, digest_size=DIGEST_BYTES).digest() if message_id else NO_ID


class RecentIds:
    """A bucket is records of digest and arrival time, oldest first. Big-endian times compare as
    bytes, and deleting from the front of a bytearray moves nothing."""

    def __init__(self, latest_ms: int = 0, buckets: Sequence[Any] = ()) -> None:
        self.latest_ms = latest_ms
        self._buckets = defaultdict(bytearray, {key: bytearray(data) for key, data in buckets})
        self._now = self._expired = b""

    def __bool__(self) -> bool:
        return bool(self._buckets)

    def advance(self, now_ms: int, window_ms: int) -> None:
        """Comes before each batch."""
        self.latest_ms = max(self.latest_ms, now_ms)
        self._now = now_ms.to_bytes(_TIME_BYTES)
        self._expired = max(0, now_ms - window_ms).to_bytes(_TIME_BYTES)

    def is_repeat(self, digest: bytes, remember: bool) -> bool:
        bucket = self._buckets[(digest[0] << 8 | digest[1]) % _BUCKETS]
        expired = self._expired
        at = bucket.rfind(digest)
        if at >= 0 and bucket[at + DIGEST_BYTES : at + _RECORD_BYTES] >= expired:
            return True
        if remember:
            bucket += digest + self._now
            while bucket[DIGEST_BYTES:_RECORD_BYTES] < expired or len(bucket) > _BUCKET_BYTES_MAX:
                del bucket[:_RECORD_BYTES]
        return False

    def dump(self) -> list[Any]:
        return [self.latest_ms, [(key, bytes(data)) for key, data in self._buckets.items()]]
