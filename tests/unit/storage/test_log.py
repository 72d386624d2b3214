"""What the log reports, and when."""

import pytest

from broker.ranges import Ranges
from broker.storage.entry import CONFIG, Checkpoint, Entry
from broker.storage.records import record_bytes
from tests.unit.storage.harness import EVERYTHING, Replica, bodies, entry, numbers_of


@pytest.fixture
def replica(simulated):
    return Replica(simulated, segment_bytes_max=1 << 20).create()


def test_a_restart_finds_everything(disk):
    replica = Replica(disk).create()
    assert replica.recovered == Checkpoint(0, 0, b"founders", b"")
    written = replica.write(20) + replica.write(20, term=3)
    written.append(Entry(41, 3, CONFIG, 0, 0, b"members", b""))
    replica.log.append(written[-1:])
    replica.log.set_vote(4, "b")
    replica.close()

    log = replica.open().log
    assert (log.replica_id, log.term, log.durable_term, log.vote) == (42, 4, 4, "b")
    assert (log.first_index, log.last_index, log.durable_index, log.last_term) == (1, 41, 41, 3)
    assert [log.term_at(index) for index in (0, 1, 20, 21, 41, 42)] == [0, 1, 1, 3, 3, None]
    assert (log.term_start(20), log.term_start(30)) == (1, 21)
    assert log.bytes_since_checkpoint == sum(map(record_bytes, written))
    assert replica.configs == [(41, b"members")]
    assert replica.entries() == written
    assert replica.held == replica.readable(replica.held) == numbers_of(written)


def test_the_appends_of_one_turn_share_one_write_and_one_sync(replica, simulated):
    replica.write(1)
    calls, syncs, answers = simulated.calls, simulated.syncs, []
    for index in range(2, 1000):
        replica.log.append([entry(index)])
        replica.log.when_durable(lambda: answers.append(replica.log.durable_index))
    assert replica.log.busy
    replica.settle()
    assert (simulated.calls - calls, simulated.syncs - syncs) == (2, 1)
    assert answers == [999] * 998
    assert not replica.log.busy


def test_an_entry_appended_during_a_job_is_not_durable_with_it(replica):
    reported = []
    replica.log.on_durable = lambda: reported.append(replica.log.durable_index)
    replica.log.append([entry(1)])
    replica.turn()
    replica.log.append([entry(2)])
    replica.settle()
    assert reported == [1, 2]


def test_a_job_in_flight_does_not_vouch_for_replaced_entries(replica):
    replica.log.append([entry(1), entry(2), entry(3)])
    replica.turn(2)
    replica.log.truncate(2)
    replica.log.append([entry(2, term=2), entry(3, term=2)])
    replica.turn()
    assert replica.log.durable_index == 1
    replica.settle()
    assert replica.log.durable_index == 3
    assert replica.entries() == [entry(1), entry(2, term=2), entry(3, term=2)]


def test_a_term_is_durable_only_once_it_is_on_disk(replica, simulated):
    replica.log.set_vote(5, "c")
    assert (replica.log.term, replica.log.durable_term) == (5, 1)
    replica.settle()
    assert replica.log.durable_term == 5
    simulated.power_cut()
    assert (replica.open().log.term, replica.log.vote) == (5, "c")


def test_transient_appends_skip_the_sync_until_somebody_waits_for_it(replica, simulated):
    replica.write(1)
    syncs = simulated.syncs
    replica.append(5, sync=False)
    assert (replica.log.durable_index, simulated.syncs) == (6, syncs)
    replica.ask(replica.log.when_durable)
    assert simulated.syncs == syncs + 1


@pytest.mark.parametrize("spills", [False, True])
def test_a_store_that_is_not_durable_never_syncs(simulated, spills):
    replica = Replica(simulated).found(durable=False)
    syncs, written = simulated.syncs, replica.append(50)
    if spills:
        replica.log.spill()
    replica.log.set_vote(2, None)
    replica.checkpoint(numbers_of(written[:1]))
    assert replica.readable(numbers_of(written[:1])) == numbers_of(written[:1])
    replica.close()
    assert simulated.syncs == syncs


def test_an_idle_log_does_no_io(replica, simulated):
    replica.write(1)
    replica.log.rest()
    replica.settle()
    calls, answers = simulated.calls, []
    replica.log.rest()
    replica.log.set_vote(1, "a")
    assert not replica.log.busy
    replica.log.when_durable(lambda: answers.append("durable"))
    assert answers == []
    replica.settle()
    assert (answers, simulated.calls) == (["durable"], calls)


