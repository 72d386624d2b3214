"""Watches every replica of every group, and ends the run at the first breach of safety."""

import zlib
from collections import Counter, defaultdict
from contextlib import ExitStack
from unittest.mock import patch

from broker.metadata.shared_state import SharedState
from broker.replication import messages
from broker.replication.replica import Replica
from broker.sessions.subscription import QueueSubscription
from tests.simulator.loop import current_host

# Encoding a whole state is slow, so it is compared at every so many entries.
STATE_INTERVAL = 8


class History:
    """All that one group has ever promised."""

    def __init__(self):
        self.leaders = {}  # term: (node, replica id)
        self.votes = {}  # (term, node, replica id): candidate
        self.entries = {}  # (index, term): (term of the entry before, digest)
        self.committed = {}  # index: term
        self.commit_index_by_term = {}
        self.states = {}  # (index, term): digest
        # Entries that skipped the fsync by design; a power cut may take them back.
        self.volatile_from = None
        self.snapshots_installed = 0

    def forget_from(self, index):
        self.committed = {at: term for at, term in self.committed.items() if at < index}
        self.commit_index_by_term = {
            term: min(at, index - 1) for term, at in self.commit_index_by_term.items()
        }


def _node_of(part):
    return part._links._events


def reconciler_of(replica):
    return _node_of(replica.host).reconcilers.of(replica.host)


def group_of(replica):
    """A node that was reset founds another cluster, whose groups have the same numbers."""
    return _node_of(replica.host).metadata.identity.cluster_id, replica.host.group


def _digest(entry):
    return entry.kind, entry.first, entry.size, zlib.crc32(entry.payload, zlib.crc32(entry.command))


