"""What takes minutes to happen, on virtual time."""

import asyncio

from newsreel.broker.hosted_journal import CLOSE_WHEN_IDLE_SECONDS
from newsreel.model.spec import FragmentSpec, JournalSpec
from tests.harness.simulation.world import run_script


def test_an_idle_journal_is_stored_by_its_interval_then_closed_then_woken():
    seen = []

    async def look_after(world, seconds):
        await asyncio.sleep(seconds)
        spooled = any(machine.disk.names() for machine in world.machines)
        seen.append((len(world.store.files), bool(world.journal.history.record.members), spooled))

    async def script(world):
        world.journal.apply(
            JournalSpec(world.journal.name, fragment=FragmentSpec(flush_interval=60))
        )
        for machine in world.machines:
            machine.start()
        world.journal.operator.attempt(world.journal.operator.append_one)
        await look_after(world, 3)
        await look_after(world, 60 + 15)
        await look_after(world, CLOSE_WHEN_IDLE_SECONDS)
        world.journal.operator.attempt(world.journal.operator.append_one)
        await look_after(world, 1)

    run_script(script, 1, brokers=2)
    assert seen == [(0, True, True), (1, True, True), (1, False, False), (1, True, True)]
