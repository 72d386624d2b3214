"""What is offered to a client that connects, and the checks on what it answers."""

from broker import __version__
from broker.listeners.amqp.errors import AmqpError, Reply
from broker.listeners.amqp.methods import encode_method
from broker.protocol.tables import decode_table

FRAME_BYTES_MIN = 4096
FRAME_BYTES_MAX = 131072
HANDSHAKE_FRAME_BYTES_MAX = 8192
HEARTBEAT_S = 60

_CAPABILITIES = (
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "consumer_priorities",
    "direct_reply_to",
    "exchange_exchange_bindings",
    "per_consumer_qos",
    "publisher_confirms",
)


def encode_start(cluster_name: str) -> bytes:
    server = {
        "product": "mini-broker",
        "version": __version__,
        "platform": "Python",
        "cluster_name": cluster_name,
        "capabilities": dict.fromkeys(_CAPABILITIES, True),
    }
    return encode_method(
        0, "connection.start", minor=9, server=server, mechanisms="PLAIN AMQPLAIN", locales="en_US"
    )


def encode_tune(channels_max: int) -> bytes:
    return encode_method(
        0,
        "connection.tune",
        channel_max=channels_max,
        frame_max=FRAME_BYTES_MAX,
        heartbeat_s=HEARTBEAT_S,
    )


def read_credentials(mechanism: str, response: bytes) -> tuple[str, str]:
    """The user and the password. An error never quotes the response."""
    try:
        if mechanism == "PLAIN":
            _, user, password = response.decode().split("\0")
            return user, password
        if mechanism == "AMQPLAIN":
            match decode_table(response):
                case {"LOGIN": str(user), "PASSWORD": str(password)}:
                    return user, password
    except ValueError:
        pass
    raise AmqpError(Reply.ACCESS_REFUSED, "the login is not a valid PLAIN or AMQPLAIN response")


def check_tuned(name: str, value: int, lowest: int, highest: int) -> int:
    if not value or value > highest:
        asked = value or "0 (no limit)"
        problem = f"{asked} is higher than the maximum allowed value ({highest})"
    elif value < lowest:
        problem = f"{value} is lower than the minimum allowed value ({lowest})"
    else:
        return value
    raise AmqpError(Reply.NOT_ALLOWED, f"negotiated {name} = {problem}")
