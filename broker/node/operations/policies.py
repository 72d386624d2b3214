"""The policies of the session's vhost."""

from typing import Any

from broker.catalog import commands, names
from broker.catalog.policy_rules import new_policy
from broker.node.access.session import Session
from broker.node.operations.registry import operation


@operation("policy.set")
async def set_policy(
    session: Session,
    *,
    name: str,
    pattern: str,
    definition: dict[str, Any],
    priority: int = 0,
    apply_to: str = "all",
    operator: bool = False,
) -> None:
    await _require_rights(session, operator)
    policy = new_policy(name, pattern, definition, priority, apply_to, operator=operator)
    await session.change_catalog(commands.set_policy(session.vhost, policy))


@operation("policy.delete")
async def delete_policy(session: Session, *, name: str, operator: bool = False) -> None:
    await _require_rights(session, operator)
    if name not in session.node.catalog.vhost(session.vhost).policy_table(operator):
        raise names.not_found("policy", name, session.vhost)
    await session.change_catalog(commands.delete_policy(session.vhost, name, operator))


@operation("policy.list")
async def list_policies(session: Session, *, operator: bool = False) -> list[dict[str, Any]]:
    session.require_tag("management")
    policies = session.node.catalog.vhost(session.vhost).policy_table(operator)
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


async def _require_rights(session: Session, operator: bool) -> None:
    """An operator policy is a ceiling on what a policymaker may set."""
    await session.node.catalog_ready()
    session.require_tag("administrator" if operator else "policymaker")
