"""Publishing: what is logged, and when and how each batch is answered."""

import pytest

from broker.protocol.message import PRODUCER_IDLE_S
from tests.unit.queues.leader.driver import Driver


def test_the_batches_of_a_turn_share_an_entry_and_are_confirmed_after_its_commit():
    q = Driver()
    q.publish("ab")
    q.publish("c")
    assert (q.proposed, q.said()) == (["Enqueue"], [])
    q.commit()
    assert (q.queued, q.said()) == ("abc", ["p: confirmed 2", "p: confirmed 3"])


def test_a_resend_to_the_next_leader_is_confirmed_and_doubles_nothing():
    q = Driver()
    q.fill("ab")
    q = q.fail_over()
    q.publish("abc", first=1, epoch=2)
    q.commit()
    assert (q.queued, q.said()) == ("abc", ["p: confirmed 3"])


def test_a_batch_after_a_gap_is_sent_back():
    q = Driver()
    q.fill("a")
    q.publish("c", first=3)
    q.commit()
    assert (q.queued, q.said()) == ("a", ["p: resend"])


def test_a_batch_with_no_room_is_sent_back_after_the_answers_before_it_and_ends_its_chain():
    q = Driver()
    q.publish("a")
    q.has_room = False
    q.publish("b")
    q.has_room = True
    q.publish("c")
    q.commit()
    assert (q.queued, q.said()) == ("a", ["p: confirmed 1", "p: resend"])
    q.publish("bc", first=2, previous=0, epoch=2)
    q.commit()
    assert q.queued == "abc"


@pytest.mark.parametrize(
    ("modes", "settings", "syncs"),
    [
        ([1, 1], {}, False),
        ([2, 1], {}, True),
        ([1], {"persists_all": True}, True),
        ([1], {"dedup_window_ms": 1000}, True),
    ],
)
def test_an_entry_is_synced_unless_a_restart_would_drop_all_of_it(modes, settings, syncs):
    q = Driver(**settings)
    for mode in modes:
        q.publish("a", delivery_mode=mode)
    q.wait()
    assert q.syncs == [syncs]


def test_a_transient_message_that_was_first_sent_before_a_restart_is_not_taken_again():
    q = Driver()
    q.has_restarted = True
    q = q.fail_over()
    q.publish("ab", resent_below=2, delivery_mode=1)
    q.commit()
    assert (q.queued, q.said()) == ("b", ["p: confirmed 2, refused [1], unknown [1]"])


def test_a_producer_is_forgotten_only_after_a_whole_period_of_silence():
    q = Driver()
    q.fill("a")
    q.commit(after_s=PRODUCER_IDLE_S)
    q.fill("b")
    q.commit(after_s=PRODUCER_IDLE_S)
    assert list(q.state.producers.by_id) == [b"p"]
    q.commit(after_s=PRODUCER_IDLE_S)
    assert not q.state.producers.by_id


def test_a_transient_publish_that_carries_the_ack_of_a_persistent_message_is_synced():
    q = Driver()
    q.consume("x1")
    q.fill("a")
    q.ack("x1", "a")
    q.publish("b", delivery_mode=1)
    assert (q.proposed, q.syncs[-1]) == (["Enqueue"], True)
