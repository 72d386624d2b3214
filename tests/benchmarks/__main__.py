"""`make bench`: this broker and RabbitMQ, three nodes each, taking turns at the same work."""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from tests.benchmarks import workloads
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


def main():
    every = [*workloads.REPEATED, *workloads.ONCE, workloads.mirrored]
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("work", nargs="*", help=", ".join(work.__name__ for work in every))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave RabbitMQ out")
    parser.add_argument("--installs", type=Path, default=Path("build/rabbitmq"))
    options = parser.parse_args()
    if unknown := set(options.work) - {work.__name__ for work in every}:
        sys.exit(f"no such work: {', '.join(unknown)}")
    chosen = [work for work in every if work.__name__ in options.work or not options.work]
    for version in "4.2.5", "3.13.7":  # Mirrored queues are gone from RabbitMQ 4.
        works = [work for work in chosen if (work is workloads.mirrored) == (version == "3.13.7")]
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            brokers = [MiniBroker(directory / "mini")] * bool(works)
            if works and not options.alone:
                brokers.append(RabbitMQ(directory / "rabbit", options.installs.resolve(), version))
            for broker in brokers:
                stack.callback(broker.close)
                broker.open()
            if works:
                print("\n| Work |", " | ".join(b.label for b in brokers), "| Ratio |", flush=True)
            for work in works:
                compare(brokers, work, 1 if work in workloads.ONCE else options.rounds)


if __name__ == "__main__":
    main()
