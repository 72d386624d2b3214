"""Pre-votes and votes: who may stand, who gets a vote, and what must be on disk first."""

import pytest

from broker.replication.messages import PreVote, PreVoted, Vote, Voted
from broker.replication.roster import Rule
from tests.unit.replication.driver import ELECTION_S, Driver, roster


def timed_out(*args, **kwargs):
    a = Driver(*args, **kwargs)
    a.replica.election.start()
    a.wait(ELECTION_S)
    return a


def candidate(members=None):
    a = Driver(members, terms=[1])
    a.replica.election.campaign()
    a.log.sync()
    a.said()
    return a


def test_an_election_is_a_pre_vote_then_a_durable_term_then_a_vote():
    a = timed_out(terms=[1])
    assert a.said() == ["b: pre-vote?", "c: pre-vote?"]
    a.hear("b", PreVoted, 1)
    assert (a.log.term, a.log.vote, a.said()) == (2, "a", [])
    a.log.sync()
    assert a.said() == ["b: vote?", "c: vote?"]
    assert not a.replica.leader
    a.hear("c", Voted)
    assert a.replica.leader.term == 2


def test_a_replica_that_nobody_answers_keeps_its_term_and_asks_less_often():
    a = timed_out(terms=[1])
    a.wait(100 * ELECTION_S)
    assert a.log.term == 1
    assert 10 < len(a.said(to="b")) < 20


def test_a_pre_vote_for_an_earlier_round_does_not_count():
    a = timed_out(terms=[1, 2])
    a.hear("b", PreVoted, 1)
    assert a.log.term == 2


def test_a_vote_is_told_only_once_it_is_on_disk():
    a = Driver(terms=[1])
    a.hear("b", Vote, 1, 1, term=2)
    assert a.said() == []
    a.log.sync()
    assert a.said() == ["b: voted"]


def test_a_term_has_one_vote():
    a = Driver(terms=[1])
    a.hear("b", Vote, 1, 1, term=2)
    a.hear("c", Vote, 1, 1, term=2)
    a.log.sync()
    assert a.said() == ["b: voted"]


def test_a_vote_that_a_later_term_overtakes_is_not_told_in_that_term():
    a = Driver(terms=[1])
    a.hear("b", Vote, 1, 1, term=2)
    a.hear("c", Vote, 1, 1, term=3)
    a.log.sync()
    assert a.said() == ["c: voted"]


@pytest.mark.parametrize(("kind", "answer"), [(PreVote, "b: pre-voted"), (Vote, "b: voted")])
@pytest.mark.parametrize(
    ("last_index", "last_term", "is_granted"),
    [(2, 2, True), (1, 3, True), (1, 2, False), (9, 1, False)],
)
def test_only_a_log_that_is_as_complete_is_supported(
    kind, answer, last_index, last_term, is_granted
):
    a = Driver(terms=[1, 2])
    a.hear("b", kind, last_index, last_term, term=4)
    a.log.sync()
    assert a.said() == ([answer] if is_granted else [])


def test_a_follower_gives_no_pre_vote_until_it_has_lost_its_leader():
    a = Driver(terms=[1])
    a.hear_append("b", term=1, after=(1, 1))
    a.hear("c", PreVote, 1, 1)
    assert a.said(to="c") == []
    a.link("b", up=False)
    a.hear("c", PreVote, 1, 1)
    assert a.said() == ["c: pre-voted"]


@pytest.mark.parametrize(
    ("node", "how"),
    [("d", {}), ("z", {}), ("b", {"replica_id": 7}), ("b", {"term": 1})],
    ids=["a learner", "a stranger", "a replica that replaced the voter", "an earlier term"],
)
def test_a_vote_does_not_count_from(node, how):
    a = candidate(roster("abc", learners="d"))
    a.hear(node, Voted, **how)
    assert not a.replica.leader


def test_a_repeated_vote_counts_once():
    a = candidate(roster("abcde"))
    a.hear("b", Voted)
    a.hear("b", Voted)
    assert not a.replica.leader
    a.hear("c", Voted)
    assert a.replica.leader


@pytest.mark.parametrize("members", [roster("bc", learners="a"), roster(rule=Rule.MIRROR)])
def test_neither_a_learner_nor_a_mirror_stands(members):
    a = timed_out(members, terms=[1])
    a.hear("b", PreVoted, 1)
    a.hear("c", PreVoted, 1)
    assert a.log.term == 1
    assert ("masterless" in a.events) == (members.rule is Rule.MIRROR)


def test_a_sole_voter_waits_only_for_its_disk():
    a = Driver(roster("a"))
    a.replica.election.start()
    assert not a.replica.leader
    a.log.sync()
    assert a.replica.leader


@pytest.mark.parametrize(("last_index", "answers"), [(1, ["b: pre-voted"]), (2, [])])
def test_the_parity_of_the_log_decides_which_of_two_equal_rivals_yields(last_index, answers):
    a = timed_out(terms=[1] * last_index)
    a.said()
    a.hear("b", PreVote, last_index, 1)
    assert a.said() == answers
    a.hear("b", PreVote, last_index, 1)
    assert a.said() == ["b: pre-voted"]


@pytest.mark.parametrize(
    "hear_of_it",
    [
        lambda a: a.hear("c", Vote, 1, 1, term=2),
        lambda a: a.hear_append("c", 2, after=(1, 1)),
    ],
    ids=["a candidate", "the next leader"],
)
def test_a_follower_tells_the_leader_that_it_leaves_of_the_later_term(hear_of_it):
    a = Driver(terms=[1])
    a.hear_append("b", 1, after=(1, 1))
    a.said()
    hear_of_it(a)
    assert (a.log.term, a.said(to="b")) == (2, ["b: rejected 0, try 0"])
