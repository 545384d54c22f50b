"""The clients' methods on tables."""

import asyncio
import concurrent.futures
import contextlib
import datetime

import pytest
from msgspec.structs import replace

import newsreel
from newsreel import ConflictError, InvalidInputError, JournalSpec, TableNotFoundError
from newsreel.cluster.keyspace.base import Put
from newsreel.cluster.keyspace.sqlite import SqliteKeyspace
from newsreel.formats.json.rows import JsonFraming
from newsreel.model import envelope
from newsreel.model.table_changes import Alteration
from newsreel.tables import altering, deletion, operations
from newsreel.testing import BrokerProcess
from tests.support.journals import append_unchecked

SCHEMA = {"id": "int", "tier": "string", "note": "string"}


def publish(client, name, *rows):
    with client.publisher(f"table={name}") as publisher:
        for row in rows:
            publisher.publish(row)


def rows(client, name):
    return [message.value for message in client.subscribe(f"table={name}", follow=False)]


def test_a_table_is_made_once_and_described(client, name):
    asked = {"schema": SCHEMA, "key": "id", "partitions": 2, "framing": "csv", "retention": "30d"}
    made = client.create_table(name, **asked)
    assert made == newsreel.Table(
        name=name,
        id=made.id,
        version=1,
        schema=SCHEMA,
        key="id",
        framing="csv",
        retention=30 * 86400,
        journals=(f"{name}/part=000", f"{name}/part=001"),
    )
    assert (made.partitions, bool(made.id)) == (2, True)
    assert client.create_table(name, **asked) == client.create_table(name) == made
    assert client.table(name) == made
    assert made in client.tables()
    altered = client.alter_table(
        name, rename={"id": "n"}, widen={"id": "bigint"}, drop="note", partitions=3
    )
    assert client.create_table(name, **asked) == altered


@pytest.mark.parametrize(
    "other",
    [
        {"key": "tier"},
        {"partitions": 2},
        {"framing": "csv"},
        {"retention": datetime.timedelta(days=1)},
        {"schema": {"id": "bigint"}},
    ],
)
def test_a_table_that_exists_must_have_what_is_asked_for(client, name, other):
    made = client.create_table(name, schema=SCHEMA, key="id")
    with pytest.raises(ConflictError, match="already, with"):
        client.create_table(name, **other)
    assert client.table(name) == made


@pytest.mark.parametrize(
    ("method", "arguments", "complaint"),
    [
        ("create_table", {"name": 7}, "name is text"),
        ("create_table", {"schema": ["id"]}, "schema maps columns"),
        ("create_table", {"schema": {"id": int}}, "schema maps columns"),
        ("create_table", {"key": ["id"]}, "one column"),
        ("create_table", {"partitions": "2"}, "not '2'"),
        ("create_table", {"partitions": True}, "not True"),
        ("create_table", {"framing": 1}, "framing is a name"),
        ("create_table", {"retention": "-1d"}, "retention is a duration"),
        ("create_table", {"retention": []}, "retention is a duration"),
        ("alter_table", {"add": "city"}, "add maps columns"),
        ("alter_table", {"rename": {"id": None}}, "rename maps columns"),
        ("alter_table", {"drop": 1}, "drop is a column's name"),
        ("alter_table", {"partitions": 1.0}, "not 1.0"),
        ("table", {"name": "a,b=c"}, "cannot name a table"),
        ("table", {"name": ""}, "cannot name a table"),
        ("delete_table", {"name": None}, "name is text"),
    ],
)
def test_a_wrong_argument_is_named(client, name, method, arguments, complaint):
    with pytest.raises(InvalidInputError, match=complaint):
        getattr(client, method)(**{"name": name} | arguments)


@pytest.mark.parametrize("framing", ["jsonl", "csv", "protobuf", "avro"])
def test_old_rows_follow_their_columns(client, name, framing):
    client.create_table(name, schema=SCHEMA, key="id", framing=framing)
    publish(client, name, {"id": 1, "tier": "gold", "note": "old"})
    table = client.alter_table(
        name, add={"note": "int"}, widen={"id": "bigint"}, rename={"tier": "level"}, drop=["note"]
    )
    assert table.schema == {"id": "bigint", "level": "string", "note": "int"}
    publish(client, name, {"id": 2**40, "level": "tin", "note": 5})
    found = [[row.get(column) for column in table.schema] for row in rows(client, name)]
    assert found == [[1, "gold", None], [2**40, "tin", 5]]


