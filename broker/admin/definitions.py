"""Exporting and importing definitions, for the cluster or for the session's vhost alone."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Literal

from broker.admin.accounts import administer, hashed
from broker.admin.audit import note, routine
from broker.admin.overview import RABBITMQ_VERSION, product
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.catalog import commands, passwords
from broker.catalog.bundle import Bundle
from broker.catalog.catalog import GUEST, Catalog
from broker.catalog.differences import Differences, changes
from broker.catalog.node_names import LOOPBACK_HOSTS, NodeNames
from broker.catalog.policy_export import Target
from broker.catalog.rabbitmq_export import export_cluster, export_vhost
from broker.catalog.rabbitmq_import import DefinitionsReader
from broker.config import split_address
from broker.protocol.documents import DEFINITIONS_BYTES_MAX, DEFINITIONS_ENTRIES_MAX, read_json
from broker.protocol.errors import PreconditionFailed
from broker.sessions.session import Session

_ENTRIES_PER_TURN = 200


@operation("definitions.export")
async def export_definitions(
    admin: Admin,
    session: Session,
    *,
    vhost_only: bool = False,
    rabbitmq: Literal[3, 4] | None = None,
) -> dict[str, Any]:
    catalog = administer(session)
    target = Target(rabbitmq, _node_names(admin).theirs)
    state = catalog.dump()
    vhost = session.vhost

    def export() -> dict[str, Any]:
        copy = Catalog()
        copy.load(state)
        if vhost_only:
            return export_vhost(copy, copy.vhost(vhost), target)
        return export_cluster(copy, target)

    # Matching every queue with every policy can take longer than a node may be silent.
    sections = await asyncio.get_running_loop().run_in_executor(None, export)
    return {"rabbit_version": RABBITMQ_VERSION, **product()} | sections


@operation("definitions.import")
async def import_definitions(
    admin: Admin,
    session: Session,
    *,
    document: bytes,
    vhost_only: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Merges a JSON file into the catalog. After any error but Unavailable nothing has changed."""
    if dry_run:
        routine()
    catalog = administer(session)
    if len(document) > DEFINITIONS_BYTES_MAX:
        raise PreconditionFailed(f"definitions are at most {DEFINITIONS_BYTES_MAX} bytes")
    sections = read_json(document, with_nan=True)
    if (
        sum(len(rows) for rows in sections.values() if isinstance(rows, list))
        > DEFINITIONS_ENTRIES_MAX
    ):
        raise PreconditionFailed(
            f"one request takes at most {DEFINITIONS_ENTRIES_MAX} entries: "
            "`broker definitions import` takes any number"
        )
    reader = DefinitionsReader(catalog, session.vhost if vhost_only else None, _node_names(admin))
    await _run_through(reader.read(sections))
    bundle = reader.bundle
    for user, password in reader.passwords.items():
        bundle.users[user] = await hashed(admin, session, password), bundle.users[user][1]
    if await _revives_guest(catalog, bundle):
        bundle.drop_user(GUEST)
        reader.warnings.append(
            f"skipped user '{GUEST}' and its permissions: its password is the published default"
        )
    imported = bundle.counts()
    result: dict[str, Any] = {"imported": imported, "warnings": reader.warnings, "differences": []}
    if reader.major is not None:
        differences = Differences(catalog, bundle, reader.major, len(admin.membership.nodes))
        await _run_through(differences.find())
        result["differences"] = list(differences.found.values())
    result |= changes(catalog, bundle)
    await admin.metadata.lease.acquire()  # Reading the file may have taken long.
    bundle.check(administer(session))
    if not dry_run:
        note(imported={section: count for section, count in imported.items() if count})
        await _commit(admin, session, bundle)
    return result


async def _run_through(steps: Iterator[None]) -> None:
    for count, _ in enumerate(steps):
        if count % _ENTRIES_PER_TURN == 0:
            await asyncio.sleep(0)


def _node_names(admin: Admin) -> NodeNames:
    hosts = {}
    for record in admin.membership.nodes.values():
        host, _ = split_address(record.address)
        is_here = host in (*LOOPBACK_HOSTS, split_address(admin.config.address)[0])
        hosts[record.name] = [host, socket.gethostname()] if is_here else [host]
    return NodeNames(hosts)


async def _revives_guest(catalog: Catalog, bundle: Bundle) -> bool:
    """Nearly every export has guest/guest, which this cluster may have deleted or changed."""

    async def is_default(stored: str) -> bool:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(None, passwords.verify_password, GUEST, stored)

    if GUEST not in bundle.users or not await is_default(bundle.users[GUEST][0]):
        return False
    ours = catalog.users.get(GUEST)
    is_open = ours is not None and await is_default(ours.password_hash)
    return not is_open or catalog.users.get(GUEST) != ours


async def _commit(admin: Admin, session: Session, bundle: Bundle) -> None:
    wanted = bundle.queues
    bundle.queues = {}
    with ExitStack() as placed:
        for count, (key, queue) in enumerate(wanted.items()):
            if count % _ENTRIES_PER_TURN == 0:
                await asyncio.sleep(0)
            if admin.catalog.find_queue(*key) is None:
                bundle.queues[key] = placed.enter_context(admin.placement.place(queue, None))
        command = commands.merge(bundle)
        await session.change_catalog(command, len(bundle.queues))
