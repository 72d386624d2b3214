"""One index of bindings per type of exchange. A match visits no binding that cannot match."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple, Protocol

from broker.catalog.definitions import Binding, Exchange
from broker.catalog.names import quoted
from broker.protocol.errors import PreconditionFailed
from broker.protocol.properties import split_properties
from broker.protocol.tables import decode_table, encode_table

# A queue's id, or an exchange's name.
Destination = int | str

DELAYED = "x-delayed-message"
CONSISTENT_HASH = "x-consistent-hash"
HASHED_PROPERTIES = ("message_id", "correlation_id", "timestamp")
WEIGHT_MAX = 1_000_000
_AS_HEADER = "x-\0"
_64_BITS = 2**64 - 1


class Matcher(Protocol):
    def add(self, binding: Binding, destination: Destination) -> None:
        """Take a binding that is not here yet, or raise PreconditionFailed and change nothing."""

    def remove(self, binding: Binding) -> None:
        """Drop a binding that is here."""

    def match(self, keys: Sequence[str], headers: bytes) -> Iterable[Destination]:
        """Where a message goes. A destination may repeat."""


class FanoutMatcher:
    """Every binding matches."""

    def __init__(self) -> None:
        self._bound: dict[Binding, Destination] = {}

    def add(self, binding: Binding, destination: Destination) -> None:
        self._bound[binding] = destination

    def remove(self, binding: Binding) -> None:
        del self._bound[binding]

    def match(self, keys: Sequence[str], headers: bytes) -> Iterable[Destination]:
        return self._bound.values()


class DirectMatcher:
    """Bindings filed under their routing keys."""

    def __init__(self) -> None:
        self._by_key: dict[str, dict[Binding, Destination]] = {}

    def add(self, binding: Binding, destination: Destination) -> None:
        self._by_key.setdefault(binding.routing_key, {})[binding] = destination

    def remove(self, binding: Binding) -> None:
        bound = self._by_key[binding.routing_key]
        del bound[binding]
        if not bound:
            del self._by_key[binding.routing_key]

    def match(self, keys: Sequence[str], headers: bytes) -> Iterable[Destination]:
        for key in keys:
            if bound := self._by_key.get(key):
                yield from bound.values()


class _Word:
    """A node of the topic trie: the patterns that end here, and the words that may follow."""

    __slots__ = ("bound", "following", "repeats")

    def __init__(self, repeats: bool) -> None:
        self.repeats = repeats  # True of `#`, which takes any number of words.
        self.following: dict[str, _Word] = {}
        self.bound: dict[Binding, Destination] = {}


class TopicMatcher:
    """A trie of patterns, walked along every possible path at once.

    Each word of the key visits a node at most once, so no run of `#` can cause backtracking.
    """

    def __init__(self) -> None:
        self._root = _Word(repeats=False)

    def add(self, binding: Binding, destination: Destination) -> None:
        node = self._root
        for word in _words(binding.routing_key):
            if word not in node.following:
                node.following[word] = _Word(word == "#")
            node = node.following[word]
        node.bound[binding] = destination

    def remove(self, binding: Binding) -> None:
        words = _words(binding.routing_key)
        path = [self._root]
        for word in words:
            path.append(path[-1].following[word])
        del path[-1].bound[binding]
        while words and not path[-1].bound and not path[-1].following:
            path.pop()
            del path[-1].following[words.pop()]

    def match(self, keys: Sequence[str], headers: bytes) -> Iterable[Destination]:
        for key in keys:
            reached: dict[_Word, None] = {}
            _reach(reached, self._root)
            for word in _words(key):
                previous = reached
                reached = {}
                for node in previous:
                    if node.repeats:
                        _reach(reached, node)
                    _reach(reached, node.following.get(word))
                    _reach(reached, node.following.get("*"))
            for node in reached:
                yield from node.bound.values()


def _words(key: str) -> list[str]:
    return key.split(".") if key else []


def _reach(reached: dict[_Word, None], node: _Word | None) -> None:
    """Add a node, and each `#` that follows it, since that may take no word at all."""
    while node is not None and node not in reached:
        reached[node] = None
        node = node.following.get("#")


# A header's name and value. None for the value says only that the header is present.
_Fact = tuple[str, Hashable]
_ALWAYS: _Fact = ("", ("always",))  # True of every message, and equal to no header.


class _Rule(NamedTuple):
    needs: Sequence[_Fact]  # Every one of these must hold.
    triggers: Sequence[_Fact]  # And one of these, under which the rule is filed.
    destination: Destination


class HeadersMatcher:
    """Bindings filed under the headers that they ask for, and looked up by a message's own."""

    _MODES = ("all", "any", "all-with-x", "any-with-x")

    def __init__(self) -> None:
        self._rules: dict[Binding, _Rule] = {}
        self._by_trigger: dict[_Fact, dict[Binding, _Rule]] = {}

    def add(self, binding: Binding, destination: Destination) -> None:
        arguments = binding.arguments
        mode = arguments.pop("x-match", "all")
        if mode not in self._MODES:
            raise PreconditionFailed(
                f"Invalid x-match field value {quoted(mode)}; expected " + ", ".join(self._MODES)
            )
        facts = [
            (name, _comparable(value))
            for name, value in arguments.items()
            if mode.endswith("-with-x") or not name.startswith("x-")
        ]
        if mode.startswith("any"):
            rule = _Rule((), facts, destination)
        else:
            # One fact is enough to find it by. The rarest keeps most messages away from it.
            rarest = min(facts, key=lambda f: len(self._by_trigger.get(f, ())), default=_ALWAYS)
            rule = _Rule(facts, (rarest,), destination)
        self._rules[binding] = rule
        for fact in rule.triggers:
            self._by_trigger.setdefault(fact, {})[binding] = rule

    def remove(self, binding: Binding) -> None:
        for fact in self._rules.pop(binding).triggers:
            del self._by_trigger[fact][binding]
            if not self._by_trigger[fact]:
                del self._by_trigger[fact]

    def match(self, keys: Sequence[str], headers: bytes) -> Iterable[Destination]:
        facts: dict[_Fact, None] = {_ALWAYS: None}
        for name, value in _read(headers).items():
            facts[name, None] = facts[name, _comparable(value)] = None
        for fact in facts:
            for rule in self._by_trigger.get(fact, {}).values():
                if all(need in facts for need in rule.needs):
                    yield rule.destination


