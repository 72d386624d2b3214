"""Run the random workload over many seeds: python -m tests.simulator.soak --help."""

import argparse
import gc
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

from tests.simulator.workload import run_seed


def failure_of(seed):
    """Why this seed fails, or None."""
    try:
        run_seed(seed)
    except Exception as error:
        return traceback.format_exception_only(error)[0].strip()
    finally:
        gc.collect()
    return None


def _prepare_worker():
    """One collection for each seed, and none that searches the imported modules."""
    gc.freeze()
    gc.disable()


def _parser():
    parser = argparse.ArgumentParser(
        prog="python -m tests.simulator.soak",
        description="Run random workloads under random faults, and print the seeds that fail.",
    )
    parser.add_argument("--seeds", type=int, default=500, help="how many to run (default: 500)")
    parser.add_argument("--first", type=int, default=1, help="the first seed (default: 1)")
    parser.add_argument(
        "--jobs", type=int, default=os.cpu_count(), help="processes (default: one for each core)"
    )
    parser.add_argument("--seed", type=int, help="replay this one, and show its failure in full")
    parser.add_argument("-v", "--verbose", action="store_true", help="with --seed, print the logs")
    return parser


def main():
    parser = _parser()
    options = parser.parse_args()
    if options.seed is not None:
        run_seed(options.seed, verbose=options.verbose)
        print(f"seed {options.seed} passed")
        return 0
    if options.seeds < 1 or options.jobs < 1:
        parser.error("--seeds and --jobs are at least 1")
    if options.verbose:
        parser.error("--verbose needs --seed")
    seeds, failed = range(options.first, options.first + options.seeds), []
    with ProcessPoolExecutor(options.jobs, initializer=_prepare_worker) as pool:
        for done, cause in enumerate(pool.map(failure_of, seeds), 1):
            if cause:
                failed.append(seeds[done - 1])
                print(f"seed {failed[-1]} failed: {cause}", flush=True)
            if done % 100 == 0 or done == options.seeds:
                print(f"{done} of {options.seeds} seeds run, {len(failed)} failed", flush=True)
    if failed:
        print(f"Replay one with: {parser.prog} --seed {failed[0]} -v")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
