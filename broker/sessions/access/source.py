"""Where a client comes from, as far as a node can tell."""

import ipaddress
from typing import NamedTuple


class Source(NamedTuple):
    host: str
    port: int
    # The address of a proxy that spoke for the client. Anyone may claim to be one, so what it says
    # is good for listings and logs, and never earns a right.
    proxy: str = ""
    # A request over HTTP under a name that is not this machine's own. A browser on this machine
    # sends those for any site whose name resolves here.
    foreign_name: bool = False
    tls: bool = False

    @property
    def address(self) -> tuple[str, int]:
        return self.host, self.port

    @property
    def is_loopback(self) -> bool:
        return not self.proxy and is_loopback_address(self.host)

    def __str__(self) -> str:
        return f"{self.host} via {self.proxy}" if self.proxy else self.host


def is_loopback_address(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False
