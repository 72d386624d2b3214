"""`broker migrate`: a RabbitMQ cluster's definitions and messages, in one command."""

import asyncio
import json
import ssl
from base64 import b64encode
from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
import click

from broker.catalog.names import describe, quoted
from broker.client import BrokerError, Client, connect
from broker.client.url import parse_url, with_vhost
from broker.protocol.documents import read_json

from .amqp import Amqp, Remote, RemoteError, reason_of
from .definitions import import_file
from .move_in import move_in
from .moving import Move, Mover
from .options import (
    ca_file_option,
    follow_option,
    json_option,
    remote_ca_file_option,
    run_interruptibly,
    url_option,
)
from .output import Report, counted, table

Row = dict[str, Any]

_API_SILENCE_S = 300  # RabbitMQ builds a large export before it sends any of it.
_EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}
_QUEUE_COLUMNS = "vhost,name,type,exclusive,messages_ready,messages_unacknowledged"


@click.command()
@click.argument("amqp_url")
@click.option(
    "--api", "api_url", required=True, metavar="HTTP_URL", help="RabbitMQ's management port."
)
@click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")
@follow_option
@remote_ca_file_option
@url_option
@ca_file_option
@json_option
def migrate(
    amqp_url: str,
    api_url: str,
    dry_run: bool,
    follow: bool,
    remote_ca_file: str | None,
    url: str,
    ca_file: str | None,
    as_json: bool,
) -> None:
    """Bring every vhost of the RabbitMQ at AMQP_URL here: its definitions, then its messages.

    A message is acked there only once it is confirmed here, so it is safe to run this again after
    any failure. Both logins need the administrator tag.
    """
    remote = Remote.parse(amqp_url, remote_ca_file)

    async def run() -> Report:
        source = await _Source.read(api_url, remote, remote_ca_file)
        async with AsyncExitStack() as stack:
            clients: dict[str, Client] = {}
            connecting = asyncio.Lock()

            async def client_for(vhost: str) -> Client:
                async with connecting:
                    if vhost not in clients:
                        opened = connect(with_vhost(url, vhost), ca_file=ca_file)
                        clients[vhost] = await stack.enter_async_context(opened)
                return clients[vhost]

            client = await stack.enter_async_context(connect(url, ca_file=ca_file))
            notes = await _keep_login(client, parse_url(url).user, source.definitions)
            imported = await import_file(
                client, json.dumps(source.definitions).encode(), dry_run=dry_run
            )
            moves, skipped = source.moves()
            notes += skipped + (await _refused_logins(remote, moves) if dry_run else [])
            lines = [*imported.lines, *(f"Warning: {note}" for note in notes)]
            data = {"definitions": imported.data, "warnings": notes}
            if dry_run:
                rows = [{"vhost": it.vhost, "name": it.name, "messages": it.left} for it in moves]
                return Report(data | {"queues": rows}, [*lines, *_forecast(moves)])
            if not as_json:
                Report(None, lines).show(as_json)
            moved = await Mover(remote, client_for, move_in, moves, follow).run()
            assert isinstance(moved.data, dict)
            return moved._replace(data=data | moved.data)

    run_interruptibly(run()).show(as_json)


