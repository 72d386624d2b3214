"""One real replica, on node "a". The test plays its peers, its disk and its clock."""

import msgpack

from broker.ranges import Ranges
from broker.replication import messages
from broker.replication.host import Tuning
from broker.replication.replica import Replica
from broker.replication.roster import FOUNDER, Member, Roster, Rule
from broker.storage.entry import COMMAND, Checkpoint, Entry
from tests.unit.clock import Clock
from tests.unit.replication.memory_log import MemoryLog

ELECTION_S = 0.15
CHECKPOINT_BYTES = 64 << 20
# How each message reads in a transcript. The numbers are the positions of its fields.
_WORDING = {
    messages.Append: "append {4} after {0}, commit {2}",
    messages.Snapshot: "snapshot at {0}, from byte {4}",
    messages.Resign: "resign",
    messages.Campaign: "campaign",
    messages.Retire: "retire",
    messages.Sleep: "sleep at {0}",
    messages.Accepted: "accepted {0}, missing {1}",
    messages.Rejected: "rejected {0}, try {1}",
    messages.SnapshotMore: "more from byte {1}",
    messages.PreVote: "pre-vote?",
    messages.PreVoted: "pre-voted",
    messages.Vote: "vote?",
    messages.Voted: "voted",
    messages.Fetch: "fetch #{0} {2}",
    messages.Fetched: "bodies #{0} {1}",
}


def roster(voters="abc", learners="", rule=Rule.MAJORITY, copies_min=0):
    members = {node: Member(FOUNDER, node in voters) for node in voters + learners}
    return Roster(rule, members, copies_min)


def entries(after, terms):
    """One entry of each of these terms. Its command is "index.term"."""
    numbered = enumerate(terms, after + 1)
    return [Entry(i, term, COMMAND, 0, 0, b"%d.%d" % (i, term), b"") for i, term in numbered]


class Machine:
    """Its state is the commands that it has applied."""

    freed_bytes = 0

    def __init__(self):
        self.applied, self.live = [], Ranges()

    def apply(self, entry):
        self.applied.append(entry.command.decode())
        return len(self.applied)

    def freeze(self):
        state = msgpack.packb((self.applied, list(self.live)))
        return lambda: state, len

    def load(self, state):
        self.applied, live = msgpack.unpackb(state)
        self.live = Ranges.of(live)


class Driver(Clock):
    """The replica's host. Its log starts with one durable entry for each of `terms`."""

    node_id = "a"

    def __init__(self, members=None, terms=(), checkpoint_index=0, eager=False):
        super().__init__()
        config = (members or roster()).encode()
        start = Checkpoint(checkpoint_index, min(checkpoint_index, 1), config, b"")
        self.log = MemoryLog(FOUNDER, start, entries(checkpoint_index, terms))
        self.machine = Machine()
        self.events, self._sent, self._down = [], [], set()
        self.replica = Replica(self, self.log, self.machine, Tuning(CHECKPOINT_BYTES, eager))

    # What a test does.

    def hear(self, node, kind, *fields, term=None, replica_id=FOUNDER):
        term = self.log.term if term is None else term
        self.replica.receive(node, (kind.kind, term, replica_id, *fields))

    def hear_append(self, node, term, after, terms=(), commit=0, fetch=True):
        """`after` is the index and the term of the entry before the new ones."""
        self.hear(node, messages.Append, *after, commit, fetch, entries(after[0], terms), term=term)

    def hear_snapshot(self, node, term, index, live=()):
        state, config = msgpack.packb((["snapshot"], list(live))), self.replica.roster.encode()
        self.hear(node, messages.Snapshot, index, term, config, len(state), 0, state, term=term)

    def hear_accepted(self, nodes, index, missing=0):
        for node in nodes:
            self.hear(node, messages.Accepted, index, missing)

    def link(self, node, up):
        (self._down.discard if up else self._down.add)(node)
        self.replica.on_peer(node, up)

    def said(self, to=None):
        """End the turn, and take what has been sent since the last call."""
        self.wait()
        sent, self._sent = self._sent, []
        return [f"{node}: {text}" for node, text in sent if to in (None, node)]

    def lead(self, awaited=""):
        """Begin to lead the next term, whose first entry is then on no disk."""
        self.log.set_vote(self.log.term + 1, self.node_id)
        self.log.sync()
        self.replica.lead(dict.fromkeys(awaited, FOUNDER))
        return self.replica.leader

    def establish(self, awaited=""):
        """Lead, with the term's first entry committed and on every disk."""
        leader = self.lead(awaited)
        self.log.sync()
        self.hear_accepted(self.replica.peers, self.log.last_index)
        assert leader.established
        self.said()
        self.events.clear()
        return leader

    # What the replica asks of its host.

    def send(self, node, message):
        number, _, _, *fields = message
        kind = messages.BY_KIND[number]
        if kind in (messages.Append, messages.Fetched):
            fields[-1] = [each[0] for each in fields[-1]]
        elif kind == messages.Fetch:
            fields[-1] = list(Ranges(fields[-1]))
        self._sent.append((node, _WORDING[kind].format(*fields)))

    def between(self, low, high):
        return low

    def run(self, callback, *args):
        callback(*args)

    def guard(self, callback):
        return callback

    def offload(self, job, done):
        self.soon(lambda: done(job()))

    def reachable(self, node):
        return node not in self._down

    def announced_leader(self):
        return None

    def on_established(self):
        self.events.append("established")

    def on_deposed(self):
        self.events.append("deposed")

    def on_change(self):
        self.events.append("changed")

    def on_masterless(self):
        self.events.append("masterless")

    def on_bodies(self):
        self.events.append("bodies")

    def is_damaged_elsewhere(self):
        return False

    def on_retired(self):
        self.events.append("retired")

    def on_sleep(self, note):
        self.events.append(f"asleep with {note}")
        return True
