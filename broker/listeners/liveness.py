"""Whether a client whose socket is not being read is still there.

Its own heartbeats lie unread, and so does its goodbye. So the node writes to it: the machine of a
dead process answers with a reset, which fails the next write, and a dead machine answers nothing.
"""

import asyncio
import socket
import struct

# Of Linux's tcp_info: retransmissions, window probes, and milliseconds since the last ACK.
_TCP_INFO = struct.Struct("=2xBB52xI")


def unanswered_s(transport: asyncio.Transport) -> float | None:
    """How long the other machine has ignored what is sent to it. None if there is no telling."""
    own = transport.get_extra_info("socket")
    option = getattr(socket, "TCP_INFO", None)
    if own is None or option is None:
        return None
    try:
        info = own.getsockopt(socket.IPPROTO_TCP, option, _TCP_INFO.size)
        retransmissions, probes, silent_ms = _TCP_INFO.unpack(info)
    except (OSError, struct.error):
        return None
    return float(silent_ms / 1000) if retransmissions or probes > 1 else 0.0
