"""What makes a queue's declaration or conversion valid, and when two declarations agree."""

from collections.abc import Mapping
from typing import Any, cast, get_args

from broker.catalog import names
from broker.catalog.definitions import QueueDefinition, QueueType
from broker.catalog.options import DECLARED_OPTIONS, QUEUE_OPTIONS, one_of, with_whole_numbers
from broker.protocol.errors import PreconditionFailed, ResourceLocked
from broker.protocol.tables import encode_table

QUORUM_SIZE = 5

check_queue_type = one_of(*get_args(QueueType))

# Any other argument is kept, and neither checked nor compared.
_ARGUMENTS = {
    f"x-{option}": check for option, check in {**QUEUE_OPTIONS, **DECLARED_OPTIONS}.items()
}


def new_queue(
    vhost: str,
    name: str,
    *,
    type: str | None,
    durable: bool,
    exclusive: bool,
    auto_delete: bool,
    server_named: bool,
    arguments: Mapping[str, Any] | None,
    default_type: str,
) -> QueueDefinition:
    """A checked definition, yet to get its id, owner and nodes.

    Its arguments hold `x-queue-type` exactly when the client chose the type.
    """
    name = names.without_line_breaks(name)
    names.check_name("queue", name)
    if not server_named:
        names.check_unreserved("queue", name)
    subject = names.describe("queue", name, vhost)
    arguments = with_whole_numbers(names.checked_table(arguments), _ARGUMENTS)
    if type is not None and arguments.setdefault("x-queue-type", type) != type:
        raise PreconditionFailed(
            f"invalid arg 'x-queue-type' for {subject}: it contradicts type {names.quoted(type)}"
        )
    _check_arguments(subject, arguments)

    unfit_for_quorum = {
        "auto-delete": auto_delete,
        "exclusive-owner": exclusive,
        "non-durable": not durable,
        "server-named": server_named,
    }
    obstacle = next((flag for flag, is_set in unfit_for_quorum.items() if is_set), None)
    resolved = arguments.get("x-queue-type", default_type)
    if resolved == "quorum" and obstacle:
        if "x-queue-type" in arguments:
            raise PreconditionFailed(f"invalid property '{obstacle}' for {subject}")
        resolved = "classic"
    return QueueDefinition(
        id=0,
        vhost=vhost,
        name=name,
        type=cast(QueueType, resolved),
        durable=durable and not exclusive,
        auto_delete=auto_delete,
        table=encode_table(arguments),
        size=_quorum_size(arguments) if resolved == "quorum" else 1,
    )


def converted(queue: QueueDefinition, type: QueueType, nodes: tuple[str, ...]) -> QueueDefinition:
    """The same queue as another type. `nodes` hold it now. Raises PreconditionFailed."""
    obstacles = {
        "exclusive": queue.owner is not None,
        "not durable": not queue.durable,
        "auto-delete": queue.auto_delete and type == "quorum",
    }
    if obstacle := next((flag for flag, is_set in obstacles.items() if is_set), None):
        raise unconvertible(queue, type, f"it is {obstacle}")
    chosen = {"x-queue-type": type} if "x-queue-type" in queue.arguments else {}
    return queue._replace(
        type=type,
        original_type=queue.founded_type,
        table=encode_table({**queue.arguments, **chosen}),
        nodes=nodes,
        size=_quorum_size(queue.arguments) if type == "quorum" else 1,
    )


def unconvertible(queue: QueueDefinition, type: str, reason: str) -> PreconditionFailed:
    subject = names.describe("queue", queue.name, queue.vhost)
    return PreconditionFailed(f"cannot convert {subject} to {type}: {reason}")


def _quorum_size(arguments: Mapping[str, Any]) -> int:
    return int(arguments.get("x-quorum-initial-group-size", QUORUM_SIZE))


def check_equivalent(existing: QueueDefinition, wanted: QueueDefinition) -> None:
    """Raises ResourceLocked or PreconditionFailed. With no type chosen, any type passes."""
    if _client_of(existing) != _client_of(wanted):
        raise locked(existing)
    subject = names.describe("queue", existing.name, existing.vhost)
    names.check_same(subject, "durable", wanted.durable, existing.durable)
    names.check_same(subject, "auto_delete", wanted.auto_delete, existing.auto_delete)
    types = existing.type, existing.declared_type
    # A mirrored queue is a classic one, though not the other way round.
    fits = wanted.type in types or (wanted.type == "classic" and "mirrored" in types)
    if "x-queue-type" in wanted.arguments and not fits:
        names.check_same(subject, "x-queue-type", wanted.type, existing.type)
    for key in _ARGUMENTS:
        names.check_same(subject, key, wanted.arguments.get(key), existing.arguments.get(key))


def locked(queue: QueueDefinition) -> ResourceLocked:
    subject = names.describe("queue", queue.name, queue.vhost)
    return ResourceLocked(
        f"cannot obtain exclusive access to locked {subject}: it belongs to another connection, "
        "or was declared with a different exclusive flag"
    )


def _client_of(queue: QueueDefinition) -> object:
    return None if queue.owner is None else queue.owner.client_id


def _check_arguments(subject: str, arguments: Mapping[str, Any]) -> None:
    for key, value in arguments.items():
        check = check_queue_type if key == "x-queue-type" else _ARGUMENTS.get(key)
        if check and (wanted := check(value)):
            raise PreconditionFailed(
                f"invalid arg '{key}' for {subject}: expected {wanted}, got {names.quoted(value)}"
            )
    if "x-dead-letter-routing-key" in arguments and "x-dead-letter-exchange" not in arguments:
        raise PreconditionFailed(
            f"invalid arg 'x-dead-letter-routing-key' for {subject}: "
            "it needs x-dead-letter-exchange"
        )
