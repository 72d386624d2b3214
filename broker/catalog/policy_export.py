"""Policies that give each queue and exchange in RabbitMQ what ours give it here.

A policy that means the same there is written as it is. Any other is replaced by stand-ins, one for
each kind of thing that it reaches, with the keys that RabbitMQ takes for that kind. Then RabbitMQ's
choice is worked out for every queue and exchange. Those for which it is wrong, or left to a tie,
get a stand-in above all others that names them.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from broker.catalog import policy_rules
from broker.catalog.catalog import Catalog
from broker.catalog.definitions import Policy, QueueDefinition
from broker.catalog.patterns import matcher
from broker.catalog.policy_rules import CLASSIC, EXCHANGES, MIRROR_KEYS, QUORUM, kind_of, reach_of
from broker.catalog.rabbitmq_policies import OWN_KEYS, is_unfit, reach_in_rabbitmq
from broker.catalog.vhost import VirtualHost

Definition = dict[str, Any]

_NAMES_PER_PATTERN = 50  # Of the longest names, this many fit in one of RabbitMQ's patterns.
_ENDLESS = 2**31 - 1  # RabbitMQ 3 refuses a delivery limit of -1.
_SAFE_MIRRORING = {"ha-sync-mode": "automatic", "ha-promote-on-failure": "when-synced"}
# RabbitMQ refuses an empty definition. These change nothing. By whether it is an operator's.
_FILLERS: Mapping[tuple[bool, str], Definition] = {
    (False, CLASSIC): {"queue-mode": "default"},
    (False, QUORUM): {"dead-letter-strategy": "at-most-once"},
    (False, EXCHANGES): {"queue-mode": "default"},
    (True, CLASSIC): {"queue-version": 2},
    (True, QUORUM): {"max-in-memory-length": _ENDLESS},
}


@dataclass(frozen=True)
class Target:
    """The RabbitMQ that an export is for."""

    major: int | None = None  # None for a file that both 3 and 4 take.
    node_name: Callable[[str], str] = str  # What it calls the node that has this name here.


class PolicyExport:
    """Of a vhost's policies, or of its operator policies."""

    def __init__(
        self, catalog: Catalog, vhost: VirtualHost, target: Target, *, operator: bool
    ) -> None:
        self._catalog = catalog
        self._vhost = vhost
        self._target = target
        self._operator = operator
        self._ours = [policy for _, policy in sorted(vhost.policy_table(operator).items())]
        self._has_alternates = any("alternate-exchange" in each.definition for each in self._ours)
        self._names = {policy.name for policy in self._ours}
        # For each kind, what RabbitMQ will choose from, and the settings that each choice gives.
        self._choices: dict[str, list[tuple[int, Callable[[str], bool], Definition]]] = {
            kind: [] for kind in policy_rules.REACH["all"]
        }
        self.unchanged: list[Policy] = []
        self.replaced: list[Policy] = []
        self.stand_ins: list[Policy] = []

    def translate(self, queues: Sequence[QueueDefinition]) -> None:
        for policy in self._ours:
            self._translate(policy)
        priorities = [policy.priority for policy in self._ours] or [0]
        if defaults := self._settings({}, QUORUM):
            self._stand_in(self._new_name("defaults"), "", defaults, min(priorities) - 1, QUORUM)
            self._choices[QUORUM].append((min(priorities) - 1, matcher(""), defaults))
        groups: dict[tuple[str, str], tuple[Definition, list[str]]] = {}
        for kind, name, wanted in self._wanted(queues):
            if any(each != wanted for each in self._possible(kind, name)):
                groups.setdefault((kind, repr(wanted)), (wanted, []))[1].append(re.escape(name))
        for (kind, _), (wanted, names) in groups.items():
            for start in range(0, len(names), _NAMES_PER_PATTERN):
                pattern = f"^({'|'.join(names[start : start + _NAMES_PER_PATTERN])})$"
                self._stand_in(self._new_name("named"), pattern, wanted, max(priorities) + 1, kind)

    def _translate(self, policy: Policy) -> None:
        kinds = reach_of(policy.definition, policy.apply_to)
        settings = {kind: self._settings(policy.definition, kind) for kind in sorted(kinds)}
        for kind, each in settings.items():
            self._choices[kind].append((policy.priority, matcher(policy.pattern), each))
        if self._means_the_same(policy, settings):
            self.unchanged.append(policy)
            return
        self.replaced.append(policy)
        if not self._has_alternates:
            settings.pop(EXCHANGES, None)
        for count, (kind, each) in enumerate(settings.items()):
            name = self._new_name(f"{policy.name}-{kind}") if count else policy.name
            self._stand_in(name, policy.pattern, each, policy.priority, kind)

    def _means_the_same(self, policy: Policy, settings: Mapping[str, Definition]) -> bool:
        given, major = policy.definition, self._target.major
        for_queues = {key: value for key, value in given.items() if key != "alternate-exchange"}
        return (
            bool(given)
            and "," not in policy.apply_to
            and self._accepted(given) == given
            and all(
                reach_in_rabbitmq(given, policy.apply_to, each) == settings.keys()
                for each in ([major] if major else [3, 4])
            )
            and all(each == for_queues for kind, each in settings.items() if kind != EXCHANGES)
        )

    def _accepted(self, definition: Mapping[str, Any]) -> Definition:
        """Without what would make RabbitMQ refuse the file."""
        major = self._target.major
        refused = OWN_KEYS if major == 3 else (*OWN_KEYS, *MIRROR_KEYS)
        accepted = {key: value for key, value in definition.items() if key not in refused}
        if accepted.get("delivery-limit") == -1 and major != 4:
            accepted["delivery-limit"] = _ENDLESS
        if accepted.get("ha-mode") == "nodes":
            accepted["ha-params"] = list(map(self._target.node_name, accepted["ha-params"]))
        if "ha-mode" in accepted and not self._operator:
            accepted = _SAFE_MIRRORING | accepted
        return accepted

    def _settings(self, definition: Mapping[str, Any], kind: str) -> Definition:
        """The keys that do most nearly the same in RabbitMQ for this kind."""
        settings = {
            key: value
            for key, value in self._accepted(definition).items()
            if (key == "alternate-exchange") == (kind == EXCHANGES)
            and not is_unfit(key, kind, self._target.major)
        }
        if kind == QUORUM and "overflow" in settings:
            settings["overflow"] = _quorum_overflow(settings["overflow"])
        if kind == QUORUM and self._target.major == 4 and not self._operator:
            settings.setdefault("delivery-limit", -1)  # Its default drops a message after 20 tries.
        return settings

    def _wanted(self, queues: Sequence[QueueDefinition]) -> Iterator[tuple[str, str, Definition]]:
        for queue in queues:
            definition = policy_rules.definition_from(self._ours, queue)
            if queue.type == "mirrored" and not self._operator:
                merged = self._catalog.effective_definition(queue)
                if merged["ha-mode"] == "all" and "ha-mode" not in definition:
                    definition |= policy_rules.DECLARED_MIRRORING
            if queue.type == "quorum":
                definition |= self._against_arguments(queue, definition)
            yield kind_of(queue), queue.name, self._settings(definition, kind_of(queue))
        for name, exchange in sorted(self._vhost.exchanges.items()):
            if self._has_alternates and (
                policy := policy_rules.choose_policy(self._ours, exchange)
            ):
                yield EXCHANGES, name, self._settings(policy.definition, EXCHANGES)

    def _against_arguments(self, queue: QueueDefinition, definition: Definition) -> Definition:
        """There these keys beat a quorum queue's argument, so they must be what won here."""
        settings = self._catalog.settings(queue.id)
        changes = Definition()
        argument = queue.arguments.get("x-overflow")
        overflow = _quorum_overflow(settings.overflow)
        if argument and ("overflow" in definition or (argument != overflow and not self._operator)):
            changes["overflow"] = overflow
        if "x-expires" in queue.arguments and "expires" in definition and self._target.major != 4:
            changes["expires"] = min(definition["expires"], queue.arguments["x-expires"])
        return changes

    def _possible(self, kind: str, name: str) -> list[Definition]:
        """What RabbitMQ may give it. A tie falls as its tables happen to be ordered."""
        found = [(priority, each) for priority, fits, each in self._choices[kind] if fits(name)]
        highest = max((priority for priority, _ in found), default=0)
        return [each for priority, each in found if priority == highest] or [{}]

    def _stand_in(
        self, name: str, pattern: str, settings: Definition, priority: int, kind: str
    ) -> None:
        definition = settings or _FILLERS[self._operator, kind]
        self.stand_ins.append(Policy(name, pattern, definition, priority, kind, self._operator))

    def _new_name(self, stem: str) -> str:
        name = stem
        count = len(self._names)
        while name in self._names:
            name = f"{stem}-{count}"
            count = count + 1
        self._names.add(name)
        return name


def _quorum_overflow(overflow: str) -> str:
    """RabbitMQ's quorum queues take `reject-publish-dlx` for `drop-head`."""
    return "reject-publish" if overflow == "reject-publish-dlx" else overflow
