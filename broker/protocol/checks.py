"""Checks a value from outside against a type, for frames, operations, HTTP and settings alike.

msgspec decides whether a value fits. Its own errors can quote the value, which may be a password,
so the words of an error here come from the wanted type alone.
"""

from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

INTEGER_MAX = 2**63 - 1  # The highest bound that msgspec takes.
Unsigned = Annotated[int, msgspec.Meta(ge=0, description="an unsigned integer")]

_WORDS = {
    bool: "a boolean (true or false)",
    int: "a whole number",
    str: "a string",
    bytes: "binary",
    tuple: "an array",
    dict: "a map",
    NoneType: "null",
}


def between(low: int, high: int = INTEGER_MAX) -> msgspec.Meta:
    """Bounds for `Annotated[int, ...]`."""
    span = f"from {low} to {high}" if high != INTEGER_MAX else f"from {low} up"
    return msgspec.Meta(ge=low, le=min(high, INTEGER_MAX), description=f"a whole number {span}")


def checked(value: object, wanted: Any, subject: str, error: type[Exception]) -> Any:
    """The value as the wanted type. Otherwise raises `error`, saying what `subject` must be."""
    try:
        # Naming bytes as built in keeps a string from passing for them as base64.
        return msgspec.convert(value, wanted, builtin_types=(bytes,))
    except (msgspec.ValidationError, UnicodeError):
        raise error(f"{subject} must be {_in_words(wanted)}".lstrip()) from None


def _in_words(wanted: Any) -> str:
    origin = get_origin(wanted) or wanted
    members = get_args(wanted)
    if origin is Annotated:
        return str(members[1].description)
    if origin is Literal:
        return f"one of {', '.join(map(str, members))}"
    if origin in (Union, UnionType):
        return ", or ".join(map(_in_words, members))
    if origin in (list, tuple, Sequence) and members:
        return f"an array in which each item is {_in_words(members[0])}"
    if origin in (dict, Mapping) and members:
        return f"a map in which each key is {_in_words(members[0])}"
    return _WORDS[origin]
