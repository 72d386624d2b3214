"""A journal of several replicas, damaged while its node is down, and then replayed twice."""

from functools import cache
from itertools import count
from random import Random
from unittest.mock import patch

from broker.storage.errors import Damaged
from broker.storage.journal_files import INDEX
from broker.storage.store import remove_replica
from tests.fuzz.edits import Edits
from tests.fuzz.frames import contents, damage, frames_in
from tests.simulator.disk import SimulatedDisk
from tests.unit.storage.harness import Node, Replica, numbers_of

ENDINGS = "idle", "killed", "rolling over", "rolled over"
PATHS = [f"replicas/{number}" for number in range(1, 6)]
ABSENT, DAMAGED = "absent", "damaged"


def journal(data):
    """Returns "damaged", "trimmed" or "intact". There is no fourth outcome."""
    edits, disk = Edits(data), SimulatedDisk(Random(1))
    image, history, indexed = _written(edits.pick(ENDINGS))
    disk.restore(image)
    original = contents(disk)
    changed = damage(disk, list(original), edits)
    newest = max(original.keys() - {INDEX})
    start, end, _ = frames_in(original[newest])[-1]
    ends_whole = contents(disk).get(newest, b"")[start:end] == original[newest][start:end]
    # What nothing that is left can vouch for looks as if it had never been written.
    if INDEX in changed and len(changed) > 1:
        possible = history
    else:
        possible = history[-1:] if ends_whole else history[indexed:]

    with _markers("second"):
        node = Node(disk).start()
        found = _read_all(node)
        for path, state in found.items():
            allowed = [states[path] for states in possible] + [DAMAGED] * bool(changed - {INDEX})
            if changed and history[-1][path] == ABSENT:
                # If only the news of its removal is lost, it returns as it last was.
                allowed += [states[path] for states in history if states[path] != ABSENT][-1:]
            assert state in allowed, f"{path} came back as {str(state)[:200]}"
        node.idle()  # This replaces a damaged file, which must not clear those that it cost.
        disk.power_cut()
        again = _read_all(node.start())
        for path, state in found.items():
            assert again[path] == state or (state, again[path]) == (DAMAGED, history[-1][path])
            if again[path] == DAMAGED:
                _check_salvage(Replica(node, path=path), history)
    return (
        "damaged" if DAMAGED in found.values() else "trimmed" if found != history[-1] else "intact"
    )


def _markers(word):
    markers = (f"{word}{serial:02}" for serial in count())
    return patch("secrets.token_urlsafe", lambda size: next(markers))


def _state(replica):
    log, entries = replica.log, replica.entries()
    assert replica.readable(numbers_of(entries)) == numbers_of(entries)
    return log.replica_id, log.term, log.vote, entries


def _read_all(node):
    found = dict.fromkeys(PATHS, ABSENT)
    for path in node.replay.paths:
        try:
            found[path] = _state(Replica(node, path=path).open())
        except Damaged:
            found[path] = DAMAGED
    return found


def _check_salvage(replica, history):
    states = [each[replica.path] for each in history if each[replica.path] != ABSENT]
    written = {entry for *_, entries in states for entry in entries}
    assert all(each in written or not each.command for each in _state(replica.salvage())[-1])


@cache
def _written(ending):
    """The disk, the replicas' states after each step, and the last step that the index covers."""
    disk, history = SimulatedDisk(Random(1)), [dict.fromkeys(PATHS, ABSENT)]

    def note(replica, *, entries=None, state=None):
        """Without reading the log, which would move its changes out of the journal."""
        node.settle()
        log = replica.log
        if entries is None:
            entries = entries_of(replica)[: log.last_index]
        history.append(history[-1] | {replica.path: state or (42, log.term, log.vote, entries)})

    def entries_of(replica):
        return [] if (state := history[-1][replica.path]) == ABSENT else state[-1]

    def append(replica, write=Replica.append):
        note(replica, entries=entries_of(replica) + write(replica, 1, replica.log.term))

    with _markers("marker"):
        node = Node(disk).start()
        alone, spilled, stopped, deleted, late = (Replica(node, path=path) for path in PATHS)
        for replica in alone, spilled, stopped, deleted:
            note(replica.found())
            append(replica)
        append(spilled, Replica.write)
        for replica in stopped, spilled, alone, deleted:
            append(replica)
        stopped.close()
        deleted.close()
        remove_replica(disk, deleted.path)
        node.journal.forget(deleted.path)
        note(deleted, state=ABSENT)
        if ending.startswith("roll"):
            node.journal._roll_over()
            # A pause, as after a shortage, keeps both files.
            node.journal._is_paused = ending == "rolling over"
            node.settle()
        else:
            node.idle()
        indexed = len(history) - 1
        note(late.found())
        for replica in alone, spilled:
            replica.log.set_vote(2, "b")
            note(replica)
            replica.log.truncate(replica.log.last_index)
            note(replica)
            append(replica)
            append(late)
        if ending == "idle":
            node.idle()
            indexed = len(history) - 1
    assert len(contents(disk)) == 2 + (ending == "rolling over")
    return disk.copy(), history, indexed
