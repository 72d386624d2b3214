"""The patterns of policies and permissions. None backtracks, so none can hang a node."""

import re
from collections.abc import Callable
from functools import lru_cache

import re2

from broker.catalog.lookaround import LookAround, Unsupported, tokens_of
from broker.catalog.names import quoted
from broker.protocol.errors import PreconditionFailed

PATTERN_BYTES_MAX = 4096
_PROGRAM_BYTES_MAX = 1024 * 1024
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_VARIABLE = re.compile(r"\{(?:username|vhost)\}")


def check_pattern(pattern: str) -> None:
    try:
        if len(pattern.encode()) > PATTERN_BYTES_MAX:
            raise PreconditionFailed(f"a pattern is at most {PATTERN_BYTES_MAX} bytes")
        _compile(pattern)
    except UnicodeEncodeError:
        raise PreconditionFailed("the pattern is not valid UTF-8") from None
    except re2.error as error:
        reason = error.args[0].decode(errors="replace").partition(":")[0]
        raise _invalid(pattern, reason) from None
    except Unsupported as error:
        raise _invalid(pattern, str(error)) from None


def _invalid(pattern: str, reason: str) -> PreconditionFailed:
    return PreconditionFailed(
        f"invalid pattern {quoted(pattern)}: {reason} "
        "(the syntax is RE2's with look-around, and has no back-references)"
    )


def matches(pattern: str, name: str) -> bool:
    """Whether a checked pattern occurs anywhere in the name."""
    return _compile(pattern)(name)


def matches_topic(pattern: str, key: str, user: str, vhost: str) -> bool:
    """As in RabbitMQ, an empty pattern grants only the empty key. A name that is put in for
    `{username}` or `{vhost}` stands for itself, whatever characters it has."""
    values = {"{username}": user, "{vhost}": vhost}
    expanded = _VARIABLE.sub(lambda found: re2.escape(values[found[0]]), pattern)
    try:
        return matches(expanded or "^$", key)
    except (re2.error, Unsupported):  # Only the pattern as written could be checked.
        return False


def matcher(pattern: str) -> Callable[[str], bool]:
    """Checks the pattern, and returns `matches` for it, quicker over many names."""
    check_pattern(pattern)
    return _compile(pattern)


@lru_cache(maxsize=128)  # The library's own cache is reached only after building the options.
def _compile(pattern: str) -> Callable[[str], bool]:
    try:
        return _in_re2(pattern)
    except re2.error:
        if not _LOOK_AROUND.search(pattern):
            raise
    tokens = tokens_of(pattern)
    _in_re2("".join("(?:" if kind == "look" else token for kind, token in tokens))
    return LookAround(tokens, _in_re2).search


def _in_re2(pattern: str) -> Callable[[str], bool]:
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = _PROGRAM_BYTES_MAX
    search = re2.compile(pattern.encode(), options).search
    return lambda name: search(name.encode(errors="replace")) is not None
