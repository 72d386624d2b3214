from random import Random

import pytest

from broker.storage.local_disk import LocalDisk
from tests.simulator.disk import SimulatedDisk
from tests.unit.storage.harness import Replica


@pytest.fixture
def simulated():
    return SimulatedDisk(Random(1))


@pytest.fixture
def local(tmp_path):
    disk = LocalDisk(tmp_path / "data")
    yield disk
    disk.close()


@pytest.fixture(params=["simulated", "local"])
def disk(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def replica(disk):
    return Replica(disk).create()