def test_a_failed_sync_is_never_retried_or_reported_durable(replica, simulated):
    written, answers = replica.write(3), []
    simulated.fail_next_sync()
    replica.log.append([entry(4)])
    replica.log.when_durable(lambda: answers.append("durable"))
    replica.turn()
    replica.log.append([entry(5)])
    replica.settle()
    calls = simulated.calls
    replica.log.append([entry(6)])
    replica.log.when_durable(lambda: answers.append("durable"))
    replica.log.close(lambda: answers.append("closed"))
    replica.settle()

    assert [type(failure) for failure in replica.failures] == [OSError]
    assert (replica.log.durable_index, answers, simulated.calls) == (3, ["closed"], calls)
    assert replica.budget.used_bytes == 0
    assert replica.open().entries() == written


def test_an_exception_in_a_callback_fails_the_log(replica):
    replica.log.on_durable = lambda: 1 / 0
    replica.write(1)
    assert [type(failure) for failure in replica.failures] == [ZeroDivisionError]
    assert not replica.log.busy


def test_closing_finishes_queued_writes_in_silence(replica, simulated):
    answers = []
    replica.log.on_durable = lambda: answers.append("durable")
    replica.log.append([entry(1)])
    replica.close()
    simulated.power_cut()
    assert (answers, replica.open().entries()) == ([], [entry(1)])


def test_a_caller_cannot_break_the_logs_order(replica):
    replica.write(3)
    replica.checkpoint(Ranges(), index=2)
    with pytest.raises(ValueError, match="cannot follow"):
        replica.log.append([entry(5)])
    with pytest.raises(ValueError, match="checkpointed"):
        replica.log.truncate(2)
    with pytest.raises(ValueError, match="not between"):
        replica.checkpoint(Ranges(), index=4)


def test_a_read_leaves_out_entries_that_were_replaced_meanwhile(replica):
    replica.write(3)
    answers = []
    replica.log.read_entries(1, 4, EVERYTHING, answers.append)
    replica.log.truncate(2)
    replica.settle()
    assert answers == [[entry(1)]]


def test_a_read_touches_only_the_part_of_the_file_that_it_needs(replica, simulated):
    written = [entry(index, size=5) for index in range(1, 1500)]
    replica.log.append(written)
    replica.settle()
    before = simulated.bytes_read
    assert replica.ask(replica.log.read_entries, 700, 900, 1) == [written[699]]
    wanted = numbers_of(written[1200:])
    assert replica.ask(replica.log.read_bodies, wanted, 1) == [bodies(written[1200].first, 5)]
    assert simulated.bytes_read - before < 2 * 260 * 1024


def test_bodies_come_in_order_and_once_from_wherever_they_lie(replica):
    for fetched in ([bodies(50, 5), bodies(10, 5)], [bodies(30, 5)], [bodies(11, 2), bodies(5, 1)]):
        replica.ask(replica.log.add_bodies, fetched)
    found = replica.ask(replica.log.read_bodies, Ranges.span(6, 100), EVERYTHING)
    assert found == [bodies(10, 5), bodies(30, 5), bodies(50, 5)]
    assert replica.ask(replica.log.read_bodies, Ranges.span(15, 30), EVERYTHING) == []


def test_a_snapshot_restarts_the_log_at_once_and_keeps_the_bodies(replica, simulated):
    written, answers = replica.write(5), []
    replica.log.install(Checkpoint(90, 4, b"config", b"state"), answers.append)
    replica.log.append([entry(91, term=4)])
    log = replica.log
    assert (log.first_index, log.term_at(90), log.term_at(5), log.durable_index) == (91, 4, None, 0)
    replica.settle()
    assert (answers, log.durable_index) == ([numbers_of(written)], 91)

    simulated.power_cut()
    assert replica.open().recovered == Checkpoint(90, 4, b"config", b"state")
    assert replica.entries() == [entry(91, term=4)]
    assert replica.readable(numbers_of(written)) == numbers_of(written)


def test_entries_leave_memory_when_durable_and_no_longer_needed(replica):
    written, log = replica.write(6), replica.log
    log.append([entry(7)])
    log.release(7, needed_index=5, needed_number=written[2].first + 1)
    assert log.cached(2, 8, EVERYTHING) is None
    assert log.cached(3, 5, EVERYTHING) == written[2:4]
    assert log.cached(3, 5, 1) == written[2:3]
    assert log.cached_bodies(written[1].first) is None
    assert log.cached_bodies(written[2].first + 1) == bodies(written[2].first, 2)
    assert log.cached_bodies(written[2].first + 2) is None

    log.release(7, needed_index=5, needed_number=1 << 60)
    assert (log.cached(4, 8, 1), log.cached(5, 8, 1)) == (None, written[4:5])

    replica.budget.bytes_max = 0
    log.release(7, needed_index=0, needed_number=0)
    assert (log.cached(6, 8, 1), log.cached(7, 8, 1)) == (None, [entry(7)])


def test_an_idle_log_gives_up_its_memory_when_the_budget_is_tight(replica):
    replica.write(6)
    replica.log.release(6, needed_index=0, needed_number=0)
    replica.budget.bytes_max = replica.budget.used_bytes + 1
    replica.log.rest()
    assert replica.budget.used_bytes == 0
