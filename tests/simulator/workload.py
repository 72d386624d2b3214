"""A random workload under random faults, all drawn from the cluster's seed."""

import asyncio
from contextlib import ExitStack
from random import Random
from unittest.mock import patch

from tests.simulator.amqp_roles import AmqpRoles
from tests.simulator.attendance import Attendance
from tests.simulator.cast import Cast
from tests.simulator.cluster import simulate
from tests.simulator.faults import Faults
from tests.simulator.patterns import draw_patterns
from tests.simulator.plans import declare_planned, draw_plan
from tests.simulator.reckoning import reckon
from tests.simulator.roles import Roles

RECOVERY_S = 60
# A short run never reaches the real limits, so each seed lowers some of them.
LOW_LIMITS = (
    {"replication.progress.APPEND_BYTES_MAX": 500},
    {"replication.progress.WINDOW_BYTES": 3000},
    {"replication.progress.SNAPSHOT_PIECE_BYTES": 100},
    {"replication.upkeep.CHECKPOINT_ENTRIES": 5},
    {"replication.replica.APPLY_ENTRIES_MAX": 2},
    {"replication.backfill.FETCH_BYTES_MAX": 2000},
    {"replication.backfill.FETCH_MESSAGES_MAX": 10},
    {"metadata.shared_state.RECENT_COMMANDS": 1},
    {"hosting.stores.CACHE_BYTES_MAX": 2000},
    {"storage.log_end.DIRECT_BYTES": 600},
    {"storage.journal.HELD_BYTES_MAX": 5000},
    {"storage.log.FORGET_BYTES": 3000, "storage.log.FORGET_IN_MEMORY_BYTES": 1000},
    {"hosting.queue_replicas.BATCH_MAX": 1},
    {"hosting.queue_replicas.FOUNDED_AWAKE_MAX": 0},
    {"hosting.replicas.INFORMED_AT_ONCE": 1},
    {"hosting.rows.SPARE_CHANGES": 0},
    {"peers.directory.RESTS_PER_MESSAGE": 1},
    {"queues.leader.dispatcher.RUNS_PER_SLICE": 2},
    {"queues.leader.consumers.WINDOW_BYTES": 4000, "sessions.subscription.WINDOW_BYTES": 4000},
    {"queues.leader.intake.UNCOMMITTED_BYTES_MAX": 10_000},
    {"queues.leader.reader.READ_AHEAD_MESSAGES": 3},
    {"storage.reclaim.KEPT_SEGMENTS_MAX": 1},
    {"storage.segment.SPAN_RECORDS": 3},
    {"forwarding.forwarder.WINDOW_BYTES": 1000},
    {"forwarding.batch.BATCH_BYTES_MAX": 2000},
    {"hosting.led_queue.READ_BYTES_MAX": 500},
    {"queues.leader.keys.STEPS_PER_SLICE": 3},
    {"queues.jobs.browsing.MESSAGES_MAX": 7, "queues.jobs.scanning._MESSAGES_MAX": 7},
    {"queues.jobs.dead_letters.BATCH_MESSAGES_ENOUGH": 3, "queues.jobs.dead_letters.TURNS": 1},
)


def run_seed(seed, *, verbose=False):
    """Raises if anything goes wrong. Returns the cluster."""
    random = Random(seed)
    with ExitStack() as stack:
        for limits in random.sample(LOW_LIMITS, random.choice((0, 5, 10, 15))):
            for name, value in limits.items():
                stack.enter_context(patch(f"broker.{name}", value))
        return simulate(
            _run,
            seed,
            verbose=verbose,
            nodes=random.choice((1, 2, 3, 3, 3, 3, 3, 3, 4, 5, 5)),
            segment_bytes_max=random.choice((2_000, 20_000, 200_000)),
            checkpoint_bytes=random.choice((4_000, 40_000, 1_000_000)),
            publish_timeout_s=random.choice((2.0, 15.0)),
            dormant_after_s=random.choice((0.1, 0.1, 0.5, 2.0, 60.0)),
        )


async def _run(cluster):
    random = cluster.random
    # Losing a disk loses nothing only where every queue has other copies.
    loses_disks = len(cluster.names) >= 3 and random.random() < 0.3
    queues = [
        await declare_planned(cluster, draw_plan(random, loses_disks), number)
        for number in range(random.choice((1, 1, 2, 3)))
    ]
    cast, attendance = Cast(cluster), Attendance(cluster)
    patterns = draw_patterns(cast, attendance, loses_disks)
    for pattern in patterns:
        await pattern.start()
    roles = Roles(cast, churns=not loses_disks)
    for queue in queues:
        await roles.start_on(queue)
        AmqpRoles(cast, queue).start()
    waits = any(it.waits for it in [*patterns, *(queue.plan for queue in queues)])
    faults = Faults(cast, attendance, queues, loses_disks=loses_disks, messages_wait=waits)
    await faults.inflict(random.choice((4, 10, 25)))
    async with asyncio.timeout(RECOVERY_S):
        await cast.stop()
    await reckon(cluster, queues, patterns)
