"""Tables' records in a store: for restores, mounts and readers with no broker."""

import asyncio
import contextlib
import json
import shutil

import pytest
from msgspec.structs import replace

import newsreel
from newsreel import (
    Change,
    DamagedDataError,
    FragmentSpec,
    InvalidInputError,
    JournalSpec,
    NewerFormatError,
    StoreError,
    TableChangedError,
)
from newsreel.client.journals import JournalClient, change_table, read_known, submit_content
from newsreel.client.tables import framing_of
from newsreel.model.registers import Conditions
from newsreel.model.table_changes import Alteration, repartitioned
from newsreel.store import notes
from newsreel.store.table_notes import read_table_note, write_table_note
from newsreel.tables.operations import delete_table
from newsreel.testing import BrokerProcess
from newsreel.wire.messages import ChangeTable

COLUMNS = {"id": "int", "city": "string"}
# The second `city` is another column, which rows hold under another name.
CHANGES = (Alteration(rename={"city": "town"}), Alteration(add={"city": "string"}))
ROWS = [{"id": 1, "town": "Oslo", "city": None}, {"id": 2, "town": "Bergen", "city": "new"}]


def spec(table, part, schema=COLUMNS, **fragment):
    plan = FragmentSpec(**{"refresh_interval": 1} | fragment)
    return JournalSpec(f"{table}/part={part:03}", {"table": table}, schema=schema, fragment=plan)


async def until(condition):
    async with asyncio.timeout(30):
        while not (found := await condition()):
            await asyncio.sleep(0.02)
    return found


async def record(client, table):
    journals = await client.journals(f"table={table}")
    return journals[0].table if journals else None


async def change(client, table, *steps):
    for step in steps:
        stamp = (await record(client, table)).stamp
        await change_table(client, ChangeTable(0, table, step, stamp))


async def store_row(client, table, part, row):
    """As stored, since a name that is used again is stored as another."""
    journal = await client.journal(spec(table, part).name)
    stored = {one.name: one.stored for one in journal.table.columns if not one.dropped_at}
    line = json.dumps({stored[name]: value for name, value in row.items()}).encode() + b"\n"
    await submit_content(client, journal.name, line, Conditions(table=journal.table.stamp))
    await client.flush(journal.name)


async def rows(client, table):
    found = []
    for journal in await client.journals(f"table={table}"):
        chunks = read_known(client, journal.name, None, journal.table.stamp, skip_gaps=True)
        lines = b"".join([chunk.data async for chunk in chunks]).splitlines(keepends=True)
        for row, _ in map(framing_of(journal).decode, lines):
            found.append({name: row.get(name) for name in journal.spec.schema})
    return found


async def give_history(client, table, partitions=3, **fragment):
    await client.apply(spec(table, 0, **fragment))
    await store_row(client, table, 0, {"id": 1, "city": "Oslo"})
    await change(client, table, *CHANGES)
    await client.apply(*(spec(table, part, None, **fragment) for part in range(1, partitions)))
    await store_row(client, table, 1, ROWS[1])
    return await record(client, table)


async def is_listed(store, table, partitions):
    async def check():
        with contextlib.suppress(InvalidInputError):
            return len(await bucket.journals(f"table={table}")) == partitions

    async with JournalClient(store) as bucket:
        await until(check)


def table_files(store):
    return sorted((store / ".newsreel/tables").glob("*/*"))


@pytest.fixture
async def source(newsreel_broker):
    async with JournalClient(newsreel_broker.url) as client:
        client.store = newsreel_broker.store.as_uri()
        yield client


@pytest.fixture(scope="module")
def other_broker(tmp_path_factory):
    with BrokerProcess(tmp_path_factory.mktemp("other") / "data") as broker:
        yield broker
        assert "Traceback" not in broker.output()


