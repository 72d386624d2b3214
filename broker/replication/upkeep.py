"""A replica's chores: checkpoints, trimming the cache, watching the disk, tidying when idle."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from broker.replication.host import Timer
from broker.storage.entry import NO_NUMBER

if TYPE_CHECKING:
    from broker.replication.replica import Replica

TICK_S = 0.25
IDLE_S = 1.0
# Nobody waits for a follower to apply, and it does so far more cheaply in bursts than in between
# an append and its fsync. It holds back this much at most, and for one tick.
UNAPPLIED_BYTES_MAX = 256 << 10
UNAPPLIED_ENTRIES_MAX = 32
CHECKPOINT_ENTRIES = 20_000
# Between ticks, the cache is trimmed and a checkpoint considered once in this many entries, or in
# as many bytes as a follower holds back.
CHORE_ENTRIES = 64
# A replica that is idle, or has gone this long without a checkpoint, tidies up: it checkpoints for
# this share of the usual amount, and spares no segment, to give disk space back.
TIDY_S = 5.0
TIDY_CHECKPOINT_SHARE = 32
# Under a disk alarm this much is worth it, or many queues' leftovers could keep the alarm on.
SHORT_OF_ROOM_BYTES = 16 << 10
DISK_STALL_S = 3.0


class Upkeep:
    """Ticks while the replica is in use. An idle one has no timer, and sends and writes nothing."""

    def __init__(self, replica: "Replica") -> None:
        self._replica = replica
        self._log = replica.log
        self._host = replica.host
        # The lowest message that the leader expects to deliver; its body is worth caching.
        self.next_wanted: int | None = None
        self.disk_stalled = False
        self._timer: Timer | None = None
        self._ticking = self._touched = False
        self._bytes_at_apply = 0
        self._stride_bytes = min(UNAPPLIED_BYTES_MAX, replica.tuning.checkpoint_bytes // 4)
        self._next_chore_index = self._next_chore_bytes = 0
        self._checkpointing = False
        self._checkpointed_at = self._host.now()
        self._on_renewed: Callable[[None], None] | None = None
        self._state_bytes = 0
        self._freed_at_checkpoint = replica.machine.freed_bytes
        self._jobs_seen = 0
        self._disk_moved_at = 0.0

    @property
    def has_enough_to_apply(self) -> bool:
        replica = self._replica
        return (
            replica.commit_index - replica.applied_index >= UNAPPLIED_ENTRIES_MAX
            or self._log.bytes_appended - self._bytes_at_apply >= self._stride_bytes
            or bool(replica.backfill.missing)  # Those that were settled are missing no more.
        )

    def touch(self) -> None:
        self._touched = True
        if not self._ticking:
            if self._timer:
                self._timer.cancel()
            self._ticking, self._disk_moved_at = True, self._host.now()
            self._timer = self._host.later(TICK_S, self._tick)

    def _tick(self) -> None:
        replica = self._replica
        log = self._log
        now = self._host.now()
        if not log.busy or log.jobs_done != self._jobs_seen:
            self._jobs_seen = log.jobs_done
            self._disk_moved_at = now
        self.disk_stalled = now - self._disk_moved_at > DISK_STALL_S
        replica.apply_committed()
        self._do_chores()
        in_use = self._touched or log.busy
        self._touched = False
        if leader := replica.leader:
            leader.share_commit()
            in_use |= replica.commit_index < log.last_index
            if self.disk_stalled or any(map(leader.is_stalled, leader.awaited)):
                self._host.on_change()
        self._ticking = in_use
        delay_s, step = (TICK_S, self._tick) if in_use else (IDLE_S, self._tidy_when_idle)
        self._timer = self._host.later(delay_s, step)

    def _tidy_when_idle(self) -> None:
        replica, log = self._replica, self._log
        if log.busy:
            self.touch()
            return
        log.release(replica.applied_index, log.last_index + 1, NO_NUMBER)
        self._checkpoint_if_due(idle=True)
        log.rest()

    def on_applied(self) -> None:
        self._bytes_at_apply = appended = self._log.bytes_appended
        if (
            appended >= self._next_chore_bytes
            or self._replica.applied_index >= self._next_chore_index
        ):
            self._do_chores()

    def release_cache(self) -> None:
        if self._log.bytes_appended >= self._next_chore_bytes:
            self._release()

    def _do_chores(self) -> None:
        self._next_chore_index = self._replica.applied_index + CHORE_ENTRIES
        self._next_chore_bytes = self._log.bytes_appended + self._stride_bytes
        self._release()
        self._checkpoint_if_due(idle=False)

    def _lowest_needed_index(self) -> int:
        """The lowest entry that a reachable follower may still have to be sent."""
        leader = self._replica.leader
        lowest = self._log.last_index + 1
        for follower in leader.progress.values() if leader else ():
            if follower.online:
                lowest = min(lowest, follower.next_index)
        return lowest

    def _release(self) -> None:
        wanted = self.next_wanted if self._replica.leader else None
        self._log.release(
            self._replica.applied_index,
            self._lowest_needed_index(),
            NO_NUMBER if wanted is None else wanted,
        )

    def _is_all_settled(self) -> bool:
        last_index = self._log.last_index
        return self._replica.applied_index == last_index < self._lowest_needed_index()

    def renew_checkpoint(self, done: Callable[[None], None]) -> None:
        """Make one soon, whatever it would gain."""
        self._on_renewed = done
        self.touch()

    def _checkpoint_if_due(self, idle: bool) -> None:
        replica = self._replica
        # While replay is under way, one checkpoint at its end will do.
        if self._checkpointing or replica.applied_index < replica.commit_index:
            return
        tidy = idle or self._host.now() - self._checkpointed_at > TIDY_S
        if self._on_renewed:
            self._checkpoint(seal=True)
        elif self._is_worth_a_checkpoint(idle, tidy):
            self._checkpoint(seal=tidy)

    def _is_worth_a_checkpoint(self, idle: bool, tidy: bool) -> bool:
        replica, log = self._replica, self._log
        entries = replica.applied_index - log.checkpoint_index
        # With no new entry, a checkpoint is of use only if it can let the whole log go.
        if entries <= 0 and not (idle and self._is_all_settled()):
            return False
        if idle and replica.tuning.eager and entries:
            return True
        if entries > 0 and log.has_enough_to_forget(len(replica.machine.live), idle):
            return True
        freed_bytes = replica.machine.freed_bytes - self._freed_at_checkpoint
        gain = max(log.bytes_since_checkpoint, freed_bytes) + (log.bytes_spared if tidy else 0)
        usual = max(replica.tuning.checkpoint_bytes // (TIDY_CHECKPOINT_SHARE if tidy else 1), 1)
        if tidy and log.is_short_of_room:
            usual = min(usual, SHORT_OF_ROOM_BYTES)
        # A checkpoint costs its own size, so a large state is written less often.
        return gain >= self._state_bytes * 4 and (gain >= usual or entries >= CHECKPOINT_ENTRIES)

    def _checkpoint(self, seal: bool) -> None:
        replica = self._replica
        log = self._log
        machine = self._replica.machine
        on_renewed = self._on_renewed
        self._on_renewed = None
        encode_state, weigh = machine.freeze()

        def encode() -> bytes:
            state = encode_state()
            self._state_bytes = len(state)
            return state

        def done() -> None:
            self._checkpointing = False
            self.touch()
            if on_renewed:
                on_renewed(None)

        self._checkpointing = True
        self._freed_at_checkpoint = machine.freed_bytes
        self._checkpointed_at = self._host.now()
        log.checkpoint(
            replica.applied_index,
            replica.rosters[0][1].encode(),
            encode,
            machine.live.copy(),
            weigh,
            self._lowest_needed_index(),
            seal,
            self._host.guard(done),
        )
