"""Specs that release 0.1.0 or Gazette stored, with no word of a table's record."""

import asyncio
import contextlib
import itertools
import json

import pytest
from msgspec.structs import replace

from newsreel import Change, InvalidSpecError, JournalSpec, RecordError
from newsreel.client.journals import JournalClient, change_table
from newsreel.cluster.keyspace.base import Delete, Put
from newsreel.cluster.keyspace.sqlite import SqliteKeyspace
from newsreel.model.table_changes import Alteration
from newsreel.testing import BrokerProcess
from newsreel.wire.messages import ChangeTable

ID = {"id": "int"}


def old(name, schema=None, **labels):
    """A spec as 0.1.0 stored it, for a partition of the table that its name begins with."""
    labels = {"table": name.partition("/")[0]} | {k.replace("_", "-"): v for k, v in labels.items()}
    value = {"name": name, "labels": labels, "sync": False, "schema": schema}
    return Put(f"journals/{name}", json.dumps({"version": 1, "value": value}).encode())


STORED = [
    old("gazette/a", content_type="text/csv", region="eu"),
    old("gazette/b", content_type="text/csv", region="us"),
    old("labelled/a", ID, key_column="id", latest_per="id", uuid_key="Meta.UUID"),
    old("uneven/a", ID),
    old("uneven/b", {"id": "bigint", "city": "string"}, key_column="id"),
    old("uneven/c"),
    old("types/a", ID),
    old("types/b", {"id": "date"}),
    old("stuck/a", ID),
    old("stuck/b", {"id": "date"}),
    old("framings/a", ID, content_type="text/csv"),
    old("framings/b", ID),
    old("framings/c", ID),
    old("keys/a", {"x": "int", "y": "int"}, key_column="x"),
    old("keys/b", {"x": "int", "y": "int"}, key_column="y"),
    old("one/a", ID),
    old("one/b", ID, table=["one", "two"]),
    *(old(f"many/part={part:04}", ID) for part in range(3000)),
]


async def store(broker, writes):
    async with contextlib.AsyncExitStack() as stack:
        keys = await SqliteKeyspace.open(broker.data / "keyspace.db")
        stack.push_async_callback(keys.close)
        writes = iter(writes)
        while some := list(itertools.islice(writes, 100)):
            await keys.transact({}, some)


async def until_migrated(client, table, condition=lambda _: True):
    """Without asking for it."""
    async with asyncio.timeout(60):
        while not ((found := await record(client, table)) and condition(found)):
            await asyncio.sleep(0.02)
    return found


async def record(client, table):
    return (await client.journal(f"{table}/a")).table


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    with BrokerProcess(tmp_path_factory.mktemp("upgraded") / "data") as broker:
        assert broker.terminate() == 0
        asyncio.run(store(broker, STORED))
        yield broker.start()
        assert "Traceback" not in broker.output()


@pytest.fixture
async def client(upgraded):
    async with JournalClient(upgraded.url) as client:
        # Tables are taken in order of name.
        await until_migrated(client, "uneven")
        yield client


async def test_labels_become_the_record(client):
    gazette, labelled = await record(client, "gazette"), await record(client, "labelled")
    assert (gazette.schema, gazette.content_type) == (None, "text/csv")
    assert [one.spec.label("region") for one in await client.journals("table=gazette")] == [
        "eu",
        "us",
    ]
    assert (labelled.key, labelled.latest_per, labelled.uuid_key) == ("id", ("id",), "Meta.UUID")
    assert gazette.inherited
    assert not gazette.has_keys


async def test_compatible_partitions_all_get_the_widest_schema(client):
    journals = await client.journals("table=uneven,key-column=id")
    assert [one.spec.schema for one in journals] == [{"id": "bigint", "city": "string"}] * 3
    assert not journals[0].table.has_history


async def test_a_partition_with_no_record_is_checked_by_its_own_spec(client):
    assert (await client.journal("stuck/b")).table is None
    assert (await client.append("stuck/a", b'{"id":1}\n')).begin == 0
    for journal, data in [("stuck/a", b'{"id":1}'), ("stuck/b", b'{"id":1}\n')]:
        with pytest.raises(RecordError):
            await client.append(journal, data)


