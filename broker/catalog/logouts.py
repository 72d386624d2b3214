"""The browser logins that were ended by a logout. A login itself is stored on no node."""

from collections.abc import Sequence
from typing import Any

LOGOUTS_KEPT = 100  # For each user.


class Logouts:
    def __init__(self, packed: Sequence[Any] = ()) -> None:
        # For each user, oldest first: a login's id, and the catalog index of its logout.
        self._by_user: dict[str, dict[bytes, int]] = {user: dict(rows) for user, rows in packed}

    def pack(self) -> Sequence[Any]:
        return [(user, list(ended.items())) for user, ended in self._by_user.items()]

    def add(self, index: int, user: str, login_id: bytes) -> None:
        ended = self._by_user.setdefault(user, {})
        ended.setdefault(login_id, index)
        if len(ended) > LOGOUTS_KEPT:
            del ended[next(iter(ended))]

    def forget_user(self, user: str) -> None:
        self._by_user.pop(user, None)

    def has_ended(self, user: str, login_id: bytes, issued_index: int) -> bool:
        """`issued_index` is how far the catalog had come when the login began."""
        ended = self._by_user.get(user, {})
        # A full list may have dropped this login's logout, so it ends all that began before it.
        may_be_dropped = len(ended) == LOGOUTS_KEPT and issued_index < next(iter(ended.values()))
        return login_id in ended or may_be_dropped
