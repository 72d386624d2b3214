"""`make bench`: this broker and RabbitMQ, three nodes each, taking turns at the same work."""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from tests.benchmarks import features, growth, workloads
from tests.benchmarks.brokers import MiniBroker, RabbitMQ


def shown(samples):
    def number(value):
        return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"

    spread = f" ({number(min(samples))} to {number(max(samples))})" * (len(samples) > 1)
    return number(statistics.median(samples)) + spread


def compare(brokers, work, rounds):
    samples = defaultdict(lambda: [[] for _ in brokers])
    for _ in range(rounds):
        for side, broker in enumerate(brokers):
            for figure, value in work(broker).items():
                samples[figure][side].append(value)
    for figure, sides in samples.items():
        medians = list(map(statistics.median, sides))
        ratio = [f"{medians[0] / medians[1]:.2f}"] if len(medians) > 1 else []
        print("|", " | ".join([figure, *map(shown, sides), *ratio]), "|", flush=True)


# Each suite has fresh nodes: (RabbitMQ's version, or None for this broker alone; its work).
SUITES = {
    "against-4": ("4.2.5", [*workloads.REPEATED, *workloads.ONCE]),
    "against-3": ("3.13.7", [workloads.mirrored]),  # Mirrored queues are gone from RabbitMQ 4.
    "features": (None, features.WORK),
    "growth": (None, growth.WORK),
}
BY_DEFAULT = "against-4", "against-3", "features"


def run_suite(version, works, options):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        brokers = [MiniBroker(directory / "mini")]
        if version and not options.alone:
            brokers.append(RabbitMQ(directory / "rabbit", options.installs.resolve(), version))
        for broker in brokers:
            stack.callback(broker.close)
            broker.open()
        labels = [broker.label for broker in brokers] + ["Ratio"] * (len(brokers) > 1)
        print("\n| Work |", " | ".join(labels), "|", flush=True)
        for work in works:
            compare(brokers, work, 1 if work in (*workloads.ONCE, *growth.WORK) else options.rounds)


def main():
    names = [*SUITES, *(work.__name__ for _, works in SUITES.values() for work in works)]
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("work", nargs="*", default=BY_DEFAULT, help=", ".join(names))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave RabbitMQ out")
    parser.add_argument("--installs", type=Path, default=Path("build/rabbitmq"))
    options = parser.parse_args()
    if unknown := set(options.work) - set(names):
        sys.exit(f"no such work: {', '.join(unknown)}")
    for suite, (version, works) in SUITES.items():
        chosen = [work for work in works if {suite, work.__name__} & set(options.work)]
        # Growth reports memory, which must not include an earlier work's.
        for together in [[work] for work in chosen] if suite == "growth" else [chosen]:
            if together:
                run_suite(version, together, options)


if __name__ == "__main__":
    main()
