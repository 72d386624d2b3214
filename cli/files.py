"""Writes the files that hold secrets."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import click

from broker.storage import system


@contextmanager
def private_file(path: Path) -> Iterator[BinaryIO]:
    """For its owner's eyes only, and never half a file in place of an earlier backup."""
    try:
        if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
            with path.open("wb") as stream:
                yield stream
            return
        path = path.resolve()
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            draft = Path(directory, "draft")
            draft.touch(0o600)
            with draft.open("wb") as stream:
                yield stream
                stream.flush()
                system.sync_data(stream.fileno())
            draft.replace(path)
        system.sync_directory(path.parent)
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from error
