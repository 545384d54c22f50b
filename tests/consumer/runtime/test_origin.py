"""Where shards begin, and the numbers of the messages that they get."""

import json

import pytest

from newsreel import InvalidInputError, Last, Position
from newsreel.consumer import Application, JSONFile, ShardSpec, Source
from newsreel.consumer.definition import define
from newsreel.consumer.runtime.progress import Checkpoint
from newsreel.consumer.spec import ShardChange
from newsreel.messages.position import JournalPosition, Reread
from newsreel.testing import ShardFailedError
from tests.messages.subscribe.test_starts import Writer, now, plain


class Notes(Application):
    store = JSONFile()

    def consume(self, shard, messages):
        for one in messages:
            assert one.value["id"] >= 0
            shard.db.setdefault("seen", []).append([one.value["id"], one.number, str(one.time)])


class ArrowNotes(Application):
    store = JSONFile()
    columns = ("id", "_number", "_time")

    def consume_arrow(self, shard, batch):
        for id, number, time in zip(*batch.to_pydict().values(), strict=True):
            shard.db.setdefault("seen", []).append([id, number, str(time)])


def seen(app):
    by_shard = app.read(lambda shard: shard.db.get("seen", []))
    return sorted(tuple(one) for some in by_shard.values() for one in some)


def published(setup, ids):
    messages = setup.client.subscribe(setup.source, follow=False)
    found = ((one.value["id"], one.number, str(one.time)) for one in messages)
    return sorted(one for one in found if one[0] in ids)


@pytest.mark.parametrize(
    ("base", "start", "first"), [(Notes, "head", 4), (Notes, "time", 2), (ArrowNotes, Last(3), 1)]
)
def test_the_start_is_fixed_once_for_all_shards(setup, base, start, first):
    client = setup.client
    a, b = setup.table(partitions=2, schema={"id": "bigint"}).journal_names
    for id, name in enumerate([a, b, a, a]):
        start = now() if start == "time" and id == 2 else start
        plain(client, name, id)
    app = setup.run(base, start=start)
    plain(client, a, 4)
    assert seen(app) == published(setup, range(first, 5))
    app.restart()
    client.alter_table(f"{setup.name}_in", partitions=3)
    for id, name in enumerate([b, f"{setup.name}_in/part=002"], 5):
        plain(client, name, id)
    assert seen(app) == published(setup, range(first, 7))


def test_a_floor_that_is_raised_passes_over_just_the_rows_below_it(setup):
    setup.table()
    writer = Writer(setup.client)
    floor = writer.rows(setup.journal, 0, -1)
    writer.rows(setup.journal, 2)
    writer.ack(setup.journal)
    app = setup.run(Notes)
    with pytest.raises(ShardFailedError, match="at offset"):
        app.catch_up()
    spec = ShardSpec(setup.shard, (Source(setup.journal, floor),))
    setup.apply(ShardChange(spec.id, spec))
    assert seen(app) == published(setup, (0, 2))


def test_a_shard_that_begins_at_a_floor_leaves_out_the_transaction_that_it_cuts(setup):
    setup.table()
    writer = Writer(setup.client)
    floor = writer.rows(setup.journal, 0)
    writer.rows(setup.journal, 1)
    writer.ack(setup.journal)
    plain(setup.client, setup.journal, 2)
    app = setup.run(Notes, sources="")
    spec = ShardSpec(setup.shard, (Source(setup.journal, floor),))
    setup.apply(ShardChange(spec.id, spec))
    assert seen(app) == published(setup, (2,))


@pytest.mark.parametrize("start", ["yesterday", Position({}), now().replace(tzinfo=None)])
def test_a_start_that_makes_no_sense_is_refused(start):
    with pytest.raises(InvalidInputError, match="start"):
        define(type("App", (Notes,), {"start": start}))


def test_a_process_of_0_1_0_can_take_over_unless_records_are_still_to_be_left_out():
    checkpoint = Checkpoint({"a": JournalPosition(9, [], [Reread([4])], 3, [[(1, 77)]])})
    assert Checkpoint.decode(checkpoint.encode(), "shard") == checkpoint
    stored = json.loads(checkpoint.encode())
    assert (stored["version"], set(stored["value"]["sources"]["a"])) == (1, {"offset", "owed"})
    assert json.loads(Checkpoint({"a": JournalPosition(9, since=5)}).encode())["version"] == 2