class Invariants:
    def __init__(self, loop):
        self.histories = defaultdict(History)
        # By queue, how often a consumer has gone and left its node to requeue what it held.
        self.desertions = Counter()
        self._loop = loop

    def watching(self):
        stack = ExitStack()
        for name in ("lead", "append", "truncate", "commit", "install", "force_sole"):
            watched = self._watched(getattr(Replica, name), getattr(self, f"_before_{name}"))
            stack.enter_context(patch.object(Replica, name, watched))
        construct, apply_shared = Replica.__init__, SharedState._apply
        close, send = QueueSubscription.close, Replica.send

        def check_and_send(replica, node, message):
            if (kind := message.kind) in (messages.Vote.kind, messages.Voted.kind):
                self._before_vote(replica, self.histories[group_of(replica)], node, kind)
            send(replica, node, message)

        def construct_and_watch(replica, *arguments, **options):
            construct(replica, *arguments, **options)
            if replica.host.group > 0:
                self._watch_queue(replica)

        def apply_and_compare(shared, index, command):
            result = apply_shared(shared, index, command)
            if result is not None:
                self._compare_shared(shared)
            return result

        def count_and_close(subscription, *arguments, **options):
            self.desertions[subscription.queue_id] += bool(subscription.held)
            close(subscription, *arguments, **options)

        stack.enter_context(patch.object(Replica, "send", check_and_send))
        stack.enter_context(patch.object(QueueSubscription, "close", count_and_close))
        stack.enter_context(patch.object(Replica, "__init__", construct_and_watch))
        stack.enter_context(patch.object(SharedState, "_apply", apply_and_compare))
        return stack

    def forgive(self, group):
        """An operator accepted a loss, so the group's past no longer binds it."""
        self.histories.pop(group, None)

    def _watched(self, method, check):
        def watched(replica, *arguments, **options):
            check(replica, self.histories[group_of(replica)], *arguments, **options)
            return method(replica, *arguments, **options)

        return watched

    def _require(self, holds, replica, breach):
        # Not raised: the node would catch it, and fence the replica.
        if not holds:
            place = f"group {replica.host.group} on {current_host().name} at {self._loop.now:.4f}"
            self._loop.fail(AssertionError(f"{place}: {breach}"))

    def _before_lead(self, replica, history, awaited=None):
        log, who = replica.log, (replica.host.node_id, replica.log.replica_id)
        self._require(log.term not in history.leaders, replica, f"term {log.term} is led twice")
        history.leaders[log.term] = who
        if history.volatile_from is not None:
            history.forget_from(max(history.volatile_from, log.last_index + 1))
            history.volatile_from = None
        # Votes can arrive late, so a leader answers only for the terms before its own.
        earlier = [at for term, at in history.commit_index_by_term.items() if term < log.term]
        index = max(earlier, default=0)
        holds = index < log.first_index or log.term_at(index) == history.committed[index]
        self._require(holds, replica, f"term {log.term}'s leader lacks committed entry {index}")

    def _before_vote(self, replica, history, node, kind):
        log, own = replica.log, replica.host.node_id
        candidate = own if kind == messages.Vote.kind else node
        first = history.votes.setdefault((log.term, own, log.replica_id), candidate)
        self._require(first == candidate, replica, f"voted twice in term {log.term}")

    def _before_append(self, replica, history, entries, sync=True):
        previous_term = replica.log.last_term
        for entry in entries:
            facts = previous_term, _digest(entry)
            first = history.entries.setdefault((entry.index, entry.term), facts)
            self._require(first == facts, replica, f"logs differ at or before {entry[:2]}")
            previous_term = entry.term
        if not sync and history.volatile_from is None:
            history.volatile_from = entries[0].index

    def _before_truncate(self, replica, history, from_index):
        committed = history.committed.get(from_index)
        # A leader of an earlier term may still overwrite a copy that did not count.
        bound = any(
            term <= replica.log.term and at >= from_index
            for term, at in history.commit_index_by_term.items()
        )
        undone = bound and committed == replica.log.term_at(from_index)
        self._require(not undone, replica, f"committed entry {from_index} is truncated")

    def _before_commit(self, replica, history, index):
        log = replica.log
        for at in range(replica.commit_index + 1, index + 1):
            term = log.term_at(at)
            first = history.committed.setdefault(at, term)
            self._require(first == term, replica, f"entry {at} commits in {first} and {term}")
        if replica.leader and index > replica.commit_index:
            history.commit_index_by_term[log.term] = index

    def _before_install(self, replica, history, snapshot):
        history.snapshots_installed += 1
        committed = history.committed.setdefault(snapshot.index, snapshot.term)
        self._require(committed == snapshot.term, replica, "a snapshot contradicts a commit")
        goes_back = snapshot.index < replica.commit_index
        self._require(not goes_back, replica, "a snapshot takes the commit index back")

    def _before_force_sole(self, replica, history, incarnation, epoch=0, state_index=0):
        self.forgive(group_of(replica))

    def _compare_shared(self, shared):
        """RAM nodes have no replica of the catalog, so it is watched where it is applied."""
        node = _node_of(shared._spreader)
        history = self.histories[node.metadata.identity.cluster_id, shared.group]
        state = zlib.crc32(shared.freeze()[0]())
        if history.states.setdefault(shared.index, state) != state:
            place = f"group {shared.group} on {current_host().name}"
            self._loop.fail(AssertionError(f"{place}: its state at {shared.index} differs"))

    def _watch_queue(self, replica):
        machine, apply = replica.machine, replica.machine.apply

        def apply_and_compare(entry):
            history, key = self.histories[group_of(replica)], (entry.index, entry.term)
            committed = history.committed.get(entry.index, entry.term)
            digest = _digest(entry)
            appended = history.entries.get(key, (None, digest))[1]
            same = (committed, appended) == (entry.term, digest)
            self._require(same, replica, f"applies another entry {entry.index} than its peers")
            result = apply(entry)
            if entry.index % STATE_INTERVAL == 0:
                state = zlib.crc32(machine.freeze()[0]())
                same = history.states.setdefault(key, state) == state
                self._require(same, replica, f"its state at {entry.index} differs from its peers'")
            return result

        machine.apply = apply_and_compare
