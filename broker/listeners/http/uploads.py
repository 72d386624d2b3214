"""A document that comes either as a request's whole body, or as the `file` of a multipart form.

aiohttp's own reader of forms would take the body past the node's budget for input.
"""

from email.message import Message
from email.parser import BytesHeaderParser

from aiohttp import web

from broker.listeners.http.bodies import read_body
from broker.protocol.errors import PreconditionFailed

# What a form may add to its file: boundaries, headers and other fields.
FORM_BYTES_MAX = 64 << 10
_PARTS_MAX = 16
_HEADERS_BYTES_MAX = 4096
_BOUNDARY_BYTES_MAX = 70


async def read_document(request: web.Request, bytes_max: int) -> bytes:
    if request.content_type != "multipart/form-data":
        return await read_body(request, bytes_max)
    boundary = _boundary_of(request.headers["Content-Type"])
    document = _file_in(await read_body(request, bytes_max + FORM_BYTES_MAX), boundary)
    if len(document) > bytes_max:
        text = f"the file is over this route's limit of {bytes_max} bytes"
        raise web.HTTPRequestEntityTooLarge(bytes_max, len(document), text=text)
    return document


def _boundary_of(content_type: str) -> bytes:
    headers = Message()
    headers["Content-Type"] = content_type
    boundary = headers.get_param("boundary")
    if not (
        isinstance(boundary, str)
        and boundary.isascii()
        and 0 < len(boundary) <= _BOUNDARY_BYTES_MAX
    ):
        raise PreconditionFailed("the Content-Type of a form needs a valid boundary")
    return boundary.encode()


def _file_in(form: bytes, boundary: bytes) -> bytes:
    """It works with offsets, so that only the file is copied."""
    delimiter = b"\r\n--" + boundary
    # The first delimiter needs no line break before it.
    at = -2 if form.startswith(delimiter[2:]) else form.find(delimiter)
    for _ in range(_PARTS_MAX):
        start = at + len(delimiter)
        if at != -1 and form.startswith(b"--", start):
            raise PreconditionFailed("the form has no field named 'file'")
        at = form.find(delimiter, start)
        gap = form.find(b"\r\n\r\n", start, min(at + 2, start + _HEADERS_BYTES_MAX))
        if -1 in (at, gap):
            raise PreconditionFailed("the form is malformed or cut short")
        headers = BytesHeaderParser().parsebytes(form[start:gap].lstrip())
        if headers.get_param("name", header="Content-Disposition") == "file":
            return form[gap + 4 : at]
    raise PreconditionFailed(f"'file' must be among the first {_PARTS_MAX} fields of the form")
