"""Changing part of a definition. What is not given stays, and what has been deleted stays deleted.

An edit is worked out from the definition as it is, and logged on condition that it still is.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from broker.admin.accounts import administer, hashed
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.admin.scope import require_tag_in_vhost
from broker.catalog import commands
from broker.catalog.definitions import Policy
from broker.catalog.policy_rules import new_policy
from broker.catalog.subjects import Subject
from broker.protocol.errors import NotFound, Unavailable
from broker.records import flatten
from broker.sessions.session import Session

_TRIES = 10


async def _edit(
    session: Session, subject: Subject, work_out: Callable[[], Sequence[commands.Command]]
) -> None:
    catalog = session.catalog
    for _ in range(_TRIES):
        if (state := subject.state_in(catalog.users, catalog.vhosts)) is None:
            raise NotFound(f"that {subject.kind} does not exist, or has been deleted")
        steps = [flatten(command) for command in work_out()]
        if await session.change_catalog(commands.IfUnchanged(subject, state, steps)):
            return
    raise Unavailable(f"that {subject.kind} keeps being changed by others")


def _given(**fields: str | None) -> dict[str, str]:
    return {name: value for name, value in fields.items() if value is not None}


@operation("user.edit", http_only=True)
async def edit_user(
    admin: Admin,
    session: Session,
    *,
    name: str,
    password: str | None = None,
    add_tags: Sequence[str] = (),
    remove_tags: Sequence[str] = (),
) -> None:
    catalog = administer(session)
    add_tags, remove_tags = commands.checked_tags(add_tags), commands.checked_tags(remove_tags)
    password_hash = None if password is None else await hashed(admin, session, password)

    def work_out() -> list[commands.Command]:
        tags = [tag for tag in (*catalog.user(name).tags, *add_tags) if tag not in remove_tags]
        steps = [commands.set_tags(name, tags)] if add_tags or remove_tags else []
        return [*steps, commands.SetPassword(name, password_hash)] if password_hash else steps

    await _edit(session, Subject("user", name=name), work_out)


@operation("vhost.edit", http_only=True)
async def edit_vhost(
    admin: Admin,
    session: Session,
    *,
    name: str,
    default_queue_type: str | None = None,
    description: str | None = None,
    tags: Sequence[str] | None = None,
) -> None:
    administer(session)
    command = commands.add_vhost(name, default_queue_type, session.user, description, tags)
    await _edit(session, Subject("vhost", name), lambda: [command])


@operation("permission.edit", http_only=True)
async def edit_permission(
    admin: Admin,
    session: Session,
    *,
    user: str,
    configure: str | None = None,
    write: str | None = None,
    read: str | None = None,
) -> None:
    catalog, vhost = administer(session), session.vhost
    changes = _given(configure=configure, write=write, read=read)

    def work_out() -> list[commands.Command]:
        permission = catalog.vhost(vhost).permissions[user]._replace(**changes)
        return [commands.set_permission(user, vhost, permission)]

    await _edit(session, Subject("permission", vhost, user), work_out)


@operation("topic_permission.edit", http_only=True)
async def edit_topic_permission(
    admin: Admin,
    session: Session,
    *,
    user: str,
    exchange: str,
    write: str | None = None,
    read: str | None = None,
) -> None:
    catalog, vhost = administer(session), session.vhost
    changes = _given(write=write, read=read)

    def work_out() -> list[commands.Command]:
        permission = catalog.vhost(vhost).topic_permissions[user, exchange]._replace(**changes)
        return [commands.set_topic_permission(user, vhost, exchange, permission)]

    await _edit(session, Subject("topic permission", vhost, user, exchange), work_out)


@operation("policy.edit", http_only=True)
async def edit_policy(
    admin: Admin, session: Session, *, name: str, changes: dict[str, Any], operator: bool = False
) -> None:
    require_tag_in_vhost(session, "administrator" if operator else "policymaker")

    def work_out() -> list[commands.Command]:
        old = admin.catalog.vhost(session.vhost).policy_table(operator)[name]
        return [commands.set_policy(session.vhost, changed_policy(old, changes))]

    subject = Subject("operator policy" if operator else "policy", session.vhost, name)
    await _edit(session, subject, work_out)


def changed_policy(old: Policy, changes: Mapping[str, Any]) -> Policy:
    """`changes` has some of a policy's fields. In its definition, None removes a key."""
    definition = old.definition | changes.get("definition", {})
    return new_policy(
        old.name,
        changes.get("pattern", old.pattern),
        {key: value for key, value in definition.items() if value is not None},
        changes.get("priority", old.priority),
        changes.get("apply_to", old.apply_to),
        operator=old.operator,
    )
