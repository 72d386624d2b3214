"""A document that comes either as a request's whole body, or as the `file` of a multipart form.

aiohttp's own reader of forms would bypass the node's budget for input.
"""

import re

from aiohttp import web

from broker.listeners.http.bodies import read_body
from broker.protocol.errors import PreconditionFailed

# What a form may add to its file: boundaries, headers and other fields.
FORM_BYTES_MAX = 64 << 10
_PARTS_MAX = 16
_HEADERS_BYTES_MAX = 4096
_FORM = re.compile(r"multipart/form-data\s*(;|$)", re.IGNORECASE)
_BOUNDARY = re.compile(
    r';\s*boundary=(?:"([ !#-~]{1,70})"|([!#-:<-~]{1,70}))\s*(;|$)', re.IGNORECASE
)
_NAMES_THE_FILE = re.compile(
    rb'\ncontent-disposition:[^\r\n]*; *name=(?-i:"file"|file) *(;|\r|$)', re.IGNORECASE
)


async def read_document(request: web.Request, bytes_max: int) -> bytes:
    content_type = request.headers.get("Content-Type", "")
    if not _FORM.match(content_type):
        return await read_body(request, bytes_max)
    if (given := _BOUNDARY.search(content_type)) is None:
        raise PreconditionFailed("the Content-Type of a form needs a valid boundary")
    boundary = (given[1] or given[2]).encode()
    document = _file_in(await read_body(request, bytes_max + FORM_BYTES_MAX), boundary)
    if len(document) > bytes_max:
        text = f"the file is over this route's limit of {bytes_max} bytes"
        raise web.HTTPRequestEntityTooLarge(bytes_max, len(document), text=text)
    return document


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
        if _NAMES_THE_FILE.search(form, start, gap):
            return form[gap + 4 : at]
    raise PreconditionFailed(f"'file' must be among the first {_PARTS_MAX} fields of the form")
