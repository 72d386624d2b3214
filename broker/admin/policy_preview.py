"""What setting, changing or deleting a policy would do to the queues as they are now."""

import heapq
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from broker.admin.audit import Audit
from broker.admin.dead_letter_routes import target_of
from broker.admin.describing import stats_of
from broker.admin.edits import changed_policy
from broker.admin.parts import Admin
from broker.admin.registry import operation
from broker.admin.scope import require_tag_in_vhost
from broker.catalog import names
from broker.catalog.definitions import Exchange, Policy, QueueDefinition
from broker.catalog.options import merge_settings
from broker.catalog.policy_rules import (
    applies,
    choose_policy,
    effective_definition,
    exceptions_after,
)
from broker.hosting.stats import Detail, QueueStats
from broker.queues.settings import QueueSettings
from broker.sessions.session import Session
from broker.tasks import sliced

LISTED_MAX = 20
_MEASURED_AT_ONCE = 1000
# Each queue is tried on every policy, so a slice is shorter where there are more of them.
_MATCHES_PER_SLICE = 1000


class _Effect(NamedTuple):
    """On one queue that would have the policy, or that has it and would lose it."""

    queue: QueueDefinition
    before: str | None
    after: str | None
    old_settings: QueueSettings
    settings: QueueSettings


class _Change:
    """A vhost's policies before and after. It counts what it is asked about."""

    def __init__(self, policies: Collection[Policy], old: Policy | None, new: Policy | None):
        self._old, self._new = old, new
        subject = old or new
        assert subject is not None
        self._operator = subject.operator
        after = [it for it in policies if it is not old] + ([new] if new else [])
        self._before = [[it for it in policies if it.operator is kind] for kind in (False, True)]
        self._after = [[it for it in after if it.operator is kind] for kind in (False, True)]
        self.reached = Counter[str]()
        self.released = Counter[str]()
        self.displaced = Counter[str]()
        self.outranked_by = Counter[str]()

    def count(
        self, kind: str, was: QueueDefinition | Exchange, will_be: QueueDefinition | Exchange
    ) -> tuple[str | None, str | None] | None:
        """The names of its policy before and after, if the change bears on it."""
        matches = self._new is not None and applies(self._new, will_be)
        if not matches and not (self._old and applies(self._old, was)):
            return None
        before = choose_policy(self._before[self._operator], was)
        after = choose_policy(self._after[self._operator], will_be)
        if after and after is self._new:
            self.reached[kind] += 1
            if before and before is not self._old:
                self.displaced[before.name] += 1
        else:
            if matches and after:
                self.outranked_by[after.name] += 1
            if before is None or before is not self._old:
                return None
            self.released[kind] += 1
        return before.name if before else None, after.name if after else None

    def effect_on(self, queue: QueueDefinition) -> _Effect | None:
        changed = queue._replace(policy_exceptions=exceptions_after(queue, self._old, self._new))
        if (policies := self.count("queues", queue, changed)) is None:
            return None
        old_settings = merge_settings(queue, effective_definition(queue, *self._before))
        settings = merge_settings(changed, effective_definition(changed, *self._after))
        return _Effect(queue, *policies, old_settings, settings)


