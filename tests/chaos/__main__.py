"""`make chaos`: real nodes under kill -9, SIGSTOP and partitions, with the simulator's ledger."""

import argparse
import asyncio
import logging
import os
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from random import Random

from broker.protocol.message import Outcome
from tests.chaos.clients import Clients
from tests.chaos.hosts import dropping, hosts, ip
from tests.simulator.ledger import Ledger

RECOVERY_S = 90
MIRRORING = {"ha-mode": "all", "ha-sync-mode": "automatic", "ha-promote-on-failure": "when-synced"}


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


async def run(nodes, seconds, random):
    clients = Clients(nodes, random)
    ledgers = [Ledger(kind, time.monotonic) for kind in ("quorum", "mirrored", "classic")]
    async with await clients.native() as admin:
        await admin.call("policy.set", name="ha", pattern="^mirrored$", definition=MIRRORING)
        for ledger in ledgers:
            await admin.declare_queue(ledger.name, type=ledger.name)
        work = asyncio.gather(*map(clients.run, ledgers))
        deadline, faults = time.monotonic() + seconds, 0
        while time.monotonic() < deadline and not work.done():
            await asyncio.sleep(random.uniform(1, 6))
            print(await inflict(nodes, random), flush=True)
            faults += 1
        clients.stopping = True
        async with asyncio.timeout(RECOVERY_S):
            await work
            for ledger in ledgers:
                queue = admin.queue(ledger.name)
                while (await queue.show())["messages"] != 0:
                    await clients.consume(queue, ledger)
    print(f"{len(nodes)} nodes, {faults} faults:")
    for ledger in ledgers:
        ledger.check()
        counts = (f"{ledger.count(outcome):,} {outcome.name.lower()}" for outcome in Outcome)
        print(f"  {ledger.name}: {', '.join(counts)}; none lost")
    for node in nodes:
        assert node.running and "Traceback" not in node.log(), f"see {node.log_path}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="shared by the cluster sizes")
    parser.add_argument("--nodes", type=int, nargs="+", default=[3, 5])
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
            asyncio.run(run(nodes, options.minutes * 60 / len(options.nodes), Random(options.seed)))


if __name__ == "__main__":
    main()
