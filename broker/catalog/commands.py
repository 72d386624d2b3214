"""The commands that change the catalog, as they are logged.

A command whose values need a check has a builder below, which raises PreconditionFailed. A builder
takes definitions that the rules modules have checked. So every command can be applied on any node.
"""

from collections.abc import Sequence
from typing import Any, cast

from broker.catalog.bundle import Bundle
from broker.catalog.definitions import (
    Binding,
    Exchange,
    Owner,
    Permission,
    Policy,
    QueueDefinition,
    QueueType,
    TopicPermission,
)
from broker.catalog.limits import Holder
from broker.catalog.names import check_name, quoted
from broker.catalog.patterns import check_pattern
from broker.catalog.queue_rules import check_queue_type
from broker.protocol.errors import PreconditionFailed
from broker.records import Record, members_of

Packed = Sequence[Any]  # What the `pack` method of a definition returns.

TAGS_MAX = 32
DESCRIPTION_BYTES_MAX = 4096


class Command(Record):
    """Any change of the catalog. Once parsed, a field that was a named tuple is a plain one."""


class Noop(Command):
    kind = "noop"


class Initialise(Command):
    """Create the vhost `/` and its administrator. Only the first of these does anything."""

    kind = "initialise"
    user: str
    password_hash: str


class ReplaceUser(Command):
    """Put this user in the place of `old`, unless that one's hash has changed meanwhile."""

    kind = "swap_user"
    old: str
    old_hash: str
    user: str
    password_hash: str


class DeclareQueue(Command):
    """Results in (id, created). The definition's own id is ignored."""

    kind = "declare_queue"
    definition: Packed


class UpdateQueue(Command):
    """None leaves a field as it is. A queue that has gone is left gone."""

    kind = "update_queue"
    id: int
    nodes: Sequence[str] | None = None
    size: int | None = None
    owner: Owner | None = None


class ConvertQueue(Command):
    """`nodes` are those that hold it now. A queue that has that type already is left as it is."""

    kind = "change_queue_type"
    id: int
    type: QueueType
    nodes: Sequence[str]


class ConvertQueueInFormat1(Command):
    """As `ConvertQueue`, but the queue does not keep its policies. Only old logs hold it."""

    kind = "convert_queue"
    id: int
    type: QueueType
    nodes: Sequence[str]


class FinishConversion(Command):
    """Does nothing if a later conversion has begun."""

    kind = "finish_conversion"
    id: int
    conversion: int


class NoteRepair(Command):
    """Precedes all that a repaired queue confirms, so no deletion decided earlier can take that."""

    kind = "note_repair"
    id: int
    incarnation: int


class DeleteQueue(Command):
    """With an owner, deletes the queue only if that is still its owner. With the incarnation that
    logged its tombstone, only if no later one has served."""

    kind = "delete_queue"
    id: int
    owner: Owner | None = None
    ended_in: int | None = None


class DeclareExchange(Command):
    kind = "declare_exchange"
    vhost: str
    exchange: Packed


class DeleteExchange(Command):
    kind = "delete_exchange"
    vhost: str
    name: str
    if_unused: bool = False


class Bind(Command):
    kind = "bind"
    vhost: str
    binding: Binding


class Unbind(Command):
    kind = "unbind"
    vhost: str
    binding: Binding


class SetPolicy(Command):
    kind = "set_policy"
    vhost: str
    policy: Packed


class DeletePolicy(Command):
    kind = "delete_policy"
    vhost: str
    name: str


class DeleteOperatorPolicy(Command):
    kind = "delete_operator_policy"
    vhost: str
    name: str


class AddVhost(Command):
    """The creator gets every permission in a new vhost. None leaves a field as it is."""

    kind = "add_vhost"
    name: str
    default_queue_type: str | None
    creator: str
    description: str | None = None
    tags: tuple[str, ...] | None = None


class DeleteVhost(Command):
    kind = "remove_vhost"
    name: str


class AddUser(Command):
    kind = "add_user"
    name: str
    password_hash: str
    tags: tuple[str, ...]


class DeleteUser(Command):
    kind = "remove_user"
    name: str


class SetPassword(Command):
    kind = "change_password"
    name: str
    password_hash: str


class LogOut(Command):
    kind = "log_out"
    user: str
    login_id: bytes


class SetTags(Command):
    kind = "change_tags"
    name: str
    tags: tuple[str, ...]


class SetPermission(Command):
    kind = "set_permission"
    user: str
    vhost: str
    permission: Permission


class ClearPermission(Command):
    kind = "remove_permission"
    user: str
    vhost: str


