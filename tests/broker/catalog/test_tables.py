"""A table's record at the brokers: what specs do to it, and how it holds writers and readers."""

import asyncio
import secrets

import pytest
from msgspec.structs import replace

from newsreel import Change, ConflictError, InvalidSpecError, JournalSpec, TableChangedError
from newsreel.client.journals import change_table, read_known, submit_content
from newsreel.model.errors import LimitExceededError
from newsreel.model.registers import Conditions
from newsreel.model.table import ANY_VERSION
from newsreel.model.table_changes import Alteration
from newsreel.wire.messages import ChangeTable

ROW = b'{"id":1}\n'


@pytest.fixture
def table():
    return f"t{secrets.token_hex(4)}"


def spec(table, part, schema=None, **labels):
    labels = {name.replace("_", "-"): value for name, value in labels.items()}
    return JournalSpec(f"{table}/part={part:03}", {"table": table, **labels}, schema=schema)


async def record(client, table):
    return (await client.journals(f"table={table}"))[0].table


async def change(client, table, step):
    stamp = (await record(client, table)).stamp
    return await change_table(client, ChangeTable(0, table, step, stamp))


def append(client, journal, stamp, data=ROW):
    return submit_content(client, journal, data, Conditions(table=stamp))


async def test_one_partitions_new_column_holds_for_all(client, table):
    await client.apply(*(spec(table, n, {"id": "int"}, key_column="id") for n in range(2)))
    await client.apply(spec(table, 0, {"id": "int", "x": "int"}), spec(table, 2))
    journals = await client.journals(f"table={table},key-column=id")
    assert [one.spec.schema for one in journals] == [{"id": "int", "x": "int"}] * 3
    assert (await client.journal(journals[1].name)).spec == journals[1].spec


@pytest.mark.parametrize(
    ("part", "schema", "labels"),
    [
        (1, {"id": "string"}, {}),
        (2, {"id": "string"}, {}),
        (1, {"other": "int"}, {}),
        (1, None, {"key_column": "x"}),
        (2, None, {"content_type": "text/csv"}),
    ],
)
async def test_a_spec_that_contradicts_its_table_is_refused(client, table, part, schema, labels):
    columns = {"id": "int", "x": "int"}
    await client.apply(*(spec(table, n, columns, key_column="id") for n in range(2)))
    before = await record(client, table)
    with pytest.raises(InvalidSpecError, match=table):
        await client.apply(spec(table, part, schema, **labels))
    assert await record(client, table) == before


async def test_a_spec_from_before_a_drop_does_not_bring_the_column_back(client, table):
    listed = spec(table, 0, {"id": "int", "x": "int"})
    await client.apply(listed)
    await change(client, table, Alteration(drop=("x",)))
    with pytest.raises(InvalidSpecError, match="'x' was dropped"):
        await client.apply(listed)


async def test_rows_after_all_that_was_pruned_still_count(client, table):
    first = spec(table, 0, {"id": "bigint"})
    await client.apply(first)
    end = (await client.append(first.name, ROW)).end
    await client.flush(first.name)
    await client.prune(first.name, end=end)
    await client.append(first.name, b'{"id":9007199254740993}\n')
    with pytest.raises(InvalidSpecError, match="would round"):
        await client.apply(spec(table, 0, {"id": "double"}))
    await client.delete(first.name)
    with pytest.raises(InvalidSpecError, match="starts afresh"):
        await client.apply(first)


async def test_a_journal_that_was_emptied_and_deleted_may_start_a_table(client, table):
    first = spec(table, 0)
    await client.apply(first)
    end = (await client.append(first.name, ROW)).end
    await client.flush(first.name)
    await client.prune(first.name, end=end)
    await client.delete(first.name)
    assert [one.outcome for one in await client.apply(first)] == ["created"]


async def test_a_table_of_more_partitions_than_a_transaction_holds(client, table):
    specs = [spec(table, n, {"id": "int"}, key_column="id") for n in range(300)]
    await client.apply(*specs)
    made = await record(client, table)
    assert (len(made.partitions), made.paused, made.cuts) == (300, False, ())
    await client.apply(*(replace(one, labels={"table": table}) for one in specs))
    assert await client.journals(f"table={table},key-column") == []
    again = [replace(one, name=f"{one.name}b") for one in specs]
    await client.apply(*again, *(Change(one.name, None) for one in specs))
    remade = await record(client, table)
    assert remade.id != made.id
    assert remade.partitions == tuple(one.name for one in again)
    await client.apply(*(Change(one.name, None) for one in again))


async def test_a_cut_lies_after_every_append_of_the_old_layout(client, table):
    await client.apply(spec(table, 0), spec(table, 1))
    old = await record(client, table)

    async def write(journal):
        end = 0
        while True:
            try:
                end = (await append(client, journal, old.stamp)).end
            except TableChangedError:
                return end

    for name in old.partitions:
        await append(client, name, old.stamp)
    writers = [asyncio.create_task(write(name)) for name in old.partitions * 4]
    await client.apply(spec(table, 2))
    ends = await asyncio.gather(*writers)
    new = await record(client, table)
    [cut] = new.cuts
    assert (cut.partitions, new.paused) == (2, False)
    assert cut.offsets == {name: (await client.head(name)).offset for name in old.partitions}
    assert max(ends) <= max(cut.offsets.values())
    await append(client, new.partitions[0], new.stamp)
    await append(client, new.partitions[0], (old.id, ANY_VERSION), b"")


