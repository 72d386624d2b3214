"""The record that says who may lead a mirrored queue."""

import msgpack

from broker.replication.mirrors import MirrorRecord, RecordedReplica

A, C = RecordedReplica("a", 1, True), RecordedReplica("c", 1, True)
B_BEHIND = RecordedReplica("b", 1, False)
RECORD = MirrorRecord(version=3, epoch=5, master=A, mirrors=(B_BEHIND, C))


def test_a_synchronised_mirror_is_heir_before_an_older_one_that_is_not():
    assert RECORD.heirs(unsynchronised_too=False) == [C]
    assert RECORD.heirs(unsynchronised_too=True) == [C, B_BEHIND]


def test_commits_wait_for_unsynchronised_mirrors_too():
    assert RECORD.awaited == {"b": 1, "c": 1}


def test_a_promotion_outranks_the_epoch_and_the_heirs_term_and_keeps_the_old_master_last():
    for term, epoch in (2, 6), (8, 9):
        promoted = RECORD.promoting(C, term, stays=lambda _: True)
        assert promoted == MirrorRecord(4, epoch, C, (B_BEHIND, A))


def test_a_synchronised_replica_that_is_dropped_has_lapsed_until_it_catches_up_or_is_replaced():
    dropped = RECORD.with_mirrors(5, [])
    assert dropped.lapsed == (B_BEHIND, C)
    assert dropped.has_lapsed("c", 1) and not dropped.has_lapsed("b", 1)
    assert dropped.with_mirrors(5, [C._replace(synchronised=False)]).has_lapsed("c", 1)
    assert dropped.with_mirrors(5, [C]).lapsed == (B_BEHIND,)
    assert dropped.with_mirrors(5, [RecordedReplica("c", 7, False)]).lapsed == (B_BEHIND,)


def test_a_record_survives_encoding():
    record = RECORD.with_mirrors(5, [B_BEHIND])
    assert MirrorRecord.decode(msgpack.unpackb(msgpack.packb(record))) == record
