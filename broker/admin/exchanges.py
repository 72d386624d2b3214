"""Exchanges and bindings.

Clients repeat their declarations on every connection. One that would change nothing is answered
from the local catalog, and so costs no write.
"""

from itertools import chain
from typing import Any

from broker.admin.audit import Audit, routine
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.admin.scope import require_tag_in_vhost
from broker.catalog import commands, exchange_rules, names
from broker.catalog.definitions import Binding
from broker.catalog.policy_rules import choose_policy
from broker.catalog.vhost import VirtualHost
from broker.sessions.session import Session
from broker.tasks import sliced


@operation("exchange.declare")
async def declare_exchange(
    admin: Admin,
    session: Session,
    *,
    name: str,
    type: str = "direct",
    durable: bool = True,
    auto_delete: bool = False,
    internal: bool = False,
    arguments: dict[str, Any] | None = None,
    passive: bool = False,
) -> None:
    name = exchange_rules.exchange_name(name)
    vhost = session.catalog.vhost(session.vhost)
    if passive or name in vhost.exchanges:
        routine()
    if passive:
        session.require_any("exchange", name)
        if name not in vhost.exchanges:
            raise names.not_found("exchange", name, session.vhost)
        return
    session.require("configure", "exchange", name)
    wanted = exchange_rules.new_exchange(
        session.vhost,
        name,
        type=type,
        durable=durable,
        auto_delete=auto_delete,
        internal=internal,
        arguments=arguments,
    )
    if existing := vhost.exchanges.get(name):
        exchange_rules.check_equivalent_exchange(session.vhost, existing, wanted)
        await admin.metadata.catalog_state.spread_own()
        return
    if (alternate := wanted.arguments.get("alternate-exchange")) is not None:
        session.require("read", "exchange", name)
        session.require("write", "exchange", alternate)
    await session.change_catalog(commands.declare_exchange(session.vhost, wanted))


@operation("exchange.delete")
async def delete_exchange(
    admin: Admin, session: Session, *, name: str, if_unused: bool = False
) -> None:
    name = exchange_rules.exchange_name(name)
    exchange_rules.check_deletable(session.vhost, name)
    session.require("configure", "exchange", name)
    await session.change_catalog(commands.DeleteExchange(session.vhost, name, if_unused))


@operation("exchange.list", unguarded=True, audit=Audit.NONE)
async def list_exchanges(admin: Admin, session: Session) -> list[dict[str, Any]]:
    require_tag_in_vhost(session, "management")
    vhost = admin.catalog.vhost(session.vhost)
    rows = []
    for name, exchange in sorted(vhost.exchanges.items()):
        policy = choose_policy(vhost.policies.values(), exchange)
        rows.append(
            {
                "name": name,
                "vhost": vhost.name,
                "type": exchange.type,
                "durable": exchange.durable,
                "auto_delete": exchange.auto_delete,
                "internal": exchange.internal,
                "arguments": names.plain(exchange.arguments),
                "policy": policy.name if policy else None,
            }
        )
    return rows


@operation("binding.add")
async def bind(
    admin: Admin,
    session: Session,
    *,
    source: str,
    destination: str,
    destination_type: str = "queue",
    routing_key: str = "",
    arguments: dict[str, Any] | None = None,
) -> None:
    binding = exchange_rules.new_binding(
        source, destination, destination_type, routing_key, arguments
    )
    vhost = _vhost_to_bind_in(session, binding)
    if binding in vhost.bindings:
        routine()
        await admin.metadata.catalog_state.spread_own()
    else:
        await session.change_catalog(commands.Bind(session.vhost, binding))


@operation("binding.remove")
async def unbind(
    admin: Admin,
    session: Session,
    *,
    source: str,
    destination: str,
    destination_type: str = "queue",
    routing_key: str = "",
    arguments: dict[str, Any] | None = None,
) -> None:
    binding = exchange_rules.new_binding(
        source, destination, destination_type, routing_key, arguments
    )
    _vhost_to_bind_in(session, binding)
    await session.change_catalog(commands.Unbind(session.vhost, binding))


@operation("binding.list", unguarded=True, audit=Audit.NONE)
async def list_bindings(
    admin: Admin,
    session: Session,
    *,
    source: str | None = None,
    destination_type: str | None = None,
    destination: str | None = None,
) -> list[dict[str, Any]]:
    """Includes the binding that every queue has to the default exchange."""
    require_tag_in_vhost(session, "management")
    vhost = admin.catalog.vhost(session.vhost)
    queues = [name for name in vhost.queue_ids if destination in (None, name)]
    explicit = list(vhost.bindings)
    implicit = (Binding("", "queue", name, name.encode(), b"") for name in queues)
    chosen = [
        binding
        async for binding in sliced(chain(implicit, explicit), 5000)
        if source in (None, binding.source)
        and destination_type in (None, binding.destination_type)
        and destination in (None, binding.destination)
    ]
    return [
        {
            "source": binding.source,
            "vhost": vhost.name,
            "destination": binding.destination,
            "destination_type": binding.destination_type,
            "routing_key": names.plain(binding.key),
            "arguments": names.plain(binding.arguments),
        }
        async for binding in sliced(sorted(chosen))
    ]


def _vhost_to_bind_in(session: Session, binding: Binding) -> VirtualHost:
    """Checks that the session may add or remove this binding."""
    vhost = session.catalog.vhost(session.vhost)
    to_queue = binding.destination_type == "queue"
    session.require("write", "queue" if to_queue else "exchange", binding.destination)
    session.require("read", "exchange", binding.source)
    session.require_topic("read", binding.source, binding.routing_key)
    if to_queue and binding.destination in vhost.queue_ids:
        queue = session.find_queue(binding.destination)  # Refuses another's exclusive queue.
        if queue.owner:
            routine()
    return vhost
