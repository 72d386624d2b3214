"""Choosing nodes by zone. A node's zone is the letter that its name starts with."""

from collections import Counter
from itertools import product
from operator import itemgetter

from broker.metadata.zones import outlasts_any_zone, spread, voters_among

zone_of = itemgetter(0)


def test_spreading_keeps_the_earlier_candidates_that_share_no_zone():
    candidates = ["a1", "a2", "b1", "b2", "c1"]
    assert spread([], candidates, 3, zone_of) == ["a1", "b1", "c1"]
    assert spread(["b2"], candidates, 4, zone_of) == ["b2", "a1", "c1", "a2"]
    assert spread([], candidates[:2], 3, zone_of) == ["a1", "a2"]


def test_with_three_zones_or_more_the_voters_outlast_any_one():
    for sizes in product(range(1, 6), range(1, 6), range(1, 6), range(3)):
        nodes = [f"{z}{n}" for z, size in zip("abcd", sizes, strict=True) for n in range(size)]
        voters = voters_among(nodes, zone_of)
        assert outlasts_any_zone(voters, len(voters) // 2 + 1, zone_of)
        assert Counter(map(zone_of, voters)).keys() == set(map(zone_of, nodes))
        assert sorted(voters) == sorted(voters_among(nodes[::-1], zone_of))
        if outlasts_any_zone(nodes, len(nodes) // 2 + 1, zone_of):
            assert voters == nodes


def test_with_two_zones_every_node_votes():
    assert voters_among(["a1", "a2", "b1"], zone_of) == ["a1", "a2", "b1"]
