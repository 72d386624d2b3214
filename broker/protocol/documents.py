"""JSON as people and their tools save it."""

import json
import math
from typing import Any

from broker.protocol.errors import PreconditionFailed

DEFINITIONS_BYTES_MAX = 16 << 20
# Every node applies an import in one turn of its loop.
DEFINITIONS_ENTRIES_MAX = 50_000


def read_json(data: bytes, *, with_nan: bool = False) -> dict[str, Any]:
    """An object, from UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        document = json.loads(
            data, parse_constant=float if with_nan else _finite, parse_float=_finite
        )
        json.dumps(document, ensure_ascii=False).encode()  # Half a surrogate pair is no text.
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PreconditionFailed(f"line {line} is not UTF-8: save the JSON as UTF-8") from None
    except UnicodeEncodeError:
        raise PreconditionFailed("the JSON holds a string that is not valid Unicode") from None
    except RecursionError:
        raise PreconditionFailed("the JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 1]
        what = repr(found) if found else "the end" if error.doc.strip() else "an empty file"
        raise PreconditionFailed(
            f"not valid JSON: {error.msg} (line {error.lineno}, column {error.colno}: found {what})"
        ) from None
    except ValueError as error:
        raise PreconditionFailed(f"not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise PreconditionFailed("expected a JSON object")
    return document


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is not finite")
    return number
