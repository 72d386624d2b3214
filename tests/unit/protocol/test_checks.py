from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pytest

from broker.protocol.checks import Unsigned, between, checked


@pytest.mark.parametrize(
    ("value", "wanted", "words"),
    [
        ("aHVzaA==", bytes, "binary"),
        (b"hush", str | None, "a string, or null"),
        ("hush", Literal["disc", "ram"], "one of disc, ram"),
        ("\ud800", Literal["disc", "ram"], "one of disc, ram"),
        ("hush", Sequence[str], "an array in which each item is a string"),
        ({b"hush": 1}, dict[str, Any], "a map in which each key is a string"),
        (True, int, "a whole number"),
        (1, bool, "a boolean (true or false)"),
        (-1, Unsigned, "an unsigned integer"),
        (10**30, Annotated[int, between(1, 9)], "a whole number from 1 to 9"),
    ],
)
def test_a_refusal_says_what_is_wanted_and_not_what_was_given(value, wanted, words):
    with pytest.raises(ValueError, match="must be") as refused:
        checked(value, wanted, "it", ValueError)
    assert str(refused.value) == f"it must be {words}"
    assert refused.value.__suppress_context__