@operation("policy.preview", http_only=True, audit=Audit.NONE)
async def preview(
    admin: Admin,
    session: Session,
    *,
    name: str,
    changes: dict[str, Any] | None,
    operator: bool = False,
) -> dict[str, Any]:
    """`changes` are as for `policy.edit`, or all of a new policy. None stands for its deletion."""
    require_tag_in_vhost(session, "administrator" if operator else "policymaker")
    vhost = admin.catalog.vhost(session.vhost)
    old, new = vhost.policy_table(operator).get(name), None
    if old is None and (changes is None or "pattern" not in changes):
        raise names.not_found("policy", name, vhost.name)
    if changes is not None:
        new = changed_policy(old or Policy(name, "", {}, 0, "all", operator), changes)
        if old and old.priority == new.priority:
            new = replace(new, rank=old.rank)
    policies = vhost.all_policies()
    change = _Change(policies, old, new)
    per_slice = max(1, _MATCHES_PER_SLICE // (len(policies) + 4))
    async for exchange in sliced([] if operator else list(vhost.exchanges.values()), per_slice):
        change.count("exchanges", exchange, exchange)

    totals = Counter[str]()
    listed = list[dict[str, Any]]()
    queue_ids = list(vhost.queue_ids.values())
    async for start in sliced(range(0, len(queue_ids), _MEASURED_AT_ONCE), 1):
        effects = [
            effect
            async for queue_id in sliced(queue_ids[start : start + _MEASURED_AT_ONCE], per_slice)
            if (queue := admin.catalog.queues.get(queue_id)) and (effect := change.effect_on(queue))
        ]
        rows = await _rows(admin, effects)
        for row in rows:
            totals["removed"] += row["messages_removed"] or 0
            totals["at_risk"] += row["messages_at_risk"] or 0
            totals["unknown"] += row["messages"] is None
        listed = heapq.nsmallest(LISTED_MAX, listed + rows, key=_worst_first)
    return {
        "queues": change.reached["queues"],
        "exchanges": change.reached["exchanges"],
        "queues_released": change.released["queues"],
        "exchanges_released": change.released["exchanges"],
        "displaced": dict(change.displaced),
        "outranked_by": dict(change.outranked_by),
        "messages_removed": totals["removed"],
        "messages_at_risk": totals["at_risk"],
        "queues_not_counted": totals["unknown"],
        "items": [_with_target(admin, vhost.name, row) for row in listed],
    }


async def _rows(admin: Admin, effects: Sequence[_Effect]) -> list[dict[str, Any]]:
    measured = await stats_of(admin, [effect.queue.id for effect in effects], Detail.TTLS)
    rows = []
    for effect in effects:
        stats = measured.get(effect.queue.id)
        messages = removed = at_risk = None
        if stats and stats.is_serving:
            messages = stats.counts.messages
            removed, at_risk = _losses(effect.old_settings, effect.settings, stats)
            if stats.counts.messages_dead_lettering and _strands_letters(admin, effect):
                at_risk += stats.counts.messages_dead_lettering
        rows.append(
            {
                "name": effect.queue.name,
                "policy_before": effect.before,
                "policy_after": effect.after,
                "messages": messages,
                "messages_removed": removed,
                "messages_at_risk": at_risk,
                "settings": effect.settings,
            }
        )
    return rows


def _losses(old: QueueSettings, new: QueueSettings, stats: QueueStats) -> tuple[int, int]:
    """How many messages would go at once, and at most how many more. Only the queue's leader knows
    each message's size and age, so a limit on those gives no exact count."""
    waiting = stats.counts.messages_ready + stats.counts.messages_delayed
    drops = new.overflow == "drop-head"
    removed = max(0, waiting - new.length_max) if drops and new.length_max is not None else 0
    too_large = drops and new.bytes_max is not None and stats.message_bytes > new.bytes_max
    age_ms = stats.ttl_spent_ms or 0
    too_old = new.message_ttl_ms not in (None, old.message_ttl_ms) and age_ms >= (
        new.message_ttl_ms or 0
    )
    unused = new.expires_ms not in (None, old.expires_ms) and not stats.consumers
    return removed, waiting - removed if too_large or too_old or unused else 0


def _strands_letters(admin: Admin, effect: _Effect) -> bool:
    """Dead letters that wait are routed again by the new settings, which may drop them."""
    old, new = (
        (
            each.dead_letter_exchange,
            each.dead_letter_routing_key,
            each.keeps_unroutable_dead_letters,
        )
        for each in (effect.old_settings, effect.settings)
    )
    exchange, key, keeps_unroutable = new
    if old == new or keeps_unroutable:
        return False
    return target_of(admin.catalog, effect.queue.vhost, exchange, key)[0] != "queues"


def _worst_first(row: dict[str, Any]) -> tuple[int, int, str]:
    return -(row["messages_removed"] or 0), -(row["messages_at_risk"] or 0), row["name"]


def _with_target(admin: Admin, vhost: str, row: dict[str, Any]) -> dict[str, Any]:
    settings = row.pop("settings")
    route = settings.dead_letter_exchange, settings.dead_letter_routing_key
    return row | {"dead_letter_target": target_of(admin.catalog, vhost, *route)[0]}
