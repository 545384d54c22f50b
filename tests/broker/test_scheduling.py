"""Costly work shares the loop. The clock here moves by work done, so no test depends on speed."""

import asyncio
import collections
import dataclasses
import threading
import types

import pytest

from newsreel.broker.scheduling import (
    TURN_SECONDS,
    WAKES_PER_TURN,
    Threads,
    in_turns,
    time_turns_by,
    turns,
)
from newsreel.model.environment import SYSTEM
from newsreel.wire.intake import Intake

ITEMS_PER_TURN = 10


class Work:
    """Counts what is done in each turn of the loop."""

    def __init__(self):
        self.now = 0.0
        self.turn = 0
        self.done = collections.Counter()

    def step(self, seconds=TURN_SECONDS / ITEMS_PER_TURN * 1.001):
        self.now += seconds
        self.done[self.turn] += 1

    async def count_turns(self):
        while True:
            self.turn += 1
            await asyncio.sleep(0)


@pytest.fixture
async def work():
    work = Work()
    time_turns_by(dataclasses.replace(SYSTEM, monotonic=lambda: work.now))
    counting = asyncio.create_task(work.count_turns())
    yield work
    counting.cancel()


async def go_through(work, count):
    async for _ in in_turns(range(count)):
        work.step()


@pytest.mark.parametrize("tasks", [1, 2, WAKES_PER_TURN, 300])
async def test_all_tasks_together_get_one_allowance_a_turn(work, tasks):
    await asyncio.gather(*(go_through(work, 35) for _ in range(tasks)))
    assert work.done.total() == 35 * tasks
    assert max(work.done.values()) == ITEMS_PER_TURN


async def test_short_work_does_not_wait_for_long_work_to_end(work):
    long = [asyncio.create_task(go_through(work, 100_000)) for _ in range(3)]
    await asyncio.sleep(0)
    await go_through(work, 2 * ITEMS_PER_TURN)
    assert work.done.total() <= 12 * ITEMS_PER_TURN
    for task in long:
        task.cancel()


async def test_those_who_wait_go_on_however_busy_the_loop_is(work):
    async def use_up_every_turn():
        while True:
            turns().is_over()
            work.step(10 * TURN_SECONDS)
            await asyncio.sleep(0)

    busy = asyncio.create_task(use_up_every_turn())
    waiting = asyncio.create_task(go_through(work, 5 * ITEMS_PER_TURN))
    for _ in range(50):
        await asyncio.sleep(0)
    assert waiting.done()
    busy.cancel()


async def test_many_are_woken_a_few_in_each_turn_and_in_order(work):
    woken, last = [], asyncio.Event()
    for number in range(1000):
        turns().wake(lambda number=number: (woken.append(number), work.step(0)))
    turns().wake(last.set)
    await last.wait()
    assert woken == list(range(1000))
    assert max(work.done.values()) == WAKES_PER_TURN


async def test_a_connection_is_not_read_while_its_messages_wait(work):
    handled, reading, resumed = [], [], asyncio.Event()
    transport = types.SimpleNamespace(
        is_closing=lambda: False,
        pause_reading=lambda: reading.append("paused"),
        resume_reading=resumed.set,
    )

    def handle(items):
        handled.extend(items)
        work.done[work.turn] += len(items)

    intake = Intake(transport, handle, 10)
    for first in range(0, 96, 4):
        intake.add(list(range(first, first + 4)))
    await resumed.wait()
    assert (handled, reading) == (list(range(96)), ["paused"])
    assert max(work.done.values()) == 10


async def test_cancelled_work_keeps_its_place_until_its_thread_is_done():
    threads, began, may_end, order = Threads(SYSTEM), threading.Event(), threading.Event(), []

    def steps(name):
        yield True
        began.set()
        may_end.wait(60)
        order.append(name)

    first = asyncio.create_task(threads.run(steps("first")))
    first.add_done_callback(lambda _: order.append("cancelled"))
    await asyncio.to_thread(began.wait, 60)
    first.cancel()
    await threads.call(lambda: None)
    may_end.set()
    await threads.run(steps("second"))
    assert first.cancelled()
    assert order.index("first") < min(order.index("cancelled"), order.index("second"))
