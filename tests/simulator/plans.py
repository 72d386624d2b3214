"""What a queue of the random workload is: its type, its limits and the features that it uses."""

from dataclasses import dataclass

from tests.simulator.feature_ledger import FeatureLedger
from tests.simulator.traffic import Traffic

PRIORITY_MAX = 3
FEATURE_SHARE = 0.2


@dataclass
class Plan:
    type: str
    everywhere: bool  # Disks get lost, so it needs three copies at all times.
    limits: dict
    mortal: bool  # It has a graveyard, for what is rejected or exceeds a limit.
    redrives: bool
    may_lose: bool  # An unsynchronised mirror may be promoted.
    auto_acks: bool  # That promises at most once, so messages may vanish.
    dedup_window_ms: int | None
    backoff_ms: tuple
    delays: bool
    keys: int
    priorities: bool
    peeks: bool
    speaks_amqp: bool
    purges: bool
    conversions: tuple  # The types that an operator may ask for.

    @property
    def waits(self):
        return bool(self.delays or self.backoff_ms)

    @property
    def drops_unasked(self):
        has_limits = self.mortal and bool(self.limits)
        return self.auto_acks or self.may_lose or self.purges or has_limits

    @property
    def needs_policy(self):
        """Without one, the type "mirrored" promotes unsynchronised mirrors."""
        return "mirrored" in self.conversions and not self.may_lose

    @property
    def marks_messages(self):
        return bool(self.dedup_window_ms or self.delays or self.keys or self.priorities)


def draw_plan(random, loses_disks):
    def sometimes(share=FEATURE_SHARE):
        return random.random() < share

    kinds = ("quorum", "quorum", "mirrored") + (() if loses_disks else ("mirrored", "classic"))
    kind, mortal, limits = random.choice(kinds), sometimes(0.25), {}
    if mortal:
        limits = random.choice(({}, {"x-message-ttl": 300}, {"x-max-length": 10}))
    elif sometimes(0.15):
        limits = {"x-max-length": 30, "x-overflow": "reject-publish"}
    may_lose, conversions = kind == "mirrored" and not loses_disks and sometimes(), ()
    if not loses_disks and sometimes():
        other = "classic" if kind == "classic" or sometimes(0.5) else "mirrored"
        conversions = ("classic", "mirrored", "quorum") if may_lose else (other, "quorum")
    dedup_window_ms = random.choice((1500, 36_000_000)) if sometimes() else None
    return Plan(
        type=kind,
        everywhere=loses_disks,
        limits=limits,
        mortal=mortal,
        redrives=mortal and sometimes(0.5),
        may_lose=may_lose,
        auto_acks=sometimes(0.1),
        dedup_window_ms=dedup_window_ms,
        backoff_ms=random.choice(((0,), (300,), (50, 200, 800))) if sometimes() else (),
        delays=sometimes(),
        keys=random.choice((2, 20)) if sometimes() else 0,
        priorities=sometimes(),
        peeks=sometimes(),
        speaks_amqp=sometimes(0.4),
        # Nothing tells a repeat that was dropped from one that was purged.
        purges=not dedup_window_ms and sometimes(),
        conversions=conversions,
    )


def mirror_policy(cluster, name, plan):
    random, names = cluster.random, cluster.names
    count = random.randint(1, len(names))
    placements = (
        {"ha-mode": "all"},
        {"ha-mode": "exactly", "ha-params": count},
        {"ha-mode": "nodes", "ha-params": random.sample(names, count)},
    )
    definition = (placements[0] if plan.everywhere else random.choice(placements)) | {
        "ha-sync-mode": "automatic" if plan.everywhere else random.choice(("automatic", "manual")),
        "ha-promote-on-failure": "always" if plan.may_lose else "when-synced",
    }
    return {"name": name, "pattern": f"^{name}$", "definition": definition}


class PlannedQueue(Traffic):
    def __init__(self, cluster, name, plan, graveyard):
        super().__init__(cluster, name)
        self.id, self.plan, self.graveyard = cluster.queue_id(name), plan, graveyard
        self.ledger = FeatureLedger(cluster, name, plan)


async def declare_planned(cluster, plan, number):
    random, name = cluster.random, f"{plan.type}{number}"
    cluster.note(f"{name} has {plan}")
    arguments, graveyard = dict(plan.limits), None
    if plan.mortal:
        graveyard = await cluster.declare(f"graveyard of {name}", type="quorum")
        arguments |= {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": graveyard.name}
    if plan.dedup_window_ms:
        arguments["x-dedup-window"] = plan.dedup_window_ms
    if plan.backoff_ms:
        arguments["x-retry-backoff"] = list(plan.backoff_ms)
    if plan.priorities:
        arguments["x-max-priority"] = PRIORITY_MAX
    if plan.type == "quorum" and random.random() < 0.4:
        arguments["x-quorum-initial-group-size"] = 3 if plan.everywhere else random.randint(1, 3)
    if plan.type == "mirrored" or plan.needs_policy:
        await cluster.call("policy.set", **mirror_policy(cluster, name, plan))
    kind, via = "quorum" if plan.type == "quorum" else "classic", random.choice(cluster.names)
    await cluster.declare(name, via=via, type=kind, arguments=arguments)
    return PlannedQueue(cluster, name, plan, graveyard)
