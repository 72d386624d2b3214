"""The chain rules that let a sender repeat itself without doubling or reordering."""

import pytest

from broker.queues.replicated import commands
from broker.queues.replicated.state import Limit
from broker.ranges import Ranges
from broker.storage.entry import GAP, Entry
from tests.unit.queues.driver import Driver

LATER = (0, 2)


@pytest.fixture
def queue():
    driver = Driver()
    driver.enqueue(1, 4)
    return driver


def summary(result):
    (refused,) = result.refused
    return None if refused is None else (len(result.added), list(Ranges(refused)))


def test_a_chain_may_skip_numbers_that_went_to_other_queues(queue):
    assert summary(queue.enqueue(10, 12, previous=3)) == (2, [])


@pytest.mark.parametrize(
    "batch",
    [
        {"previous": 5},
        {"previous": 0},
        {"previous": 3, "epoch": LATER},
        {"previous": 3, "epoch": (0, 0)},
        {"previous": 3, "producer": b"unknown"},
    ],
)
def test_a_batch_off_the_chain_changes_nothing(queue, batch):
    before = queue.state.producers.dump()
    assert summary(queue.enqueue(6, 8, **batch)) is None
    assert (len(queue.state.queued), queue.state.producers.dump()) == (3, before)


def test_a_resend_adds_only_its_new_tail(queue):
    result = queue.enqueue(2, 6, epoch=LATER, sizes=[1, 1, 10, 100])
    assert summary(result) == (2, [])
    assert (result.added.last, queue.state.queued_bytes) == (queue.next_number - 1, 113)


def test_a_new_connection_outranks_any_attempt_of_the_old(queue):
    queue.enqueue(4, 5, epoch=(1, 1))
    assert summary(queue.enqueue(5, 6, epoch=(0, 99))) is None


def test_a_skipped_number_is_refused_rather_than_put_behind_its_successors(queue):
    queue.enqueue(6, 7, epoch=LATER)
    assert summary(queue.enqueue(3, 8, epoch=(1, 1))) == (1, [4, 5])


@pytest.mark.parametrize("dead_letters", [False, True])
def test_a_refusal_stands_when_there_is_room_again(queue, dead_letters):
    limit = Limit(4, None, dead_letters)
    assert summary(queue.enqueue(4, 7, previous=3, limit=limit)) == (1, [5, 6])
    queue.apply(commands.Remove, queue.state.queued.bounds)
    assert summary(queue.enqueue(4, 7, epoch=LATER, limit=limit)) == (0, [5, 6])
    assert len(queue.state.outbox.messages) == 2 * dead_letters


def test_answers_below_the_lowest_unresolved_number_are_forgotten(queue):
    queue.enqueue(10, 11, previous=3, lowest=3)
    assert list(queue.state.producers.by_id[b"p"].accepted) == [3, 10]


def test_a_forgotten_producer_must_start_a_new_chain(queue):
    queue.apply(commands.Forget, [b"p"])
    assert summary(queue.enqueue(4, 5, previous=3)) is None
    assert summary(queue.enqueue(4, 5, epoch=LATER)) == (1, [])


def test_a_queue_may_offer_a_refused_letter_again(queue):
    letters = {"producer": b"\xff7", "finished": ()}
    assert summary(queue.enqueue(1, 4, limit=Limit(4, None, False), **letters)) == (1, [2, 3])
    assert summary(queue.enqueue(3, 5, epoch=LATER, **letters)) == (2, [])
    result = queue.enqueue(1, 5, epoch=(0, 3), **letters)
    assert (list(result.added), result.refused) == ([queue.next_number - 3], [[]])


def test_letters_that_have_left_their_queue_are_forgotten_above_one_that_has_not(queue):
    queue.enqueue(2, 5, producer=b"\xff7", finished=())
    queue.enqueue(9, 10, previous=4, producer=b"\xff7", finished=(2, 9))
    assert list(queue.state.producers.by_id[b"\xff7"].accepted) == [9]


def test_a_tombstone_waits_for_the_outbox_and_then_turns_publishes_away(queue):
    queue.apply(commands.DeadLetter, queue.state.queued.head(1).bounds, "expired", 0)
    queue.apply(commands.Tombstone)
    assert summary(queue.enqueue(4, 5, previous=3)) == (1, [])
    queue.apply(commands.LettersLeft, queue.state.outbox.numbers.bounds)
    queue.apply(commands.Tombstone)
    assert summary(queue.enqueue(5, 6, previous=4)) is None


def test_after_a_gap_a_batch_off_the_chain_makes_no_later_one_a_repeat(queue):
    queue.state.apply(Entry(0, 0, GAP, 0, 0, b"", b""))
    assert summary(queue.enqueue(6, 8, previous=5)) == (2, [])
    assert summary(queue.enqueue(4, 8, epoch=LATER)) == (4, [])


def test_a_tombstone_after_a_gap_waits_until_the_loss_is_logged(queue):
    queue.state.apply(Entry(0, 0, GAP, 0, 0, b"", b""))
    queue.apply(commands.Tombstone)
    assert summary(queue.enqueue(4, 5, previous=3)) == (1, [])
    queue.apply(commands.Lose, ())
    queue.apply(commands.Tombstone)
    assert summary(queue.enqueue(5, 6, previous=4)) is None


def test_each_part_of_an_entry_is_judged_by_its_own_chain(queue):
    parts = [
        ((b"p", (0, 1), 3, 1, None), (4, 6), ()),
        ((b"q", (0, 1), 9, 1, None), (10, 11), ()),
        ((b"p", LATER, 0, 1, None), (4, 8), ()),
        ((b"r", (0, 1), 0, 1, None), (1, 3), (1, 2)),
    ]
    first, acked = queue.next_number, queue.state.queued.head(1).bounds
    fields = acked, 0, parts, [1] * 9, [(9, {})], Limit(5, None, False), False, None
    result = queue.apply(commands.Enqueue, *fields, size=9)
    assert list(result.added) == [first, first + 1, first + 5]
    assert result.refused == [[], None, [7, 8], [1, 3]]
