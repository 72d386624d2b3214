"""What a node's TLS files held at one moment, and what is wrong with it."""

import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from broker.config import Config, ConfigError, split_address
from broker.tls.trial import explain, shake_hands

_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, which `ssl` does not name.


class Check(Enum):
    """What others will ask of this node's certificate."""

    DATES = auto()
    AUTHORITY = auto()  # As a peer with the same `tls_ca` and the same Python sees it.
    NAME = auto()  # It names the host that peers dial.
    STRICT = auto()  # As Python 3.13 sees it, whichever this one is.


@dataclass(frozen=True)
class Credentials:
    server: ssl.SSLContext  # What listeners present.
    dialler: ssl.SSLContext  # What peers are dialled with.
    expiries: Mapping[str, list[int]]  # By setting, the Unix time of each certificate in its file.
    flaws: Mapping[Check, str]


def read_credentials(config: Config) -> Credentials:
    """Blocks. Raises ConfigError if the files cannot be used at all."""
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    itself = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        # The empty password makes an encrypted key fail, where OpenSSL would prompt.
        server.load_cert_chain(config.tls_cert, config.tls_key or None, password="")
        itself.load_verify_locations(config.tls_cert)
    except OSError as error:
        raise ConfigError(
            f"tls_cert {config.tls_cert!r} and tls_key {config.tls_key!r} must be a PEM "
            f"certificate and its unencrypted key: {error.strerror}"
        ) from error
    # `ssl` decodes only a certificate that it has verified, so this one vouches for itself.
    itself.check_hostname = False
    itself.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    dates = _objection(server, itself)
    itself.verify_flags |= _NO_CHECK_TIME
    try:
        own = shake_hands(server, itself, None)
    except ssl.SSLError as error:
        raise ConfigError(f"tls_cert {config.tls_cert!r} cannot serve: {explain(error)}") from error

    dialler = _trusting(config.tls_ca)
    expiries = {"tls_cert": _expiries([own, *itself.get_ca_certs()])}
    if config.tls_ca and (authorities := dialler.get_ca_certs()):
        expiries["tls_ca"] = _expiries(authorities)

    peer = _trusting(config.tls_ca)
    peer.check_hostname = False
    found = {Check.DATES: dates, Check.AUTHORITY: _objection(server, peer)}
    found[Check.NAME] = _objection(server, dialler, split_address(config.address)[0])
    peer.verify_flags |= ssl.VERIFY_X509_STRICT
    found[Check.STRICT] = _objection(server, peer)
    flaws = {check: flaw for check, flaw in found.items() if flaw}
    return Credentials(server, dialler, expiries, flaws)


def _trusting(ca_file: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file or None)
    except OSError as error:
        raise ConfigError(f"cannot load tls_ca {ca_file!r}: {error.strerror}") from error


def _objection(server: ssl.SSLContext, client: ssl.SSLContext, host: str | None = None) -> str:
    try:
        shake_hands(server, client, host)
    except ssl.SSLError as error:
        return explain(error)
    except ValueError:
        return f"no certificate can name {host!r}"
    return ""


def _expiries(certificates: Iterable[Mapping[str, Any]]) -> list[int]:
    return sorted({ssl.cert_time_to_seconds(each["notAfter"]) for each in certificates})
