"""Holds the credentials that new connections get, and replaces them when their files change.

The files are compared by content. Kubernetes swaps a link to their directory, and other tools keep
a file's size and time, so nothing else tells for sure. Open connections are never touched.
"""

import asyncio
import hashlib
import logging
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from broker.config import Config, ConfigError
from broker.tls.credentials import Check, Credentials, read_credentials

logger = logging.getLogger("broker.node")

_POLL_S = 1.0
# A certificate that was refused as not yet valid becomes good with no change to its file.
_RETRY_S = 30.0


class Certificates:
    """For a node that has a `tls_cert`. Raises ConfigError if the node should not start with it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._digests = self._digest_files()  # First, so that a change meanwhile is noticed.
        self.current = read_credentials(config)
        self.refusal = ""  # Why the files are not the ones in use.
        self._reload_wanted = asyncio.Event()
        flaws = self.current.flaws
        has_peers = bool(config.join) or len(config.peers) > 1
        # Links to the nodes that are still plain would hide this until the last one had restarted.
        if config.tls_optional and has_peers and (flaw := flaws.get(Check.NAME)):
            raise ConfigError(f"peers would not trust tls_cert {config.tls_cert!r}: {flaw}")
        # A lone node's clients may trust other authorities than it does, and use another name.
        matters = {Check.DATES: True, Check.NAME: has_peers, Check.STRICT: bool(config.tls_ca)}
        if flaw := next((text for check, text in flaws.items() if matters.get(check)), None):
            logger.warning("tls_cert %r may not be trusted: %s", config.tls_cert, flaw)

    def reload_soon(self) -> None:
        self._reload_wanted.set()

    async def keep(self) -> None:
        loop = asyncio.get_running_loop()
        tried_at = loop.time()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._reload_wanted.wait(), _POLL_S)
            was_asked = self._reload_wanted.is_set()
            self._reload_wanted.clear()
            digests = await asyncio.to_thread(self._digest_files)
            is_news = was_asked or digests != self._digests
            if is_news or (self.refusal and loop.time() - tried_at > _RETRY_S):
                self._digests, tried_at = digests, loop.time()
                await self._reload(is_news)

    async def _reload(self, is_news: bool) -> None:
        try:
            self.current = self._vetted(await asyncio.to_thread(read_credentials, self._config))
        except ConfigError as error:
            self.refusal = str(error)
            if is_news:
                logger.error("refused the new TLS files, and kept the old: %s", error)
        else:
            self.refusal = ""
            expiry = datetime.fromtimestamp(self.current.expiries["tls_cert"][0], UTC)
            logger.info("reloaded the TLS files: the certificate expires at %s", expiry)

    def _vetted(self, new: Credentials) -> Credentials:
        """A check that the old files failed too is evidently one that nobody here relies on."""
        for check, flaw in new.flaws.items():
            if check is Check.DATES or check not in self.current.flaws:
                raise ConfigError(f"tls_cert would not be trusted: {flaw}")
        return new

    def _digest_files(self) -> list[bytes | None]:
        paths = self._config.tls_cert, self._config.tls_key, self._config.tls_ca
        return [_digest(path) for path in paths if path]


def _digest(path: str) -> bytes | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).digest()
    except OSError:
        return None
