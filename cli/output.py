"""What commands print. Names come from other people, so none may act on the terminal."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import click

# Not "printable" to Python, but ordinary in writing: spaces, and the joiners in words and emoji.
_HARMLESS = "\u00a0\u3000\u200c\u200d"


class Report(NamedTuple):
    """A command's result for scripts and for people. With a `failure` it exits non-zero."""

    data: object
    lines: Iterable[str]
    failure: str | None = None

    def show(self, as_json: bool) -> None:
        if as_json:
            click.echo(json.dumps(self.data, indent=2, default=as_text))
        else:
            for line in self.lines:
                click.echo(plain(line))
        if self.failure:
            raise click.ClickException(self.failure)


def plain(text: str) -> str:
    """The text with control characters, line breaks included, written as escapes."""
    if text.isprintable():
        return text
    return "".join(
        each if each in _HARMLESS or each.isprintable() else repr(each)[1:-1] for each in text
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Aligned columns. Nothing is wrapped or cut, so that a row stays one line for grep."""
    from rich.cells import cell_len

    cells = [[plain(_cell(value)) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (text + " " * (widths[at] - cell_len(text)) for at, text in enumerate(row))
        yield "  ".join(padded).rstrip()


def listing(items: Sequence[Mapping[str, Any]], *fields: str) -> Report:
    """A table of some fields of each item; the JSON has them all."""
    header = [field.replace("_", " ").replace("-", " ").upper() for field in fields]
    return Report(items, table([header, *([item[field] for field in fields] for item in items)]))


@contextmanager
def progress(
    label: str, total: float | None = None, *, hidden: bool = False
) -> Iterator[Callable[..., None]]:
    """Show progress on standard error, if that is a terminal.

    Yields `update(completed, detail, total=None)`. Without a total the bar only pulses.
    """
    if hidden or not sys.stderr.isatty():
        yield lambda *_, **__: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TimeElapsedColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=4,
        transient=True,
        redirect_stdout=False,
    ) as display:
        task = display.add_task(plain(label), total=total, detail="")

        def update(completed: float, detail: str, total: float | None = None) -> None:
            display.update(task, completed=completed, total=total, detail=plain(detail))

        yield update


def _cell(value: object) -> str:
    match value:
        case None | "" | []:
            return "-"
        case bool():
            return "yes" if value else "no"
        case list() | tuple():
            return ", ".join(map(_cell, value))
        case dict():
            return json.dumps(value, ensure_ascii=False, default=as_text) if value else "-"
    return str(value)


def as_text(value: object) -> str:
    """For the field-table types that JSON lacks."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
