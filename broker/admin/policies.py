"""The policies of the session's vhost."""

from typing import Any

from broker.admin.audit import Audit
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.admin.scope import require_tag_in_vhost
from broker.catalog import commands, names
from broker.catalog.policy_rules import new_policy
from broker.sessions.session import Session


@operation("policy.set")
async def set_policy(
    admin: Admin,
    session: Session,
    *,
    name: str,
    pattern: str,
    definition: dict[str, Any],
    priority: int = 0,
    apply_to: str = "all",
    operator: bool = False,
) -> None:
    _require_rights(session, operator)
    policy = new_policy(name, pattern, definition, priority, apply_to, operator=operator)
    await session.change_catalog(commands.set_policy(session.vhost, policy))


@operation("policy.delete")
async def delete_policy(
    admin: Admin, session: Session, *, name: str, operator: bool = False
) -> None:
    _require_rights(session, operator)
    if name not in admin.catalog.vhost(session.vhost).policy_table(operator):
        raise names.not_found("policy", name, session.vhost)
    await session.change_catalog(commands.delete_policy(session.vhost, name, operator))


@operation("policy.list", unguarded=True, audit=Audit.NONE)
async def list_policies(
    admin: Admin, session: Session, *, operator: bool = False
) -> list[dict[str, Any]]:
    require_tag_in_vhost(session, "management")
    policies = admin.catalog.vhost(session.vhost).policy_table(operator)
    return [
        {
            "vhost": session.vhost,
            "name": name,
            "pattern": policy.pattern,
            "apply-to": policy.apply_to,
            "definition": names.plain(policy.definition),
            "priority": policy.priority,
        }
        for name, policy in sorted(policies.items())
    ]


def _require_rights(session: Session, operator: bool) -> None:
    """An operator policy is a ceiling on what a policymaker may set."""
    require_tag_in_vhost(session, "administrator" if operator else "policymaker")
