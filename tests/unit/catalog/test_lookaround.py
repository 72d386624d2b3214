"""Patterns with look-around, against Python's own engine."""

import re
from random import Random

import pytest

from broker.catalog import lookaround
from broker.catalog.patterns import check_pattern, matches, matches_topic
from broker.protocol.errors import PreconditionFailed

ATOMS = ["a", "b", r"\.", ".", "[ab]", "[^a]", "é", r"\w"]


def pattern_from(random, depth=0):
    parts = []
    for _ in range(random.randint(1, 3)):
        kind = random.random()
        if kind < 0.15:
            parts.append(random.choice(["^", "$", r"\b"]))
        elif kind < 0.25:  # Python looks behind only for a fixed width.
            parts.append(f"(?<{random.choice('=!')}{''.join(random.choices(ATOMS, k=2))})")
        elif kind < 0.45 and depth < 2:
            parts.append(f"(?{random.choice('=!')}{pattern_from(random, depth + 1)})")
        else:
            is_group = kind < 0.6 and depth < 2
            inner = "|".join(pattern_from(random, 2) for _ in range(2)) if is_group else None
            repeat = random.choice(["", "", "*", "+", "?", "{2}", "{0,2}", "{1,}", "*?"])
            parts.append((f"({inner})" if inner else random.choice(ATOMS)) + repeat)
    return "".join(parts)


@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_a_backtracking_engine(seed):
    random, answers = Random(seed), []
    for _ in range(300):
        pattern = "(?=)" + pattern_from(random)
        for _ in range(12):
            text = "".join(random.choices("aab.é", k=random.randint(0, 7)))
            answers.append(matches(pattern, text))
            assert answers[-1] == bool(re.search(pattern, text, re.ASCII)), (pattern, text)
    assert 0.2 < sum(answers) / len(answers) < 0.8


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        (r"^(?!amq\.).*", "amqp", "amq.gen-1"),
        (r"(?i)^(?!AMQ\.)", "orders", "Amq.x"),
        (r"^((?!tmp).)*$", "t.m.p", "a.tmp.b"),
        (r"(?<!\.dead|\.retry-\d+)$", "a.retry-", "a.retry-12"),
        (
            r"^(?![0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$)",
            "q",
            "0" * 8 + "-0000" * 3 + "-" + "0" * 12,
        ),
        (r"[(?!](?=[[:digit:]\]])", "!]", "!a"),
    ],
)
def test_patterns_that_people_write(pattern, yes, no):
    check_pattern(pattern)
    assert (matches(pattern, yes), matches(pattern, no)) == (True, False)


def test_a_topic_permission_may_look_around_too():
    assert matches_topic(r"^{username}\.(?!secret)", "a.b.news", "a.b", "/")
    assert not matches_topic(r"^{username}\.(?!secret)", "a.b.secret", "a.b", "/")


def test_a_pattern_that_would_backtrack_for_ever_takes_few_steps(monkeypatch):
    steps, step = [], lookaround._Match.step
    monkeypatch.setattr(lookaround._Match, "step", lambda *a, **k: steps.append(1) or step(*a, **k))
    assert not matches(r"^(?=(a+)+$)((a*)*|a)*b", "a" * 255)
    assert len(steps) < 5000


@pytest.mark.parametrize(
    "pattern",
    [
        r"(?=a)\1",
        "(?=a",
        "(?=a))",
        "(?=a)[",
        r"(?=a)\Qa\E",
        "(?m)(?=a)",
        "(?=a)(a{40}){25}b",
        "(?=a)(" + "ab" * 60 + ")*c",
        "(?=" * 30 + ")" * 30,
    ],
)
def test_what_it_cannot_bound_is_refused(pattern):
    with pytest.raises(PreconditionFailed, match="invalid pattern"):
        check_pattern(pattern)