def _read(headers: bytes) -> dict[str, Any]:
    try:
        return decode_table(headers)
    except ValueError:  # Headers that cannot be read match as no headers do.
        return {}


def _comparable(value: Any) -> Hashable:
    """Numbers compare by value and strings by their bytes, whatever their tags. True is not 1."""
    match value:
        case str():
            return value.encode()
        case bool():
            return ("boolean", value)
        case list():
            return ("array", *map(_comparable, value))
        case dict():
            return ("table", *((name, _comparable(value[name])) for name in sorted(value)))
    hashable: Hashable = value
    return hashable


class HashMatcher:
    """Each message goes to one binding, chosen by its key, in proportion to the bindings' weights.

    Every destination scores the key, and the best wins. So the choice does not depend on the order
    of binding, and a destination that comes or goes takes or gives up only its own share of keys.
    """

    def __init__(self, header: str | None) -> None:
        self._header = header
        self._bound: dict[Binding, tuple[int, int, Destination]] = {}

    def add(self, binding: Binding, destination: Destination) -> None:
        key = binding.routing_key
        if not (key.isascii() and key.isdigit() and 0 < int(key) <= WEIGHT_MAX):
            raise PreconditionFailed(
                f"the binding key must be a weight from 1 to {WEIGHT_MAX}, not {quoted(key)}"
            )
        seed = _hash(f"{binding.destination_type} {binding.destination}")
        self._bound[binding] = seed, int(key), destination

    def remove(self, binding: Binding) -> None:
        del self._bound[binding]

    def match(self, keys: Sequence[str], headers: bytes) -> Iterable[Destination]:
        key = _hash(keys[0] if self._header is None else str(_read(headers).get(self._header)))

        def score(bound: tuple[int, int, Destination]) -> tuple[float, int]:
            seed, weight, _ = bound
            mixed = (key ^ seed) * 0x9E3779B97F4A7C15 & _64_BITS
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _64_BITS
            return math.log(((mixed >> 12) + 0.5) / 2**52) / weight, seed

        return [max(self._bound.values(), key=score)[2]] if self._bound else ()


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest())


def with_hashed_properties(headers: bytes, properties: bytes) -> bytes:
    """A matcher sees only headers, so the properties that can be hashed are added as some."""
    fields = split_properties(properties)
    return headers + encode_table(
        {_AS_HEADER + name: str(fields.get(name)) for name in HASHED_PROPERTIES}
    )


MATCHERS: Mapping[str, Callable[[], Matcher]] = {
    "direct": DirectMatcher,
    "fanout": FanoutMatcher,
    "topic": TopicMatcher,
    "headers": HeadersMatcher,
}
EXCHANGE_TYPES = (*MATCHERS, CONSISTENT_HASH, DELAYED)


def routing_type(exchange: Exchange) -> str:
    return str(exchange.arguments["x-delayed-type"]) if exchange.type == DELAYED else exchange.type


def new_matcher(exchange: Exchange) -> Matcher:
    if (type := routing_type(exchange)) != CONSISTENT_HASH:
        return MATCHERS[type]()
    if name := exchange.arguments.get("hash-property"):
        return HashMatcher(_AS_HEADER + name)
    return HashMatcher(exchange.arguments.get("hash-header"))


def reads_headers(exchange: Exchange) -> bool:
    type = routing_type(exchange)
    by_header = type == CONSISTENT_HASH and "hash-header" in exchange.arguments
    return type == "headers" or by_header or reads_properties(exchange)


def reads_properties(exchange: Exchange) -> bool:
    return routing_type(exchange) == CONSISTENT_HASH and "hash-property" in exchange.arguments
