"""A real queue leader over real state. The test plays the clients' nodes, the log and the clock.

A message is named by its body, one letter. A consumer is named by its node and its id, as "x1".
"""

import msgpack

from broker.protocol.message import encode_route, pack_messages, unpack_messages
from broker.protocol.properties import Properties, encode_properties, inspect_properties
from broker.protocol.tables import split_table
from broker.queues import wire
from broker.queues.leader.leader import QueueLeader
from broker.queues.marks import marks_of
from broker.queues.replicated import commands
from broker.queues.replicated.state import QueueState
from broker.queues.settings import QueueSettings
from broker.ranges import Ranges
from broker.records import flatten, members_of
from broker.storage.entry import COMMAND, NUMBER_BITS, Bodies, Entry
from tests.unit.clock import Clock

_COMMANDS = members_of(commands.Command)


class Driver(Clock):
    """The leader's host. What the leader proposes stays uncommitted until `commit`."""

    def __init__(self, auto_delete=False, after=None, **settings):
        super().__init__()
        self.settings = after.settings if after else QueueSettings(**settings)
        self.state = after.state if after else QueueState()
        self.records = after.records if after else []
        self._term = after._term + 1 if after else 1
        self._next_number = self._term << NUMBER_BITS
        self._auto_delete = auto_delete
        self.missing = Ranges()
        self.letters_are_stuck = self.is_stale = self.has_ended = self.has_restarted = False
        self.has_room = self.is_cached = True
        self.down, self.gone, self.unaware = set(), set(), set()
        self.reads, self.syncs = [], []
        self._proposals, self._sent = [], []
        self._published = self._serial = 0
        if after:
            self._now, self._published = after._now, after._published
            self.down, self.unaware = after.down, after.unaware
            self.has_restarted = after.has_restarted
        self.leader = QueueLeader(self, self.state, "queue 'q'", auto_delete)
        assert self.leader.backlog.inherit()
        self.leader.start()

    # What a test does.

    def fail_over(self):
        """The next term's driver. What was uncommitted is lost."""
        return Driver(self._auto_delete, after=self)

    def publish(self, bodies, *, first=None, previous=None, epoch=1, resent_below=0, **properties):
        """From node "p", as the next link of its chain unless the arguments say otherwise."""
        first = first or self._published + 1
        previous = first - 1 if previous is None else previous
        encoded = encode_properties(Properties(**{"delivery_mode": 2} | properties))
        traits = inspect_properties(encoded)
        marks = [(len(bodies), marks_of(traits, split_table(traits.headers)))]
        payload = pack_messages([(encode_route("", "q"), encoded, b.encode()) for b in bodies])
        origin, self._published = (b"p", (0, epoch), previous, 1, None), first + len(bodies) - 1
        bounds, sizes = (first, self._published + 1), [1] * len(bodies)
        self.hear("p", wire.Publish(origin, bounds, resent_below, sizes, marks, payload))

    def fill(self, bodies, **properties):
        """Publish and commit, and leave the confirm out of the transcript."""
        self.publish(bodies, **properties)
        self.commit()
        self._sent.remove(("p", f"confirmed {self._published}"))

    def attach(self, consumer, **options):
        self.hear(consumer[0], wire.Attach(self._options(consumer, **options)))

    def consume(self, consumer, **options):
        """Attach and commit, and leave the answer out of the transcript."""
        self.attach(consumer, **options)
        self.commit()
        self._sent.remove((consumer, "attached"))

    def claim(self, consumer, held, **options):
        claims = [(self._options(consumer, **options), self.numbers(held).bounds)]
        self.hear(consumer[0], wire.Claim(claims))

    def ack(self, consumer, bodies):
        self._serial += 1
        acks = [(int(consumer[1]), self.numbers(bodies).bounds)]
        self.hear(consumer[0], wire.Ack(self._serial, acks))

    def settle(self, consumer, how, bodies, delay_ms=None):
        self._serial += 1
        fields = int(consumer[1]), how, self.numbers(bodies).bounds, delay_ms
        self.hear(consumer[0], wire.Nack(self._serial, *fields))

    def tell(self, consumer, kind, *fields):
        self.hear(consumer[0], kind(int(consumer[1]), *fields))

    def hear(self, node, message):
        self.leader.receive(node, message)

    def link(self, node, up):
        (self.down.discard if up else self.down.add)(node)
        self.leader.on_peer(node, up)

    def commit(self, after_s=0):
        """Commit what has been proposed by then, and whatever that leads to."""
        self.wait(after_s)
        while self._proposals:
            entry, on_applied = self._proposals.pop(0)
            result = self.state.apply(entry)
            if on_applied:
                on_applied(result)
            self.wait()

    def said(self):
        """End the turn, and take what has been sent since the last call."""
        self.wait()
        sent, self._sent = self._sent, []
        return [f"{to}: {text}" for to, text in sent]

    @property
    def proposed(self):
        self.wait()
        return [
            _COMMANDS[msgpack.unpackb(entry.command)[0]].__name__ for entry, _ in self._proposals
        ]

    @property
    def queued(self):
        return self.bodies(self.state.queued)

    @property
    def dead_letters(self):
        return self.bodies(self.state.outbox.messages)

    def _by_number(self):
        return {
            number: body.decode()
            for record in self.records
            for number, (_, _, body) in enumerate(unpack_messages(record.payload), record.first)
        }

    def bodies(self, numbers):
        return "".join(map(self._by_number().get, numbers))

    def numbers(self, bodies):
        return Ranges.of(number for number, body in self._by_number().items() if body in bodies)

    @staticmethod
    def _options(
        consumer, subscribed=True, prefetch=0, auto_ack=False, exclusive=False, priority=0
    ):
        return int(consumer[1]), subscribed, prefetch, auto_ack, exclusive, priority

    # What the leader asks of its host.

    def send(self, node, message):
        self._sent.append(self._words(node, message))

    def _words(self, node, message):
        match message:
            case wire.Published(_, _, last, refused, unknown):
                text = f"confirmed {last}"
                text += f", refused {list(Ranges(refused))}" if refused else ""
                return node, text + (f", unknown {list(Ranges(unknown))}" if unknown else "")
            case wire.Resend(_, _):
                return node, "resend"
            case wire.Recall():
                return node, "recall"
            case wire.Settled(_):
                return node, "settled"
            case wire.Attached(consumer, None, lost):
                without = f" without {self.bodies(Ranges(lost))}" if lost else ""
                return f"{node}{consumer}", "attached" + without
            case wire.Attached(consumer, (_, reason), _):
                return f"{node}{consumer}", reason
            case wire.Detached(consumer, has_ended):
                return f"{node}{consumer}", "detached" + (", queue ended" if has_ended else "")
            case wire.Deliver(consumer, _, _, deliveries):
                words = [
                    body.decode() + (" again" if delivery.redelivered else "")
                    for delivery in deliveries
                    for _, _, body in delivery.messages
                ]
                return f"{node}{consumer}", ", ".join(words) or "nothing"
        raise ValueError(f"no wording for {message}")

    def propose(self, command, on_applied=None, *, payload=b"", size=0, sync=True):
        first = self._next_number if size else 0
        self._next_number += size
        entry = Entry(0, self._term, COMMAND, first, size, msgpack.packb(flatten(command)), payload)
        self._proposals.append((entry, on_applied))
        self.syncs.append(sync)
        if size:
            self.records.append(Bodies(first, size, payload))

    def cached_bodies(self, number):
        found = (each for each in self.records if 0 <= number - each.first < each.size)
        return next(found, None) if self.is_cached else None

    def read_bodies(self, wanted, done):
        self.reads.append(done)

    def keep_cached_from(self, number):
        """There is no cache to trim."""

    def wall_ms(self):
        return 1_000_000 + round(self.now() * 1000)

    def may_have_forgotten(self):
        return self.has_restarted

    def reachable(self, node):
        return node not in self.down

    def is_gone(self, node):
        return node in self.gone

    def may_be_unaware(self, node):
        return node in self.unaware

    def may_lack_a_policy(self):
        return False

    def hears_everyone(self):
        return self.down <= self.gone

    def may_be_stale(self):
        return self.is_stale

    def take_room(self, body_bytes):
        return self.has_room

    def queue_exists(self, queue_id):
        return True

    def on_dead_letters(self):
        """Nothing moves them, so they stay in the outbox."""

    def on_tombstone(self):
        self.has_ended = True