@pytest.fixture
async def other(other_broker):
    async with JournalClient(other_broker.url) as client:
        yield client


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The store of a cluster that stopped cleanly, and the records of its two tables."""

    async def write(url):
        async with JournalClient(url) as client:
            await client.apply(spec("plain", 0))
            await store_row(client, "plain", 0, {"id": 1, "city": "Oslo"})
            # More than a page of notes.
            return await give_history(client, "rides", 150), await record(client, "plain")

    with BrokerProcess(tmp_path_factory.mktemp("old") / "data") as old:
        records = asyncio.run(write(old.url))
        assert old.terminate() == 0
    return old.store, *records


@pytest.fixture
def copy(stopped, tmp_path):
    return shutil.copytree(stopped[0], tmp_path / "store")


@pytest.fixture
async def new(copy, tmp_path):
    with BrokerProcess(tmp_path / "new", args=["--store", str(copy)]) as broker:
        async with JournalClient(broker.url) as client:
            yield client
        assert "Traceback" not in broker.output()


def outcomes(restored):
    return {one.outcome for one in restored}


async def test_no_file_is_stored_before_the_record_that_its_rows_need(source, name, tmp_path):
    store = f"{tmp_path.as_uri()}/"
    await source.apply(spec(name, 0, stores=(store,)))
    await store_row(source, name, 0, {"id": 1, "city": "Oslo"})
    [folder] = (tmp_path / ".newsreel/tables").iterdir()
    folder.rename(tmp_path / "aside")
    folder.write_text("no note can be put here")
    await change(source, name, *CHANGES)
    with pytest.raises(StoreError):
        await store_row(source, name, 0, ROWS[1])
    assert len(list(tmp_path.glob(f"{name}/*/*"))) == 1
    folder.unlink()
    (tmp_path / "aside").rename(folder)
    await source.flush(spec(name, 0).name)
    assert len(table_files(tmp_path)) == 1
    await is_listed(store, name, 1)
    for url in (store, source.store):
        async with JournalClient(url) as bucket:
            assert await rows(bucket, name) == ROWS


async def test_a_store_gives_no_rows_beyond_a_cut_without_those_before(source, name, tmp_path):
    store = f"{tmp_path.as_uri()}/"
    first = spec(name, 0, stores=(store,))
    await source.apply(first)
    await source.append(first.name, b'{"id":1}\n')
    await source.apply(spec(name, 1, stores=(store,)))
    await store_row(source, name, 1, {"id": 2})
    await is_listed(store, name, 2)

    async def ids():
        async with newsreel.aio.connect(store) as bucket:
            return [
                one.value["id"] async for one in bucket.subscribe(f"table={name}", follow=False)
            ]

    async def first_files():
        return [*(tmp_path / first.name).glob("*.gz")]

    # The cut has stored it, with no flush.
    [file] = await until(first_files)
    assert await ids() == [1, 2]
    file.unlink()
    with pytest.raises(newsreel.UnavailableError, match="out of order"):
        await ids()


async def test_a_note_goes_with_its_tables_rows_from_every_store(source, name, tmp_path):
    await give_history(source, name, stores=(f"{tmp_path.as_uri()}/",))
    await is_listed(source.store, name, 3)
    note = notes.read_journal_note(source.store, spec(name, 0).name)
    await source.apply(*(Change(spec(name, part).name, None) for part in range(3)))

    async def has_ended():
        return not read_table_note(note, source.store).partitions and table_files(tmp_path)

    async def is_gone():
        found = read_table_note(replace(note, needs_table=False), source.store)
        return found is None and not table_files(tmp_path)

    await until(has_ended)
    await delete_table(source, name)
    await until(is_gone)


def test_a_version_that_lands_late_replaces_no_later_one(stopped, copy):
    rides, store = stopped[1], copy.as_uri()
    assert write_table_note(store, replace(rides, version=1, cuts=())) == rides.version
    assert read_table_note(notes.read_journal_note(store, rides.partitions[0]), store) == rides
    assert len(table_files(copy)) == 2


async def test_a_reader_of_the_store_gets_no_byte_of_a_version_that_it_lacks(source, name):
    await source.apply(spec(name, 0))
    await store_row(source, name, 0, {"id": 1, "city": "Oslo"})
    await is_listed(source.store, name, 1)
    async with JournalClient(source.store) as bucket:
        old = await record(bucket, name)
        chunks = read_known(bucket, old.partitions[0], 0, old.stamp, follow=True)
        assert b"Oslo" in (await anext(chunks)).data
        await change(source, name, *CHANGES)
        await store_row(source, name, 0, ROWS[1])
        with pytest.raises(TableChangedError):
            await anext(chunks)
        assert await rows(bucket, name) == ROWS
        assert (await bucket.journal(old.partitions[0])).table == await record(source, name)


@pytest.mark.parametrize(
    ("content", "error"),
    [('{"version":99}', NewerFormatError), ("{", DamagedDataError), (None, StoreError)],
)
async def test_one_tables_bad_note_stops_only_its_readers(stopped, copy, new, content, error):
    [file] = [one for one in table_files(copy) if one.name.startswith(stopped[1].id)]
    file.unlink() if content is None else file.write_text(content)
    async with JournalClient(copy.as_uri()) as bucket:
        plain, broken, *_ = await bucket.journals("table")
        assert (plain.table, plain.problem, broken.table) == (stopped[2], "", None)
        assert ".newsreel/tables/" in broken.problem
        assert await rows(bucket, "plain") == [{"id": 1, "city": "Oslo"}]
        for attempt in (bucket.journals("table=rides"), bucket.head(broken.name)):
            with pytest.raises(error):
                await attempt
    restored = await new.restore()
    assert (outcomes(restored[:1]), outcomes(restored[1:])) == ({"restored"}, {"failed"})
    assert content is None or file.read_text() == content


async def test_a_table_comes_back_whole(stopped, new):
    assert outcomes(await new.restore(dry_run=True)) == {"restored"}
    assert await new.journals() == []
    restored = await new.restore()
    assert (len(restored), outcomes(restored)) == (151, {"restored"})
    assert [await record(new, table) for table in ("rides", "plain")] == [*stopped[1:]]
    assert await rows(new, "rides") == ROWS
    assert outcomes(await new.restore()) == {"exists"}
    await change(new, "rides", Alteration(drop=("town",)))


async def test_a_table_that_is_restored_in_parts_is_not_changed_until_it_is_whole(stopped, new):
    rides = stopped[1]
    assert outcomes(await new.restore(selector=f"name={rides.partitions[1]}")) == {"restored"}
    assert await rows(new, "rides") == ROWS[1:]
    with pytest.raises(InvalidInputError, match="restore the rest"):
        await change(new, "rides", Alteration(drop=("town",)))
    with pytest.raises(InvalidInputError, match="restore the rest"):
        await new.apply(spec("rides", 150, None))
    await new.restore()
    assert await record(new, "rides") == rides


async def test_a_partition_with_no_note_is_reported_and_can_be_supplied(stopped, copy, new):
    rides, store = stopped[1], copy.as_uri()
    notes.delete_journal_note(store, rides.partitions[2])
    [failed] = [one for one in await new.restore() if one.outcome == "failed"]
    assert (failed.name, "apply a spec" in failed.problem) == (rides.partitions[2], True)
    await new.apply(spec("rides", 2, None))
    assert "failed" not in outcomes(await new.restore())
    assert await record(new, "rides") == rides


async def test_specs_that_were_applied_again_give_way_to_the_note(stopped, copy, new):
    await new.apply(spec("rides", 0, {"id": "int", "town": "string", "city": "string"}))
    with pytest.raises(InvalidInputError, match="journals restore"):
        await new.reset_head(spec("rides", 0).name)
    async with JournalClient(copy.as_uri()) as bucket:
        assert await record(bucket, "rides") == stopped[1]
    assert outcomes(await new.restore()) == {"restored"}
    assert await record(new, "rides") == stopped[1]
    assert await rows(new, "rides") == ROWS


@pytest.mark.parametrize("read_only", [False, True])
async def test_a_table_is_not_joined_to_another_of_its_name(new, read_only):
    await new.apply(replace(spec("rides", 0), name="ours"))
    await new.append("ours", b'{"id":9}\n')
    own = await record(new, "rides")
    restored = await new.restore(selector="prefix=rides/", read_only=read_only)
    assert outcomes(restored) == {"failed"}
    assert "another table 'rides'" in restored[0].problem
    assert await record(new, "rides") == own


async def test_with_no_note_the_record_comes_from_the_specs_and_has_no_cut(stopped, copy, new):
    shutil.rmtree(copy / ".newsreel/tables")
    for name in stopped[1].partitions:
        note = notes.read_journal_note(copy.as_uri(), name)
        notes.write_journal_note(copy.as_uri(), replace(note, table_id="", needs_table=False))
    assert outcomes(await new.restore()) == {"restored"}
    made = await record(new, "rides")
    assert (made.schema, made.partitions) == (stopped[1].schema, stopped[1].partitions)
    assert (made.cuts, made.paused, made.source) == ((), False, "")


async def test_a_table_that_was_noted_in_the_middle_of_a_cut_resumes(stopped, copy, new):
    rides = stopped[1]
    write_table_note(copy.as_uri(), repartitioned(rides, rides))
    heads = {one.name: one.head for one in await new.restore(selector="table=rides") if one.head}
    back = await record(new, "rides")
    assert (back.paused, back.cuts[:-1], back.cuts[-1].offsets) == (False, rides.cuts, heads)


async def test_after_a_crash_new_rows_lie_past_every_cut_and_no_version_comes_twice(tmp_path):
    store, first = tmp_path / "store", spec("rides", 0).name
    with BrokerProcess(tmp_path / "old", args=["--store", str(store)]) as old:
        async with JournalClient(old.url) as client:
            await client.apply(spec("rides", 0))
            await client.append(first, b'{"id":0}\n')
            await client.apply(spec("rides", 1))
            await store_row(client, "rides", 1, {"id": 1})
            await is_listed(store.as_uri(), "rides", 2)
            noted = await record(client, "rides")
        old.kill()
    with BrokerProcess(tmp_path / "new") as new:
        async with JournalClient(new.url) as client:
            assert outcomes(await client.restore(store)) == {"reset"}
            back = await record(client, "rides")
            assert (back.id, back.cuts) == (noted.id, noted.cuts)
            with pytest.raises(TableChangedError):
                await submit_content(
                    client, first, b"", Conditions(table=(back.id, noted.version + 1))
                )
            assert (await client.append(first, b'{"id":2}\n')).begin > back.cuts[0].offsets[first]


async def test_a_keyspace_that_is_behind_the_note_takes_the_later_record(source, name):
    await source.apply(spec(name, 0))
    await is_listed(source.store, name, 1)
    own = await record(source, name)
    later = replace(own, version=9, key="id")
    write_table_note(source.store, later)
    await change(source, name, "cut")

    async def has_it():
        return await record(source, name) == later

    await until(has_it)


async def test_a_mount_follows_its_table(source, other, name):
    # It has no time to look of its own accord.
    await source.apply(spec(name, 0, refresh_interval=3600))
    await store_row(source, name, 0, {"id": 1, "city": "Oslo"})
    await is_listed(source.store, name, 1)
    assert outcomes(await other.restore(source.store, f"table={name}", read_only=True)) == {
        "mounted"
    }
    old = await record(other, name)
    assert old.stamp == (await record(source, name)).stamp
    [chunk] = [one async for one in read_known(other, old.partitions[0], 0, old.stamp)]

    await change(source, name, *CHANGES)
    await source.apply(spec(name, 1, None))
    await is_listed(source.store, name, 2)
    await store_row(source, name, 0, ROWS[1])
    with pytest.raises(TableChangedError):
        await anext(read_known(other, old.partitions[0], chunk.end, old.stamp, end=chunk.end + 1))
    assert replace(await record(other, name), source="") == await record(source, name)
    assert await rows(other, name) == ROWS
    with pytest.raises(InvalidInputError, match="its own cluster"):
        await change(other, name, Alteration(drop=("town",)))

    await other.apply(*(Change(spec(name, part).name, None) for part in range(2)))
    assert await record(other, name) is None


async def test_a_mount_gets_a_partition_that_only_new_files_are_in(source, other, name):
    await give_history(source, name, 2)
    await is_listed(source.store, name, 2)
    await other.restore(source.store, f"table={name}", read_only=True)
    await source.apply(spec(name, 2, None))
    await store_row(source, name, 2, ROWS[1])

    async def has_it():
        return len(await other.journals(f"table={name}")) == 3

    await until(has_it)
    assert await rows(other, name) == [*ROWS, ROWS[1]]


async def test_a_table_that_was_made_again_replaces_its_old_mount(source, other, name):
    for part in (0, 1):
        await source.apply(spec(name, part), *[Change(spec(name, 0).name, None)] * part)
        await store_row(source, name, part, {"id": part})

        async def is_mounted():
            await other.restore(source.store, f"table={name}", read_only=True)
            found = await record(other, name)
            return found and found.id == (await record(source, name)).id

        await is_listed(source.store, name, 1)
        await until(is_mounted)
        assert await rows(other, name) == [{"id": part, "city": None}]


async def test_a_mount_among_a_tables_own_partitions_stops_at_a_rename(source, other, name):
    await other.apply(spec(name, 9))
    await other.append(spec(name, 9).name, b'{"id":9}\n')
    await source.apply(spec(name, 0))
    await is_listed(source.store, name, 1)
    assert outcomes(await other.restore(source.store, f"table={name}", read_only=True)) == {
        "mounted"
    }
    mounted = spec(name, 0).name

    async def head():
        return (await other.head(mounted)).offset

    await change(source, name, Alteration(add={"x": "int"}))
    await store_row(source, name, 0, {"id": 1, "x": 1})
    end = await until(head)
    assert (await rows(other, name))[0] == {"id": 1, "city": None, "x": 1}
    await change(source, name, *CHANGES)
    await store_row(source, name, 0, ROWS[1])
    with pytest.raises(StoreError, match="cannot follow"):
        await anext(other.read(mounted, end, end=end + 1))


async def test_a_mounted_table_is_taken_over_with_its_record(stopped, copy, new):
    before = [file.read_bytes() for file in table_files(copy)]
    assert outcomes(await new.restore(read_only=True)) == {"mounted"}
    assert await rows(new, "rides") == ROWS
    assert outcomes(await new.restore()) == {"restored"}
    assert await record(new, "rides") == stopped[1]
    await store_row(new, "rides", 2, ROWS[1])
    assert [file.read_bytes() for file in table_files(copy)] == before
