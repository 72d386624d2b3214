"""Random histories: a state restored from any checkpoint goes on exactly as the original."""

import random
from array import array

import pytest

from broker.queues.replicated import commands
from broker.queues.replicated.admission import Limit
from broker.queues.replicated.columns import Columns
from broker.queues.replicated.dedup import digest_of
from broker.queues.replicated.state import QueueState
from broker.ranges import Ranges
from tests.unit.queues.driver import Driver

MARKS = [
    {},
    {},
    {"transient": 1},
    {"priority": 1},
    {"priority": 2, "ttl": 5},
    {"ttl": 0},
    {"blind": 1},
]
MARKS += [{"delayed": 1}, {"keyed": 1}, {"delayed": 1, "keyed": 1, "ttl": 7}]


def key_of(number):
    return number % 13 + 1


def columns_for(draw, numbers):
    """A message is first due at its own number, so that a misplaced value shows."""
    ids = [digest_of(draw.choice([None, b"%d" % draw.randrange(150)])) for _ in numbers]
    return Columns(
        window_ms=8,
        ids=draw.choice([b"", b"".join(ids)]),
        dues=array("q", numbers).tobytes(),
        keys=array("Q", map(key_of, numbers)).tobytes(),
    )


def enqueue(queue, draw, sizes):
    name = draw.choice([b"p", b"q"])
    known = queue.state.producers.by_id.get(name)
    epoch, previous, highest = (0, 0), 0, 0
    if known:
        epoch, previous, highest = known.epoch, known.chain_end, known.highest
    if draw.random() < 0.3:  # A resend, now and then from a stale sender.
        epoch, previous = (0, epoch[1] + draw.choice([1, 1, -1])), 0
    start = previous + draw.randint(1, 3) if previous else max(1, highest - draw.randrange(9))
    marks = [(draw.randint(1, 60), draw.choice(MARKS)) for _ in range(draw.randint(1, 3))]
    own = [draw.randrange(50) for count, _ in marks for _ in range(count)]
    sizes.update(enumerate(own, queue.next_number))
    limit = Limit(len(queue.state.queued) + 40, queue.state.queued_bytes + 900, draw.random() < 0.5)
    return queue.enqueue(
        start,
        start + len(own),
        producer=name,
        epoch=epoch,
        previous=previous,
        lowest=max(1, start - 20),
        time_ms=len(queue.entries) // 3,
        sizes=own,
        marks=marks,
        limit=draw.choice([None, None, limit]),
        seen=draw.random() < 0.3,
        columns=columns_for(draw, range(queue.next_number, queue.next_number + len(own))),
    )


def other_command(queue, draw, postponed):
    def some(pool):
        return Ranges.of(n for n in pool.head(draw.randrange(250)) if draw.random() < 0.9).bounds

    live, outbox = queue.state.live, queue.state.outbox.messages
    letters = queue.state.outbox.numbers
    choices = [
        lambda: (commands.Remove, some(live)),
        lambda: (commands.Return, some(live)),
        lambda: (commands.Seen, some(live)),
        lambda: (commands.DeadLetter, some(live), "rejected", len(queue.entries)),
        lambda: (commands.Moved, some(outbox), some(outbox)),
        lambda: (commands.LettersLeft, some(letters)),
        lambda: (commands.Purge, draw.randrange(20), some(live), some(letters)),
        lambda: (commands.Discard, draw.randrange(20), some(live)),
        lambda: (commands.Lose, some(live)),
        lambda: (commands.SetAudience, ["a"], ["a", len(queue.entries)], True, ["b"]),
        lambda: (commands.Forget, [b"q"]),
        lambda: (commands.Postpone, some(live), 1000 + len(queue.entries)),
        lambda: (commands.ForgetIds, len(queue.entries) // 3 - draw.randrange(3)),
        lambda: (commands.Persist,),
    ]
    kind, *fields = draw.choice(choices)()
    if kind == commands.Postpone:
        postponed.update(dict.fromkeys(Ranges(fields[0]), fields[1]))
    return queue.apply(kind, *fields)


UNSTORED = "freed_bytes", "_term", "_now", "_expired"


def content(value):
    """All that an object holds, found without the help of its own `dump`."""
    if isinstance(value, dict):
        return [(key, content(each)) for key, each in value.items()]
    names = getattr(value, "__dict__", None) or getattr(value, "__slots__", None)
    if not names:
        return value
    return {name: content(getattr(value, name)) for name in names if name not in UNSTORED}


def cell(state, column, number):
    page = state.table.pages[number // 1024]
    return getattr(page, column)[number - page.start]


def check_consistent(state, sizes, postponed):
    assert state.live == state.queued | state.outbox.messages
    assert not state.queued & state.outbox.messages
    assert state.queued_bytes == sum(sizes[number] for number in state.queued)
    assert state.outbox_bytes == sum(sizes[number] for number in state.outbox.messages)
    parcels = list(state.outbox.parcels_of(state.outbox.numbers))
    assert parcels == state.outbox.dump()[1]
    assert sorted(n for p in parcels for n in range(p.start, p.stop)) == list(state.outbox.messages)
    flags = state.seen, state.transient, state.delayed, state.keyed, state.blind
    for facts in *flags, *state.priorities.values(), *state.attempts.values():
        assert not facts - state.queued
    assert all(cell(state, "keys", number) == key_of(number) for number in state.keyed)
    assert all(cell(state, "dues", n) == postponed.get(n, n) for n in state.delayed)
    assert not (Ranges.of(postponed) & state.queued) - state.delayed
    # A back-off does not move the start of a TTL.
    assert all(state.table.ttl_start_ms(n) == n for n in state.delayed if n not in postponed)
    assert all(state.table.ttl_start_ms(n) != postponed.get(n) for n in state.delayed)
    assert len(state.table.pages) == len({number // 1024 for number in state.live})


@pytest.mark.parametrize("seed", range(5))
def test_a_restored_state_goes_on_as_the_original(seed):
    queue, draw, sizes = Driver(), random.Random(seed), {}
    frozen, results, postponed = [], [], {}
    for _ in range(150):
        encode, weigh = queue.state.freeze()
        frozen.append((encode, encode(), weigh, queue.state.live.copy()))
        if draw.random() < 0.4:
            results.append(enqueue(queue, draw, sizes))
        else:
            results.append(other_command(queue, draw, postponed))
        check_consistent(queue.state, sizes, postponed)
    for at, (encode, encoded_at_once, weigh, live) in enumerate(frozen):
        # A checkpoint is written later, in a thread, so nothing that follows may reach into it.
        assert encode() == encoded_at_once
        assert weigh(live) == sum(sizes[number] for number in live)
        restored = QueueState()
        restored.load(encoded_at_once)
        stop = len(frozen) if at % 10 == 0 else at + 1
        assert [restored.apply(entry) for entry in queue.entries[at:stop]] == results[at:stop]
        if stop == len(frozen):
            assert content(restored) == content(queue.state)
        else:
            assert restored.freeze()[0]() == frozen[stop][1]


def test_a_queue_is_unused_until_its_first_message():
    queue = Driver()
    assert queue.state.is_unused
    queue.enqueue(1, 3)
    assert not queue.state.is_unused
