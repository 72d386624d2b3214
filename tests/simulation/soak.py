"""Run the random workload over many seeds: python -m tests.simulation.soak --help."""

import argparse
import sys
import traceback

from tests.simulation.workload import run_seed


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.simulation.soak",
        description="Run random workloads under random faults, and print the seeds that fail.",
    )
    parser.add_argument("--seeds", type=int, default=500, help="how many to run (default: 500)")
    parser.add_argument("--first", type=int, default=1, help="the first seed (default: 1)")
    parser.add_argument("--seed", type=int, help="replay this one, and show its failure in full")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the nodes' logs")
    options = parser.parse_args()
    if options.seed is not None:
        run_seed(options.seed, verbose=options.verbose)
        print(f"seed {options.seed} passed")
        return 0
    failed = []
    for done, seed in enumerate(range(options.first, options.first + options.seeds), 1):
        try:
            run_seed(seed, verbose=options.verbose)
        except Exception as error:
            failed.append(seed)
            cause = traceback.format_exception_only(error)[0].strip()
            print(f"seed {seed} failed: {cause}", flush=True)
        if done % 100 == 0 or done == options.seeds:
            print(f"{done} of {options.seeds} seeds run, {len(failed)} failed", flush=True)
    if failed:
        print(f"Replay one with: {parser.prog} --seed {failed[0]} -v")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
