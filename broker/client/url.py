"""Where to connect, and as whom: broker://user:password@host:port,host:port/vhost."""

import os
import re
import ssl
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote, unquote

DEFAULT_URL = "broker://guest:guest@127.0.0.1:7670/"
_DEFAULT_PORT = 7670
_ADDRESS = re.compile(r"(?:\[([\w:.%]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?))(?::([0-9]{1,5}))?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Destination:
    addresses: tuple[Address, ...]
    user: str
    password: str = field(repr=False)
    vhost: str
    tls: ssl.SSLContext | None


def parse_url(url: str, ca_file: str | os.PathLike[str] | None = None) -> Destination:
    """Raises ValueError, which quotes no part of the URL: any of it might be a password."""
    scheme, separator, rest = url.strip().partition("://")
    if not separator or scheme not in ("broker", "brokers"):
        raise ValueError("the URL must start with broker:// or, for TLS, brokers://")
    if ca_file is not None and scheme == "broker":
        raise ValueError("a CA file needs a brokers:// URL")
    login, _, rest = rest.rpartition("@")
    user, _, password = (login or "guest:guest").partition(":")
    hosts, _, vhost = rest.partition("/")
    if "?" in rest:
        raise ValueError("the URL takes no query; write a ? in a vhost's name as %3F")
    return Destination(
        tuple(_parse_address(host) for host in hosts.split(",")),
        unquote(user),
        unquote(password),
        unquote(vhost) or "/",
        _tls_context(ca_file) if scheme == "brokers" else None,
    )


def with_vhost(url: str, vhost: str) -> str:
    """The same valid URL, for another vhost."""
    scheme, _, rest = url.strip().partition("://")
    login, at, rest = rest.rpartition("@")
    return f"{scheme}://{login}{at}{rest.partition('/')[0]}/{quote(vhost, safe='')}"


def _parse_address(text: str) -> Address:
    match = _ADDRESS.fullmatch(text.strip())
    port = int(match[3] or _DEFAULT_PORT) if match else 0
    if match is None or not 0 < port < 65536:
        raise ValueError("each address in the URL must be HOST or HOST:PORT, with a port to 65535")
    return Address(match[1] or match[2], port)


def _tls_context(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ValueError(f"cannot read PEM certificates from {ca_file}: {error}") from None
