"""`make bench`: this broker and RabbitMQ, three nodes each, taking turns at the same work."""

import argparse
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

from tests.benchmarks import celery_tasks, clients, everyday, features, growth, moving, workloads
from tests.benchmarks.brokers import MiniBroker, RabbitMQ
from tests.benchmarks.report import Report
from tests.benchmarks.syncs import Syncs

EVERYDAY = [*everyday.SHAPES, everyday.long_queues, celery_tasks.celery, *everyday.ON_SLOW_DISKS]
# Each suite has fresh nodes: (RabbitMQ's version, or None for this broker alone; its work).
SUITES = {
    "targets": ("4.2.5", [*EVERYDAY, features.dead_letters, *workloads.TARGETS]),
    "more": ("4.2.5", workloads.MORE),
    "clients": ("4.2.5", clients.WORK),
    "migration": ("4.2.5", [moving.moving]),
    "against-3": ("3.13.7", [workloads.mirrored]),  # Mirrored queues are gone from RabbitMQ 4.
    "features": (None, features.WORK),
    "growth": (None, growth.WORK),
}
ONCE = {everyday.long_queues, *everyday.ON_SLOW_DISKS, *workloads.ONCE, *growth.WORK}
OURS_ALONE = {features.dead_letters}


def say(*lines):
    print(*lines, sep="\n", file=sys.stderr, flush=True)


def compare(brokers, work, plan, report):
    """Returns whether every round succeeded. A failure leaves the other work to be measured."""
    began, rows = time.monotonic(), []
    sides = [each for each in brokers if isinstance(each, MiniBroker) or work not in OURS_ALONE]
    for broker in sides * (1 if work in ONCE else plan.rounds):
        try:
            for each in brokers:
                each.settle()
            rows = report.add(broker.label, work(broker, plan))
        except Exception:
            say(f"{work.__name__} failed on {broker.label}:", traceback.format_exc())
            return False
    say(f"{work.__name__} took {time.monotonic() - began:.0f} s", *rows)
    return True


def run_suite(version, works, plan, report):
    """Returns the names of the work that failed."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        syncs, brokers = Syncs(directory), []
        if plan.only != "rabbitmq":
            brokers.append(MiniBroker(directory / "mini", syncs))
        if plan.only != "mini" and version and set(works) - OURS_ALONE:
            brokers.append(RabbitMQ(directory / "rabbit", syncs, plan.installs.resolve(), version))
        for broker in brokers:
            stack.callback(broker.close)
            broker.open()
        return [work.__name__ for work in works if not compare(brokers, work, plan, report)]


def parse():
    listing = {suite: [work.__name__ for work in works] for suite, (_, works) in SUITES.items()}
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks",
        description=__doc__,
        epilog=" ".join(f"{suite}: {', '.join(names)}." for suite, names in listing.items()),
    )
    add = parser.add_argument
    add("work", nargs="*", default=["targets"], help="suites or their parts; targets by default")
    add("--only", choices=["mini", "rabbitmq"], help="leave the other broker out")
    add("--seconds", type=float, default=4, help="the length of a timed run")
    add("--rounds", type=int, default=3)
    add("--scale", type=float, default=1, help="multiplies the backlogs and the 1,000 queues")
    add("--installs", type=Path, default=Path("build/rabbitmq"), help="where RabbitMQ is kept")
    plan = parser.parse_args()
    if unknown := set(plan.work).difference(listing, *listing.values()):
        parser.error(f"no such work: {', '.join(unknown)}")
    return plan


def main():
    plan, failed = parse(), []
    for suite, (version, works) in SUITES.items():
        if not (chosen := [work for work in works if {suite, work.__name__} & set(plan.work)]):
            continue
        report = Report()
        try:
            # Growth reports memory, which must not include an earlier work's.
            for together in [[work] for work in chosen] if suite == "growth" else [chosen]:
                failed += run_suite(version, together, plan, report)
        finally:
            print(f"\n{report.tables()}", flush=True)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
