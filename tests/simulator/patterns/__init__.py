"""Ways of using the broker that go beyond publishing to a queue and consuming from it.

Each has `start`, which sets its clients going, and `reckon`, which checks its promise once the
faults are over. `waits` says whether its messages wait for a time on the wall clock.
"""

from functools import partial

from tests.simulator.patterns.backups import Backups
from tests.simulator.patterns.conditional_deletes import ConditionalDeletes
from tests.simulator.patterns.connection_limits import ConnectionLimits
from tests.simulator.patterns.delay_queues import DelayQueues
from tests.simulator.patterns.discards import Discards
from tests.simulator.patterns.fan_out import FanOut
from tests.simulator.patterns.idle_queues import IdleQueues
from tests.simulator.patterns.queue_limits import QueueLimits
from tests.simulator.patterns.temporary_queues import TemporaryQueues
from tests.simulator.patterns.workers import Workers

OCCASIONAL_SHARE = 0.12


def draw_patterns(cast, attendance, loses_disks):
    patterns = [FanOut(cast, loses_disks)]
    # A queue that is declared just as a disk is lost may have had its only replica there.
    if not loses_disks:
        patterns += [ConditionalDeletes(cast), DelayQueues(cast), TemporaryQueues(cast, attendance)]
    drawn = [pattern for pattern in patterns if cast.random.random() < 0.3]
    if cast.random.random() < 0.5:
        drawn.append(IdleQueues(cast, loses_disks))
    return drawn + _draw_occasional(cast, loses_disks)


def _draw_occasional(cast, loses_disks):
    """Few seeds have each of these, since every pattern makes a run longer."""
    random = cast.cluster.world.random_for("occasional patterns")
    makers = [partial(it, cast, loses_disks) for it in (Workers, Discards)]
    makers.append(partial(ConnectionLimits, cast))
    if not loses_disks:
        makers += [partial(Backups, cast), partial(QueueLimits, cast)]
    return [make() for make in makers if random.random() < OCCASIONAL_SHARE]
