"""A fixed set of seeds. `python -m tests.simulator.soak` runs as many more as you like."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulator.workload import run_seed

FINGERPRINT = """
from tests.simulator.workload import run_seed
for seed in {seeds}:
    cluster = run_seed(seed)
print(cluster.network.checksum, cluster.loop.now, *cluster.world.journal.lines, sep="\\n")
"""


@pytest.mark.parametrize("seed", range(1, 17))
def test_the_ledger_holds_and_service_resumes(seed):
    cluster = run_seed(seed)
    assert cluster.running == cluster.names


def test_a_verbose_run_is_the_same_run():
    assert run_seed(2, verbose=True).network.checksum == run_seed(2).network.checksum


def test_a_seed_replays_whatever_the_hash_seed_and_whatever_ran_before():
    def replay(seeds, hash_seed):
        return subprocess.check_output(
            [sys.executable, "-c", FINGERPRINT.format(seeds=seeds)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
        )

    assert replay([2], "1") == replay([4, 2], "2") != replay([4], "1")
