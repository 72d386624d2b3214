"""Which TLS files a node takes, and how it dials and admits during a change-over."""

import asyncio
import socket
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
import trustme

from broker.config import Config
from broker.listeners.sockets import SocketLimit
from broker.peers.dialler import Dialler
from broker.peers.peer import Peer
from broker.protocol.errors import Unavailable
from broker.tls.certificates import Certificates
from tests.processes.certificates import RECIPE, make_certificates

PLAIN_AUTHORITY = RECIPE.replace("-addext keyUsage=critical,keyCertSign,cRLSign", "")
NOW, DAY = datetime.now(UTC), timedelta(days=1)


def config_of(files, **settings):
    return Config(**{setting: str(path) for setting, path in files.items()}, **settings)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def reload(certificates):
    before, task = certificates.current, asyncio.create_task(certificates.keep())
    certificates.reload_soon()
    await until(lambda: certificates.refusal or certificates.current is not before)
    task.cancel()


def issued(authority, name="127.0.0.1", **dates):
    return authority.issue_cert(name, **dates).private_key_and_cert_chain_pem.bytes()


def with_another_key(authority):
    one, other = authority.issue_cert("127.0.0.1"), authority.issue_cert("127.0.0.1")
    return one.private_key_pem.bytes() + other.cert_chain_pems[0].bytes()


@pytest.mark.parametrize(
    ("setting", "content", "cause"),
    [
        ("tls_cert", lambda ca: issued(ca)[:-100], "must be a PEM certificate"),
        ("tls_cert", with_another_key, "must be a PEM certificate"),
        ("tls_cert", partial(issued, not_after=NOW - DAY), "has expired"),
        ("tls_cert", partial(issued, not_before=NOW + DAY), "not yet valid"),
        ("tls_cert", partial(issued, name="elsewhere"), "not valid for '127.0.0.1'"),
        ("tls_cert", lambda _: issued(trustme.CA()), "issuer"),
        ("tls_ca", lambda _: trustme.CA().cert_pem.bytes(), "issuer"),
        ("tls_ca", lambda _: b"", "cannot load tls_ca"),
    ],
)
async def test_bad_new_files_are_refused_with_the_cause(tmp_path, setting, content, cause):
    authority, files = trustme.CA(), {"tls_cert": tmp_path / "cert", "tls_ca": tmp_path / "ca"}
    files["tls_cert"].write_bytes(issued(authority))
    files["tls_ca"].write_bytes(authority.cert_pem.bytes())
    certificates = Certificates(config_of(files))
    before = certificates.current
    files[setting].write_bytes(content(authority))
    await reload(certificates)
    assert certificates.current is before and cause in certificates.refusal


async def test_a_certificate_that_only_clients_trust_is_renewed_even_after_its_end(tmp_path):
    (cert := tmp_path / "cert").write_bytes(issued(trustme.CA(), "shop", not_after=NOW - DAY))
    certificates = Certificates(config_of({"tls_cert": cert}))
    assert certificates.current.expiries == {"tls_cert": [int((NOW - DAY).timestamp())]}
    cert.write_bytes(issued(trustme.CA().create_child_ca(), "shop", not_after=NOW + DAY))
    await reload(certificates)
    own, _intermediate = certificates.current.expiries["tls_cert"]
    assert own == int((NOW + DAY).timestamp())


def test_a_plain_authority_is_explained_and_the_recipes_is_not(tmp_path, caplog):
    Certificates(config_of(make_certificates(tmp_path / "recipe"), join="a:1"))
    assert not caplog.text
    Certificates(config_of(make_certificates(tmp_path / "plain", PLAIN_AUTHORITY), join="a:1"))
    assert "key usage" in caplog.text and "Python 3.13" in caplog.text


class Recorder(asyncio.Protocol):
    def __init__(self, arrivals, source, _deadline):
        self.source, self.data = source, b""
        arrivals.append(self)

    def data_received(self, data):
        self.data += data


@asynccontextmanager
async def optional_port(files):
    arrivals = []
    limit = SocketLimit(Certificates(config_of(files)), 30, tls_optional=True)
    factory = limit.guard(partial(Recorder, arrivals))
    with closing(await asyncio.get_running_loop().create_server(factory, "127.0.0.1", 0)) as server:
        yield server.sockets[0].getsockname()[1], arrivals
    limit.close()


@pytest.mark.parametrize("header", [b"", b"PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n"])
async def test_a_plain_request_that_comes_a_byte_at_a_time_arrives_whole(tmp_path, header):
    async with optional_port(make_certificates(tmp_path)) as (port, arrivals):
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for byte in header + b"PUT /":
                client.send(bytes([byte]))
                for _ in range(20):  # Enough turns for the node to see this byte alone.
                    await asyncio.sleep(0)
            await until(lambda: arrivals and arrivals[0].data.endswith(b"/"))
    (arrival,) = arrivals
    assert (arrival.data, arrival.source.tls) == (b"PUT /", False)
    assert arrival.source.host == ("192.0.2.1" if header else "127.0.0.1")


async def test_a_peer_is_not_dialled_in_the_clear_but_once_its_authority_is_added(tmp_path):
    own, other = make_certificates(tmp_path / "own"), make_certificates(tmp_path / "other")
    certificates = Certificates(config_of(own))
    dialler = Dialler(["secret"], certificates, tls_optional=True)
    make_peer = partial(Peer, introduce=None, on_open=None, turn=None, dialled="there")
    async with optional_port(other) as (port, arrivals):
        with pytest.raises(Unavailable, match="certificate is not trusted"):
            await dialler.dial(f"127.0.0.1:{port}", make_peer)
        own["tls_ca"].write_text(own["tls_ca"].read_text() + other["tls_ca"].read_text())
        await reload(certificates)
        dial = asyncio.create_task(dialler.dial(f"127.0.0.1:{port}", make_peer))
        await until(lambda: arrivals[-1].data)
        dial.cancel()
    assert [each.source.tls for each in arrivals] == [True, True]
