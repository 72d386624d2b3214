"""Answers in JSON. A long one is encoded as it is sent, so that it never holds up the node."""

import json
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

from aiohttp import web

from broker.tasks import sliced

_ROWS_PER_PIECE = 1000


def reply(value: object, status: int = 200) -> web.Response:
    """An asynchronous iterable stands for a list."""
    parts = value.values() if isinstance(value, dict) else [value]
    return web.Response(
        body=_pieces(value) if any(map(_is_long, parts)) else _encode(value),
        status=status,
        content_type="application/json",
        charset="utf-8",
        headers={"Cache-Control": "no-store"},
    )


def _is_long(value: object) -> bool:
    is_long_list = isinstance(value, list) and len(value) > _ROWS_PER_PIECE
    return is_long_list or isinstance(value, AsyncIterable)


def _encode(value: object) -> bytes:
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()
    except ValueError:  # A table may hold a NaN, which JSON cannot.
        return json.dumps(json.loads(json.dumps(value), parse_constant=str)).encode()


async def _pieces(value: Any) -> AsyncIterator[bytes]:
    if isinstance(value, dict) and value:
        for at, (name, member) in enumerate(value.items()):
            yield (b"," if at else b"{") + _encode(name) + b":"
            async for piece in _pieces(member):
                yield piece
        yield b"}"
    elif _is_long(value):
        opening, rows = b"[", list[object]()
        async for row in sliced(value) if isinstance(value, list) else value:
            if len(rows) == _ROWS_PER_PIECE:
                yield opening + _encode(rows)[1:-1]
                opening, rows = b",", []
            rows.append(row)
        yield opening + _encode(rows)[1:]
    else:
        yield _encode(value)
