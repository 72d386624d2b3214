"""`make chaos`: real nodes under kill -9, SIGSTOP and partitions, with the simulator's ledger."""

import argparse
import asyncio
import logging
import os
import sys
import tempfile
import time
from itertools import chain, product
from pathlib import Path
from random import Random

from tests.chaos.books import table
from tests.chaos.busy import Busy
from tests.chaos.clients import RECOVERY_S, Clients
from tests.chaos.hosts import dropping, hosts, ip
from tests.chaos.sleepers import Sleepers

# For each queue that is filled at the start or drained at the end, beyond the time to recover.
VISIT_S = 0.1


async def inflict(nodes, random):
    """One fault, undone again. Returns its description."""
    fault = random.choice(["kill", "kill", "stop", "freeze", "partition", "partition", "one-way"])
    count = random.choice([1, 1, 1, 2, 2 if fault in ("partition", "one-way") else len(nodes)])
    victims = random.sample(nodes, count)
    others, length_s = [node for node in nodes if node not in victims], random.uniform(0.2, 8)
    if fault in ("kill", "stop"):
        await asyncio.gather(*(asyncio.to_thread(getattr(node, fault)) for node in victims))
        await asyncio.sleep(length_s)
        for node in victims:
            node.start()
    elif fault == "freeze":
        for node in victims:
            node.freeze()
        await asyncio.sleep(length_s)
        for node in victims:
            node.thaw()
    else:
        pairs = list(product(victims, others[: random.choice([1, len(nodes)])]))
        with dropping({*pairs, *(pair[::-1] for pair in pairs if fault == "partition")}):
            await asyncio.sleep(length_s)
    return f"{fault} {' '.join(node.name for node in victims)} for {length_s:.1f} s"


async def run(nodes, seconds, queue_count, random):
    clients = Clients(nodes, random)
    busy, sleepers = Busy(clients), Sleepers(clients, queue_count, random)
    patience_s = 2 * RECOVERY_S + VISIT_S * queue_count
    async with await clients.native() as admin:
        async with asyncio.timeout(patience_s):
            await busy.prepare(admin)
            await sleepers.prepare(admin)
        print(f"{queue_count:,} queues are filled, and the faults begin", flush=True)
        work = asyncio.gather(busy.run(), sleepers.run())
        deadline, faults = time.monotonic() + seconds, 0
        while time.monotonic() < deadline and not work.done():
            await asyncio.sleep(random.uniform(1, 6))
            print(await inflict(nodes, random), flush=True)
            faults += 1
        clients.stopping = True
        async with asyncio.timeout(RECOVERY_S):
            await work
        async with asyncio.timeout(patience_s):
            await busy.drain(admin)
            await sleepers.drain(admin)
    rows = busy.rows() | sleepers.rows()
    print(f"{len(nodes)} nodes, {faults} faults:\n{table(rows)}")
    print("  Dormant queues woken:", ", ".join(f"{n:,} {how}" for how, n in sleepers.woken.items()))
    for book in chain(*rows.values()):
        book.check()
    for node in nodes:
        assert node.running and "Traceback" not in node.log(), f"see {node.log_path}"
    print("  Every confirmed message is accounted for", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="of faults, in all")
    parser.add_argument("--nodes", type=int, nargs="+", default=[3, 5])
    parser.add_argument("--queues", type=int, default=3000, help="that are mostly dormant")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if os.geteuid():
        sys.exit("making network namespaces takes root")
    if "CHAOS_ISOLATED" not in os.environ:
        again = ["unshare", "--net", sys.executable, "-m", "tests.chaos", *sys.argv[1:]]
        os.execvpe("unshare", again, os.environ | {"CHAOS_ISOLATED": "1"})
    logging.disable(logging.ERROR)  # The AMQP client logs every lost connection.
    ip("link set lo up")
    for count in options.nodes:
        directory = Path(tempfile.mkdtemp(prefix="chaos-"))
        print(f"Logs and data are in {directory}", flush=True)
        with hosts(directory, count) as nodes:
            seconds = options.minutes * 60 / len(options.nodes)
            asyncio.run(run(nodes, seconds, options.queues, Random(options.seed)))


if __name__ == "__main__":
    main()
