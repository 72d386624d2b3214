import pytest

from broker.listeners.http.connection import is_loopback_name
from broker.listeners.proxy_header import Header, read_header

SIGNATURE = b"\r\n\r\n\0\r\nQUIT\n"
IPV4 = bytes([192, 0, 2, 1, 10, 0, 0, 1, 0x12, 0x34, 0, 80])
IPV6 = bytes(15) + b"\1" + bytes(16) + bytes([0x12, 0x34, 0, 80])


def binary(command, family, rest=b""):
    return SIGNATURE + bytes([command, family]) + len(rest).to_bytes(2) + rest


@pytest.mark.parametrize(
    ("header", "client"),
    [
        (b"PROXY TCP4 192.0.2.1 10.0.0.1 4660 80\r\n", ("192.0.2.1", 4660)),
        (b"PROXY TCP6 2001:DB8::1 ::1 4660 80\r\n", ("2001:db8::1", 4660)),
        (b"PROXY UNKNOWN\r\n", None),
        (binary(0x21, 0x11, IPV4), ("192.0.2.1", 4660)),
        (binary(0x21, 0x11, IPV4 + b"\4\0\2xx"), ("192.0.2.1", 4660)),
        (binary(0x21, 0x21, IPV6), ("::1", 4660)),
        (binary(0x21, 0x31, bytes(216)), None),
        (binary(0x20, 0x11, IPV4), None),
        (binary(0x20, 0), None),
    ],
)
def test_a_header_is_read_once_it_is_whole(header, client):
    assert all(read_header(header[:size]) is None for size in range(len(header)))
    assert read_header(header) == read_header(header + b"AMQP\r\n") == Header(len(header), client)


@pytest.mark.parametrize("start", [b"A", b"M", b"\x16", b"PO", b"PU", b"PROP", b"\r\nG"])
def test_other_protocols_are_told_by_their_first_bytes(start):
    assert read_header(start) == Header(0)


@pytest.mark.parametrize(
    "header",
    [
        b"PROXY TCP4 somewhere 10.0.0.1 1 80\r\n",
        b"PROXY TCP4 192.0.2.1 10.0.0.1 65536 80\r\n",
        b"PROXY TCP6 ::1%\x1b[2J ::1 1 80\r\n",
        b"PROXY TCP4 192.0.2.1\r\n",
        b"PROXY \xff\r\n",
        b"PROXY " + b"x" * 101,
        binary(0x31, 0x11, IPV4),
        binary(0x21, 0x21, IPV4),
    ],
)
def test_a_malformed_header_is_refused(header):
    with pytest.raises(ValueError):
        read_header(header)


def test_only_names_that_no_name_server_decides_are_loopback():
    ours = "localhost LOCALHOST.:15672 broker.localhost:1 127.0.0.1 127.8.0.1:80 [::1]:15672"
    theirs = "localhost.example 127.0.0.1.example notlocalhost 10.0.0.1 [::2] localhost:x@a a:1"
    assert all(map(is_loopback_name, ours.split()))
    assert not any(map(is_loopback_name, ["", *theirs.split()]))
