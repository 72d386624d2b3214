"""What a queue must know about a message without reading it. Most messages have no marks."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b

from broker.protocol.message import DURATION_MS_MAX
from broker.protocol.properties import Traits
from broker.protocol.tables import decode_value
from broker.queues.settings import QueueSettings

# Any of "transient", "priority" and "ttl", and "delayed", "keyed" and "blind" (for BCC), which only
# say that the message has that header. So a batch with a thousand order keys is still one run.
# "moved" says that it comes from another broker's queue.
Mark = Mapping[str, int]
# Runs of (count, mark) that cover a batch.
Marks = Sequence[tuple[int, Mark]]
Headers = Mapping[bytes, bytes]  # As `split_table` gives them.

DELAY, ORDER_KEY = b"x-delay", b"x-order-key"


def marks_of(traits: Traits, headers: Headers) -> Mark:
    """Raises ValueError."""
    mark = {} if traits.persistent else {"transient": 1}
    if traits.priority is not None:
        mark["priority"] = traits.priority
    if traits.expiration is not None:
        mark["ttl"] = _duration_ms("expiration", traits.expiration.decode(errors="replace"))
    if DELAY in headers and signed_delay_ms(headers) > 0:
        mark["delayed"] = 1
    if ORDER_KEY in headers and _key_text(headers):
        mark["keyed"] = 1
    if b"BCC" in headers:
        mark["blind"] = 1
    return mark


def delay_ms_of(headers: Headers) -> int:
    """Of a message that is marked as delayed. A delayed exchange stores its header negated."""
    return abs(signed_delay_ms(headers))


def signed_delay_ms(headers: Headers) -> int:
    """A negative one asks for no delay: it says that the message has had it."""
    value = decode_value(headers[DELAY])
    if isinstance(value, str) and value.startswith("-"):
        return -_duration_ms("x-delay", value[1:])
    if isinstance(value, int | float) and value < 0:
        return int(max(value, -DURATION_MS_MAX))
    return _duration_ms("x-delay", value)


def key_of(headers: Headers) -> bytes:
    """Eight bytes. Two keys that shared them would only be kept in one order."""
    return blake2b(_key_text(headers), digest_size=8).digest()


def _key_text(headers: Headers) -> bytes:
    field = headers[ORDER_KEY]
    if field[0] in b"Sx" and (text := field[5:]):  # A string or bytes, after its tag and length.
        return text
    if type(key := decode_value(field)) is int:
        return b"%d" % key
    raise ValueError(f"invalid x-order-key {key!a:.60}: expected a non-empty string or an integer")


def _duration_ms(name: str, value: object) -> int:
    if type(value) is int and 0 <= value <= DURATION_MS_MAX:
        return value
    is_digits = isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 256
    number = int(str(value)) if is_digits else value
    if isinstance(number, float) and number.is_integer():  # JavaScript has no other numbers.
        number = int(number)
    if type(number) is not int or not 0 <= number <= DURATION_MS_MAX:
        raise ValueError(f"invalid {name} {value!a:.60}: expected 0 to {DURATION_MS_MAX} ms")
    return number


def as_queue_reads(mark: Mark, settings: QueueSettings) -> Mark:
    """Without what this queue ignores, and with the priority clamped."""
    if not mark:
        return mark
    own = dict(mark)
    if settings.persists_all:
        own.pop("transient", None)
    priority = min(own.pop("priority", settings.priority_default), settings.priority_max)
    if priority != settings.priority_default:
        own["priority"] = priority
    return own
