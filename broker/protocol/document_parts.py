"""Cuts a definitions file that is too large for one import into files that each stand alone."""

import json
from collections.abc import Iterator
from typing import Any

Row = dict[str, Any]

# So that nothing comes before what it refers to, and no queue runs without its policy.
_ORDER = (
    *("vhosts", "users", "permissions", "topic_permissions", "parameters", "policies"),
    *("broker_policies", "broker_operator_policies", "exchanges", "queues", "bindings"),
)
_SHARED = ("vhosts", "parameters", "policies", "broker_policies", "broker_operator_policies")


def parts_of(
    document: Row, entries_max: int, bytes_max: int, independent: bool = False
) -> Iterator[bytes]:
    """A part repeats the users, exchanges and queues that its rows refer to. An import that skips
    one of those then knows to skip the rows too.

    For a dry run, in which no part sees an earlier one, `independent` parts all have the vhosts
    and policies."""
    shared = _SHARED if independent else ()
    sections = [it for it in _ORDER if isinstance(document.get(it), list) and it not in shared]
    named = {
        _key(section, row, "name"): row
        for section in {"users", "exchanges", "queues"}.intersection(sections)
        for row in document[section]
    }
    # Queues come with their vhost's limits, or an earlier part's would refuse those beyond them.
    named |= {
        _key("parameters", row, "component"): row
        for row in (document["parameters"] if "parameters" in sections else ())
    }
    header: Row = document | {section: [] for section in sections}
    entries_max -= sum(len(rows) for rows in header.values() if isinstance(rows, list))
    bytes_max -= len(_encoded(header))
    part: dict[int, tuple[str, Any]] = {}
    size = 0
    for section in sections:
        for row in document[section]:
            needs = [(key[0], named[key]) for key in _references(section, row) if key in named]
            group = {id(each): (where, each) for where, each in [*needs, (section, row)]}
            added = {key: each for key, each in group.items() if key not in part}
            if part and (len(part) + len(added) > entries_max or size + _size(added) > bytes_max):
                yield _assembled(header, part)
                part = {}
                size = 0
                added = group
            part |= added
            size += _size(added)
    yield _assembled(header, part)


def _key(section: str, row: Any, field: str) -> tuple[str, str, str]:
    fields = row if isinstance(row, dict) else {}
    return section, "" if section == "users" else str(fields.get("vhost")), str(fields.get(field))


def _references(section: str, row: Any) -> list[tuple[str, str, str]]:
    if section.endswith("permissions"):
        return [_key("users", row, "user")]
    if section == "queues":
        return [(*_key("parameters", row, "name")[:2], "vhost-limits")]
    if section == "bindings" and isinstance(row, dict):
        destination = _key(f"{row.get('destination_type')}s", row, "destination")
        return [_key("exchanges", row, "source"), destination]
    return []


def _size(rows: dict[int, tuple[str, Any]]) -> int:
    return sum(len(_encoded(row)) + 1 for _, row in rows.values())


def _assembled(header: Row, part: dict[int, tuple[str, Any]]) -> bytes:
    sections: dict[str, list[Any]] = {}
    for section, row in part.values():
        sections.setdefault(section, []).append(row)
    return _encoded(header | sections)


def _encoded(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()
