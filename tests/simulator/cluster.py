"""Whole nodes in one process, and the verbs with which a story breaks them.

    @story()
    async def test_a_confirmed_message_outlives_its_leader(cluster):
        orders = await cluster.declare("orders", type="quorum", node="a")
        await orders.confirm(100)
        cluster.power_cut("a")
        await orders.drain()

Nodes and their machines are called a, b, c and so on, so "bc" names two of them.
"""

import asyncio
import gc
import inspect
import os
import re
from functools import partial
from itertools import product
from string import ascii_lowercase

import pytest

from broker.client import BrokerError, ConnectionFailed, connect
from broker.config import DEFAULT_PORT, Config
from broker.server import Server
from tests.simulator.amqp import AMQP_PORT, AmqpClient
from tests.simulator.disk import SimulatedDisk
from tests.simulator.invariants import Invariants
from tests.simulator.traffic import Traffic
from tests.simulator.world import World

EPOCH_S = 1_800_000_000
USER, PASSWORD = "admin", "sesame"


def address_of(name):
    return f"{name}:{DEFAULT_PORT}"


class Machine:
    """What outlasts a node's process: its settings, disk and clock."""

    def __init__(self, name, disk, settings):
        self.name = name
        self.disk = disk
        self.settings = settings
        self.clock_offset_s = 0.0
        self.starts = 0
        self.host = self.server = None
        self.exit_reason = None  # Why the node last gave up by itself.

    @property
    def node(self):
        return self.server.node

    @property
    def has_node(self):
        """A process that has just started has none yet."""
        return hasattr(self.server, "node")

    def unready_reason(self):
        return self.node.backend.unready_reason() if self.has_node else "starting"

    @property
    def replicas(self):
        """Those that run here, by group."""
        return {group: it.replica for group, it in self.node.replicas.hosted.items()}

    @property
    def is_booting(self):
        return self.is_up and not self.has_node

    @property
    def is_up(self):
        return self.host is not None and self.host.alive


