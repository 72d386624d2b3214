"""The simulator's loop and network do what the stories rely on."""

import asyncio
import gc
import logging
import socket

import pytest

from tests.simulator.world import World


class Recorder(asyncio.Protocol):
    def __init__(self):
        self.received = b""
        self.events = []

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.received += data

    def pause_writing(self):
        self.events.append("pause")

    def resume_writing(self):
        self.events.append("resume")

    def connection_lost(self, error):
        self.events.append("reset" if error else "closed")


async def link(world):
    """A connection from the story to a new process on machine a: (its host, near end, far end)."""
    host, far = world.add_host("a"), Recorder()
    await host.spawn(world.loop.create_server(lambda: far, "0.0.0.0", 1))
    _, near = await world.loop.create_connection(Recorder, "a", 1)
    return host, near, far


def in_world(story):
    def test():
        world = World(1)
        world.run(story(world))

    return test


@in_world
async def test_a_killed_host_runs_nothing_more(world):
    steps = []

    async def work():
        try:
            while True:
                await asyncio.sleep(1)
                steps.append("step")
        finally:
            steps.append("finally")

    host = world.add_host("a")
    host.spawn(work())
    await asyncio.sleep(2.5)
    host.kill()
    await asyncio.sleep(10)
    gc.collect(0)
    assert steps == ["step", "step"]


@in_world
async def test_a_paused_host_reads_when_it_resumes(world):
    host, near, far = await link(world)
    host.pause()
    near.transport.write(b"hello")
    await asyncio.sleep(60)
    assert far.received == b""
    host.resume()
    await asyncio.sleep(1)
    assert far.received == b"hello"


@in_world
async def test_a_reader_that_stops_pushes_back_and_loses_nothing(world):
    _, near, far = await link(world)
    far.transport.pause_reading()
    data = world.random_for("data").randbytes(1_000_000)
    for at in range(0, len(data), 10_000):
        near.transport.write(data[at : at + 10_000])
    near.transport.close()
    await asyncio.sleep(1)
    assert near.events == ["pause"]
    far.transport.resume_reading()
    await asyncio.sleep(1)
    assert (far.received, far.events) == (data, ["closed"])
    assert near.events == ["pause", "resume", "closed"]
    assert not world.network.sockets


@in_world
async def test_a_cut_holds_one_direction_until_it_heals(world):
    _, near, far = await link(world)
    world.network.cut("client", "a")
    near.transport.write(b"there")
    far.transport.write(b"back")
    await asyncio.sleep(1)
    assert (far.received, near.received) == (b"", b"back")
    world.network.heal()
    await asyncio.sleep(1)
    assert far.received == b"there"


@in_world
async def test_dropped_traffic_ends_in_a_reset_and_never_in_a_gap(world):
    _, near, far = await link(world)
    world.network.cut("client", "a", drop=True)
    near.transport.write(b"lost")
    await asyncio.sleep(1)
    world.network.heal()
    near.transport.write(b"later")
    await asyncio.sleep(1)
    assert (far.received, far.events, near.events) == (b"", ["reset"], ["reset"])


@in_world
async def test_a_kill_closes_connections_and_refuses_new_ones(world):
    host, near, _ = await link(world)
    host.kill()
    world.network.on_exit(host)
    await asyncio.sleep(1)
    assert near.events in (["reset"], ["closed"])
    with pytest.raises(ConnectionRefusedError):
        await world.loop.create_connection(Recorder, "a", 1)
    with pytest.raises(socket.gaierror):
        await world.loop.create_connection(Recorder, "nowhere", 1)


@in_world
async def test_a_power_cut_is_silent_until_the_machine_returns(world):
    host, near, _ = await link(world)
    host.kill()
    world.network.power_off(host)
    near.transport.write(b"anyone?")
    await asyncio.sleep(60)
    assert near.events == []
    world.add_host("a")
    await asyncio.sleep(1)
    assert near.events == ["reset"]


def raise_in_callback(loop):
    loop.call_soon(int, "x")


def raise_in_task(loop):
    loop.create_task(asyncio.sleep("x"))


def log_a_traceback(loop):
    logging.getLogger("broker").error("oops", exc_info=ValueError("x"))


@pytest.mark.parametrize("mishap", [raise_in_callback, raise_in_task, log_a_traceback])
def test_an_error_anywhere_fails_the_run_and_names_the_seed(mishap):
    world = World(7)

    async def story():
        world.add_host("a").call(mishap, world.loop)
        await asyncio.sleep(1)

    with pytest.raises((ValueError, TypeError, AssertionError)) as caught:
        world.run(story())
    assert "Seed 7" in caught.value.__notes__[-1]


def test_a_task_that_is_spawned_after_the_verdict_is_not_cancelled_unbegun():
    world, steps = World(1), []

    async def work():
        steps.append("begun")
        await asyncio.Event().wait()

    async def story():
        host = world.add_host("a")
        host.pause()
        host.call(world.loop.call_soon, lambda: host.spawn(work()))

    world.run(story())
    assert steps == ["begun"] and not world.loop.tasks
