"""Documents and replica directories appear and disappear whole."""

from itertools import count
from random import Random

import pytest

from broker.storage.errors import Damaged
from broker.storage.files import load_document, save_document
from broker.storage.store import list_replicas, remove_replica, set_aside
from tests.simulator.disk import PowerCut, SimulatedDisk
from tests.unit.storage.harness import PATH, Replica, content, flip


def cuts(prepare, action, stop=SimulatedDisk.power_cut):
    """(disk, whether the action finished) after a stop at each of its file calls, in many ways."""
    for calls in count():
        for seed in range(12):
            disk = SimulatedDisk(Random(seed))
            prepare(disk)
            disk.interrupt_after(calls)
            try:
                action(disk)
                finished = True
            except PowerCut:
                finished = False
            stop(disk)
            yield disk, finished
        if finished:
            return


def replica_files(disk):
    return [path for path in disk.paths() if path.startswith("replicas/")]


def save(value):
    return lambda disk: save_document(disk, "node", value)


def test_a_document_round_trips_and_its_damage_is_named(disk):
    assert load_document(disk, "node") is None
    value = {"name": "日志", "replicas": {7: [b"\0", None]}}
    save_document(disk, "node", value)
    assert load_document(disk, "node") == value
    flip(disk, "node", 30)
    with pytest.raises(Damaged, match="node is damaged"):
        load_document(disk, "node")


def test_a_power_cut_leaves_the_old_document_or_the_new():
    for disk, finished in cuts(save("old"), save("new")):
        assert load_document(disk, "node") in (["new"] if finished else ["old", "new"])


def test_a_document_that_was_loaded_after_a_kill_stays():
    for disk, _ in cuts(save("old"), save("new"), SimulatedDisk.process_died):
        loaded = load_document(disk, "node")
        disk.power_cut()
        assert load_document(disk, "node") == loaded


def test_a_replica_is_created_whole_or_not_at_all():
    for disk, finished in cuts(save("identity"), lambda disk: Replica(disk).create()):
        if list_replicas(disk, "replicas") == ["7"]:
            assert Replica(disk).open().log.vote == "a"
        else:
            assert not finished and replica_files(disk) == []


def test_a_replica_that_was_opened_after_a_kill_stays():
    for disk, _ in cuts(save(""), lambda disk: Replica(disk).create(), SimulatedDisk.process_died):
        if disk.exists(PATH):
            Replica(disk).open()
            disk.power_cut()
            assert disk.exists(PATH)


def test_a_replica_is_removed_whole_or_not_at_all():
    def prepare(disk):
        Replica(disk).create().write(3)

    for disk, finished in cuts(prepare, lambda disk: remove_replica(disk, PATH)):
        if list_replicas(disk, "replicas"):
            assert not finished and Replica(disk).open().log.last_index == 3
        else:
            assert replica_files(disk) == []


def test_a_replica_is_never_created_over_another(replica):
    with pytest.raises(FileExistsError):
        replica.found().ask(replica.log.settle)


def test_a_replica_that_is_set_aside_is_kept_but_not_listed(replica, disk):
    replica.write(3)
    manifest = content(disk, f"{PATH}/manifest")
    assert set_aside(disk, PATH) == f"{PATH}.damaged-1"
    assert list_replicas(disk, "replicas") == []
    assert replica.create().write(1) == replica.open().entries()
    assert set_aside(disk, PATH) == f"{PATH}.damaged-2"
    assert content(disk, f"{PATH}.damaged-1/manifest") == manifest
