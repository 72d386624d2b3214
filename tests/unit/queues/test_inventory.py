"""Which messages count for a replica whose log or checkpoint was salvaged."""

import msgpack
import pytest

from broker.queues.replicated import commands
from broker.queues.replicated.inventory import take_inventory
from broker.queues.replicated.producers import Origin
from broker.queues.replicated.state import QueueState
from broker.ranges import Ranges
from broker.records import flatten
from broker.storage.entry import COMMAND, GAP, NO_NUMBER, NUMBER_BITS, Entry

LOST = Entry(0, 0, GAP, 0, 0, b"", b"")


def entry(command, first=0, size=0):
    return Entry(0, 0, COMMAND, first, size, msgpack.packb(flatten(command)), b"")


def ten_from(first, time_ms=0):
    parts = [(Origin(b"%d" % first, (0, 0), 0, 0), (1, 11), ())]
    enqueue = commands.Enqueue((), time_ms, parts, [1] * 10, [(10, {})], None, False, None)
    return entry(enqueue, first, 10)


def inventory(later, missing=(), repaired_ms=0, newest=(), **fields):
    """Of a replica whose checkpoint has messages 10 to 19."""
    state = QueueState()
    state.apply(ten_from(10))
    vars(state).update(fields)
    encode, _ = state.freeze()
    numbered = [each._replace(index=index) for index, each in enumerate(later, 2)]
    taken = take_inventory(encode(), 1, numbered, Ranges(missing), repaired_ms, (), newest)
    return [list(bounds) for bounds in taken[:4]]


def test_unapplied_publishes_and_acks_count_and_a_missing_body_is_only_wanted():
    held, wanted, _, left = inventory(
        [ten_from(20), entry(commands.Remove((10, 12)))], missing=(10, 15)
    )
    assert (held, wanted, left) == ([15, 30], [12, 30], [0, 12])


def test_messages_in_a_gap_are_wanted_until_they_are_acked():
    held, wanted, *_ = inventory([LOST, ten_from(40), entry(commands.Remove((10, 25)))])
    assert (held, wanted) == ([40, 50], [25, 50])


def test_a_dead_letter_has_not_left_even_if_it_was_in_a_gap():
    letters = entry(commands.DeadLetter((10, 30), "rejected", 0))
    _, wanted, _, left = inventory([LOST, ten_from(40), letters])
    assert (wanted, left) == ([10, 50], [0, 10])


def test_entries_that_the_newest_log_overrules_add_nothing_and_remove_nothing():
    later = [ten_from(20), ten_from(30), entry(commands.Remove((10, 12)))]
    held, _, _, left = inventory(later, newest=[(1, 3)])
    assert (held, left) == ([12, 30], [0, 10])


def test_a_gap_with_no_message_after_it_may_have_held_any_later_one():
    assert inventory([LOST])[1] == [10, NO_NUMBER]


@pytest.mark.parametrize(
    ("unaccounted", "gaps", "wanted"),
    [((), 1, [10, 20, 40, 50]), ((3, 5), 1, [3, 5, 10, 20, 40, 50]), ((), 2, [10, 50])],
)
def test_a_rebuilt_state_wants_what_it_may_have_lost_and_knows_of_none_that_left(
    unaccounted, gaps, wanted
):
    later = [*[LOST] * gaps, ten_from(40)]
    taken = inventory(later, next_number=NO_NUMBER, unaccounted=Ranges(unaccounted))
    assert (taken[1], taken[3]) == (wanted, [])


def test_only_terms_that_began_before_the_repair_are_inherited():
    later = [ten_from(20, time_ms=900), ten_from(101 << NUMBER_BITS, time_ms=1000)]
    assert inventory(later, repaired_ms=1000)[2] == [10, 30]
