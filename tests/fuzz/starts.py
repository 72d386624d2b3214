"""A whole node that starts on a changed journal, or a changed file of rows."""

import asyncio
from contextlib import suppress
from functools import cache

from broker.client import BrokerError, ConnectionFailed, connect
from broker.storage.errors import StorageError
from broker.storage.journal_files import INDEX
from broker.storage.row_file import PATH, SEAL
from tests.fuzz.edits import Edits
from tests.fuzz.frames import contents, damage, forge_document, forge_frame
from tests.simulator.cluster import PASSWORD, USER, simulate

JOURNAL_FILE = "journal/0000000001.journal"
ROW_NUMBER_BYTES = 8
DORMANT_AFTER_S = 5
# Each queue's messages. Those that `_written` has had acked must never be seen again.
HELD = {
    "empty": [],
    "asleep": [b"asleep 1", b"asleep 2"],
    "emptied": [],
    "filled": [b"filled 1"],
    "woken": [b"woken 1", b"woken 2"],
    "new": [b"new 1", b"new 2"],
}


def start(data):
    """Each queue has exactly its messages, or is refused. Returns how many were served."""
    edits = Edits(data)
    # Without the index or the seal too, a file's lost end looks as if it had never been written.
    paths = [edits.pick([JOURNAL_FILE, JOURNAL_FILE, INDEX]), edits.pick([PATH, PATH, SEAL])]
    changed = set()
    served = _start_after(lambda disk: changed.update(damage(disk, paths, edits)))
    assert served == {name: HELD[name] for name in served}, f"it served {served}"
    assert served == HELD or changed - {INDEX, SEAL}
    return len(served)


def journal_forged(data):
    return _forged(Edits(data), JOURNAL_FILE, INDEX, 0)


def rows_forged(data):
    return _forged(Edits(data), PATH, SEAL, ROW_NUMBER_BYTES)


def _forged(edits, path, document, plain_bytes):
    """The checksums hold, so the node may believe anything. It must only refuse cleanly."""

    def forge(disk):
        if edits.one_in(6):
            forge_document(disk, document, edits)
        elif edits.below(64):
            forge_frame(disk, path, edits, plain_bytes)

    return len(_start_after(forge, may_fence=True))


def _start_after(change, may_fence=False):
    """The bodies in each queue that serves. The simulator fails on a traceback or a spin."""
    image, served = _written(), {}

    async def tell(cluster):
        if may_fence:  # An entry that makes no sense stops its own queue, and the log says why.
            cluster.expect_traceback("fenced this node's replica|giving up the lead")
        cluster.restore_directory("a", image)
        change(cluster["a"].disk)
        with suppress(StorageError):
            await cluster.start("a")
            await asyncio.sleep(1)
            with suppress(ConnectionFailed, BrokerError):
                async with await connect(f"broker://{USER}:{PASSWORD}@a/", timeout=2) as client:
                    await asyncio.gather(*(read(client.queue(name)) for name in HELD))
        assert not cluster.logged("internal_error")

    async def read(queue):
        bodies = []
        with suppress(BrokerError):
            await queue.show()
            while len(bodies) < 9 and (message := await queue.get()):
                bodies.append(message.body)
            served[queue.name] = bodies
        if bodies:
            served[queue.name] = bodies

    simulate(tell, seed=2, nodes=1, started=False, dormant_after_s=DORMANT_AFTER_S)
    return served


@cache
def _written():
    """The directory of a node that was killed a few seconds after its last change."""

    async def tell(cluster):
        async def until_dormant(*names):
            for name in names:
                await cluster.until_shown(name, dormant=True)

        async def ack_one(name):
            async with await cluster.client() as getter:
                await (await getter.queue(name).get()).ack()

        client = await cluster.client()
        for name in "empty", "asleep", "filled", "woken":
            await client.declare_queue(name, type="classic" if name == "filled" else "quorum")
        await client.queue("asleep").publish_many(HELD["asleep"])
        await client.queue("woken").publish_many([b"acked", HELD["woken"][0]])
        await until_dormant("empty", "asleep", "filled", "woken")
        await client.queue("filled").publish_many(HELD["filled"])
        await until_dormant("filled")
        await (await client.declare_queue("emptied")).publish(b"acked")
        await ack_one("emptied")
        await until_dormant("emptied")
        await ack_one("woken")
        await client.queue("woken").publish(HELD["woken"][1])
        await (await client.declare_queue("new")).publish_many(HELD["new"])
        await asyncio.sleep(DORMANT_AFTER_S - 1)
        cluster.kill("a")

    disk = simulate(tell, seed=1, nodes=1, dormant_after_s=DORMANT_AFTER_S)["a"].disk
    assert contents(disk).keys() == {JOURNAL_FILE, INDEX, PATH, SEAL}
    return disk.copy()
