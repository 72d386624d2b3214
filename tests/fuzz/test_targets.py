"""Fixed seeds for every fuzz target, and proof that the unchanged inputs do real work."""

from random import Random

import pytest

from tests.fuzz.starts import HELD
from tests.fuzz.targets import TARGETS

SEEDS = {"native": 70, "operations": 70, "amqp": 70, "native_stranger": 40, "amqp_stranger": 40}


def outcomes(target, seeds):
    for seed in range(seeds):
        data = Random(seed).randbytes(256)
        try:
            yield TARGETS[target](data)
        except Exception as error:
            error.add_note(f"To replay: {target}(Random({seed}).randbytes(256))")
            raise


@pytest.mark.parametrize("target", SEEDS)
def test_a_changed_conversation_harms_nobody(target):
    assert len(set(map(len, outcomes(target, SEEDS[target])))) > 1


@pytest.mark.parametrize("target", ["native", "operations"])
def test_the_unchanged_native_conversations_succeed(target):
    kinds = {answer[0] for answer in TARGETS[target](b"")}
    assert {"welcome", "reply", "resolved"} <= kinds and not kinds & {"error", "closing"}


def test_the_unchanged_amqp_conversation_succeeds():
    names = {method.name for method in TARGETS["amqp"](b"")}
    assert {"basic.deliver", "tx.commit-ok", "connection.close-ok"} <= names
    assert not names & {"channel.close", "connection.close"}


def test_a_peer_is_linked_only_on_its_proof():
    assert set(outcomes("peer", 100)) == {True, False}


def test_changed_tables_properties_and_methods_are_read_or_refused():
    assert set(outcomes("codecs", 10_000)) == {True, False}


def test_a_changed_file_is_refused_trimmed_or_read_back_exactly():
    assert set(outcomes("files", 1000)) == {"damaged", "trimmed", "intact"}


@pytest.mark.parametrize("target", ["journal", "rows"])
def test_an_unchanged_journal_or_file_of_rows_is_read_back_exactly(target):
    assert TARGETS[target](b"") == "intact"


@pytest.mark.parametrize("target", ["start", "journal_forged", "rows_forged"])
def test_a_node_serves_every_queue_from_unchanged_files(target):
    assert TARGETS[target](b"") == len(HELD)


def test_a_changed_backup_is_refused_before_any_of_it_is_loaded():
    assert set(outcomes("backup", 500)) == {True, False}


def test_a_forged_backup_is_loaded_or_refused():
    assert set(outcomes("backup_forged", 20)) == {True, False}


def test_a_damaged_journal_is_refused_trimmed_or_read_back_exactly():
    assert set(outcomes("journal", 300)) == {"damaged", "trimmed", "intact"}


def test_a_damaged_file_of_rows_is_reported_trimmed_or_read_back_exactly():
    assert set(outcomes("rows", 500)) == {"damaged", "trimmed", "intact"}


@pytest.mark.parametrize("target", ["start", "journal_forged", "rows_forged"])
def test_a_node_on_changed_files_serves_a_queue_or_refuses_it(target):
    assert len(set(outcomes(target, 20))) > 1
