import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.ranges import Ranges

numbers = st.sets(st.integers(0, 40))
bound = st.integers(0, 42)


def same(ranges, expected):
    assert list(ranges) == sorted(expected)
    assert len(ranges) == len(expected)
    assert Ranges.checked(ranges.bounds) == ranges


@settings(derandomize=True, max_examples=400)
@given(numbers, numbers, bound, bound)
def test_ranges_behave_as_sets(left, right, start, stop):
    a, b, span = Ranges.of(left), Ranges.of(right), set(range(start, stop))
    same(a | b, left | right)
    same(a & b, left & right)
    same(a - b, left - right)
    same(a.between(start, stop), left & span)
    same(a.head(start), sorted(left)[:start])
    same(a.after(start), sorted(left)[start:])
    assert (start in a) == (start in left)
    a.add(start, stop)
    same(a, left | span)
    b.remove(start, stop)
    same(b, right - span)


def test_so_do_ranges_of_many_runs():
    draw = random.Random(1)
    for _ in range(200):
        spans = [range(draw.randrange(100), draw.randrange(200, 300)) for _ in range(2)]
        left, right = (set(draw.sample(span, draw.randrange(100))) for span in spans)
        same(Ranges.of(left) | Ranges.of(right), left | right)
        same(Ranges.of(left) - Ranges.of(right), left - right)


@pytest.mark.parametrize("bounds", [[1], [2, 1], [1, 1], [1, 2, 2, 3], [-1, 2], ["a", "b"], 7])
def test_malformed_bounds_are_refused(bounds):
    with pytest.raises(ValueError, match="range"):
        Ranges.checked(bounds)