@pytest.mark.parametrize(
    ("table", "steps"),
    [
        ("types", [{"b": None}]),
        ("framings", [{"b": {"content-type": "text/csv"}}, {"c": {"content-type": "text/csv"}}]),
        ("keys", [{"b": {"key-column": "x"}}]),
        ("one", [{"b": {}}]),
    ],
)
async def test_partitions_that_disagree_get_a_record_once_they_are_mended(client, table, steps):
    for step in steps:
        journals = {one.name: one for one in await client.journals(f"table={table}")}
        assert [one.table for one in journals.values()] == [None] * len(journals)
        assert (await change_table(client, ChangeTable(0, table, "describe")))[0] is None
        for part, labels in step.items():
            spec = journals[f"{table}/{part}"].spec
            mended = None if labels is None else replace(spec, labels={"table": table, **labels})
            await client.apply(Change(spec.name, mended))
    made = await record(client, table)
    assert made.partitions == tuple(one.name for one in await client.journals(f"table={table}"))
    assert (made.version, made.has_history) == (1, False)


async def test_no_new_journal_gets_into_two_tables(client):
    with pytest.raises(InvalidSpecError, match="a partition of one table"):
        await client.apply(JournalSpec("twice", {"table": ("gazette", "uneven")}))


async def test_latest_rows_that_publishers_dealt_get_a_cut(tmp_path):
    labels = {"dealt": {}, "keyed": {"key_column": "id"}, "sparks": {"transactional": ""}}
    journals = [f"{table}/{part}" for table in labels for part in "ab"]
    with BrokerProcess(tmp_path / "data") as broker:
        async with JournalClient(broker.url) as client:
            await client.apply(*map(JournalSpec, journals))
            for journal in journals:
                await client.append(journal, b'{"id":1}\n')
        assert broker.terminate() == 0
        specs = (old(one, ID, latest_per="id", **labels[one[:-2]]) for one in journals)
        await store(broker, specs)
        async with JournalClient(broker.start().url) as client:
            found = [await until_migrated(client, t, lambda one: not one.paused) for t in labels]
    cuts = [[cut.offsets for cut in one.cuts] for one in found]
    assert cuts == [[{"dealt/a": 9, "dealt/b": 9}], [], []]


async def test_a_table_of_thousands_of_journals(client):
    journals = await client.journals("table=many")
    many = journals[0].table
    assert many.partitions == tuple(one.name for one in journals)
    assert len(journals) == 3000
    await change_table(client, ChangeTable(0, "many", Alteration(add={"x": "int"}), many.stamp))
    assert (await client.journal(many.partitions[-1])).spec.schema == {"id": "int", "x": "int"}


async def test_what_an_older_broker_does_to_specs_gets_into_the_record(broker, own_client):
    client, before = own_client, {}
    for table in ("edited", "grown", "shrunk", "deleted", "retyped", "spoilt", "rekeyed"):
        await client.apply(
            *(JournalSpec(f"{table}/{p}", {"table": table}, schema=ID) for p in "ab")
        )
        await client.append(f"{table}/a", b'{"id":1}\n')
        # The stored specs do not get this column.
        call = ChangeTable(
            0, table, Alteration(add={"x": "int"}), (await record(client, table)).stamp
        )
        before[table], _ = await change_table(client, call)
    assert broker.terminate() == 0
    await store(
        broker,
        [
            old("edited/b", {"id": "bigint", "y": "int"}),
            old("grown/a", ID, owner="ann"),
            old("grown/c", ID),
            Delete("journals/shrunk/b"),
            *(Delete(f"journals/deleted/{part}") for part in "ab"),
            old("retyped/a", {"id": "int", "x": "date"}),
            old("retyped/c", ID),
            old("spoilt/c", ID, content_type="text/csv"),
            *(old(f"rekeyed/{part}", ID, key_column="id") for part in "ab"),
            old("young/a", ID),
        ],
    )
    broker.start()
    await until_migrated(client, "young")
    kept = ("edited", "grown", "shrunk", "retyped", "rekeyed")
    after = {table: await record(client, table) for table in kept}
    assert [(one.id, one.paused) for one in after.values()] == [(before[t].id, False) for t in kept]
    assert after["edited"].schema == {"id": "bigint", "x": "int", "y": "int"}
    assert (after["shrunk"].partitions, after["rekeyed"].key) == (("shrunk/a",), "id")
    for table in ("grown", "retyped"):
        assert (after[table].schema, len(after[table].partitions)) == ({"id": "int", "x": "int"}, 3)
        assert [cut.offsets for cut in after[table].cuts] == [{f"{table}/a": 9}]
    for table in ("deleted", "spoilt"):
        assert (await change_table(client, ChangeTable(0, table, "describe")))[0] is None