class _Source:
    """What RabbitMQ's HTTP API says of it."""

    def __init__(self, definitions: Row, queues: list[Row], exchanges: list[Row]) -> None:
        self.definitions = definitions
        self._queues = queues
        self._exchanges = exchanges

    @classmethod
    async def read(cls, api_url: str, remote: Remote, ca_file: str | None) -> "_Source":
        """It logs in as the URL says, or else as for AMQP."""
        try:
            parts = urlsplit(api_url.strip())
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or "@" in parts.path + parts.query + parts.fragment:
            raise ValueError(
                "--api: expected http://HOST:PORT or https://HOST:PORT, percent-encoded"
            )
        host = parts.netloc.rpartition("@")[2]
        base = f"{parts.scheme}://{host}{parts.path.rstrip('/').removesuffix('/api')}/api/"
        user = unquote(parts.username) if parts.username else remote.user
        password = unquote(parts.password) if parts.password else remote.password
        login = b64encode(f"{user}:{password}".encode()).decode()
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Basic {login}"},
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_API_SILENCE_S),
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=ca_file)),
        ) as session:

            async def get(path: str) -> bytes:
                async with session.get(base + path) as reply:
                    if reply.status in (401, 403):
                        raise RemoteError(
                            f"{host} refused user {quoted(user)}, who must be an administrator"
                        )
                    if reply.status != 200 or reply.content_type != "application/json":
                        raise RemoteError(
                            f"{host} is not RabbitMQ's HTTP API: it answered {reply.status}"
                        )
                    return await reply.read()

            try:
                return cls(
                    read_json(await get("definitions"), with_nan=True),
                    json.loads(await get(f"queues?columns={_QUEUE_COLUMNS}")),
                    json.loads(await get("exchanges?columns=vhost,name,messages_delayed")),
                )
            except (aiohttp.ClientError, OSError) as error:
                reason = reason_of(error) if isinstance(error, OSError) else "no HTTP answer"
                raise RemoteError(f"cannot read from {host}: {reason}") from None

    def moves(self) -> tuple[list[Move], list[str]]:
        """The queues to move, and a note for all else that holds messages."""
        declared = {(row["vhost"], row["name"]): row for row in self.definitions.get("queues", ())}
        moves, notes = [], []
        for row in sorted(self._queues, key=lambda row: (row["vhost"], row["name"])):
            vhost, name, ready = row["vhost"], row["name"], row.get("messages_ready") or 0
            subject = describe("queue", name, vhost)
            if (
                (vhost, name) not in declared
                or row.get("type") == "stream"
                or name.startswith("amq.")
            ):
                if ready:
                    notes.append(
                        f"skipped {subject}, with {counted(ready, 'message')}: "
                        "it is a stream, or belongs to its client"
                    )
                continue
            moves.append(
                Move(vhost, name, ready, is_auto_delete=declared[vhost, name].get("auto_delete"))
            )
            if held := row.get("messages_unacknowledged"):
                notes.append(
                    f"consumers hold {counted(held, 'message')} of {subject}, "
                    "which cannot move until they are handed back"
                )
        for row in self._exchanges:
            if held := row.get("messages_delayed"):
                subject = describe("exchange", row["name"], row["vhost"])
                notes.append(
                    f"{subject} holds {counted(held, 'message')}, "
                    "which --follow moves as they fall due"
                )
        return moves, notes


async def _keep_login(client: Client, user: str, definitions: Row) -> list[str]:
    """Changes the definitions so that this command's own user can still move every message."""
    notes = []
    if any(row["name"] == user for row in definitions.get("users", ())):
        notes.append(f"user {quoted(user)} stays as it is here, since this command logs in as it")
    for section, field in ("users", "name"), ("permissions", "user"), ("topic_permissions", "user"):
        definitions[section] = [row for row in definitions.get(section, ()) if row[field] != user]
    has = {row["vhost"] for row in await client.call("permission.list") if row["user"] == user}
    for vhost in (row["name"] for row in definitions.get("vhosts", ()) if row["name"] not in has):
        definitions["permissions"].append({"user": user, "vhost": vhost, **_EVERYTHING})
        notes.append(f"user {quoted(user)} gets every permission in vhost {quoted(vhost)}")
    return notes


async def _refused_logins(remote: Remote, moves: list[Move]) -> list[str]:
    notes = []
    for vhost in dict.fromkeys(move.vhost for move in moves):
        try:
            await (await Amqp.connect(replace(remote, vhost=vhost))).close()
        except BrokerError as error:
            notes.append(f"the messages of vhost {quoted(vhost)} could not be moved: {error}")
    return notes


def _forecast(moves: list[Move]) -> Iterator[str]:
    rows = [(move.vhost, move.name, f"{move.left:,}") for move in moves]
    yield from table([("VHOST", "QUEUE", "WOULD MOVE"), *rows])
    yield f"Would move {counted(sum(move.left for move in moves), 'message')}. Nothing was changed."