class SetTopicPermission(Command):
    """The exchange need not exist, so that a user can be bound before it is declared."""

    kind = "set_topic_permission"
    user: str
    vhost: str
    exchange: str
    permission: TopicPermission


class ClearTopicPermissions(Command):
    """With no exchange, all of the user's in this vhost."""

    kind = "clear_topic_permissions"
    user: str
    vhost: str
    exchange: str | None


class SetLimit(Command):
    """Of the vhost or the user called `name`. None clears it."""

    kind = "set_limit"
    holder: Holder
    name: str
    limit: str
    value: int | None


class Merge(Command):
    """Its queues take as ids the indexes just before its own, so log it with that many spare."""

    kind = "merge"
    bundle: Packed


class IfUnchanged(Command):
    """Results in whether the subject still had that state, and so whether the steps were applied.
    Each step is a flattened command, and only the first may be one that can fail."""

    kind = "if_unchanged"
    subject: Packed
    state: object
    steps: Sequence[Packed]


# The kinds that these have in format 1. There they may leave only administrators who have no
# password, since a command must have the same outcome each time that it is replayed.
LENIENT_KINDS = {
    "delete_vhost": DeleteVhost,
    "delete_user": DeleteUser,
    "set_password": SetPassword,
    "set_tags": SetTags,
    "clear_permission": ClearPermission,
}
BY_KIND = members_of(Command) | LENIENT_KINDS


def initialise(user: str, password_hash: str) -> Command:
    check_name("user", user)
    return Initialise(user, password_hash)


def replace_user(old: str, old_hash: str, user: str, password_hash: str) -> Command:
    check_name("user", user)
    return ReplaceUser(old, old_hash, user, password_hash)


def declare_queue(definition: QueueDefinition) -> Command:
    return DeclareQueue(definition)


def convert_queue(id: int, type: str, nodes: Sequence[str]) -> Command:
    if wanted := check_queue_type(type):
        raise PreconditionFailed(f"invalid queue type: expected {wanted}, got {quoted(type)}")
    return ConvertQueue(id, cast(QueueType, type), nodes)


def declare_exchange(vhost: str, exchange: Exchange) -> Command:
    return DeclareExchange(vhost, exchange.pack())


def set_policy(vhost: str, policy: Policy) -> Command:
    return SetPolicy(vhost, policy.pack())


def delete_policy(vhost: str, name: str, operator: bool = False) -> Command:
    return (DeleteOperatorPolicy if operator else DeletePolicy)(vhost, name)


def add_vhost(
    name: str,
    default_queue_type: str | None,
    creator: str,
    description: str | None = None,
    tags: Sequence[str] | None = None,
) -> Command:
    check_name("vhost", name)
    if default_queue_type is not None and (wanted := check_queue_type(default_queue_type)):
        raise PreconditionFailed(
            f"invalid default queue type: expected {wanted}, got {quoted(default_queue_type)}"
        )
    if description:
        _check_description(description)
    kept_tags = None if tags is None else checked_tags(tags)
    return AddVhost(name, default_queue_type, creator, description, kept_tags)


def _check_description(description: str) -> None:
    try:
        size = len(description.encode())
    except UnicodeEncodeError:
        raise PreconditionFailed("the description is not valid UTF-8") from None
    if size > DESCRIPTION_BYTES_MAX:
        raise PreconditionFailed(f"a description is at most {DESCRIPTION_BYTES_MAX} bytes")


def add_user(name: str, password_hash: str, tags: Sequence[str] = ()) -> Command:
    check_name("user", name)
    return AddUser(name, password_hash, checked_tags(tags))


def set_tags(name: str, tags: Sequence[str]) -> Command:
    return SetTags(name, checked_tags(tags))


def set_permission(user: str, vhost: str, permission: Permission) -> Command:
    for pattern in permission:
        check_pattern(pattern)
    return SetPermission(user, vhost, permission)


def set_topic_permission(
    user: str, vhost: str, exchange: str, permission: TopicPermission
) -> Command:
    if exchange:
        check_name("exchange", exchange)
    for pattern in permission:
        check_pattern(pattern)
    return SetTopicPermission(user, vhost, exchange, permission)


def merge(bundle: Bundle) -> Command:
    return Merge(bundle.pack())


def checked_tags(tags: Sequence[str]) -> tuple[str, ...]:
    if len(tags) > TAGS_MAX:
        raise PreconditionFailed(f"a user or a vhost has at most {TAGS_MAX} tags")
    for tag in tags:
        check_name("tag", tag)
    return tuple(dict.fromkeys(tags))
