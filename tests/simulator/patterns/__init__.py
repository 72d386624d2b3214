"""Ways of using the broker in which queues and bindings come and go.

Each has `start`, which sets its clients going, and `reckon`, which checks its promise once the
faults are over. `waits` says whether its messages wait for a time on the wall clock.
"""

from tests.simulator.patterns.conditional_deletes import ConditionalDeletes
from tests.simulator.patterns.delay_queues import DelayQueues
from tests.simulator.patterns.fan_out import FanOut
from tests.simulator.patterns.idle_queues import IdleQueues
from tests.simulator.patterns.temporary_queues import TemporaryQueues


def draw_patterns(cast, attendance, loses_disks):
    patterns = [FanOut(cast, loses_disks)]
    # A queue that is declared just as a disk is lost may have had its only replica there.
    if not loses_disks:
        patterns += [ConditionalDeletes(cast), DelayQueues(cast), TemporaryQueues(cast, attendance)]
    drawn = [pattern for pattern in patterns if cast.random.random() < 0.3]
    return [*drawn, IdleQueues(cast, loses_disks)] if cast.random.random() < 0.5 else drawn
