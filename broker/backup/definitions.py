"""Takes one queue out of a cluster's definitions, and puts one into them."""

from typing import Any

from broker.protocol.documents import read_json
from broker.protocol.errors import NotFound, PreconditionFailed

Key = tuple[str, str]  # A queue's vhost and name.

_FIELDS_USED = {
    "users": ("name",),
    "queues": ("vhost", "name"),
    "exchanges": ("vhost", "name"),
    "bindings": ("vhost", "source", "destination", "destination_type"),
}


def read_definitions(data: bytes) -> dict[str, Any]:
    """Checks what a restore reads itself. The import checks the rest."""
    definitions = read_json(data, with_nan=True)
    for section, fields in _FIELDS_USED.items():
        rows = definitions.setdefault(section, [])
        if not isinstance(rows, list) or not all(
            isinstance(row, dict) and isinstance(row.get(name), str)
            for row in rows
            for name in fields
        ):
            raise PreconditionFailed(f"the backup's list of {section} is not valid")
    return definitions


def of_queue(definitions: dict[str, Any], key: Key) -> dict[str, Any]:
    """The queue, its bindings, and the exchanges that those come from."""
    vhost, name = key
    own = {
        section: [row for row in definitions[section] if row["vhost"] == vhost]
        for section in ("queues", "exchanges", "bindings")
    }
    if not (queues := [row for row in own["queues"] if row["name"] == name]):
        raise NotFound(f"the backup has no queue {name!r} in vhost {vhost!r}")
    bindings = [
        row
        for row in own["bindings"]
        if (row["destination_type"], row["destination"]) == ("queue", name)
    ]
    sources = {row["source"] for row in bindings}
    exchanges = [row for row in own["exchanges"] if row["name"] in sources]
    return {"broker_policies": [], "queues": queues, "exchanges": exchanges, "bindings": bindings}


def add_queue(definitions: dict[str, Any], of_one: dict[str, Any]) -> None:
    """`of_one` is from `of_queue`, for a queue that `definitions` lacks."""
    exchanges = {(row["vhost"], row["name"]) for row in definitions["exchanges"]}
    definitions["exchanges"] += [
        row for row in of_one["exchanges"] if (row["vhost"], row["name"]) not in exchanges
    ]
    definitions["queues"] += of_one["queues"]
    definitions["bindings"] += of_one["bindings"]