@pytest.mark.parametrize(
    ("framing", "change", "complaint"),
    [
        ("jsonl", {"drop": "nte", "partitions": 3}, "Did you mean 'note'"),
        ("jsonl", {"add": {"x": "int"}, "partitions": 1}, "cannot shrink"),
        ("jsonl", {"widen": {"tier": "int"}, "partitions": 3}, "cannot change"),
        ("jsonl", {"drop": "id"}, "is a key"),
        ("protobuf", {"widen": {"id": "double"}}, "stores the two differently"),
    ],
)
def test_a_refused_change_changes_nothing(client, name, framing, change, complaint):
    made = client.create_table(name, schema=SCHEMA, key="id", partitions=2, framing=framing)
    with pytest.raises(InvalidInputError, match=complaint):
        client.alter_table(name, **change)
    assert client.table(name) == made


def test_columns_stay_as_they_are_if_a_partition_cannot_be_added(client, name):
    made = client.create_table(name, schema=SCHEMA)
    client.apply(JournalSpec(f"{name}/part=001"))
    with pytest.raises(ConflictError, match="part=001"):
        client.alter_table(name, drop="note", partitions=2)
    assert client.table(name) == made


def test_a_registered_framing_may_refuse_a_column(client, name):
    @newsreel.register_framing
    class Flat(JsonFraming):
        content_type = "text/x-flat"

        def __init__(self, schema, *rest):
            if any("<" in kind for kind in schema.values()):
                raise InvalidInputError("it holds no nested values.")
            super().__init__(schema, *rest)

    made = client.create_table(name, schema=SCHEMA, framing=Flat.content_type)
    with pytest.raises(InvalidInputError, match="no nested values"):
        client.alter_table(name, add={"tags": "array<string>"}, rename={"tier": "level"})
    assert client.table(name) == made
    client.delete(made.journals[0])


def test_changes_at_once_all_land(client, name):
    def change(number):
        client.create_table(name, schema=SCHEMA)
        client.alter_table(name, add={f"c{number}": "int"}, partitions=3)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(change, range(4)))
    table = client.table(name)
    assert (set(table.schema), table.partitions) == ({*SCHEMA, "c0", "c1", "c2", "c3"}, 3)


def test_a_change_whose_answer_was_lost_is_made_once(client, name, monkeypatch):
    send = altering.change_table

    async def twice(client, call):
        if isinstance(call.step, Alteration):
            await send(client, call)
        return await send(client, call)

    monkeypatch.setattr(altering, "change_table", twice)
    client.create_table(name, schema=SCHEMA)
    swapped = client.alter_table(name, rename={"tier": "note", "note": "tier"})
    assert (list(swapped.schema), swapped.version) == (["id", "note", "tier"], 2)


def test_a_deleted_partitions_rows_do_not_come_back_with_growth(client, name):
    gone = client.create_table(name, partitions=2).journals[1]
    client.append(gone, b'{"n":1}\n')
    client.delete(gone)
    assert client.alter_table(name, partitions=2).partitions == 2
    assert rows(client, name) == []


@pytest.mark.parametrize("grows_after", ["plan_deletion", "erase", "_has_grown"])
def test_a_table_that_grows_while_it_is_deleted_goes_whole(client, name, monkeypatch, grows_after):
    client.create_table(name)
    step = getattr(deletion, grows_after)

    async def then_grow(inner, argument):
        monkeypatch.undo()
        result = await step(inner, argument)
        added = (await operations.alter_table(inner, name, partitions=2)).journals[1]
        if grows_after == "plan_deletion":
            await inner.append(added, b'{"n":1}\n')
        return result

    monkeypatch.setattr(deletion, grows_after, then_grow)
    client.delete_table(name)
    # It would find the table, or any rows that were left behind.
    with pytest.raises(TableNotFoundError):
        client.delete_table(name)


def test_a_journal_joins_a_table_only_at_the_end_of_a_line(client, name):
    raw = JournalSpec(f"{name}/part=000")
    client.apply(raw)
    client.append(raw.name, b'{"n":1}')
    with pytest.raises(InvalidInputError, match="ends inside a line"):
        client.apply(replace(raw, labels={"table": name}))
    client.append(raw.name, b"\n")
    client.apply(replace(raw, labels={"table": name}))
    publish(client, name, {"n": 2})
    assert rows(client, name) == [{"n": 1}, {"n": 2}]