async def test_only_a_change_that_outdates_rows_refuses_their_writer(client, table):
    await client.apply(spec(table, 0, {"id": "int", "x": "int"}))
    old = await record(client, table)
    await change(client, table, Alteration(add={"y": "int"}, widen={"id": "bigint"}))
    await append(client, old.partitions[0], old.stamp)
    await change(client, table, Alteration(drop=("x",)))
    with pytest.raises(TableChangedError):
        await append(client, old.partitions[0], old.stamp)
    with pytest.raises(ConflictError, match="changed meanwhile"):
        await change_table(client, ChangeTable(0, table, Alteration(drop=("y",)), old.stamp))


async def test_a_reader_gets_no_byte_of_a_version_that_it_lacks(client, table):
    await client.apply(spec(table, 0, {"id": "int"}))
    old = await record(client, table)
    await append(client, old.partitions[0], old.stamp)
    chunks = read_known(client, old.partitions[0], 0, old.stamp, follow=True)
    assert (await anext(chunks)).data == ROW
    new, _ = await change(client, table, Alteration(add={"x": "int"}))
    await append(client, old.partitions[0], new.stamp, b'{"x":1}\n')
    with pytest.raises(TableChangedError):
        await anext(chunks)


async def test_a_table_that_was_left_paused_resumes_by_itself(client, table):
    await client.apply(spec(table, 0))
    old = await record(client, table)
    await append(client, old.partitions[0], old.stamp)
    paused, heads = await change(client, table, "pause")
    assert (paused.paused, heads) == (True, {old.partitions[0]: len(ROW)})
    assert (await append(client, old.partitions[0], old.stamp)).begin == len(ROW)
    assert not (await record(client, table)).paused


async def test_rows_do_not_move_into_or_out_of_a_table_with_a_renamed_column(client, table):
    own, outsider = spec(table, 0, {"id": "int"}), JournalSpec(f"{table}-outside")
    await client.apply(own, outsider)
    await asyncio.gather(client.append(own.name, ROW), client.append(outsider.name, ROW))
    await change(client, table, Alteration(rename={"id": "number"}))
    for moved in (
        JournalSpec(own.name, {"table": f"{table}b"}),
        replace(outsider, labels=own.labels),
    ):
        with pytest.raises(InvalidSpecError, match="would be misread"):
            await client.apply(moved)


async def test_a_deleted_journals_rows_do_not_come_back_under_a_new_table(client, table):
    first = spec(table, 0)
    await client.apply(first)
    await client.append(first.name, ROW)
    await client.delete(first.name)
    with pytest.raises(InvalidSpecError, match="starts afresh"):
        await client.apply(first)
    await client.apply(JournalSpec(first.name))
    await client.apply(first)
    assert [chunk.data async for chunk in client.read(first.name)] == [ROW]


async def test_a_first_schema_for_stored_rows_needs_a_client_that_reads_them(client, table):
    await client.apply(spec(table, 0))
    await client.append(spec(table, 0).name, ROW)
    with pytest.raises(InvalidSpecError, match=f"tables alter {table} --add"):
        await client.apply(spec(table, 0, {"id": "date"}))
    with pytest.raises(ConflictError, match="must be paused"):
        await change(client, table, Alteration(add={"id": "date"}))
    assert (await record(client, table)).schema is None


@pytest.mark.parametrize("kind", ["double", "int", "date"])
async def test_rows_do_not_move_to_a_table_that_would_misread_them(client, table, kind):
    own, other = spec(table, 0, {"id": "bigint"}), spec(f"{table}b", 0, {"id": kind})
    await client.apply(own, other)
    await client.append(own.name, b'{"id":9007199254740993}\n')
    with pytest.raises(InvalidSpecError, match="'id'"):
        await client.apply(JournalSpec(own.name, other.labels))


async def test_other_columns_for_latest_rows_make_a_cut(client, table):
    specs = [spec(table, n, {"id": "int", "x": "int"}, latest_per="x") for n in range(2)]
    await client.apply(*specs)
    await append(client, specs[1].name, (await record(client, table)).stamp)
    await client.apply(*(replace(one, labels=one.labels | {"latest-per": "id"}) for one in specs))
    assert [cut.offsets for cut in (await record(client, table)).cuts] == [
        {specs[1].name: len(ROW)}
    ]


async def test_writers_cuts_leave_room_to_alter_and_a_full_table_can_be_deleted(client, table):
    names = [f"{table}/{'a' * 200}/{'b' * 200}/{n:03}" for n in range(500)]
    await client.apply(*(JournalSpec(name, {"table": table}) for name in names))
    with pytest.raises(LimitExceededError):
        await change(client, table, "cut")
    await change(client, table, Alteration(add={f"{'c' * 100}{n}": "int" for n in range(400)}))
    with pytest.raises(LimitExceededError):
        await client.apply(spec(table, 0))
    await client.apply(*(Change(name, None) for name in names))
    assert await client.journals(f"table={table}") == []
