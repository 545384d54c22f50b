"""Tables in a cluster whose oldest broker says, as release 0.1.0 does, nothing of them."""

import functools

import pytest

from newsreel.client.journals import change_table
from newsreel.model.errors import InvalidSpecError
from newsreel.model.spec import JournalSpec
from newsreel.model.table_changes import Alteration
from newsreel.wire.messages import ChangeTable
from tests.harness.simulation.world import run_script

OUTDATING = (Alteration(rename={"a": "b"}), Alteration(drop=("id",)), "cut", "pause")


def test_a_table_with_rows_is_only_extended_until_every_broker_is_upgraded():
    async def script(world):
        await world.start_brokers()
        journal, user = world.journal, world.journal.operator
        oldest = next(one for one in world.machines if one.broker.context.membership.oldest)

        async def set_release(*, knows_tables):
            update = functools.partial(
                oldest.broker.context.membership.update, knows_tables=knows_tables
            )
            oldest.process.call_soon(update)
            await world.wait_for(
                "its key", lambda: all(one.knows_tables for one in world.members()) == knows_tables
            )

        async def change(step):
            stamp = (await user.client.journal(journal.name)).table.stamp
            return await change_table(user.client, ChangeTable(0, "t", step, stamp))

        await set_release(knows_tables=False)
        journal.apply(JournalSpec(journal.name, {"table": "t"}, schema={"id": "int", "x": "int"}))
        await world.wait_for("its record", lambda: "tables/t" in world.keyspace.entries)
        record, _ = await world.ask(user, lambda: change(Alteration(rename={"x": "a"})))
        user.listed_stamp = record.stamp
        await world.ask(user, user.append_one)

        await world.ask(user, lambda: change(Alteration(add={"y": "int"}, widen={"a": "bigint"})))
        grow = functools.partial(user.client.apply, JournalSpec("more", {"table": "t"}))
        for request in (grow, *(functools.partial(change, step) for step in OUTDATING)):
            with pytest.raises(InvalidSpecError, match=f"{oldest.name}' is of release"):
                await world.ask(user, request)
        await set_release(knows_tables=True)
        for step in OUTDATING:
            await world.ask(user, functools.partial(change, step))

    run_script(script, 0, brokers=3)
