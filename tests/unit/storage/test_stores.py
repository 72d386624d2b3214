"""Removing a replica and making another in its place."""

import asyncio
import time

import pytest

from broker.hosting.stores import Stores
from broker.storage.entry import Checkpoint
from broker.storage.room import Room
from broker.turn import Turn
from tests.unit.storage.harness import PATH, SEGMENT_BYTES, Replica


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_removal_whose_sync_failed_is_not_undone_by_a_power_cut(simulated, keep, is_replaced):
    Replica(simulated).create().append(1)
    simulated.random.choice = lambda fates: fates[0]  # All that is unsynced is lost.

    async def story():
        stores = Stores(simulated, Room(simulated, 0), Turn(time.time), SEGMENT_BYTES)
        await stores.start()
        simulated.fail_next("sync_directory")
        with pytest.raises(OSError, match="Input/output"):
            await stores.remove(PATH, keep)
        await (
            stores.create(PATH, 43, 0, None, Checkpoint(0, 0, b"", b""))
            if is_replaced
            else stores.remove(PATH, keep)
        )
        await stores.stop()
        simulated.power_cut()
        return [(await stores.open(path)).manifest.replica_id for path in await stores.start()]

    assert asyncio.run(story()) == ([43] if is_replaced else [])