class Cluster:
    def __init__(self, world, nodes, settings):
        self.world = world
        self.loop, self.network = world.loop, world.network
        self.random = world.random_for("story")
        self.invariants = Invariants(self.loop)
        self.machines = {}
        self.clones = {}  # Machines too, but not among `names`, so no client uses them unasked.
        self.clients = []
        self.clock_offsets_s = [0.0]  # Every one that any machine has had.
        self._settings = settings
        founders = ascii_lowercase[:nodes]
        for name in founders:
            self.add_machine(name, peers=tuple(map(address_of, founders)))

    def __getitem__(self, name):
        return self.clones.get(name) or self.machines[name]

    @property
    def names(self):
        return "".join(self.machines)

    @property
    def running(self):
        return "".join(n for n, it in self.machines.items() if it.is_up and it.host.running)

    def others(self, names):
        return "".join(name for name in self.machines if name not in names)

    # Processes.

    def add_machine(self, name, /, **settings):
        defaults = {
            "name": name,
            "advertise": address_of(name),
            "amqp_port": AMQP_PORT,
            "http_port": 0,
            "cluster_secret": "secret",
            "default_user": USER,
            "default_password": PASSWORD,
            "memory_bytes_max": 1 << 50,  # Spares reading the machine's own limits.
        }
        disk = SimulatedDisk(self.world.random_for(f"disk {name}"))
        self.machines[name] = Machine(name, disk, defaults | self._settings | settings)
        self.network.add_machine(name)

    async def start(self, names, **settings):
        """Start processes, with changes to their settings. Does not wait until they can serve."""
        for name in names:
            machine = self[name]
            assert not machine.is_up, f"{name} is running"
            self.note(f"start {name}")
            machine.settings |= settings
            machine.starts += 1
            machine.host, machine.exit_reason = self.world.add_host(name), None
            await self._while_alive(machine, self._boot(machine))

    async def _boot(self, machine):
        machine.server = Server(
            Config(**machine.settings),
            machine.disk,
            random=self.world.random_for(f"node {machine.name} {machine.starts}"),
            wall_clock=lambda: EPOCH_S + self.loop.now + machine.clock_offset_s,
        )
        await machine.server.start()
        machine.host.spawn(self._exit_on_failure(machine))

    async def _exit_on_failure(self, machine):
        machine.exit_reason = await machine.server.failed
        self.note(f"{machine.name} exits: {machine.exit_reason}")
        await machine.server.stop()
        self.kill(machine.name)

    async def _while_alive(self, machine, coroutine):
        """Run it in the node's process. If it raises, the process ends."""
        host = machine.host
        task = host.spawn(coroutine)
        while host.alive and not task.done():
            await asyncio.wait([task], timeout=0.1)
        if task.done() and task.exception():
            self.kill(machine.name)
            raise task.exception()

    async def join(self, name, *, via="a", **settings):
        """Add an empty node to the cluster, and wait until it serves."""
        self.add_machine(name, join=address_of(via), **settings)
        await self.start(name)
        await self.ready(name)

    async def stop(self, names):
        """SIGTERM."""
        for name in names:
            self.note(f"stop {name}")
            machine, host = self[name], self[name].host
            await self._while_alive(machine, machine.server.stop())
            if host.alive:
                self.kill(name)

    async def restart(self, names, **settings):
        """Stop gracefully if running, start, and wait until they serve."""
        await self.stop([name for name in names if self[name].is_up])
        await self.start(names, **settings)
        await self.ready(names)

    def kill(self, names):
        """kill -9: the kernel closes the sockets, and keeps what was written."""
        for name in names:
            self.note(f"kill {name}")
            self[name].host.kill()
            self[name].disk.process_died()
            self.network.on_exit(self[name].host)

    def power_cut(self, names):
        for name in names:
            self.note(f"cut the power of {name}")
            self[name].host.kill()
            self[name].disk.power_cut()
            self.network.power_off(self[name].host)

    def wipe(self, names):
        for name in names:
            assert not self[name].is_up, f"{name} is running"
            self.note(f"wipe {name}")
            self[name].disk.wipe()

    def copy_directory(self, name):
        """A snapshot of the data directory, whether or not its node is running."""
        self.note(f"copy the directory of {name}")
        return self[name].disk.copy()

    def restore_directory(self, name, image):
        assert not self[name].is_up, f"{name} is running"
        self.note(f"restore a copy of a directory on {name}")
        self[name].disk.restore(image)

    def clone(self, name, twin, **settings):
        """Add the machine `twin`, with this one's settings and a copy of its directory, and an
        address of its own. It is yet to be started."""
        self.add_machine(twin, **self[name].settings | {"advertise": address_of(twin)} | settings)
        self.clones[twin] = self.machines.pop(twin)
        self.restore_directory(twin, self.copy_directory(name))

    def pause(self, names):
        """SIGSTOP."""
        for name in names:
            self.note(f"pause {name}")
            self[name].host.pause()

    def resume(self, names):
        for name in names:
            self.note(f"resume {name}")
            self[name].host.resume()

    def jump_clock(self, name, seconds):
        self.note(f"move the wall clock of {name} by {seconds:.0f} s")
        self[name].clock_offset_s += seconds
        self.clock_offsets_s.append(self[name].clock_offset_s)

    # The network. Clients are on the machine "client", which only an explicit cut affects.

    def cut(self, these, those, *, one_way=False, drop=False):
        self.note(f"cut {these} {'->' if one_way else '<->'} {those}{', dropping' * drop}")
        for source, target in product(these, those):
            self.network.cut(source, target, drop=drop)
            if not one_way:
                self.network.cut(target, source, drop=drop)

    def isolate(self, names, *, drop=False):
        self.cut(names, self.others(names), drop=drop)

    def heal(self):
        self.note("heal the network")
        self.network.heal()

    # Using and observing.

    async def client(self, via="", *, timeout=None):
        """A new client of these nodes, or of all. By default it never gives up."""
        url = f"broker://{USER}:{PASSWORD}@{','.join(map(address_of, via or self.names))}/"
        deadline = self.loop.now + 120
        while True:
            try:
                self.clients.append(client := await connect(url, timeout=timeout))
                return client
            except ConnectionFailed:
                if self.loop.now > deadline:
                    raise
                await asyncio.sleep(0.2)

    async def amqp(self, via, *, user=USER, **options):
        """A new AMQP connection to one node. It raises AmqpClosed if it cannot be opened."""
        return await AmqpClient.connect(via, user, PASSWORD, **options)

    async def call(self, operation, /, *, via="", **arguments):
        """One operation, on a connection of its own."""
        async with await self.client(via or self.running, timeout=30) as client:
            return await client.call(operation, **arguments)

    async def declare(self, name, *, via="", **options):
        """Declare a queue, and wait until its replicas are in step. Returns its Traffic."""
        await self.call("queue.declare", via=via, name=name, **options)
        await self.settled(name, via=via)
        return Traffic(self, name)

    async def show(self, queue, *, via=""):
        return await self.call("queue.show", via=via, name=queue)

    async def until_shown(self, queue, condition=None, *, via="", within_s=60, **fields):
        """Wait until `queue show` has these fields, lists in any order, and meets the condition."""
        shown = {}

        async def matches():
            shown.update(await self.show(queue, via=via))
            same = all(_unordered(shown[key]) == _unordered(it) for key, it in fields.items())
            return same and (condition is None or condition(shown))

        def mismatch():
            telling = "name", "state", "reason", "leader", "members", "synchronised", *fields
            return f"{fields or 'a change'} in { ({key: shown.get(key) for key in telling}) }"

        await self.until(matches, mismatch, within_s=within_s)
        return shown

    async def settled(self, queue, **options):
        """Wait until the queue runs, with every member synchronised."""

        def in_step(shown):
            return sorted(shown["synchronised"]) == sorted(shown["members"])

        return await self.until_shown(queue, in_step, state="running", **options)

    async def leader_of(self, queue, *, via="", other_than=None):
        """Waits until there is one."""

        def is_led(shown):
            return shown["leader"] not in (None, other_than)

        return (await self.until_shown(queue, is_led, via=via, state="running"))["leader"]

    async def ready(self, names=""):
        def reasons():
            pairs = [(name, self[name].unready_reason()) for name in names or self.running]
            return {name: reason for name, reason in pairs if reason}

        await self.until(lambda: not reasons(), lambda: f"ready nodes: {reasons()}")

    async def until(self, condition, what=None, *, within_s=60):
        """Poll a function, plain or async, and return its first true result.

        A BrokerError counts as false.
        """
        deadline, pause_s, last_error = self.loop.now + within_s, 0.01, None
        while True:
            try:
                result = condition()
                if result := await result if inspect.isawaitable(result) else result:
                    return result
            except BrokerError as error:
                last_error = error
            if self.loop.now > deadline:
                what = what() if callable(what) else what or condition.__qualname__
                raise AssertionError(f"waited {within_s} s for {what}") from last_error
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 1.5, 0.5)

    def background(self, coroutine):
        """A task whose exception ends the story at once."""

        def check(task):
            if not task.cancelled() and task.exception():
                self.loop.fail(task.exception())

        task = self.loop.create_task(coroutine)
        task.add_done_callback(check)
        return task

    def queue_id(self, queue):
        nodes = [machine.node for machine in self.machines.values() if machine.server]
        found = (node.metadata.catalog.find_queue("/", queue) for node in nodes)
        return next(filter(None, found)).id

    def replica(self, name, queue):
        return self[name].replicas[self.queue_id(queue)]

    def history(self, queue):
        cluster_id = self[self.running[0]].node.metadata.identity.cluster_id
        return self.invariants.histories[cluster_id, self.queue_id(queue)]

    def directory(self, queue):
        return f"replicas/{self.queue_id(queue)}"

    def queue_files(self, name):
        """A replica that is in the journal alone is listed as a file `journal` of its directory."""
        paths, server = self[name].disk.paths(), self[name].server
        if server and (journal := server.node.stores._journal):
            paths += [f"{path}/journal" for path, it in journal.pending.items() if it.memory]
        return [path for path in paths if re.match(r"replicas/\d", path)]

    def note(self, text):
        self.world.journal.note(f"** {text}")

    def logged(self, text, *, on=""):
        """The log lines that contain this text, from the given nodes or from all."""
        lines = [line for line in self.world.journal.lines if text in line]
        return [line for line in lines if line.split()[1] in list(on or self.names)]

    def expect_traceback(self, pattern):
        self.world.journal.expected.append(pattern)


