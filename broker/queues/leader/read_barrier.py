"""Whether a leader may deliver without asking its replicas."""

from collections.abc import Callable

from broker.queues.leader.host import QueueHost
from broker.queues.replicated import commands


class ReadBarrier:
    """A delivery within the horizon takes no commit, so a leader that has been replaced could
    repeat one of its successor's. After a lost link or a standstill, a commit comes first."""

    def __init__(self, host: QueueHost, wake: Callable[[], None]) -> None:
        self._host = host
        self._wake = wake
        self._doubts = self._doubts_dispelled = 0
        self._asking = False

    def doubt(self) -> None:
        self._doubts += 1

    def confirm(self) -> bool:
        """If it is in doubt, returns False, and `wake` follows a commit."""
        if self._host.may_be_stale():
            self.doubt()
        if self._doubts == self._doubts_dispelled:
            return True
        if not self._asking:
            self._asking = True
            doubts = self._doubts

            def done(_: object) -> None:
                self._asking = False
                self._doubts_dispelled = doubts
                self._wake()

            self._host.propose(commands.NO_OP, done)
        return False
