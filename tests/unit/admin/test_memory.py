"""The memory alarm, and the limits that it finds."""

import gc
import sys

import pytest

from broker.admin.memory import MemoryAlarm, cgroup_limits, reclaim, resident_bytes

MIB = 1 << 20
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it relies on malloc_trim")


@needs_linux
def test_garbage_does_not_keep_the_alarm_on():
    reclaim()
    limit = resident_bytes() + 32 * MIB
    cycle = [b"x" * (64 * MIB)]
    cycle.append(cycle)
    assert MemoryAlarm(limit).is_raised()
    gc.disable()
    try:
        del cycle
        assert not MemoryAlarm(limit).is_raised()
    finally:
        gc.enable()


@needs_linux
def test_input_that_waits_does_not_keep_the_alarm_on():
    reclaim()
    limit = resident_bytes() + 32 * MIB
    held = b"x" * (64 * MIB)
    assert not MemoryAlarm(limit, lambda: len(held)).is_raised()


def limits_of(tmp_path, membership, root, filesystem, files):
    (tmp_path / "cgroup").write_text(f"3:cpu:/other\n{membership}\n")
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:2 {root} {tmp_path}/sys rw - {filesystem}\n"
    )
    for name, text in files.items():
        (path := tmp_path / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return sorted(cgroup_limits(tmp_path))


def test_limits_of_parents_count_in_version_2(tmp_path):
    files = {
        "slice/unit/memory.max": "max",
        "slice/unit/memory.high": 700,
        "slice/memory.max": 500,
        "slice/sibling/memory.max": 1,
    }
    assert limits_of(tmp_path, "0::/slice/unit", "/", "cgroup2 cgroup2 rw", files) == [500, 700]


def test_limits_of_parents_count_in_version_1(tmp_path):
    files = {"pod/box/memory.limit_in_bytes": 900, "pod/memory.limit_in_bytes": 500}
    found = limits_of(tmp_path, "4:memory:/pod/box", "/", "cgroup cgroup rw,memory", files)
    assert found == [500, 900]


def test_a_container_sees_only_its_own_part_of_the_tree(tmp_path):
    files = {"memory.limit_in_bytes": 500}
    found = limits_of(tmp_path, "4:memory:/pod/box", "/pod/box", "cgroup cgroup rw,memory", files)
    assert found == [500]


def test_a_system_without_control_groups_has_no_such_limit(tmp_path):
    assert not list(cgroup_limits(tmp_path))
