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
) -> None:
    await session.node.catalog_ready()
    session.require_tag("policymaker")
    policy = new_policy(name, pattern, definition, priority, apply_to)
    await session.change_catalog(commands.set_policy(session.vhost, policy))


@operation("policy.delete")
async def delete_policy(session: Session, *, name: str) -> None:
    await session.node.catalog_ready()
    session.require_tag("policymaker")
    if name not in session.node.catalog.vhost(session.vhost).policies:
        raise names.not_found("policy", name, session.vhost)
    await session.change_catalog(commands.delete_policy(session.vhost, name))


@operation("policy.list")
async def list_policies(session: Session) -> list[dict[str, Any]]:
    session.require_tag("management")
    return [
        {
            "vhost": session.vhost,
            "name": name,
            "pattern": policy.pattern,
            "apply-to": policy.apply_to,
            "definition": names.plain(policy.definition),
            "priority": policy.priority,
        }
        for name, policy in sorted(session.node.catalog.vhost(session.vhost).policies.items())
    ]
