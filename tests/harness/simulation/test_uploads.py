"""Uploads that cannot go on: what a flush is told of them, and how they end."""

import asyncio

import pytest

from newsreel.model.errors import UnavailableError
from newsreel.model.spec import JournalSpec
from tests.harness.simulation.world import run_script


async def strand_an_append(world):
    """Move the journal off the one broker that holds its bytes, which is returned."""
    world.journal.apply(JournalSpec(world.journal.name, replication=1))
    world.weather.uploads_fail = True
    await world.start_brokers()
    await world.ask(world.journal.operator, world.journal.operator.append_one)
    [holder] = world.journal.history.record.members
    await asyncio.sleep(1)
    [other] = [machine.name for machine in world.machines if machine.name != holder]
    world.journal.apply(JournalSpec(world.journal.name, replication=1, home=[other]))
    await world.wait_for("the move", lambda: world.journal.history.record.unstored)
    return world.machine(holder)


async def flush(world):
    await world.ask(world.journal.operator, world.journal.operator.flush)


@pytest.mark.parametrize("seed", range(5))
def test_a_flush_names_the_broker_that_is_gone_and_ends_well_once_that_is_back(seed):
    async def script(world):
        holder = await strand_an_append(world)
        holder.stays_down = True
        holder.process.kill()
        world.weather.uploads_fail = False
        with pytest.raises(UnavailableError, match=rf"\({holder.name}\) are away.*reset-head"):
            await flush(world)
        holder.stays_down = False
        world.scheduler.after(1, holder.start)
        await flush(world)
        assert len(world.store.files) == 1

    run_script(script, seed, brokers=2)


def test_a_flush_names_the_broker_whose_uploads_fail():
    async def script(world):
        holder = await strand_an_append(world)
        with pytest.raises(UnavailableError, match=rf"hold it \({holder.name}\). Their logs"):
            await flush(world)

    run_script(script, 0, brokers=2)


def test_an_uploader_that_is_stopped_begins_no_upload():
    async def script(world):
        world.weather.uploads_fail = True
        await world.start_brokers()
        for sync in (False, True):
            # Each change of `sync` begins an epoch, and leaves a span of the last to be stored.
            world.journal.apply(JournalSpec(world.journal.name, sync=sync))
            await asyncio.sleep(1)
            await world.ask(world.journal.operator, world.journal.operator.append_one)
        [machine] = world.machines
        journal = machine.broker.journals[world.journal.name]
        journal.primary.flush(world.journal.history.acknowledged_end)
        journal.listing.refresh = asyncio.Event().wait
        await asyncio.sleep(5)
        assert world.journal.history.record.unstored
        assert journal.primary.spool.files[0].finished
        world.weather.uploads_fail = False
        stopping = machine.process.spawn(journal.uploader.chore.stop())
        await world.wait_for("the uploader to stop", stopping.done)
        assert not world.store.files

    run_script(script, 0, brokers=1)
