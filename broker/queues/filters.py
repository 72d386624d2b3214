"""Picks out messages by their id and headers, for a peek, a redrive or a discard."""

from collections.abc import Mapping
from typing import NamedTuple

from broker.protocol.message import Message
from broker.protocol.properties import inspect_properties
from broker.protocol.tables import decode_value, split_table


class Filter(NamedTuple):
    """A message must have all that is given. Values are compared as text, so 7 finds "7"."""

    message_id: str | None
    headers: Mapping[str, str]

    def matches(self, message: Message) -> bool:
        if self.message_id is None and not self.headers:
            return True
        traits = inspect_properties(message[1])
        if self.message_id is not None and traits.message_id != self.message_id.encode():
            return False
        try:
            fields = split_table(traits.headers) if self.headers else {}
            return all(
                as_text(decode_value(fields[name.encode()])) == wanted
                for name, wanted in self.headers.items()
            )
        except (KeyError, ValueError):
            return False


def as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value).lower() if isinstance(value, bool) else str(value)
