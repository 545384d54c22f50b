"""A shard's output stays exact, and in each key's order, while its table changes."""

import random

import pyarrow as pa
import pytest

from newsreel.client.acks import append_late_acks
from newsreel.client.tables import find_table
from newsreel.consumer.runtime import transactions
from newsreel.messages.publish import acks
from newsreel.model.errors import UnavailableError
from newsreel.tables import operations
from newsreel.testing import ShardFailedError, wait_until
from tests.consumer.apps import Count, in_order, keys, running_counts
from tests.consumer.coordination.test_failover import fleet  # noqa: F401

SCHEMA = {"key": "string", "n": "bigint", "note": "string"}
NAMES = "abcdefghij"


def output_table(setup):
    return find_table(setup.client, f"{setup.name}_out")


def heads(setup):
    return {name: setup.client.head(name).offset for name in output_table(setup).journal_names}


def failures(runner):
    return sum(one.count for one in runner._consumer.host.back_offs.values())


@pytest.mark.parametrize("key", [None, "key"])
@pytest.mark.parametrize(
    ("change", "instances"),
    [
        ({"partitions": 5}, 2),
        ({"partitions": 5, "add": {"new": "int"}}, 2),
        ({"rename": {"note": "remark"}}, 1),
    ],
    ids=["grown", "told", "renamed"],
)
def test_a_change_in_the_middle_of_a_transaction(setup, key, change, instances):
    table, changes, opened = setup.table(2, SCHEMA, "out", key=key), [change], []

    class Changing(Count):
        def open(self, shard):
            opened.append(self)
            super().open(shard)

        def after(self, shard, message):
            if message.value["key"] == "e" and changes:
                # A batch sends what came before it.
                shard.publish_batch(self.out, pa.table({"key": pa.array([], pa.string())}))
                wait_until(lambda: any(heads(setup).values()))
                setup.client.alter_table(table.name, **changes.pop())
            if message.value["key"] == "f" and "add" in change:
                shard.publish(self.out, {"key": "f", "n": 0, "new": 1}, key="f")

    setup.table()
    runner = setup.run(Changing)
    runner.publish(setup.source, keys(*NAMES * 2))
    rows = [{"key": row["key"], "n": row["n"]} for row in runner_output(runner, setup) if row["n"]]
    assert in_order(rows) == in_order(running_counts(NAMES * 2))
    assert (len(opened), failures(runner)) == (instances, 0)
    # Nothing is left open for readers to hold.
    subscription = setup.client.subscribe(setup.out, follow=False)
    list(subscription)
    places = subscription.position()._journals.values()
    assert [one for place in places for one in place.producers if one.begin >= 0] == []


def runner_output(runner, setup):
    runner.catch_up()
    return setup.committed()


@pytest.mark.parametrize("dies", [None, "before its ACKs", "before its cut"])
def test_acks_that_cross_a_cut_are_followed_by_one_more(setup, monkeypatch, dies):
    table, turns = setup.table(2, SCHEMA, "out", key="key"), [dies]

    async def commit_acks(client, frames, partitionings, uuid=None):
        if frames and turns:
            turns.pop()
            await operations.alter_table(client, table.name, partitions=5)
            if dies == "before its cut":
                await append_late_acks(client, frames, partitionings)
            if dies:
                raise UnavailableError("the shard ends here")
        return await acks.commit_acks(client, frames, partitionings, uuid)

    monkeypatch.setattr(transactions, "commit_acks", commit_acks)
    setup.table()
    runner = setup.run(Count)
    runner.publish(setup.source, keys("a"))
    wait_until(lambda: len(output_table(setup).record.cuts) == 2)
    assert output_table(setup).record.cuts[1].offsets == {
        j: n for j, n in heads(setup).items() if n
    }
    runner.publish(setup.source, keys(*NAMES))
    wait_until(lambda: len(setup.committed()) > len(NAMES))
    assert in_order(setup.committed()) == in_order(running_counts("a" + NAMES))
    assert len(output_table(setup).record.cuts) == 2


@pytest.mark.parametrize("partitions", [1, 3])
def test_a_key_that_contradicts_the_row_fails_the_shard(setup, partitions):
    class Contradicting(Count):
        def after(self, shard, message):
            shard.publish(self.out, {"key": "a", "n": 0}, key="b")

    setup.table(partitions, SCHEMA, "out", key="key")
    setup.table()
    runner = setup.run(Contradicting)
    runner.publish(setup.source, keys("a"))
    with pytest.raises(ShardFailedError, match="Leave the key out"):
        runner.catch_up()
    assert setup.committed() == []


def test_a_process_is_killed_while_its_output_table_grows(fleet):  # noqa: F811
    setup, generator = fleet.setup, random.Random(0)
    table = setup.table(suffix="out")
    setup.table(partitions=2)
    fleet.start("a")
    with fleet.load():
        for partitions in range(2, 6):
            wanted = len(setup.committed()) + generator.randint(10, 20)
            wait_until(lambda: len(setup.committed()) >= wanted, 60)  # noqa: B023
            setup.client.alter_table(table.name, partitions=partitions)
            if partitions % 2:
                fleet.processes["a"].kill()
                fleet.start("a")
