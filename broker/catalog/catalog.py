"""The cluster's definitions, as a state machine that every node feeds the same commands.

Whatever can be judged from a request alone was judged before it became a command (commands.py).
What depends on the state is judged here, before anything changes. A proposer that is unsure of the
outcome sends its command again, so applying one twice does no more than applying it once.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, Literal

from broker.catalog import commands, options, policy_rules
from broker.catalog.bundle import Bundle
from broker.catalog.definitions import (
    Access,
    Binding,
    Exchange,
    Mirroring,
    Owner,
    Permission,
    Policy,
    QueueDefinition,
    QueueType,
    TopicPermission,
    User,
    pack_queues,
    unpack_queues,
)
from broker.catalog.limits import Holder, Limits
from broker.catalog.logouts import Logouts
from broker.catalog.matchers import routing_type
from broker.catalog.names import quoted
from broker.catalog.patterns import matches, matches_topic
from broker.catalog.queue_rules import check_equivalent, converted, unconvertible
from broker.catalog.subjects import Subject
from broker.catalog.vhost import VirtualHost
from broker.protocol.errors import NotFound, PreconditionFailed
from broker.queues.settings import QueueSettings
from broker.records import UnknownKind

GUEST = "guest"
_EVERYTHING = Permission(".*", ".*", ".*")
_SLICE = 2000


@lru_cache(256)
def _shared(settings: QueueSettings) -> QueueSettings:
    return settings


class Catalog:
    """Vhosts, users, queues, exchanges, bindings and policies."""

    def __init__(self) -> None:
        self.initialised = False
        # Rises with each change or load, so that callers can cache by it. Local to this node.
        self.version = 0
        # Rises, likewise, whenever a user, a password or a vhost may have gone.
        self.revocations = 0
        self.queues: dict[int, QueueDefinition] = {}
        self.vhosts: dict[str, VirtualHost] = {}
        self.users: dict[str, User] = {}
        self.user_limits: dict[str, Limits] = {}
        self.logouts = Logouts()
        self._changed_queues: dict[int, None] = {}
        # A policy that has changed, in its old and new form, and the queues yet to be tried on it.
        self._untried: list[tuple[list[Policy], list[int]]] = []
        self._to_index: list[VirtualHost] = []
        self._settings: dict[int, QueueSettings] = {}
        self._mirroring: dict[int, Mirroring | None] = {}

    # Reading

    def vhost(self, name: str) -> VirtualHost:
        if name not in self.vhosts:
            raise NotFound(f"no vhost {quoted(name)}")
        return self.vhosts[name]

    def user(self, name: str) -> User:
        if name not in self.users:
            raise NotFound(f"no user {quoted(name)}")
        return self.users[name]

    def limits_of(self, holder: Holder, name: str) -> Limits:
        """Empty for a vhost or a user that does not exist."""
        if holder == "user":
            return self.user_limits.get(name, {})
        return self.vhosts[name].limits if name in self.vhosts else {}

    def incarnation_of(self, queue_id: int) -> int:
        return queue.incarnation if (queue := self.queues.get(queue_id)) else 0

    def find_queue(self, vhost: str, name: str) -> QueueDefinition | None:
        host = self.vhosts.get(vhost)
        queue_id = host.queue_ids.get(name) if host else None
        return None if queue_id is None else self.queues[queue_id]

    def find_exchange(self, vhost: str, name: str) -> Exchange | None:
        host = self.vhosts.get(vhost)
        return host.exchanges.get(name) if host else None

    def default_queue_type(self, vhost: str) -> str:
        return self.vhost(vhost).default_queue_type

    def route(
        self, vhost: str, exchange: str, keys: Sequence[str], headers: bytes
    ) -> Sequence[int]:
        """Queue ids, each once. `keys` is the routing key, CC and BCC; `headers` a raw table."""
        host = self.vhosts.get(vhost)
        return host.route(exchange, keys, headers) if host else []

    def routes_by_headers(self, vhost: str) -> bool:
        return vhost in self.vhosts and self.vhosts[vhost].header_bindings > 0

    def routes_by_properties(self, vhost: str) -> bool:
        return vhost in self.vhosts and self.vhosts[vhost].property_bindings > 0

    def permits(self, user: str, vhost: str, access: Access, name: str) -> bool:
        host = self.vhosts.get(vhost)
        permission = host.permissions.get(user) if host else None
        pattern = getattr(permission, access) if permission else ""
        return pattern != "" and matches(pattern, name)

    def permits_topic(
        self, user: str, vhost: str, access: Literal["write", "read"], exchange: str, key: str
    ) -> bool:
        """A topic permission only narrows. Without one, or off a topic exchange, any key goes."""
        permission = self.vhost(vhost).topic_permissions.get((user, exchange))
        found = self.find_exchange(vhost, exchange)
        if permission is None or found is None or routing_type(found) != "topic":
            return True
        return matches_topic(getattr(permission, access), key, user, vhost)

    def policy_of(self, queue: QueueDefinition, operator: bool = False) -> Policy | None:
        policies = self._policies(queue.vhost, operator)
        policy = policy_rules.choose_policy(policies, queue)
        if policy is None and queue.policy_exceptions:
            return policy_rules.mirroring_policy(policies, queue)
        return policy

    def effective_definition(self, queue: QueueDefinition) -> dict[str, Any]:
        tables = self._policies(queue.vhost, False), self._policies(queue.vhost, True)
        return policy_rules.effective_definition(queue, *tables)

    def _policies(self, vhost: str, operator: bool) -> Collection[Policy]:
        host = self.vhosts.get(vhost)
        return host.policy_table(operator).values() if host else ()

    def mirroring_of(self, queue: QueueDefinition) -> Mirroring | None:
        return policy_rules.mirroring_from(self.effective_definition(queue))

    def leader_locator_of(
        self, queue: QueueDefinition
    ) -> Literal["client-local", "balanced"] | None:
        return options.leader_locator(queue, self.effective_definition(queue))

    def settings(self, queue_id: int) -> QueueSettings:
        if queue_id not in self._settings:
            queue = self.queues[queue_id]
            definition = self.effective_definition(queue)
            self._settings[queue_id] = _shared(options.merge_settings(queue, definition))
        return self._settings[queue_id]

    def mirroring(self, queue_id: int) -> Mirroring | None:
        if queue_id not in self._mirroring:
            self._mirroring[queue_id] = self.mirroring_of(self.queues[queue_id])
        return self._mirroring[queue_id]

    @property
    def has_work_left(self) -> bool:
        """For the next two methods, each of which does a slice of it."""
        return bool(self._untried or self._to_index)

    def index_some_bindings(self) -> None:
        """Or the next message to be routed would wait for all that an import brought."""
        while self._to_index and not self._to_index[-1].unindexed:
            self._to_index.pop()
        if self._to_index:
            self._to_index[-1].index(_SLICE)

    def take_changed_queues(self) -> list[int]:
        """The queues declared, deleted, updated or touched by a policy since the last call."""
        room = _SLICE
        while self._untried and room > 0:
            versions, queue_ids = self._untried[-1]
            for queue in filter(None, map(self.queues.get, queue_ids[-room:])):
                if any(policy_rules.applies(version, queue) for version in versions):
                    self._changed_queues[queue.id] = None
            tried = min(room, len(queue_ids))
            del queue_ids[-room:]
            room -= tried
            if not queue_ids:
                self._untried.pop()
        changed = self._changed_queues
        self._changed_queues = {}
        return list(changed)

    # Snapshots

    def dump(self) -> Any:
        """The whole state, ready for msgpack. Later changes do not reach into it."""
        return {
            "initialised": self.initialised,
            "users": list(self.users.values()),
            "user_limits": dict(self.user_limits),
            "logouts": self.logouts.pack(),
            "vhosts": [vhost.dump() for vhost in self.vhosts.values()],
            "queue_columns": pack_queues(self.queues.values()),
        }

    def load(self, state: Any) -> None:
        if "queue_columns" in state:
            queues = {queue.id: queue for queue in unpack_queues(state["queue_columns"])}
        else:  # Format 1.
            queues = {row[0]: QueueDefinition.unpack(row, row[0]) for row in state["queues"]}
        queue_ids: dict[str, dict[str, int]] = {vhost["name"]: {} for vhost in state["vhosts"]}
        for queue in queues.values():
            queue_ids[queue.vhost][queue.name] = queue.id
        self._changed_queues |= dict.fromkeys(chain(self.queues, queues))
        self._settings.clear()
        self._mirroring.clear()
        self.initialised = state["initialised"]
        self.users = {row[1]: User(*row) for row in state["users"]}
        self.user_limits = dict(state.get("user_limits", {}))
        self.logouts = Logouts(state.get("logouts", ()))
        self.vhosts = {
            vhost["name"]: VirtualHost.load(vhost, queue_ids[vhost["name"]])
            for vhost in state["vhosts"]
        }
        self._to_index = list(self.vhosts.values())
        self.queues.clear()
        self.queues.update(queues)
        self.revocations += 1
        self.version += 1

    # Changing

    def apply(self, index: int, command: Sequence[Any]) -> Any:
        """Carry out the command logged at `index`, or raise BrokerError and change nothing.

        Its arrays must be tuples, as in `load`.
        """
        kind, *fields = command
        if kind not in commands.BY_KIND:
            raise UnknownKind(kind)
        result = None
        is_lenient = kind in commands.LENIENT_KINDS
        match commands.BY_KIND[kind](*fields):
            case commands.Noop():
                return None
            case commands.Initialise(user, password_hash):
                self._initialise(index, user, password_hash)
            case commands.ReplaceUser(old, old_hash, user, password_hash):
                self._replace_user(index, old, old_hash, user, password_hash)
            case commands.DeclareQueue(packed):
                result = self._declare_queue(QueueDefinition.unpack(packed, index))
            case commands.UpdateQueue(queue_id, nodes, size, owner):
                self._update_queue(queue_id, nodes=nodes, size=size, owner=owner and Owner(*owner))
            case commands.ConvertQueue(queue_id, queue_type, nodes):
                self._convert_queue(index, queue_id, queue_type, nodes, keeps_policies=True)
            case commands.ConvertQueueInFormat1(queue_id, queue_type, nodes):
                self._convert_queue(index, queue_id, queue_type, nodes, keeps_policies=False)
            case commands.FinishConversion(queue_id, conversion):
                if queue_id in self.queues and self.queues[queue_id].conversion == conversion:
                    self._update_queue(queue_id, conversion=0)
            case commands.NoteRepair(queue_id, incarnation):
                if self.incarnation_of(queue_id) < incarnation:
                    self._update_queue(queue_id, incarnation=incarnation)
            case commands.DeleteQueue(queue_id, owner, ended_in):
                if ended_in is None or ended_in >= self.incarnation_of(queue_id):
                    self._delete_queue(queue_id, owner)
            case commands.DeclareExchange(vhost, packed):
                self.vhost(vhost).declare_exchange(Exchange.unpack(packed))
            case commands.DeleteExchange(vhost, name, if_unused):
                self.vhost(vhost).delete_exchange(name, if_unused)
            case commands.Bind(vhost, packed):
                self.vhost(vhost).bind(Binding(*packed))
            case commands.Unbind(vhost, packed):
                self.vhost(vhost).unbind(Binding(*packed))
            case commands.SetPolicy(vhost, packed):
                self._set_policy(self.vhost(vhost), Policy.unpack(packed))
            case commands.DeletePolicy(vhost, name):
                self._replace_policy(self.vhost(vhost), name, False, None)
            case commands.DeleteOperatorPolicy(vhost, name):
                self._replace_policy(self.vhost(vhost), name, True, None)
            case commands.AddVhost(name, default_queue_type, creator, description, tags):
                self._add_vhost(index, name, default_queue_type, creator)
                self.vhosts[name].describe(description, tags)
            case commands.DeleteVhost(name):
                self._delete_vhost(name, is_lenient)
            case commands.AddUser(name, password_hash, tags):
                self._add_user(User(index, name, password_hash, tags))
            case commands.DeleteUser(name):
                self._delete_user(name, is_lenient)
            case commands.SetPassword(name, password_hash):
                if not (password_hash or is_lenient):
                    self._keep_a_way_in(lambda user, _: user == name, is_lenient)
                self.users[name] = self.user(name)._replace(password_hash=password_hash)
                self.revocations += 1
            case commands.LogOut(user, login_id):
                if user in self.users:
                    self.logouts.add(index, user, login_id)
            case commands.SetTags(name, tags):
                self._set_tags(name, tags, is_lenient)
            case commands.SetPermission(user, vhost, patterns):
                self.vhost(vhost).permissions[self.user(user).name] = Permission(*patterns)
            case commands.ClearPermission(user, vhost):
                self._keep_a_way_in(lambda *way_in: way_in == (user, vhost), is_lenient)
                self.vhost(vhost).permissions.pop(user, None)
            case commands.SetTopicPermission(user, vhost, exchange, patterns):
                key = self.user(user).name, exchange
                self.vhost(vhost).topic_permissions[key] = TopicPermission(*patterns)
            case commands.ClearTopicPermissions(user, vhost, exchange):
                self.vhost(vhost).clear_topic_permissions(user, exchange)
            case commands.SetLimit(holder, name, limit, value):
                self._set_limit(holder, name, limit, value)
            case commands.Merge(packed):
                self._merge(index, Bundle.unpack(packed, index))
            case commands.IfUnchanged(subject, state, steps):
                is_unchanged = Subject(*subject).state_in(self.users, self.vhosts) == state
                for step in steps if is_unchanged else ():
                    self.apply(index, step)
                return is_unchanged
        self.version += 1
        return result

    def _touch(self, queue_id: int) -> None:
        self._changed_queues[queue_id] = None
        self._settings.pop(queue_id, None)
        self._mirroring.pop(queue_id, None)

    def _initialise(self, index: int, user: str, password_hash: str) -> None:
        if not self.initialised:
            self.users[user] = User(index, user, password_hash, ("administrator",))
            self._add_vhost(index, "/", None, user)
            self.initialised = True

    def _replace_user(self, index: int, old: str, old_hash: str, name: str, new_hash: str) -> None:
        user = self.users.get(old)
        if user is None or user.password_hash != old_hash:
            return
        if name == old:
            # The new id ends the sessions that the old password opened.
            self.users[name] = user._replace(id=index, password_hash=new_hash)
            self.revocations += 1
            return
        if name not in self.users:  # One that an operator has added stays as it is.
            self.users[name] = User(index, name, new_hash, ("administrator",))
            for vhost in self.vhosts.values():
                if old in vhost.permissions or vhost.name == "/":
                    vhost.permissions[name] = _EVERYTHING
        self._delete_user(old, is_lenient=False)

    def _merge(self, index: int, bundle: Bundle) -> None:
        bundle.check(self)  # Nothing below can fail.
        for name, queue_type in bundle.vhosts.items():
            self._add_vhost(index, name, queue_type, creator="")
        for name, (password_hash, tags) in bundle.users.items():
            user_id = self.users[name].id if name in self.users else index
            self.users[name] = User(user_id, name, password_hash, tags)
            self.revocations += 1
        for name, (description, vhost_tags) in bundle.descriptions.items():
            self.vhosts[name].describe(description, vhost_tags)
        for (holder, name, limit), value in bundle.limits.items():
            self._set_limit(holder, name, limit, value)
        for (vhost, user), permission in bundle.permissions.items():
            self.vhosts[vhost].permissions[user] = permission
        for (vhost, user, name), topics in bundle.topic_permissions.items():
            self.vhosts[vhost].topic_permissions[user, name] = topics
        for (vhost, name), policy in bundle.all_policies():
            self._replace_policy(self.vhosts[vhost], name, policy.operator, policy)
        for (vhost, name), exchange in bundle.exchanges.items():
            if self.find_exchange(vhost, name) is None:
                self.vhosts[vhost].declare_exchange(exchange)
        for (vhost, name), queue in bundle.queues.items():
            if self.vhosts[vhost].queue_ids.setdefault(name, queue.id) == queue.id:
                self.queues[queue.id] = queue
                self._changed_queues[queue.id] = None
        for vhost, bindings in bundle.bindings.items():
            self.vhosts[vhost].bind_all(bindings)
        self._to_index = list(self.vhosts.values())

    def _declare_queue(self, queue: QueueDefinition) -> tuple[int, bool]:
        if existing := self.find_queue(queue.vhost, queue.name):
            check_equivalent(existing, queue)
            return existing.id, False
        self.vhost(queue.vhost).check_room_for_queue(queue.name)
        self.vhost(queue.vhost).queue_ids[queue.name] = queue.id
        self.queues[queue.id] = queue
        self._touch(queue.id)
        return queue.id, True

    def _update_queue(self, queue_id: int, **fields: Any) -> None:
        if queue := self.queues.get(queue_id):
            given = {name: value for name, value in fields.items() if value is not None}
            self.queues[queue_id] = queue._replace(**given)
            self._touch(queue_id)

    def _convert_queue(
        self,
        index: int,
        queue_id: int,
        queue_type: QueueType,
        nodes: Sequence[str],
        keeps_policies: bool,
    ) -> None:
        if (queue := self.queues.get(queue_id)) is None:
            raise NotFound("that queue has been deleted")
        wanted = converted(queue, queue_type, tuple(nodes))
        for operator in False, True:
            policy = policy_rules.mirroring_policy(self._policies(queue.vhost, operator), wanted)
            if queue_type == "classic" and policy:
                raise unconvertible(queue, queue_type, f"policy {quoted(policy.name)} mirrors it")
        if keeps_policies:
            policies = self.vhosts[queue.vhost].all_policies()
            wanted = policy_rules.keeping_policies(queue, wanted, policies)
        if queue_type != queue.type:
            self.queues[queue_id] = wanted._replace(conversion=index)
            self._touch(queue_id)

    def _delete_queue(self, queue_id: int, owner: Owner | None) -> None:
        queue = self.queues.get(queue_id)
        if queue is not None and owner in (None, queue.owner):
            self.vhosts[queue.vhost].delete_queue(queue.name)
            del self.queues[queue_id]
            self._touch(queue_id)

    def _set_policy(self, vhost: VirtualHost, policy: Policy) -> None:
        old = vhost.policy_table(policy.operator).get(policy.name)
        if old is not None and old.priority == policy.priority:
            policy = replace(policy, rank=old.rank)  # An edit does not change who wins a tie.
        self._replace_policy(vhost, policy.name, policy.operator, policy)

    def _replace_policy(
        self, vhost: VirtualHost, name: str, operator: bool, new: Policy | None
    ) -> None:
        old = vhost.policy_table(operator).get(name)
        if old and new and (old, old.rank) == (new, new.rank):
            return
        vhost.replace_policy(name, operator, new)
        self._settings.clear()
        self._mirroring.clear()
        queue_ids = list(vhost.queue_ids.values())
        self._untried.append(([version for version in (old, new) if version], queue_ids))
        for queue in filter(
            attrgetter("policy_exceptions"), map(self.queues.__getitem__, queue_ids)
        ):
            exceptions = policy_rules.exceptions_after(queue, old, new)
            self._update_queue(queue.id, policy_exceptions=exceptions)

    def _add_vhost(self, index: int, name: str, queue_type: str | None, creator: str) -> None:
        if name not in self.vhosts:
            self.vhosts[name] = VirtualHost(index, name, "classic")
            if creator in self.users:
                self.vhosts[name].permissions[creator] = _EVERYTHING
        if queue_type is not None:
            self.vhosts[name].default_queue_type = queue_type

    def _delete_vhost(self, name: str, is_lenient: bool) -> None:
        self._keep_a_way_in(lambda _, vhost: vhost == name, is_lenient)
        if vhost := self.vhosts.pop(name, None):
            self.revocations += 1
            for queue_id in vhost.queue_ids.values():
                del self.queues[queue_id]
                self._touch(queue_id)

    def _set_limit(self, holder: Holder, name: str, limit: str, value: int | None) -> None:
        # A new table, since a snapshot may share the old one.
        limits = {key: old for key, old in self.limits_of(holder, name).items() if key != limit}
        if value is not None:
            limits[limit] = value
        if holder == "vhost":
            self.vhost(name).limits = limits
        else:
            self.user_limits[self.user(name).name] = limits

    def _add_user(self, user: User) -> None:
        # Hashes are salted, so an equal one means that this very command was applied before.
        if self.users.setdefault(user.name, user).password_hash != user.password_hash:
            raise PreconditionFailed(f"user {quoted(user.name)} already exists")

    def _delete_user(self, name: str, is_lenient: bool) -> None:
        self._keep_a_way_in(lambda user, _: user == name, is_lenient)
        self.users.pop(name, None)
        self.user_limits.pop(name, None)
        self.logouts.forget_user(name)
        self.revocations += 1
        for vhost in self.vhosts.values():
            vhost.permissions.pop(name, None)
            vhost.clear_topic_permissions(name)

    def _set_tags(self, name: str, tags: tuple[str, ...], is_lenient: bool) -> None:
        if "administrator" not in tags:
            self._keep_a_way_in(lambda user, _: user == name, is_lenient)
        self.users[name] = self.user(name)._replace(tags=tags)

    def _keep_a_way_in(self, is_lost: Callable[[str, str], bool], is_lenient: bool) -> None:
        """Managing a cluster takes an administrator with a password, and a vhost to connect to.
        Keep one pair."""
        if all(
            is_lost(user, vhost.name)
            for vhost in self.vhosts.values()
            for user in vhost.permissions
            if "administrator" in self.users[user].tags
            and (is_lenient or self.users[user].password_hash)
        ):
            raise PreconditionFailed(
                "this would leave no administrator able to connect: "
                "first give another one a password, and permissions in a vhost that stays"
            )
