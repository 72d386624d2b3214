import random

from broker.queues.replicated import dedup
from broker.queues.replicated.dedup import DIGEST_BYTES, RecentIds, digest_of

WINDOW_MS = 1000


def test_the_window_matches_a_dictionary_of_arrivals():
    recent, arrivals, draw, now_ms = RecentIds(), {}, random.Random(1), 10_000
    for _ in range(5000):
        now_ms += draw.randrange(20)
        recent.advance(now_ms, WINDOW_MS)
        # All in one bucket, where they can get in each other's way.
        digest, fits = bytes(2) + digest_of(b"%d" % draw.randrange(150))[2:], draw.random() < 0.8
        is_repeat = now_ms - arrivals.get(digest, 0) <= WINDOW_MS
        assert recent.is_repeat(digest, fits) == is_repeat
        if fits and not is_repeat:
            arrivals[digest] = now_ms


def test_it_holds_a_million_ids_and_then_forgets_the_oldest(monkeypatch):
    """At a sixty-fourth of the size: buckets are independent, and fill just as they would."""
    share = 64
    monkeypatch.setattr(dedup, "_BUCKETS", dedup._BUCKETS // share)
    recent, million = RecentIds(), 1_000_000 // share
    recent.advance(1, WINDOW_MS)
    digests = [digest_of(b"%d" % number) for number in range(4 * million)]
    for start in range(0, len(digests), million):
        latest = digests[start : start + million]
        assert not any(recent.is_repeat(digest, True) for digest in latest)
        assert all(recent.is_repeat(digest, False) for digest in latest)
    assert not any(recent.is_repeat(digest, False) for digest in digests[:million])
    stored = sum(len(data) for _, data in recent.dump()[1])
    assert million * DIGEST_BYTES < stored < (29 << 20) // share
