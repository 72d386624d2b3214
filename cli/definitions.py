"""`broker definitions`."""

import asyncio
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click

from broker.client import BrokerError, Client
from broker.protocol.document_parts import parts_of
from broker.protocol.documents import DEFINITIONS_BYTES_MAX, DEFINITIONS_ENTRIES_MAX, read_json

from .files import private_file
from .options import with_client
from .output import Report, counted

_SECTIONS = (
    "vhosts",
    "users",
    "permissions",
    "topic_permissions",
    "policies",
    "exchanges",
    "queues",
    "bindings",
)

_FILE_BYTES_MAX = 1 << 30  # So that a wrong file, or an endless one, does not fill the memory.

_vhost_only = click.option(
    "--vhost-only", is_flag=True, help="Only the URL's vhost: no users, permissions or vhosts."
)


@click.group()
def definitions() -> None:
    """Save and load everything but messages, as RabbitMQ's JSON."""


@definitions.command("export")
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
@_vhost_only
@click.option(
    "--rabbitmq",
    type=click.IntRange(3, 4),
    metavar="3|4",
    help="For that version alone: 3 then keeps mirrors, and 4 adds no delivery limit of its own.",
)
@with_client
async def export(client: Client, file: str, vhost_only: bool, rabbitmq: int | None) -> Report:
    """Write the definitions to FILE, or with -, print them. They include password hashes."""
    document = await client.call("definitions.export", vhost_only=vhost_only, rabbitmq=rabbitmq)
    if file == "-":
        return Report(document, json.dumps(document, indent=2).splitlines())
    with private_file(Path(file)) as stream:
        stream.write(json.dumps(document, indent=2, ensure_ascii=False).encode() + b"\n")
    counts = {name: len(document[name]) for name in _SECTIONS if name in document}
    counts["policies"] = sum(
        "broker_stand_in" not in row and row.get("component") != "vhost-limits"
        for section in ("policies", "parameters", "broker_policies", "broker_operator_policies")
        for row in document[section]
    )
    lines = [f"Exported to {file}: {_listed(counts)}"]
    if own := sum("broker_password_hash" in user for user in document.get("users", ())):
        lines.append(f"Imported into RabbitMQ, {counted(own, 'user')} would have no password.")
    return Report({"file": file, "exported": counts}, lines)


class _Input(click.File):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "-" and sys.stdin is None:
            self.fail("standard input is closed", param, ctx)
        return super().convert(value, param, ctx)


@definitions.command("import")
@click.argument("file", type=_Input("rb"))
@_vhost_only
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@with_client
async def import_(client: Client, file: BinaryIO, vhost_only: bool, dry_run: bool) -> Report:
    """Merge FILE into the cluster: all of it, or if any of it is invalid, none.

    Users, permissions, policies and limits replace their namesakes. Queues and exchanges that exist
    are kept. Whatever is not supported is skipped, with a warning. A file of more than 50,000
    entries or 16 MiB goes in several steps, each of which is made whole or not at all.
    """
    if len(data := file.read(_FILE_BYTES_MAX + 1)) > _FILE_BYTES_MAX:
        raise click.ClickException(f"definitions are at most {_FILE_BYTES_MAX} bytes")
    return await import_file(client, data, vhost_only=vhost_only, dry_run=dry_run)


async def import_file(
    client: Client, data: bytes, *, vhost_only: bool = False, dry_run: bool = False
) -> Report:
    parts = await asyncio.to_thread(_parts, data, dry_run)
    options: dict[str, Any] = {"vhost_only": vhost_only, "dry_run": dry_run}
    results: list[dict[str, Any]] = []
    for part in parts:
        try:
            results.append(await client.call("definitions.import", document=part, **options))
        except BrokerError as error:
            if len(parts) == 1:
                raise
            raise click.ClickException(
                f"step {len(results) + 1} of {len(parts)} failed; earlier ones stand: {error}"
            ) from error
    warnings = list(dict.fromkeys(warning for each in results for warning in each["warnings"]))
    lines = [f"Warning: {warning}" for warning in warnings]
    lines += _differences(row for each in results for row in each["differences"])
    if dry_run:
        replaced = dict.fromkeys(subject for each in results for subject in each["replaced"])
        lines += [f"Would replace {subject}" for subject in replaced]
        lines += [f"Would add: {_listed(each['new'])}" for each in results]
    else:
        lines += [f"Imported: {_listed(each['imported'])}" for each in results]
    return Report(
        results[0] if len(results) == 1 else {"steps": results, "warnings": warnings}, lines
    )


def _differences(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    merged: dict[str, dict[str, Any]] = {}
    for row in rows:
        merged.setdefault(row["text"], row | {"count": 0})["count"] += row["count"]
    for text, row in merged.items():
        names = [
            it["name"] if it["vhost"] == "/" else f"{it['vhost']}/{it['name']}"
            for it in row["first"]
        ]
        more = ", ..." * (row["count"] > len(names))
        yield f"Differs: {text} ({counted(row['count'], row['kind'])}: {', '.join(names)}{more})"


def _parts(data: bytes, dry_run: bool) -> list[bytes]:
    document = read_json(data, with_nan=True)
    entries = sum(len(rows) for rows in document.values() if isinstance(rows, list))
    if len(data) <= DEFINITIONS_BYTES_MAX and entries <= DEFINITIONS_ENTRIES_MAX:
        return [data]
    return list(
        parts_of(document, DEFINITIONS_ENTRIES_MAX, DEFINITIONS_BYTES_MAX, independent=dry_run)
    )


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items())
