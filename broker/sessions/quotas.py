"""Keeps the connections of a vhost or a user, and a user's channels, within their limits.

Each node counts its own. Only where a limit is set does it ask the others, so there is no shared
count to go stale when a node fails. A node that does not answer is not counted.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from random import Random

from broker.catalog import limits
from broker.catalog.catalog import Catalog
from broker.catalog.names import quoted
from broker.peers.calls import ASK_TIMEOUT_S, Call, Calls
from broker.peers.links import Links
from broker.protocol.errors import NotAllowed

Quota = tuple[limits.Holder, str, str]  # Its holder's kind and name, and the limit's name.
Usage = Sequence[tuple[int, int]]  # For each quota, the places that are taken and being claimed.

USAGE = Call[[Sequence[Quota]], Usage]("quota_usage")

_PAUSE_S = 0.01
_TRIES_MAX = 8


class LimitReached(NotAllowed):
    """A vhost or a user has as many connections or channels as it may."""


def connection_quotas(user: str, vhost: str) -> Sequence[Quota]:
    return ("vhost", vhost, limits.CONNECTIONS), ("user", user, limits.CONNECTIONS)


def channel_quotas(user: str) -> Sequence[Quota]:
    return (("user", user, limits.CHANNELS),)


class Quotas:
    """The places that this node's clients take up."""

    def __init__(self, catalog: Catalog, links: Links, calls: Calls, random: Random) -> None:
        self._catalog = catalog
        self._links = links
        self._calls = calls
        self._random = random
        self._taken = Counter[Quota]()
        self._claimed = Counter[Quota]()
        calls.serve(USAGE, self._answer)

    def take(self, quotas: Sequence[Quota]) -> None:
        """Whether or not they have limits, since one may be set later."""
        _add(self._taken, quotas, 1)

    def give_back(self, quotas: Sequence[Quota]) -> None:
        _add(self._taken, quotas, -1)

    def limited(self, quotas: Sequence[Quota]) -> dict[Quota, int]:
        """Those that have a limit, with its value."""
        return {
            (holder, name, limit): value
            for holder, name, limit in quotas
            if (value := limits.in_force(self._catalog.limits_of(holder, name), limit)) is not None
        }

    @asynccontextmanager
    async def room_in(self, quotas: Sequence[Quota], user: str) -> AsyncIterator[None]:
        """Holds a place in each, for the block to `take`. Raises LimitReached.

        A claim is made before the other nodes are asked, so of two rivals for the last place at
        least one sees the other. It then steps back, and tries again after a random pause.
        """
        for tries in range(1, _TRIES_MAX + 1):
            limited = self.limited(quotas)
            asked = list(limited)
            usages = [self._usage(asked)]
            with self._claim(asked):
                if asked:
                    usages += await self._usages_elsewhere(asked)
                has_rivals = False
                for at, (quota, limit) in enumerate(limited.items()):
                    taken, claimed = (sum(each[at][part] for each in usages) for part in (0, 1))
                    has_rivals |= taken + claimed >= limit
                    if taken >= limit or (has_rivals and tries == _TRIES_MAX):
                        raise _refusal(quota, limit, user)
                if not has_rivals:
                    yield
                    return
            await asyncio.sleep(self._random.uniform(0, _PAUSE_S * 2**tries))

    @contextmanager
    def _claim(self, quotas: Sequence[Quota]) -> Iterator[None]:
        _add(self._claimed, quotas, 1)
        try:
            yield
        finally:
            _add(self._claimed, quotas, -1)

    def _usage(self, quotas: Sequence[Quota]) -> Usage:
        return [(self._taken[quota], self._claimed[quota]) for quota in quotas]

    async def _usages_elsewhere(self, quotas: Sequence[Quota]) -> list[Usage]:
        peers = list(self._links.peers)
        answers = await self._calls.call_each(peers, USAGE(quotas), timeout_s=ASK_TIMEOUT_S)
        return list(answers.values())

    async def _answer(self, quotas: Sequence[Quota]) -> Usage:
        return self._usage(quotas)


def _add(counts: Counter[Quota], quotas: Sequence[Quota], change: int) -> None:
    for quota in quotas:
        counts[quota] += change
        if not counts[quota]:
            del counts[quota]


def _refusal(quota: Quota, value: int, user: str) -> LimitReached:
    """In RabbitMQ's words."""
    holder, name, limit = quota
    if limit == limits.CHANNELS:
        return LimitReached(
            f"number of channels opened for user {quoted(name)} "
            f"has reached the maximum allowed user limit of ({value})"
        )
    if holder == "user":
        return LimitReached(
            f"connection refused for user {quoted(name)}: "
            f"user connection limit ({value}) is reached"
        )
    return LimitReached(
        f"access to vhost {quoted(name)} refused for user {quoted(user)}: "
        f"connection limit ({value}) is reached"
    )
