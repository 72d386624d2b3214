import socket
import struct
from types import SimpleNamespace

import pytest

from broker.listeners.liveness import unanswered_s

pytestmark = pytest.mark.skipif(not hasattr(socket, "TCP_INFO"), reason="the system does not tell")


def transport_of(own):
    return SimpleNamespace(get_extra_info={"socket": own}.get)


def test_a_machine_that_answers_is_not_silent():
    with socket.create_server(("127.0.0.1", 0)) as server:
        own = socket.create_connection(server.getsockname())
        with own:
            own.sendall(b"hello")
            assert unanswered_s(transport_of(own)) == 0
    assert unanswered_s(transport_of(own)) is None


@pytest.mark.parametrize(("resent", "probes", "expected"), [(0, 1, 0), (3, 0, 30), (0, 2, 30)])
def test_silence_counts_only_while_an_answer_is_owed(resent, probes, expected):
    info = struct.pack("=8B13I", 1, 0, resent, probes, *[0] * 16, 30_000)
    assert unanswered_s(transport_of(SimpleNamespace(getsockopt=lambda *_: info))) == expected
