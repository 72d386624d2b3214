"""The `--sort` option of a listing."""

from collections.abc import Callable, Mapping
from typing import Any

import click

Row = dict[str, Any]


def sort_option(fields: Mapping[str, str]) -> Callable[[Any], Any]:
    """`fields` gives each choice's dotted path in a row. The command gets that path, or None."""
    return click.option(
        "--sort",
        type=click.Choice(list(fields)),
        callback=lambda _, __, choice: fields.get(choice),
        help="Names from A to Z, and numbers from the highest.",
    )


def value_at(row: Any, path: str) -> Any:
    for name in path.split("."):
        row = row.get(name) if isinstance(row, dict) else None
    return row


def sorted_by(rows: list[Row], path: str | None) -> list[Row]:
    """Rows without a value come last."""

    def rank(row: Row) -> tuple[bool, float, str]:
        value = value_at(row, path or "")
        return (False, -value, "") if isinstance(value, int | float) else (not value, 0, str(value))

    return sorted(rows, key=rank) if path else rows
