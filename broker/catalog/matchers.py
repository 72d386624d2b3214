"""One index of bindings per type of exchange. A match never visits an unrelated binding."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from broker.catalog.definitions import Binding
from broker.catalog.names import quoted
from broker.protocol.errors import PreconditionFailed
from broker.protocol.tables import decode_table

# A queue's id, or an exchange's name.
Destination = int | str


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
        try:
            table = decode_table(headers)
        except ValueError:  # Headers that cannot be read match as no headers do.
            table = {}
        facts: dict[_Fact, None] = {_ALWAYS: None}
        for name, value in table.items():
            facts[name, None] = facts[name, _comparable(value)] = None
        for fact in facts:
            for rule in self._by_trigger.get(fact, {}).values():
                if all(need in facts for need in rule.needs):
                    yield rule.destination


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


MATCHERS: Mapping[str, Callable[[], Matcher]] = {
    "direct": DirectMatcher,
    "fanout": FanoutMatcher,
    "topic": TopicMatcher,
    "headers": HeadersMatcher,
}
