"""Opens a connection to a peer, which may be a step behind in a change of secret or to TLS."""

import asyncio
import errno
import ssl
from collections.abc import Callable, Sequence

from broker.config import split_address
from broker.peers.peer import HANDSHAKE_TIMEOUT_S, Peer, SecretRefused
from broker.protocol.errors import Unavailable
from broker.tls.certificates import Certificates
from broker.tls.trial import explain


class PortRefused(Unavailable):
    """The machine answered, and no process listens on that port."""


class _NoTls(Unavailable):
    """Something listens there, and did not answer as TLS does."""


class Dialler:
    """Tries the newest way first, so a link is plain or on the old secret only if it must be."""

    def __init__(
        self, secrets: Sequence[str], certificates: Certificates | None, *, tls_optional: bool
    ) -> None:
        self._secrets = secrets
        self._certificates = certificates
        self._tls_optional = tls_optional

    async def dial(self, address: str, make_peer: Callable[[Sequence[str]], Peer]) -> Peer:
        """Returns once the connection has closed. Raises BrokerError if it never opened."""
        secrets = self._secrets
        tls = self._certificates.current.dialler if self._certificates else None
        while True:
            try:
                return await _converse(make_peer(secrets), address, tls)
            except _NoTls:
                if not (tls and self._tls_optional):
                    raise
                tls = None
            except SecretRefused:
                if not (secrets := secrets[1:]):
                    raise


async def _converse(peer: Peer, address: str, tls: ssl.SSLContext | None) -> Peer:
    host, port = split_address(address)
    try:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
            await asyncio.get_running_loop().create_connection(lambda: peer, host, port, ssl=tls)
    except BaseException as error:
        peer.connection_lost(None)  # uvloop may have closed it without telling the protocol.
        if isinstance(error, OSError):
            raise _failure(error, with_tls=tls is not None) from error
        raise
    try:
        await peer.closed.wait()
    finally:
        peer.close(flush=True)
    if not peer.opened:
        raise peer.error
    return peer


def _failure(error: OSError, *, with_tls: bool) -> Unavailable:
    if isinstance(error, ssl.SSLCertVerificationError):  # Never a reason to do without TLS.
        return Unavailable(f"its TLS certificate is not trusted: {explain(error)}")
    if with_tls and isinstance(error, ssl.SSLError | ConnectionResetError):
        cause = explain(error) if isinstance(error, ssl.SSLError) else "the connection closed"
        return _NoTls(f"TLS failed ({cause}); to reach a node without TLS, set tls_optional")
    # For a name with several addresses, the loop joins their errors into one text.
    is_refusal = f"[Errno {errno.ECONNREFUSED}]" in str(error)
    return (PortRefused if is_refusal else Unavailable)(error.strerror or "no answer")
