"""Typed records, which travel and are stored as arrays: (kind, *fields).

A record's kind and the order of its fields are part of the peer protocol or of the disk format.
Parsing checks no types, since the bytes come from a checksummed file or an authenticated peer.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from msgspec import Struct
from msgspec.structs import astuple


class Record(Struct, gc=False):
    """A family of records has a base class of its own, and each member has its own `kind`.

    A record holds only data, so it is in no cycle and the collector need not track it.
    """

    kind: ClassVar[int | str]


class UnknownKind(Exception):
    """Only a later release can have written this record."""


R = TypeVar("R", bound=Record)


def flatten(record: Record) -> tuple[Any, ...]:
    return (record.kind, *astuple(record))


def members_of(family: type[R]) -> dict[int | str, Callable[..., R]]:
    """The classes of a family, by kind. Call it once they are all defined."""
    members = family.__subclasses__()
    assert len({member.kind for member in members}) == len(members), "two records share a kind"
    return {member.kind: member for member in members}


def parser(family: type[R]) -> Callable[[Sequence[Any]], R]:
    """The inverse of `flatten`. It raises KeyError for a kind that the family lacks."""
    members = members_of(family)
    return lambda array: members[array[0]](*array[1:])
