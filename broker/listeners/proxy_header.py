"""The header of the PROXY protocol, in both versions, with which a proxy names its client."""

import struct
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

_TEXT, _BINARY = b"PROXY ", b"\r\n\r\n\0\r\nQUIT\n"
_TEXT_BYTES_MAX = 107
_BINARY_START = struct.Struct(">12xBBH")
_OWN_CONNECTION, _RELAYED = 0x20, 0x21
_ADDRESS_BYTES = {1: 4, 2: 16}  # By family. The others have no address that is of use here.


class Header(NamedTuple):
    size: int  # 0 if the stream does not begin with a header.
    client: tuple[str, int] | None = None  # A proxy's own health check names none.


def read_header(data: bytes) -> Header | None:
    """None until enough has come to tell. Raises ValueError for a malformed header."""
    if data.startswith(_TEXT):
        return _read_text(data)
    if data.startswith(_BINARY):
        return _read_binary(data)
    return None if _TEXT.startswith(data) or _BINARY.startswith(data) else Header(0)


def _read_text(data: bytes) -> Header | None:
    line, end, _ = data[:_TEXT_BYTES_MAX].partition(b"\r\n")
    if not end:
        if len(data) >= _TEXT_BYTES_MAX:
            raise ValueError("the line is too long")
        return None
    size = len(line) + len(end)
    match line.decode("ascii").split(" "):
        case [_, "UNKNOWN", *_]:
            return Header(size)
        case [_, ("TCP4" | "TCP6") as family, host, _, port, _] if port.isdecimal():
            address = IPv4Address(host) if family == "TCP4" else IPv6Address(host)
            # A zone may be any text, and this ends up in logs.
            if int(port) < 65536 and "%" not in host:
                return Header(size, (str(address), int(port)))
    raise ValueError("the line does not name a client")


def _read_binary(data: bytes) -> Header | None:
    if len(data) < _BINARY_START.size:
        return None
    command, family, length = _BINARY_START.unpack_from(data)
    if command not in (_OWN_CONNECTION, _RELAYED):
        raise ValueError("unknown version or command")
    if len(data) < (size := _BINARY_START.size + length):
        return None
    width = _ADDRESS_BYTES.get(family >> 4)
    if command == _OWN_CONNECTION or width is None:
        return Header(size)
    if length < 2 * width + 4:
        raise ValueError("the addresses are cut short")
    host, port = struct.unpack_from(f">{width}s{width}xH", data, _BINARY_START.size)
    return Header(size, (str(ip_address(host)), port))
