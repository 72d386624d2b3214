"""The simulator's disk can be copied, and can fail one chosen call."""

from random import Random

import pytest

from tests.simulator.disk import SimulatedDisk


def disk_with(content):
    disk = SimulatedDisk(Random(1))
    disk.create("file")
    disk.write("file", 0, [content])
    return disk


def test_an_image_is_durable_and_shares_nothing_with_any_disk():
    original, other = disk_with(b"old"), SimulatedDisk(Random(2))
    image = original.copy()
    original.write("file", 0, [b"new"])
    other.restore(image)
    other.power_cut()
    assert other.read("file", 0, 3) == b"old"
    other.write("file", 0, [b"own"])
    original.restore(image)
    assert original.read("file", 0, 3) == b"old"


def test_a_chosen_call_fails_once_and_changes_nothing():
    disk = disk_with(b"data")
    disk.fail_next("read", path="another")
    disk.fail_next("rename")
    with pytest.raises(OSError, match="Input/output error"):
        disk.rename("file", "another")
    assert disk.read("file", 0, 4) == b"data"
    disk.rename("file", "another")
    with pytest.raises(OSError, match="Input/output error"):
        disk.read("another", 0, 4)
    assert not disk.is_failing
