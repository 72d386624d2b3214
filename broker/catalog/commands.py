"""The commands that change the catalog, as they are logged.

A builder takes records that the rules modules have checked, and checks any loose values itself,
raising PreconditionFailed. So every command can be packed, and applied on every node.
"""

from collections.abc import Sequence
from typing import Any

from broker.catalog.bundle import Bundle
from broker.catalog.definitions import (
    Binding,
    Exchange,
    Owner,
    Permission,
    Policy,
    QueueDefinition,
    TopicPermission,
)
from broker.catalog.names import check_name, quoted
from broker.catalog.patterns import check_pattern
from broker.catalog.queue_rules import check_queue_type
from broker.protocol.errors import PreconditionFailed

Command = tuple[Any, ...]

TAGS_MAX = 32


def noop() -> Command:
    return ("noop",)


def initialise(user: str, password_hash: str) -> Command:
    """Create the vhost `/` and its administrator. Only the first of these does anything."""
    check_name("user", user)
    return ("initialise", user, password_hash)


def replace_user(old: str, old_hash: str, user: str, password_hash: str) -> Command:
    """Put this user in the place of `old`, unless that one's hash has changed meanwhile."""
    check_name("user", user)
    return ("replace_user", old, old_hash, user, password_hash)


def declare_queue(definition: QueueDefinition) -> Command:
    """Results in (id, created). The definition's own id is ignored."""
    return ("declare_queue", definition.pack())


def update_queue(
    id: int,
    nodes: Sequence[str] | None = None,
    size: int | None = None,
    owner: Owner | None = None,
) -> Command:
    """None leaves a field as it is. A queue that has gone is left gone."""
    return ("update_queue", id, nodes, size, owner)


def convert_queue(id: int, type: str, nodes: Sequence[str]) -> Command:
    """`nodes` are those that hold it now. A queue that has that type already is left as it is."""
    if wanted := check_queue_type(type):
        raise PreconditionFailed(f"invalid queue type: expected {wanted}, got {quoted(type)}")
    return ("change_queue_type", id, type, nodes)


def finish_conversion(id: int, conversion: int) -> Command:
    """Does nothing if a later conversion has begun."""
    return ("finish_conversion", id, conversion)


def delete_queue(id: int, owner: Owner | None = None) -> Command:
    """With an owner, deletes the queue only if that is still its owner."""
    return ("delete_queue", id, owner)


def declare_exchange(vhost: str, exchange: Exchange) -> Command:
    return ("declare_exchange", vhost, exchange.pack())


def delete_exchange(vhost: str, name: str, if_unused: bool = False) -> Command:
    return ("delete_exchange", vhost, name, if_unused)


def bind(vhost: str, binding: Binding) -> Command:
    return ("bind", vhost, binding)


def unbind(vhost: str, binding: Binding) -> Command:
    return ("unbind", vhost, binding)


def set_policy(vhost: str, policy: Policy) -> Command:
    return ("set_policy", vhost, policy.pack())


def delete_policy(vhost: str, name: str, operator: bool = False) -> Command:
    return ("delete_operator_policy" if operator else "delete_policy", vhost, name)


def add_vhost(name: str, default_queue_type: str | None, creator: str) -> Command:
    """The creator gets every permission in a new vhost. An existing one only takes the type."""
    check_name("vhost", name)
    if default_queue_type is not None and (wanted := check_queue_type(default_queue_type)):
        raise PreconditionFailed(
            f"invalid default queue type: expected {wanted}, got {quoted(default_queue_type)}"
        )
    return ("add_vhost", name, default_queue_type, creator)


def delete_vhost(name: str) -> Command:
    return ("delete_vhost", name)


def add_user(name: str, password_hash: str, tags: Sequence[str] = ()) -> Command:
    check_name("user", name)
    return ("add_user", name, password_hash, checked_tags(tags))


def delete_user(name: str) -> Command:
    return ("delete_user", name)


def set_password(name: str, password_hash: str) -> Command:
    return ("set_password", name, password_hash)


def log_out(user: str, login_id: bytes) -> Command:
    return ("log_out", user, login_id)


def set_tags(name: str, tags: Sequence[str]) -> Command:
    return ("set_tags", name, checked_tags(tags))


def set_permission(user: str, vhost: str, permission: Permission) -> Command:
    for pattern in permission:
        check_pattern(pattern)
    return ("set_permission", user, vhost, permission)


def clear_permission(user: str, vhost: str) -> Command:
    return ("clear_permission", user, vhost)


def set_topic_permission(
    user: str, vhost: str, exchange: str, permission: TopicPermission
) -> Command:
    """The exchange need not exist, so that a user can be bound before it is declared."""
    if exchange:
        check_name("exchange", exchange)
    for pattern in permission:
        check_pattern(pattern)
    return ("set_topic_permission", user, vhost, exchange, permission)


def clear_topic_permissions(user: str, vhost: str, exchange: str | None) -> Command:
    """With no exchange, all of the user's in this vhost."""
    return ("clear_topic_permissions", user, vhost, exchange)


def merge(bundle: Bundle) -> Command:
    """Its queues take as ids the indexes just before its own, so log it with that many spare."""
    return ("merge", bundle.pack())


def checked_tags(tags: Sequence[str]) -> tuple[str, ...]:
    if len(tags) > TAGS_MAX:
        raise PreconditionFailed(f"a user has at most {TAGS_MAX} tags")
    for tag in tags:
        check_name("tag", tag)
    return tuple(dict.fromkeys(tags))
