"""Vhosts, users and permissions. These span the cluster, so changing them takes an administrator.

A password is hashed on the node that receives it, and goes no further.
"""

from collections.abc import Sequence
from typing import Any

from broker.admin.audit import Audit
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.catalog import commands, names, passwords
from broker.catalog.bundle import Bundle
from broker.catalog.catalog import Catalog
from broker.catalog.definitions import Permission, TopicPermission
from broker.catalog.rabbitmq_export import topic_permission_rows
from broker.catalog.rabbitmq_import import tags_from
from broker.protocol.errors import PreconditionFailed
from broker.sessions.session import Session

PASSWORD_BYTES_MAX = 1024


@operation("vhost.add")
async def add_vhost(
    admin: Admin,
    session: Session,
    *,
    name: str,
    default_queue_type: str | None = None,
    description: str | None = None,
    tags: Sequence[str] | None = None,
) -> None:
    """In a vhost that exists, what is not given stays as it is."""
    administer(session)
    command = commands.add_vhost(name, default_queue_type, session.user, description, tags)
    await session.change_catalog(command)


@operation("vhost.delete")
async def delete_vhost(admin: Admin, session: Session, *, name: str) -> None:
    administer(session).vhost(name)
    await session.change_catalog(commands.DeleteVhost(name))


@operation("vhost.list", unguarded=True, audit=Audit.NONE)
async def list_vhosts(admin: Admin, session: Session) -> list[dict[str, Any]]:
    """Without the monitoring tag, only those in which the user has permissions."""
    session.require_tag("management")
    sees_all = session.has_tag("monitoring")
    return [
        {
            "name": name,
            "default_queue_type": vhost.default_queue_type,
            "description": vhost.description,
            "tags": list(vhost.tags),
        }
        for name, vhost in sorted(admin.catalog.vhosts.items())
        if sees_all or session.user in vhost.permissions
    ]


@operation("user.add")
async def add_user(
    admin: Admin, session: Session, *, name: str, password: str, tags: Sequence[str] = ()
) -> None:
    administer(session)
    password_hash = await hashed(admin, session, password)
    await session.change_catalog(commands.add_user(name, password_hash, tags))


@operation("user.put", http_only=True)
async def put_user(
    admin: Admin,
    session: Session,
    *,
    name: str,
    tags: Sequence[str] | str | None = None,
    password: str | None = None,
    password_hash: str | None = None,
    hashing_algorithm: str = "",
) -> None:
    """Add or change a user in one step. What is not given stays as it is."""
    administer(session)
    names.check_name("user", name)
    stored = None
    if password is not None and password_hash is not None:
        raise PreconditionFailed("give password or password_hash, not both")
    if password is not None:
        stored = await hashed(admin, session, password)
    elif password_hash is not None:
        stored = passwords.from_rabbitmq(password_hash, hashing_algorithm)
    new_tags = None if tags is None else tags_from(tags)
    existing = admin.catalog.users.get(name)
    if existing is None or (stored is not None and new_tags is not None):
        if stored is None:
            raise PreconditionFailed("a new user needs password or password_hash")
        await session.change_catalog(commands.merge(Bundle(users={name: (stored, new_tags or ())})))
    # Only the part that was given is logged, since another request may be changing the rest.
    elif stored is not None:
        Bundle(users={name: (stored, existing.tags)}).check(admin.catalog)
        await session.change_catalog(commands.SetPassword(name, stored))
    elif new_tags is not None:
        Bundle(users={name: (existing.password_hash, new_tags)}).check(admin.catalog)
        await session.change_catalog(commands.set_tags(name, new_tags))


@operation("user.delete")
async def delete_user(admin: Admin, session: Session, *, name: str) -> None:
    administer(session).user(name)
    await session.change_catalog(commands.DeleteUser(name))


@operation("user.set_password")
async def set_password(admin: Admin, session: Session, *, name: str, password: str) -> None:
    administer(session).user(name)
    password_hash = await hashed(admin, session, password)
    await session.change_catalog(commands.SetPassword(name, password_hash))


@operation("user.set_tags")
async def set_tags(admin: Admin, session: Session, *, name: str, tags: Sequence[str]) -> None:
    administer(session).user(name)
    await session.change_catalog(commands.set_tags(name, tags))


@operation("user.list", unguarded=True, audit=Audit.NONE)
async def list_users(admin: Admin, session: Session) -> list[dict[str, Any]]:
    session.require_tag("administrator")
    users = sorted(admin.catalog.users.items())
    return [{"name": name, "tags": list(user.tags)} for name, user in users]


@operation("permission.set")
async def set_permission(
    admin: Admin,
    session: Session,
    *,
    user: str,
    configure: str,
    write: str,
    read: str,
    vhost: str | None = None,
) -> str:
    """This and the next return the vhost, which by default is the session's."""
    vhost = _vhost_for(session, user, vhost)
    permission = Permission(configure, write, read)
    await session.change_catalog(commands.set_permission(user, vhost, permission))
    return vhost


@operation("permission.clear")
async def clear_permission(
    admin: Admin, session: Session, *, user: str, vhost: str | None = None
) -> str:
    vhost = _vhost_for(session, user, vhost)
    await session.change_catalog(commands.ClearPermission(user, vhost))
    return vhost


def _vhost_for(session: Session, user: str, vhost: str | None) -> str:
    catalog = administer(session)
    catalog.user(user)
    return catalog.vhost(session.vhost if vhost is None else vhost).name


@operation("permission.list", unguarded=True, audit=Audit.NONE)
async def list_permissions(admin: Admin, session: Session) -> list[dict[str, Any]]:
    session.require_tag("administrator")
    return [
        {"user": user, "vhost": name, **permission._asdict()}
        for name, vhost in sorted(admin.catalog.vhosts.items())
        for user, permission in sorted(vhost.permissions.items())
    ]


@operation("topic_permission.set")
async def set_topic_permission(
    admin: Admin,
    session: Session,
    *,
    user: str,
    exchange: str,
    write: str,
    read: str,
    vhost: str | None = None,
) -> str:
    vhost = _vhost_for(session, user, vhost)
    permission = TopicPermission(write, read)
    exchange = names.without_line_breaks(exchange)
    await session.change_catalog(commands.set_topic_permission(user, vhost, exchange, permission))
    return vhost


@operation("topic_permission.clear")
async def clear_topic_permissions(
    admin: Admin,
    session: Session,
    *,
    user: str,
    exchange: str | None = None,
    vhost: str | None = None,
) -> str:
    vhost = _vhost_for(session, user, vhost)
    await session.change_catalog(commands.ClearTopicPermissions(user, vhost, exchange))
    return vhost


@operation("topic_permission.list", unguarded=True, audit=Audit.NONE)
async def list_topic_permissions(admin: Admin, session: Session) -> list[dict[str, Any]]:
    session.require_tag("administrator")
    return topic_permission_rows(admin.catalog)


def administer(session: Session) -> Catalog:
    """Returns the catalog, whose `user` and `vhost` raise NotFound for a mistyped name."""
    session.require_tag("administrator")
    return session.catalog


async def hashed(admin: Admin, session: Session, password: str) -> str:
    if not 0 < len(passwords.password_bytes(password)) <= PASSWORD_BYTES_MAX:
        raise PreconditionFailed(f"a password must be 1 to {PASSWORD_BYTES_MAX} bytes")
    return await admin.hasher.hash(password)
