"""Tries a certificate by a handshake in memory, and says why one is not trusted."""

import ssl
from contextlib import suppress
from typing import Any

# OpenSSL's codes for what only its strict mode objects to, such as a CA with no key usage.
_STRICT_CODES = range(80, 95)
_FLIGHTS_MAX = 4


def shake_hands(server: ssl.SSLContext, client: ssl.SSLContext, host: str | None) -> dict[str, Any]:
    """The server's certificate, once the client has accepted it. Raises ssl.SSLError."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    asking = client.wrap_bio(back, there, server_hostname=host)
    answering = server.wrap_bio(there, back, server_side=True)
    for end in (asking, answering) * _FLIGHTS_MAX:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return asking.getpeercert() or {}


def explain(error: ssl.SSLError) -> str:
    if not isinstance(error, ssl.SSLCertVerificationError):
        return str(error.reason)
    cause = error.verify_message.rstrip(".")
    if error.verify_code in _STRICT_CODES:
        return (
            f"{cause}. Python 3.13 and later refuse that, and a plain `openssl req -x509` makes "
            "such an authority: see the recipe in docs/access-control.md"
        )
    return cause
