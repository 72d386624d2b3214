"""Purging a queue and deleting it. Each call is safe to repeat with the next leader."""

from functools import partial

from broker.protocol.errors import BrokerError, Unavailable
from broker.queues.jobs.dead_letters import DeadLetterMover
from broker.queues.jobs.host import JobHost, claimed_backlog, require_incarnation, serving
from broker.queues.leader.lifetime import LETTERS_GRACE_S
from broker.ranges import Ranges

LETTERS_PER_SLICE = 4096
# Limits go over a queue in turn: a sweep for expiry that is under way, the next, then overflow.
LIMIT_PASSES = 3

# A leader's reign, the last of its sweeps to wait for, and how many rounds are left.
Rounds = tuple[int, int, int]


async def end_of(host: JobHost, rounds: Rounds | None) -> tuple[Rounds | None, int, int, int]:
    """The rounds to ask again with, if any. Once there are none, the rest is the incarnation, and
    the message and letter numbers that part what the queue holds from what comes later.

    Each call dead-letters a slice of what is past a limit, so none outlasts its caller's patience.
    A busy queue may never be done, so it gets no more rounds than what it holds at first can need.
    """
    if rounds is None or rounds[0] != host.reign:
        claimed_backlog(host)  # A new leader keeps rejects aside until every claim is in.
        await host.barrier()  # A leader that has been replaced would name too low a number.
        next_sweep = claimed_backlog(host).expiry.timetable.next_sweep  # It finds all that is due.
        rounds = host.reign, next_sweep, LIMIT_PASSES * len(host.state.table.slices())
    reign, last_sweep, left = rounds
    is_done = await _make_letters_owed(host, last_sweep) or left <= 1
    queued, letters = host.state.queued, host.state.outbox.numbers
    stops = queued.last + 1 if queued else 0, letters.last + 1 if letters else 0
    return None if is_done else (reign, last_sweep, left - 1), host.incarnation, *stops


async def _make_letters_owed(host: JobHost, last_sweep: int) -> bool:
    """One round of it. Returns whether that was all."""
    backlog = claimed_backlog(host)
    if host.state.queued and host.may_lack_a_policy():
        raise Unavailable(f"{host.label} has yet to apply its limits")
    if host.settings.dead_letter_exchange is None:
        return True
    host.run(partial(backlog.apply_limits, last_sweep))
    is_done = not backlog.is_past_a_limit(last_sweep)
    if backlog.deaths_uncommitted or not is_done:
        await host.barrier()
    return is_done


async def purge(
    host: JobHost,
    mover: DeadLetterMover,
    incarnation: int,
    token: int,
    stop: int,
    letters_stop: int,
) -> tuple[int, int, int]:
    """Drop a slice of the waiting messages below `stop`, and of the letters below `letters_stop`.

    Returns how many have gone under this token, whichever leaders dropped them, and the two stops
    to ask again with. Each is 0 once nothing is left below it.
    """
    require_incarnation(host, incarnation)
    backlog = claimed_backlog(host)
    spans = [span for span in host.state.table.slices() if span.first < stop]
    # From the back, so that no slice frees a key whose next message is yet to go.
    span = spans.pop().between(0, stop) if spans else Ranges()
    letters = host.state.outbox.numbers.between(0, letters_stop)
    left = span.first if spans else 0, letters_stop if len(letters) > LETTERS_PER_SLICE else 0
    letters = letters.head(LETTERS_PER_SLICE)
    mover.forget(letters)
    host.run(partial(backlog.purge, token, span, letters))
    await host.barrier()
    return host.state.purges.get(token, 0), *left


async def drain(host: JobHost) -> int:
    """Give the dead letters a moment to leave. Returns how many of them have not.

    Raises Unavailable while limits that were put off may have more of them to make.
    """
    backlog = serving(host).backlog
    host.run(backlog.apply_limits)
    if backlog.owes_letters:
        raise Unavailable(f"{host.label} has yet to apply its limits")
    if backlog.deaths_uncommitted:
        await host.barrier()
    return await _let_letters_leave(host, host.state.outbox.next_number)


async def count_stuck(
    host: JobHost, mover: DeadLetterMover, stop: int, is_first: bool
) -> int | None:
    """As `drain`, for the letters below `stop`. None if some are still moving, so ask again.

    Raises Unavailable while its node cannot route them, since that is no fault of their targets.
    """
    serving(host)
    if await _let_letters_leave(host, stop):
        if not host.routes.are_current():
            raise Unavailable(f"{host.label} cannot route its dead letters yet")
        if is_first:  # Only then, or a busy catalog would keep the caller asking.
            mover.doubt_routes()
        if lanes := mover.moving_lanes(stop):
            if all(lane.waits_for_its_node for lane in lanes):
                await host.barrier()  # No clock runs for them, so a dead disk must fail the call.
            return None
        await host.barrier()  # Some may have arrived, and wait only for that to be logged.
    return len(host.state.outbox.numbers.between(0, stop))


async def _let_letters_leave(host: JobHost, stop: int) -> int:
    def left() -> int:
        return len(host.state.outbox.numbers.between(0, stop))

    await host.until(lambda: not left(), LETTERS_GRACE_S)
    return left()


async def delete(host: JobHost, if_unused: bool, if_empty: bool) -> int:
    """Log a tombstone if the conditions hold. Returns how many messages were waiting."""
    queue = host.queue if host.queue and host.state.has_tombstone else serving(host)
    verdicts: list[BrokerError | None] = []

    def decided(error: BrokerError | None) -> None:
        verdicts.append(error)
        host.notify()

    queue.delete(if_unused, if_empty, decided)
    await host.until(lambda: verdicts)
    if verdicts[0]:
        raise verdicts[0]
    return len(queue.backlog.waiting)
