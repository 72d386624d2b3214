"""Matches the patterns with look-around that RE2 refuses, also without backtracking.

A set of positions in the text is one integer, with a bit for each. Every part of a pattern turns
the positions where it may start into those where it may end, and is given no position twice. So
the work is at most the number of parts times the length of the text, and the answer depends on
neither a clock nor a version of Python. RE2 still decides what each single character matches.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

PARTS_MAX = 1000  # With counted repeats written out.
LOOPED_PARTS_MAX = 100  # Those under a `*` or `+`, which alone are visited more than once.
TEXT_CHARACTERS_MAX = 1024  # No name is as long. Anything longer does not match.
_DEPTH_MAX = 20

_TOKEN = re.compile(
    r"""(?P<look>\(\?<?[=!])
    | (?P<flags>\(\?[is]+\))
    | (?P<open>\((?:\?(?:[is]*:|P?<\w+>))?)(?!\?)
    | (?P<close>\)) | (?P<bar>\|)
    | (?P<repeat>[*+?]|\{[0-9]+(?:,[0-9]*)?\})\??
    | (?P<anchor>[$^]|\\[AzbB])
    | (?P<character>\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*+\]
        | \\[pPx]\{[^}]*\} | \\[pP]. | \\x.. | \\[0-7]{1,3} | \\[^QC] | [^\\(\[])""",
    re.VERBOSE | re.DOTALL,
)
_REPEATS = {"*": "0,", "+": "1,", "?": "0,1"}


class Unsupported(ValueError):
    """Says what this module cannot match."""


class _Bits(dict[int, str]):
    """A table for `str.translate`, which gives "1" for each character that a pattern matches."""

    def __init__(self, accepts: Callable[[str], bool]) -> None:
        self._accepts = accepts

    def __missing__(self, code: int) -> str:
        bit = "1" if self._accepts(chr(code)) else "0"
        if len(self) < 512:
            self[code] = bit
        return bit


class _Part(NamedTuple):
    """`kind` is "character", "anchor", "look", "sequence", "either" or "loop"."""

    kind: str
    children: tuple["_Part", ...] = ()
    token: str = ""
    bits: _Bits | None = None

    def size(self, looped_only: bool = False) -> int:
        looped_only &= self.kind != "loop"
        return (not looped_only) + sum(child.size(looped_only) for child in self.children)

    def copy(self) -> "_Part":
        """A match tells parts apart by identity, so each repeat needs its own."""
        return self._replace(children=tuple(child.copy() for child in self.children))


_WORD = _Bits(lambda character: character.isascii() and (character.isalnum() or character == "_"))


def tokens_of(pattern: str) -> list[tuple[str, str]]:
    tokens, at = [], 0
    while at < len(pattern):
        if (found := _TOKEN.match(pattern, at)) is None or found.lastgroup is None:
            raise Unsupported(f"{pattern[at : at + 4]!r} cannot be used")
        tokens.append((found.lastgroup, found[found.lastgroup]))
        at = found.end()
    return tokens


class LookAround:
    """A pattern whose tokens, with look-arounds read as plain groups, RE2 has found valid."""

    def __init__(
        self, tokens: list[tuple[str, str]], matcher_for: Callable[[str], Callable[[str], bool]]
    ) -> None:
        self._tokens = tokens[::-1]
        self._matcher_for = matcher_for
        self._bits: dict[str, _Bits] = {}
        self._root = self._either("", 0)
        if self._root.size(looped_only=True) > LOOPED_PARTS_MAX:
            raise Unsupported(f"over {LOOPED_PARTS_MAX} of its parts are under a * or +")

    def _either(self, flags: str, depth: int) -> _Part:
        if depth > _DEPTH_MAX:
            raise Unsupported(f"its groups are nested over {_DEPTH_MAX} deep")
        branches: list[list[_Part]] = [[]]
        size = 0
        while self._tokens:
            kind, token = self._tokens.pop()
            parts = branches[-1]
            if kind == "close":
                break
            if kind == "bar":
                branches.append([])
                continue
            if kind == "flags":
                flags += token[2:-1]
                continue
            if kind == "repeat":
                if not parts:
                    raise Unsupported(f"{token!r} repeats nothing")
                size -= parts[-1].size()
                parts.append(_repeated(parts.pop(), token))
            elif kind == "look":
                parts.append(_Part(kind, (self._either(flags, depth + 1),), token))
            elif kind == "open":
                own = token[2:-1] if token.endswith(":") else ""
                parts.append(self._either(flags + own, depth + 1))
            elif kind == "anchor":
                parts.append(_Part(kind, token=token))
            else:
                parts.append(self._character(f"(?{flags}:{token})"))
            if (size := size + parts[-1].size()) > PARTS_MAX:
                raise Unsupported(f"it has over {PARTS_MAX} parts")
        if depth == 0:  # A search needs nothing after its last part, so a final `.*` can go.
            branches = [
                parts[:-1] if parts and parts[-1].kind == "loop" else parts for parts in branches
            ]
        sequences = tuple(_Part("sequence", tuple(parts)) for parts in branches)
        return sequences[0] if len(sequences) == 1 else _Part("either", sequences)

    def _character(self, pattern: str) -> _Part:
        if pattern not in self._bits:
            self._bits[pattern] = _Bits(self._matcher_for(pattern))
        return _Part("character", bits=self._bits[pattern])

    def search(self, text: str) -> bool:
        if len(text) > TEXT_CHARACTERS_MAX:
            return False
        match = _Match(text)
        return bool(match.step(self._root, match.everywhere, forwards=True))


def _repeated(part: _Part, token: str) -> _Part:
    low, comma, high = _REPEATS.get(token, token[1:-1]).partition(",")
    if max(int(low), int(high or 0)) * part.size() > PARTS_MAX:
        raise Unsupported(f"it has over {PARTS_MAX} parts")
    parts = [part.copy() for _ in range(int(low))]
    if comma and not high:
        parts.append(_Part("loop", (part,)))
    elif comma:
        parts += [
            _Part("either", (part.copy(), _Part("sequence"))) for _ in range(int(high) - int(low))
        ]
    return parts[0] if len(parts) == 1 else _Part("sequence", tuple(parts))


class _Match:
    """One pattern's way through one text. Bit n is the position before character n."""

    def __init__(self, text: str) -> None:
        self._reversed = "\0" + text[::-1]
        self._end = 1 << len(text)
        self.everywhere = 2 * self._end - 1
        self._given: dict[int, int] = {}
        self._masks: dict[int, int] = {}

    def step(self, part: _Part, starts: int, forwards: bool) -> int:
        """Where the part can end, of which its successor has been told any that came before."""
        given = self._given.get(id(part), 0)
        if not (starts := starts & ~given):
            return 0
        self._given[id(part)] = given | starts
        match part.kind:
            case "character":
                mask = self._mask(part)
                return (starts & mask) << 1 if forwards else starts >> 1 & mask
            case "sequence":
                for child in part.children if forwards else reversed(part.children):
                    if not (starts := self.step(child, starts, forwards)):
                        break
                return starts
            case "either":
                ends = 0
                for child in part.children:
                    ends |= self.step(child, starts, forwards)
                return ends
            case "loop":
                ends = starts
                while starts := self.step(part.children[0], starts, forwards):
                    ends |= starts
                return ends
        return starts & self._mask(part)

    def _mask(self, part: _Part) -> int:
        """The positions before a matching character, or at which an assertion holds."""
        if id(part) not in self._masks:
            self._masks[id(part)] = self._positions(part)
        return self._masks[id(part)]

    def _positions(self, part: _Part) -> int:
        if part.bits is not None:
            return self._characters(part.bits)
        if part.kind == "look":
            # Run backwards from everywhere, a look-ahead ends wherever a match of it begins.
            found = self.step(part.children[0], self.everywhere, forwards="<" in part.token)
            return found if part.token.endswith("=") else self.everywhere ^ found
        if part.token in ("^", r"\A", "$", r"\z"):
            return 1 if part.token in ("^", r"\A") else self._end
        words = self._characters(_WORD)
        boundaries = words ^ words << 1
        return boundaries if part.token == r"\b" else self.everywhere ^ boundaries

    def _characters(self, bits: _Bits) -> int:
        return int(self._reversed.translate(bits), 2) & (self._end - 1)
