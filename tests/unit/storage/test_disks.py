"""The two implementations of Disk."""

import asyncio
import errno
import os
import resource
import threading
import time
from random import Random
from types import SimpleNamespace

import pytest

from broker.hosting.stores import Stores
from broker.storage.ballast import BALLAST_BYTES
from broker.storage.entry import Checkpoint
from broker.storage.errors import DataDirectoryLocked
from broker.storage.jobs import run_job
from broker.storage.local_disk import DESCRIPTORS_MAX, OPEN_FILES_MAX, LocalDisk
from broker.storage.room import Room
from broker.storage.store import Store
from broker.turn import Turn
from tests.simulator.disk import SimulatedDisk
from tests.unit.storage.harness import EVERYTHING, content, entry


def open_files():
    return len(os.listdir("/proc/self/fd"))


def test_a_second_node_is_locked_out_until_the_first_stops(tmp_path):
    first = LocalDisk(tmp_path / "new" / "data")
    with pytest.raises(DataDirectoryLocked, match="data is locked by another running node"):
        LocalDisk(tmp_path / "new" / "data")
    first.close()
    LocalDisk(tmp_path / "new" / "data").close()


def test_open_files_are_capped_and_released(local):
    before = open_files()
    local.make_directory("many")
    for number in range(2 * OPEN_FILES_MAX):
        local.create(f"many/{number}")
        local.write(f"many/{number}", 0, [b"%d" % number])
    assert open_files() == before + OPEN_FILES_MAX
    assert content(local, "many/0") == b"0"
    local.remove("many")
    assert open_files() == before


def test_a_file_that_cannot_be_looked_up_does_not_pass_for_a_missing_one(local, tmp_path):
    (tmp_path / "data" / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="loop"):
        local.exists("loop")
    assert not local.exists("missing/file")


def create_store(disk, path):
    options = {"replica_id": 1, "term": 1, "vote": None, "config": b"", "durable": True}
    return Store.create(disk, path, segment_bytes_max=4096, **options)


async def test_a_busy_disk_stays_within_its_stated_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalDisk, "_with_descriptor", lambda _, call: call())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files() + DESCRIPTORS_MAX, limits[1]))
    disk = LocalDisk(tmp_path)

    def churn(parent):
        for number in range(20):
            disk.create(f"{parent}-{number}")
        create_store(disk, f"{parent}/replica")
        disk.remove(parent)

    try:
        await asyncio.gather(*(run_job(disk, lambda n=n: churn(str(n))) for n in range(24)))
        assert len(os.listdir(tmp_path)) == 24 * 20
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        disk.close()


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENFILE])
def test_a_lack_of_descriptors_is_waited_out(local, monkeypatch, code):
    local.create("idle")
    before, real_open, refusals = open_files(), os.open, [code] * 3

    def open_after_refusals(*arguments):
        if refusals:
            raise OSError(refusals.pop(), "Too many open files")
        return real_open(*arguments)

    monkeypatch.setattr(os, "open", open_after_refusals)
    local.sync_directory("")
    assert not refusals and open_files() == before - 1


def test_a_disk_that_something_else_fills_gets_the_ballast_back(local, monkeypatch):
    def usage(_):
        held = [os.stat(it) for it in os.scandir("/proc/self/fd") if "(deleted)" in os.readlink(it)]
        return SimpleNamespace(f_frsize=1, f_bavail=space - sum(it.st_blocks * 512 for it in held))

    space = 1 << 30
    free_at_first = usage(None).f_bavail
    monkeypatch.setattr(os, "fstatvfs", usage)
    assert local.free_bytes() <= free_at_first - BALLAST_BYTES
    assert local.list_directory("") == []
    space -= local.free_bytes()
    assert local.free_bytes() >= BALLAST_BYTES


def test_a_write_may_have_more_buffers_than_one_system_call_takes(disk):
    buffers = [b"%d," % number for number in range(3000)]
    disk.create("file")
    disk.write("file", 2, buffers)
    assert content(disk, "file") == b"\0\0" + b"".join(buffers)