def _unordered(value):
    return sorted(value) if isinstance(value, list) else value


def simulate(tell, seed, *, nodes=3, started=True, verbose=False, **settings):
    """Run `await tell(cluster)`, and return the cluster. `settings` are Config fields."""
    world = World(seed, verbose=verbose)
    cluster = Cluster(world, nodes, settings)

    async def main():
        if started:
            await cluster.start(cluster.names)
            await cluster.ready()
        await tell(cluster)

    with cluster.invariants.watching():
        world.run(main())
    return cluster


def story(*, seeds=1, **options):
    """Make a test of an async function that takes the cluster. `options` are for `simulate`.

    SIM_SEEDS=5-100 replaces the seeds, and SIM_VERBOSE=1 prints the whole log.
    """
    first, _, last = os.environ.get("SIM_SEEDS", f"1-{seeds}").partition("-")

    def decorate(tell):
        def test(seed, **arguments):
            verbose = "SIM_VERBOSE" in os.environ
            # Collected only once it is garbage, the cluster is walked once, not in each generation.
            gc.disable()
            try:
                simulate(partial(tell, **arguments), seed, verbose=verbose, **options)
            finally:
                gc.enable()

        cluster, *parameters = inspect.signature(tell).parameters.values()
        test.__signature__ = inspect.Signature([cluster.replace(name="seed"), *parameters])
        test.pytestmark = getattr(tell, "pytestmark", [])
        return pytest.mark.parametrize("seed", range(int(first), int(last or first) + 1))(test)

    return decorate
