"""Limits on what a vhost or a user may have."""

from typing import Any

from broker.admin.accounts import administer
from broker.admin.audit import Audit, routine
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.admin.scope import visible_vhosts
from broker.catalog.commands import SetLimit
from broker.catalog.limits import Holder, checked_limit
from broker.sessions.session import Session


@operation("vhost.set_limit")
async def set_vhost_limit(
    admin: Admin, session: Session, *, name: str, limit: str, value: int
) -> None:
    administer(session).vhost(name)
    await session.change_catalog(
        SetLimit("vhost", name, limit, checked_limit("vhost", limit, value))
    )


@operation("vhost.clear_limit")
async def clear_vhost_limit(admin: Admin, session: Session, *, name: str, limit: str) -> None:
    administer(session).vhost(name)
    await _clear(session, "vhost", name, limit)


@operation("vhost.list_limits", unguarded=True, audit=Audit.NONE)
async def list_vhost_limits(admin: Admin, session: Session) -> list[dict[str, Any]]:
    return _rows(admin, "vhost", visible_vhosts(session))


@operation("user.set_limit")
async def set_user_limit(
    admin: Admin, session: Session, *, name: str, limit: str, value: int
) -> None:
    administer(session).user(name)
    await session.change_catalog(SetLimit("user", name, limit, checked_limit("user", limit, value)))


@operation("user.clear_limit")
async def clear_user_limit(admin: Admin, session: Session, *, name: str, limit: str) -> None:
    administer(session).user(name)
    await _clear(session, "user", name, limit)


@operation("user.list_limits", unguarded=True, audit=Audit.NONE)
async def list_user_limits(admin: Admin, session: Session) -> list[dict[str, Any]]:
    """Without the administrator tag, only the user's own."""
    session.require_tag("management")
    sees_all = session.has_tag("administrator")
    return _rows(admin, "user", sorted(admin.catalog.users) if sees_all else [session.user])


async def _clear(session: Session, holder: Holder, name: str, limit: str) -> None:
    """One that is not set is no error: Terraform clears them all at every change."""
    if limit in session.catalog.limits_of(holder, name):
        await session.change_catalog(SetLimit(holder, name, limit, None))
    else:
        routine()


def _rows(admin: Admin, holder: Holder, names: list[str]) -> list[dict[str, Any]]:
    return [
        {holder: name, "value": limits}
        for name in names
        if (limits := admin.catalog.limits_of(holder, name))
    ]