def test_a_short_write_is_completed(local, monkeypatch):
    monkeypatch.setattr(os, "pwritev", lambda file, buffers, at: os.pwrite(file, buffers[0], at))
    local.create("file")
    local.write("file", 0, [b"one", b"two", b"three"])
    assert content(local, "file") == b"onetwothree"


async def test_a_job_runs_off_the_loop_and_its_error_comes_back(local):
    assert await run_job(local, threading.get_ident) != threading.get_ident()
    assert local.free_bytes() > 0
    with pytest.raises(FileNotFoundError):
        await run_job(local, lambda: local.size("missing"))


async def test_many_logs_share_a_disk_and_leave_nothing_behind(disk):
    stores = Stores(disk, Room(disk, 0), Turn(time.time), segment_bytes_max=2000)
    loop, before = asyncio.get_running_loop(), open_files()
    await stores.start()

    async def ask(method, *arguments):
        future = loop.create_future()
        method(*arguments, lambda answer=None: future.set_result(answer))
        return await future

    async def live(path):
        log = stores.log_of(await stores.create(path, 1, 1, None, Checkpoint(0, 0, b"", b"")))
        written = [entry(index) for index in range(1, 16)]
        for each in written:
            log.append([each])
            await ask(log.when_durable)
        assert await ask(log.read_entries, 1, 16, EVERYTHING) == written
        await ask(log.close)
        await stores.remove(path, keep=False)

    await asyncio.gather(*(live(f"replicas/{number}") for number in range(12)))
    assert (await stores.start(), stores._budget.used_bytes) == ([], 0)
    disk.release("journal")
    assert (disk.list_directory("replicas"), open_files()) == ([], before)


def test_a_power_cut_keeps_what_was_synced_and_does_anything_to_the_rest():
    def after_cut(seed):
        disk = SimulatedDisk(Random(seed))
        disk.create("file")
        disk.write("file", 0, [b"s"])
        disk.sync("file")
        disk.sync_directory("")
        disk.write("file", 1, [b"aa"])
        disk.write("file", 3, [b"bb"])
        disk.create("unsynced")
        disk.power_cut()
        return content(disk, "file"), disk.exists("unsynced")

    outcomes = [after_cut(seed) for seed in range(300)]
    assert outcomes == [after_cut(seed) for seed in range(300)]
    contents = {data for data, _ in outcomes}
    assert all(data.startswith(b"s") for data in contents)
    assert {b"s", b"saabb", b"saab", b"s\0\0bb", b"saa\0\0"} <= contents
    assert {exists for _, exists in outcomes} == {True, False}


async def test_a_stalled_disk_holds_jobs_and_a_dead_process_drops_them(simulated):
    simulated.latency_s, ran = (0, 0), []
    simulated.run(lambda: ran.append("dropped"), lambda *_: ran.append("reported"))
    simulated.process_died()
    simulated.stall()
    held = asyncio.ensure_future(run_job(simulated, lambda: ran.append("held")))
    for _ in range(10):
        await asyncio.sleep(0)
    assert ran == []
    simulated.resume()
    await held
    assert ran == ["held"]


async def test_power_can_fail_inside_a_job(simulated):
    cut, reported = asyncio.Event(), []
    simulated.cut_during_next_job(cut.set)
    simulated.run(
        lambda: [simulated.create(str(name)) for name in range(50)], lambda *_: reported.append(1)
    )
    await cut.wait()
    await run_job(simulated, lambda: simulated.create("after"))
    assert simulated.calls < 50 and reported == []


async def test_the_journal_does_not_wait_behind_other_jobs(local):
    gate, first = threading.Event(), asyncio.get_running_loop().create_future()
    others = [asyncio.ensure_future(run_job(local, gate.wait)) for _ in range(20)]
    await asyncio.sleep(0)
    local.run_first(gate.set, lambda *outcome: first.set_result(outcome))
    assert await first == (None, None) and all(await asyncio.gather(*others))
