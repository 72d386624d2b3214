"""What makes a policy valid, which one an object gets, and what its `ha-*` keys mean."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from broker.catalog import names
from broker.catalog.definitions import Exchange, Mirroring, Policy, PolicyException, QueueDefinition
from broker.catalog.options import (
    QUEUE_OPTIONS,
    Check,
    integer,
    one_of,
    short_string,
    with_whole_numbers,
)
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
MIRROR_KEYS: Mapping[str, Check] = {
    "ha-mode": one_of(*_MIRROR_PARAMS),
    "ha-params": lambda value: None,  # Checked together with the mode.
    "ha-sync-mode": one_of("manual", "automatic"),
    "ha-sync-batch-size": integer(1),
    "ha-promote-on-failure": one_of("always", "when-synced"),
    "ha-promote-on-shutdown": one_of("always", "when-synced"),
}
POLICY_KEYS: Mapping[str, Check] = {
    **QUEUE_OPTIONS,
    **MIRROR_KEYS,
    "alternate-exchange": short_string,
}
_CLASSIC_ONLY_KEYS = ("ha-mode", "queue-mode", "queue-version", "queue-master-locator")
_LIMITS = (
    *("message-ttl", "expires", "max-length", "max-length-bytes", "delivery-limit"),
    *("max-in-memory-length", "max-in-memory-bytes"),
)
OPERATOR_KEYS = (*_LIMITS, "overflow", "queue-version", "ha-mode", "ha-params", "ha-sync-mode")

CLASSIC = "classic_queues"
QUORUM = "quorum_queues"
EXCHANGES = "exchanges"
# The kinds that each `apply-to` covers.
REACH: Mapping[str, set[str]] = {
    "all": {CLASSIC, QUORUM, EXCHANGES},
    "queues": {CLASSIC, QUORUM},
    **{kind: {kind} for kind in (EXCHANGES, CLASSIC, QUORUM)},
    **{f"{kind},{EXCHANGES}": {kind, EXCHANGES} for kind in (CLASSIC, QUORUM)},
}
_APPLY_TO = one_of(*REACH)
_PRIORITY = integer(-(2**31), 2**31 - 1)


def new_policy(
    name: str,
    pattern: str,
    definition: Mapping[str, Any],
    priority: int = 0,
    apply_to: str = "all",
    *,
    operator: bool = False,
    may_be_empty: bool = False,
) -> Policy:
    names.check_name("policy", name)
    check_pattern(pattern)
    definition = with_whole_numbers(
        names.checked_table(definition, "policy definition"), POLICY_KEYS
    )

    def invalid(reason: str) -> PreconditionFailed:
        return PreconditionFailed(f"invalid policy {names.quoted(name)}: {reason}")

    def expect(key: str, check: Check, value: object) -> None:
        if wanted := check(value):
            got = "none" if value is None else names.quoted(value)
            raise invalid(f"for {key}, expected {wanted}, got {got}")

    expect("priority", _PRIORITY, priority)
    expect("apply-to", _APPLY_TO, apply_to)
    if not definition and not may_be_empty:
        raise invalid("the definition is empty")
    for key, value in definition.items():
        if key not in POLICY_KEYS:
            raise invalid(f"{names.quoted(key)} is not a recognised policy setting")
        if operator and key not in OPERATOR_KEYS:
            raise invalid(f"an operator policy cannot set {key}")
        expect(key, POLICY_KEYS[key], value)
        if key in MIRROR_KEYS and "ha-mode" not in definition:
            raise invalid(f"{key} needs ha-mode")
    if mode := definition.get("ha-mode"):
        expect(f"ha-params of ha-mode {mode}", _MIRROR_PARAMS[mode], definition.get("ha-params"))
    return Policy(name, pattern, definition, priority, apply_to, operator)


def kind_of(target: QueueDefinition | Exchange) -> str:
    if isinstance(target, Exchange):
        return EXCHANGES
    return QUORUM if target.type == "quorum" else CLASSIC


def reach_of(definition: Mapping[str, Any], apply_to: str) -> set[str]:
    if any(key in definition for key in _CLASSIC_ONLY_KEYS):
        return REACH[apply_to] - {QUORUM}
    return REACH[apply_to]


def applies(policy: Policy, target: QueueDefinition | Exchange) -> bool:
    fits = target.name != "" and kind_of(target) in reach_of(policy.definition, policy.apply_to)
    if isinstance(target, QueueDefinition):
        for exception in target.policy_exceptions:
            if _concerns(exception, policy):
                fits = exception.applies
    return fits and matches(policy.pattern, target.name)


def _concerns(exception: PolicyException, policy: Policy) -> bool:
    return (exception.operator, exception.name) == (policy.operator, policy.name)


def choose_policy(policies: Iterable[Policy], target: QueueDefinition | Exchange) -> Policy | None:
    """The highest priority wins, and on a tie the first by rank and name, so that nodes agree."""
    return min(
        (policy for policy in policies if applies(policy, target)),
        key=lambda policy: (-policy.priority, policy.rank, policy.name),
        default=None,
    )


def mirroring_policy(policies: Iterable[Policy], queue: QueueDefinition) -> Policy | None:
    """Mirroring belongs to the type, so it goes by the present type and by no exception."""
    policy = choose_policy(policies, queue._replace(policy_exceptions=()))
    return policy if policy and "ha-mode" in policy.definition else None


def keeping_policies(
    old: QueueDefinition, new: QueueDefinition, policies: Iterable[Policy]
) -> QueueDefinition:
    """`new`, which is `old` as another type, with every policy reaching it as it did."""
    bare = new._replace(policy_exceptions=())
    exceptions = tuple(
        PolicyException(policy.operator, policy.name, applied)
        for policy in policies
        if (applied := applies(policy, old)) != applies(policy, bare)
    )
    return new._replace(rules_type=old.rules_type or old.type, policy_exceptions=exceptions)


def exceptions_after(
    queue: QueueDefinition, old: Policy | None, new: Policy | None
) -> tuple[PolicyException, ...]:
    """A policy that changes goes by the queue's present type. But one that the queue has kept goes
    on reaching it, so that editing a TTL does not take its dead-letter exchange away."""
    changed = old or new
    is_edit = old is not None and new is not None and old.apply_to == new.apply_to
    return tuple(
        exception
        for exception in queue.policy_exceptions
        if old == new
        or not (changed and _concerns(exception, changed))
        or (is_edit and exception.applies)
    )


def definition_from(policies: Collection[Policy], queue: QueueDefinition) -> dict[str, Any]:
    policy = choose_policy(policies, queue)
    keys = policy.definition.items() if policy else ()
    definition = {key: value for key, value in keys if key not in MIRROR_KEYS}
    if queue.policy_exceptions:
        policy = mirroring_policy(policies, queue)
    if policy and queue.owner is None:
        definition |= {key: value for key, value in policy.definition.items() if key in MIRROR_KEYS}
    return definition


def effective_definition(
    queue: QueueDefinition, policies: Collection[Policy], operator_policies: Collection[Policy]
) -> dict[str, Any]:
    """The keys of both its policies, with the rule that declaring a queue mirrored stands for."""
    own = definition_from(policies, queue)
    imposed = definition_from(operator_policies, queue)
    definition = own | imposed
    for key in own.keys() & imposed.keys() & set(_LIMITS):
        definition[key] = min((each[key] for each in (own, imposed) if each[key] >= 0), default=-1)
    if "ha-mode" in own and "ha-mode" in imposed:
        definition.pop("ha-params", None)
        wider = max(imposed, own, key=_width)
        definition |= {key: wider[key] for key in ("ha-mode", "ha-params") if key in wider}
    if queue.type == "mirrored" and queue.owner is None and "ha-mode" not in definition:
        definition |= DECLARED_MIRRORING
    return definition


def _width(definition: Mapping[str, Any]) -> tuple[int, int]:
    params = definition.get("ha-params") or 0
    order = ("nodes", "exactly", "all").index(definition["ha-mode"])
    return order, len(params) if isinstance(params, list) else params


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
