import asyncio
import time

from broker.turn import ROUNDS_MAX, Turn


def run(scene):
    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, __: happened.append("error"))
        scene(Turn(time.time), happened)
        for _ in range(3):
            await asyncio.sleep(0)
            happened.append("read")

    happened = []
    asyncio.run(main())
    return happened


def test_writes_follow_every_step_even_those_that_steps_add():
    def scene(turn, happened):
        turn.write(lambda: happened.append("write"))
        turn.step(lambda: turn.step(lambda: happened.append("second")))
        turn.step(lambda: happened.append("first"))

    assert run(scene)[:4] == ["first", "second", "write", "read"]


def test_steps_that_never_end_still_let_the_loop_write_and_read():
    def scene(turn, happened):
        def again():
            happened.append("step")
            turn.step(again)

        turn.step(again)
        turn.write(lambda: happened.append("write"))

    assert run(scene)[: ROUNDS_MAX + 3] == ["step"] * ROUNDS_MAX + ["write", "read", "step"]


def test_a_step_that_raises_costs_the_others_nothing():
    def scene(turn, happened):
        turn.step(lambda: 1 / 0)
        turn.step(lambda: happened.append("step"))
        turn.write(lambda: happened.append("write"))

    assert [each for each in run(scene) if each != "read"] == ["error", "step", "write"]
