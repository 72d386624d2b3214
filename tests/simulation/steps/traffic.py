"""Passing enough traffic to fill and free segments."""

SEGMENT_BYTES = 20_000
BODY = bytes(SEGMENT_BYTES // 2)
SMALL_FILES = {"segment_bytes_max": SEGMENT_BYTES, "checkpoint_bytes": 4 * SEGMENT_BYTES}


async def pass_fifty_segments(cluster, queue, **properties):
    """Publish and ack them, checking disk use on the way. Leaves other messages unacked."""
    for _ in range(50):
        await queue.publish_many([BODY] * 2, **properties)
        for _ in range(2):
            message = await queue.get()
            assert message.body == BODY
            await message.ack()
        for name in cluster.names:
            disk = cluster[name].disk
            journal = [disk.size(path) for path in disk.paths() if path.endswith(".journal")]
            assert len(journal) <= 2 and sum(journal) < 4 * SEGMENT_BYTES
            assert disk.used_bytes() - sum(journal) < 12 * SEGMENT_BYTES
