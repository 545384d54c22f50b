"""Cuts of tables whose partitions are busy, or have no primary."""

import asyncio
import functools

import pytest

from newsreel.client.journals import change_table
from newsreel.model.errors import UnavailableError
from newsreel.model.spec import JournalSpec
from newsreel.wire.messages import ChangeTable
from tests.harness.simulation.users import Client, User
from tests.harness.simulation.world import run_script


async def table_with_a_row(world, **fields):
    await world.start_brokers()
    journal, user = world.journal, world.journal.operator
    journal.apply(JournalSpec(journal.name, {"table": "t"}, **fields))
    await world.wait_for("its record", lambda: "tables/t" in world.keyspace.entries)
    await world.ask(user, user.list_table)
    await world.ask(user, user.append_one)
    return user


def test_a_table_grows_while_its_partition_always_has_appends_under_way():
    async def script(world):
        user = await table_with_a_row(world)

        async def write(writer):
            writer.listed_stamp = user.stamp
            for _ in range(300):
                writer.append_some()
                await asyncio.sleep(0.001)

        async def grow():
            await asyncio.sleep(0.02)
            return await owner.client.apply(JournalSpec("more", {"table": "t"}))

        owner = User(world, world.journal, "owner", timeout=1)
        growth = world.ask(owner, grow)
        writers = [User(world, world.journal, f"w{n}", timeout=30) for n in range(8)]
        await asyncio.gather(*(world.ask(one, functools.partial(write, one)) for one in writers))
        assert growth.done()
        assert [one.outcome for one in await growth] == ["created"]

    run_script(script, 0, brokers=3)


def test_a_writers_cut_does_not_pause_a_table_that_could_not_resume():
    async def script(world):
        user = await table_with_a_row(world, replication=1)
        [primary] = (await world.ask(user, lambda: user.client.journal(world.journal.name))).route
        before = world.keyspace.entries["tables/t"]
        world.machine(primary).process.pause()
        other = next(one for one in world.machines if one.name != primary)
        client = Client(world.scheduler.env, other.url, timeout=1)
        cut = ChangeTable(0, "t", "cut", user.stamp)
        with pytest.raises(UnavailableError):
            await world.ask(user, lambda: change_table(client, cut))
        assert world.keyspace.entries["tables/t"] == before

    run_script(script, 0, brokers=3)