async def test_the_asyncio_client_has_the_same_methods(newsreel_broker, name):
    async with newsreel.aio.connect(newsreel_broker.url) as client:
        old = await client.create_table(name, schema={"n": "int"})
        await client.append(old.journals[0], b'{"n":1}\n')
        altered = await client.alter_table(name, add={"x": "int"})
        assert await client.table(name) == altered != old
        assert altered in await client.tables()
        await client.delete_table(name)
        with pytest.raises(TableNotFoundError):
            await client.table(name)
        new = await client.create_table(name)
        assert (new.journals, new.id == old.id) == ((f"{name}/build=2/part=000",), False)


async def overwrite_keys(stopped_broker, values):
    keyspace = await SqliteKeyspace.open(stopped_broker.data / "keyspace.db")
    await keyspace.transact({}, [Put(*pair) for pair in values.items()])
    await keyspace.close()


def test_broken_tables_leave_the_others_listed(tmp_path):
    odd = JournalSpec("odd/a", {"table": "odd"}, schema={"n": "int"})
    with BrokerProcess(tmp_path / "data") as broker, newsreel.connect(broker.url) as client:
        for name in ("damaged", "good", "newer", "torn"):
            client.create_table(name, schema={"n": "int"}, partitions=2)
        broker.terminate()
        values = {
            "tables/damaged": b"oops",
            "tables/newer": b'{"version":99}',
            "journals/torn/part=001": b"oops",
            "journals/odd/a": envelope.encode(odd),
            "journals/odd/b": envelope.encode(replace(odd, name="odd/b", schema={"n": "date"})),
        }
        asyncio.run(overwrite_keys(broker, values))
        broker.start()
        problems = {table.name: table.problem for table in client.tables()}
        assert problems.pop("good") == ""
        expected = {
            "damaged": "tables/damaged",
            "newer": "Upgrade newsreel",
            "odd": "journals edit",
            "torn": "torn/part=001",
        }
        assert problems.keys() == expected.keys()
        for name, words in expected.items():
            assert words in problems[name]
            with pytest.raises(newsreel.NewsreelError, match=words):
                client.alter_table(name, add={"x": "int"})
        publish(client, "good", {"n": 1})
        assert rows(client, "good") == [{"n": 1}]
        with pytest.raises(newsreel.DamagedDataError):
            rows(client, "torn")
        broker.kill()


@pytest.mark.parametrize("reserved", ["newsreel-ingest", "newsreel-spark", "newsreel-export"])
def test_a_folder_of_bookkeeping_names_no_table(client, reserved):
    with pytest.raises(InvalidInputError, match="another table name"):
        client.create_table(reserved)


def test_a_journal_of_bookkeeping_joins_no_table(client, name):
    with pytest.raises(InvalidInputError, match="cannot be in a table"):
        client.apply(JournalSpec(f"newsreel-ingest/{name}", {"table": name}))


@pytest.mark.parametrize("has_rows", [True, False])
@pytest.mark.parametrize("loses_after", ["look_up", "plan_deletion", "erase"])
def test_the_loser_of_two_deletions_finds_no_table(
    client, name, monkeypatch, loses_after, has_rows
):
    client.create_table(name)
    if has_rows:
        publish(client, name, {"n": 1})
    step = getattr(deletion, loses_after)

    async def then_lose(inner, argument):
        monkeypatch.undo()
        result = await step(inner, argument)
        await operations.delete_table(inner, name)
        return result

    monkeypatch.setattr(deletion, loses_after, then_lose)
    with contextlib.suppress(TableNotFoundError):
        client.delete_table(name)
    with pytest.raises(TableNotFoundError):
        client.delete_table(name)


@pytest.mark.parametrize("framing", ["jsonl", "csv"])
def test_a_newline_ends_a_line_that_an_earlier_release_left_open(client, name, framing):
    [journal] = client.create_table(name, schema={"n": "int"}, framing=framing).journals
    append_unchecked(client, journal, b'{"n":1}' if framing == "jsonl" else b"1")
    for _ in range(2):
        client.append(journal, b"\n")
    publish(client, name, {"n": 2})
    assert rows(client, name) == [{"n": 1}, {"n": 2}]
