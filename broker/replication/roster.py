"""Who is in a group, and by which rule its entries commit."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import msgpack

# A group's first replicas share this id. Later ones draw theirs at random, so that a replica
# which lost its files can never pass for the one that made promises.
FOUNDER = 1


class Rule(IntEnum):
    MAJORITY = 0  # Raft. A classic queue is the case with one voter.
    MIRROR = 1  # The master and every mirror in the queue's record; see `mirrors.py`.


class Member(NamedTuple):
    replica_id: int
    votes: bool


@dataclass(frozen=True)
class Roster:
    """Members by node id. A roster takes effect when it is appended, not when it commits."""

    rule: Rule = Rule.MAJORITY
    members: dict[str, Member] = field(default_factory=dict)
    # A conversion passes through rules that the leader satisfies alone. Meanwhile an entry also
    # needs this many members, learners included, to hold it.
    copies_min: int = 0
    incarnation: int = 0  # It rises with each repair; see `reign.py`.
    # A queue's only replica has restarted, and may have forgotten transient messages that it
    # delivered. Until this wall time every leader doubts their resends.
    doubts_until_ms: int = 0

    @cached_property
    def voters(self) -> list[str]:
        return [node for node, member in self.members.items() if member.votes]

    @cached_property
    def majority(self) -> int:
        return len(self.voters) // 2 + 1

    @cached_property
    def is_sole(self) -> bool:
        return self.rule is Rule.MAJORITY and len(self.members) == 1

    def has(self, node: str, replica_id: int) -> bool:
        member = self.members.get(node)
        return member is not None and member.replica_id == replica_id

    def has_voter(self, node: str, replica_id: int) -> bool:
        return self.members.get(node) == (replica_id, True)

    def with_member(self, node: str, member: Member) -> "Roster":
        return replace(self, members=self.members | {node: member})

    def without(self, node: str) -> "Roster":
        return replace(self, members={n: m for n, m in self.members.items() if n != node})

    def encode(self) -> bytes:
        fields = self.rule, self.members, self.copies_min, self.incarnation
        doubt = (self.doubts_until_ms,) if self.doubts_until_ms else ()
        encoded: bytes = msgpack.packb(fields + doubt)
        return encoded

    @classmethod
    def decode(cls, encoded: bytes) -> "Roster":
        if not encoded:
            return cls()
        rule, members, *later_fields = msgpack.unpackb(encoded)
        members = {node: Member(*member) for node, member in members.items()}
        return cls(Rule(rule), members, *later_fields)
