"""Runs the slow password hash, so that nobody's flood of logins holds up another's."""

import asyncio
import hmac
import secrets
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager

import msgpack

from broker.catalog import passwords
from broker.protocol.errors import Unavailable

HASHES_AT_ONCE = 2
VERDICTS_MAX = 10_000  # Of each kind. Past this the oldest is forgotten.


class Turns:
    """A semaphore whose waiters stand in lanes. The lanes take turns, and in each the newest
    goes first, since it is the likeliest to have a client that still waits."""

    def __init__(self, count: int, wait_s_max: float) -> None:
        self._free = count
        self._wait_s_max = wait_s_max
        self._lanes: dict[Hashable, dict[asyncio.Future[None], None]] = {}

    @asynccontextmanager
    async def take(self, lane: Hashable) -> AsyncIterator[None]:
        """Raises Unavailable if the turn does not come in time."""
        if self._free:
            self._free -= 1
        else:
            await self._wait(lane)
        try:
            yield
        finally:
            self._pass_on()

    async def _wait(self, lane: Hashable) -> None:
        turn = asyncio.get_running_loop().create_future()
        waiters = self._lanes.setdefault(lane, {})
        waiters[turn] = None
        try:
            await asyncio.wait([turn], timeout=self._wait_s_max)
        except asyncio.CancelledError:
            if turn.done():
                self._pass_on()
            raise
        finally:
            if not turn.done():
                del waiters[turn]
                if not waiters:
                    del self._lanes[lane]
        if not turn.done():
            raise Unavailable("this node has too many passwords to check")

    def _pass_on(self) -> None:
        if not self._lanes:
            self._free += 1
            return
        lane = next(iter(self._lanes))
        waiters = self._lanes.pop(lane)
        waiters.popitem()[0].set_result(None)
        if waiters:
            self._lanes[lane] = waiters


class Hasher:
    """Hashes passwords off the loop, a few at a time."""

    def __init__(self, wait_s_max: float) -> None:
        self._turns = Turns(HASHES_AT_ONCE, wait_s_max)
        # Quick keyed digests of what has been tried, so that a crowd of clients with one password
        # costs one slow hash. Right and wrong are apart, so that guesses push out only guesses.
        self._tried: dict[bool, dict[bytes, None]] = {True: {}, False: {}}
        self._digest_key = secrets.token_bytes(32)

    async def hash(self, password: str) -> str:
        async with self._turns.take("new passwords"):
            return await asyncio.get_running_loop().run_in_executor(None, _hash, password)

    async def matches(
        self,
        user: str,
        password: str,
        stored: str | None,
        *,
        host: str = "",
        has_left: Callable[[], bool] = lambda: False,
    ) -> bool:
        """`stored` is None for an unknown user, who takes as long as a real one."""
        attempt = [passwords.password_bytes(each) for each in (user, password, stored or "")]
        digest = hmac.digest(self._digest_key, msgpack.packb(attempt), "sha256")
        if (verdict := self._verdict(digest)) is not None:
            return verdict
        async with self._turns.take((host, stored)):
            if (verdict := self._verdict(digest)) is not None:
                return verdict
            if has_left():
                raise Unavailable("the connection has closed")
            loop = asyncio.get_running_loop()
            verdict = await loop.run_in_executor(None, _verify, password, stored)
            tried = self._tried[verdict]
            tried[digest] = None
            if len(tried) > VERDICTS_MAX:
                del tried[next(iter(tried))]
            return verdict

    def _verdict(self, digest: bytes) -> bool | None:
        return next((verdict for verdict, tried in self._tried.items() if digest in tried), None)


def _hash(password: str) -> str:
    return passwords.hash_password(password, secrets.token_bytes(passwords.SALT_BYTES))


def _verify(password: str, stored: str | None) -> bool:
    if stored is None:
        _hash(password)
        return False
    return passwords.verify_password(password, stored)
