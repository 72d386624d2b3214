"""Lines of text as messages, and back again byte for byte.

A body is the line alone, so that every consumer sees the same bodies however the file was saved.
Anything around it other than a plain newline travels in headers.
"""

from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import Any, NamedTuple

_ENDING = "x-line-ending"
_MARK = "x-byte-order-mark"


class Framing(NamedTuple):
    """What surrounds a line in its file."""

    mark: bytes
    ending: bytes

    @classmethod
    def from_headers(cls, headers: Mapping[str, Any]) -> "Framing":
        ending = headers.get(_ENDING)
        return cls(
            BOM_UTF8 if headers.get(_MARK) is True else b"",
            ending.encode() if ending in ("", "\r\n") else b"\n",
        )

    def headers(self) -> dict[str, Any]:
        headers: dict[str, Any] = {_MARK: True} if self.mark else {}
        if self.ending != b"\n":
            headers[_ENDING] = self.ending.decode()
        return headers


_LF = Framing(b"", b"\n")
_CRLF = Framing(b"", b"\r\n")
_UNENDED = Framing(b"", b"")


def split_lines(text: bytes, *, starts_file: bool) -> list[tuple[bytes, Framing]]:
    """Only at the end of the file may `text` stop in the middle of a line."""
    *whole, rest = text.split(b"\n")
    lines = [(line[:-1], _CRLF) if line.endswith(b"\r") else (line, _LF) for line in whole]
    if rest:
        lines.append((rest, _UNENDED))
    if starts_file and text.startswith(BOM_UTF8):
        body, framing = lines[0]
        lines[0] = (body.removeprefix(BOM_UTF8), framing._replace(mark=BOM_UTF8))
    return lines
