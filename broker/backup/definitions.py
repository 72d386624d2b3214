"""Takes one queue out of a cluster's definitions, and puts one into them."""

from typing import Any

from broker.protocol.errors import NotFound

Key = tuple[str, str]  # A queue's vhost and name.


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
