"""What makes a policy valid, which one an object gets, and what its `ha-*` keys mean."""

from collections.abc import Iterable, Mapping
from typing import Any

from broker.catalog import names
from broker.catalog.definitions import Exchange, Mirroring, Policy, QueueDefinition
from broker.catalog.options import QUEUE_OPTIONS, Check, integer, one_of, short_string
from broker.catalog.patterns import check_pattern, matches
from broker.protocol.errors import PreconditionFailed

# The rule of a queue that was declared mirrored, while no policy gives it another.
DECLARED_MIRRORING: Mapping[str, Any] = {"ha-mode": "all"}


def _node_names(value: Any) -> str | None:
    fits = isinstance(value, list) and value and all(isinstance(name, str) for name in value)
    return None if fits else "a list of one or more node names"


_MIRROR_PARAMS: Mapping[str, Check] = {
    "all": lambda value: None if value is None else "none",
    "exactly": integer(1),
    "nodes": _node_names,
}
_MIRROR_KEYS: Mapping[str, Check] = {
    "ha-mode": one_of(*_MIRROR_PARAMS),
    "ha-params": lambda value: None,  # Checked together with the mode.
    "ha-sync-mode": one_of("manual", "automatic"),
    "ha-sync-batch-size": integer(1),
    "ha-promote-on-failure": one_of("always", "when-synced"),
    "ha-promote-on-shutdown": one_of("always", "when-synced"),
}
POLICY_KEYS: Mapping[str, Check] = {
    **QUEUE_OPTIONS,
    **_MIRROR_KEYS,
    "alternate-exchange": short_string,
}
_CLASSIC_ONLY_KEYS = ("ha-mode", "queue-mode", "queue-version", "queue-master-locator")
_APPLY_TO = one_of("all", "exchanges", "queues", "classic_queues", "quorum_queues")
_PRIORITY = integer(-(2**31), 2**31 - 1)


def new_policy(
    name: str, pattern: str, definition: Mapping[str, Any], priority: int = 0, apply_to: str = "all"
) -> Policy:
    names.check_name("policy", name)
    check_pattern(pattern)
    definition = names.checked_table(definition, "policy definition")

    def invalid(reason: str) -> PreconditionFailed:
        return PreconditionFailed(f"invalid policy {names.quoted(name)}: {reason}")

    def expect(key: str, check: Check, value: object) -> None:
        if wanted := check(value):
            got = "none" if value is None else names.quoted(value)
            raise invalid(f"for {key}, expected {wanted}, got {got}")

    expect("priority", _PRIORITY, priority)
    expect("apply-to", _APPLY_TO, apply_to)
    if not definition:
        raise invalid("the definition is empty")
    for key, value in definition.items():
        if key not in POLICY_KEYS:
            raise invalid(f"{names.quoted(key)} is not a recognised policy setting")
        expect(key, POLICY_KEYS[key], value)
        if key in _MIRROR_KEYS and "ha-mode" not in definition:
            raise invalid(f"{key} needs ha-mode")
    if mode := definition.get("ha-mode"):
        expect(f"ha-params of ha-mode {mode}", _MIRROR_PARAMS[mode], definition.get("ha-params"))
    return Policy(name, pattern, definition, priority, apply_to)


def applies(policy: Policy, target: QueueDefinition | Exchange) -> bool:
    if isinstance(target, Exchange):
        fits = policy.apply_to in ("all", "exchanges") and target.name != ""
    elif target.type == "quorum":
        fits = policy.apply_to in ("all", "queues", "quorum_queues") and not any(
            key in policy.definition for key in _CLASSIC_ONLY_KEYS
        )
    else:
        fits = policy.apply_to in ("all", "queues", "classic_queues")
    return fits and matches(policy.pattern, target.name)


def choose_policy(policies: Iterable[Policy], target: QueueDefinition | Exchange) -> Policy | None:
    """The highest priority wins, and on a tie the first name, so that all nodes agree."""
    return min(
        (policy for policy in policies if applies(policy, target)),
        key=lambda policy: (-policy.priority, policy.name),
        default=None,
    )


def effective_definition(queue: QueueDefinition, policy: Policy | None) -> dict[str, Any]:
    """The policy's keys, with the rule that declaring a queue mirrored stands for."""
    definition = dict(policy.definition) if policy else {}
    if queue.owner is not None:
        return {key: value for key, value in definition.items() if key not in _MIRROR_KEYS}
    if queue.type == "mirrored" and "ha-mode" not in definition:
        definition |= DECLARED_MIRRORING
    return definition


def mirroring_from(definition: Mapping[str, Any]) -> Mirroring | None:
    """The defaults lose nothing, unlike RabbitMQ's. There a sync blocks the queue; here it does
    not, so there is no reason to wait to be asked for one."""
    mode = definition.get("ha-mode")
    if mode is None:
        return None
    on_failure = definition.get("ha-promote-on-failure")
    on_shutdown = definition.get("ha-promote-on-shutdown")
    return Mirroring(
        mode,
        count=definition["ha-params"] if mode == "exactly" else 0,
        names=tuple(dict.fromkeys(definition["ha-params"])) if mode == "nodes" else (),
        automatic_sync=definition.get("ha-sync-mode") != "manual",
        promote_unsynced_on_failure=on_failure == "always",
        # Whoever rules out a loss after a crash does not want one after an orderly stop either.
        promote_unsynced_on_shutdown=on_shutdown == "always" and on_failure != "when-synced",
    )
