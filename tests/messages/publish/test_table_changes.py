"""Publishers whose table changes. One that never lists learns of that only by being refused."""

import collections
import contextlib
import datetime
import decimal
import random
import threading
import uuid

import msgspec
import pyarrow as pa
import pytest

import newsreel
import newsreel.aio
from newsreel.client.tables import find_table
from newsreel.formats.keys.mapping import partition_of
from newsreel.model.errors import JournalNotFoundError, NotAllowedError, TableChangedError
from newsreel.testing import Cluster, wait_until

FRAMINGS = ["jsonl", "csv", "protobuf", "avro"]
SCHEMA = {"who": "string", "n": "int", "note": "string"}
ROWS = [{"who": f"key {n % 20}", "n": n} for n in range(60)]


@pytest.fixture
def create(client):
    def create(schema=SCHEMA, partitions=2, **options):
        name = f"t{uuid.uuid4().hex[:12]}"
        client.create_table(name, schema=schema, partitions=partitions, **options)
        return find_table(client, name)

    return create


def unaware(client, table, **options):
    return client.publisher(table.selector, refresh_seconds=999, **options)


def messages(client, table):
    return list(client.subscribe(table.selector, follow=False))


def by_key(rows, key="who"):
    found = collections.defaultdict(list)
    for row in rows:
        found[row[key]].append(row["n"])
    return found


def check(client, table, rows, mapping="modulo"):
    """It has just these rows, each in its key's partition of today, and each key's in order."""
    names, found = find_table(client, table.name).journal_names, messages(client, table)
    assert by_key(one.value for one in found) == by_key(rows)
    places = [names[partition_of(one.value["who"], names, mapping)] for one in found]
    assert [one.journal for one in found] == places


def heads(client, table):
    return sum(client.head(name).offset for name in table.journal_names)


def write_values(publisher, rows, key):
    for row in rows:
        publisher.publish(row, key and row[key])


def write_batch(publisher, rows, key):
    publisher.publish_batch(pa.Table.from_pylist(rows), key)


def write_transaction(publisher, rows, key):
    with publisher.transaction():
        write_values(publisher, rows[:30], key)
        write_batch(publisher, rows[30:], key)


@pytest.mark.parametrize("write", [write_values, write_batch, write_transaction])
@pytest.mark.parametrize(
    ("column", "mapping", "partitions"),
    [("who", "modulo", 1), ("who", "modulo", 2), (None, "modulo", 1), (None, "rendezvous", 2)],
)
def test_refused_rows_go_to_their_new_partitions(
    client, create, write, column, mapping, partitions
):
    table = create(key=column, partitions=partitions)
    with unaware(client, table, mapping=mapping) as publisher:
        client.alter_table(table.name, partitions=5)
        write(publisher, ROWS, None if column else "who")
    check(client, table, ROWS, mapping)


def test_a_key_that_its_caller_changes_later_still_deals_the_row(client, create):
    table, key = create(), []
    with unaware(client, table) as publisher:
        client.alter_table(table.name, partitions=5)
        for row in ROWS:
            key[:] = [row["who"]]
            publisher.publish(row, key)
    check(client, table, ROWS)


def test_the_rows_of_a_partition_that_was_deleted_go_to_the_others(client, create):
    table = create(key="who", partitions=3)
    with unaware(client, table) as publisher:
        client.delete(table.journal_names[1])
        write_values(publisher, ROWS, None)
    check(client, table, ROWS)


def test_refused_rows_follow_a_key_column_that_the_table_has_got(client, create):
    table = create(partitions=4)
    with unaware(client, table) as publisher:
        specs = (one.spec for one in table.journals)
        keyed = {"key-column": "who"}
        client.apply(*(msgspec.structs.replace(s, labels=s.labels | keyed) for s in specs))
        write_batch(publisher, ROWS, None)
    check(client, table, ROWS)


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("is_transaction", [False, True])
def test_a_refused_row_keeps_every_value_through_a_rename_and_a_drop(
    client, create, framing, is_transaction
):
    values = {
        "bigint": 2**63 - 1,
        "double": 0.1,
        "float": 1e22,
        "decimal(30,10)": decimal.Decimal("12345678901234567890.0123456789"),
        "binary": b"\xff\n",
        "string": 'a,"b"\n',
        "timestamp": datetime.datetime(2024, 2, 1, 3, 4, 5, 6, datetime.UTC),
        "array<double>": [float("inf"), None, -0.5],
        "json": {"a": [1.5, None]},
    }
    row = {f"c{at}": value for at, value in enumerate(values.values())}
    schema = {f"c{at}": kind for at, kind in enumerate(values)}
    table = create({"gone": "int", **schema}, partitions=1, framing=framing)
    with unaware(client, table) as publisher:
        publisher.publish(row)
        publisher.flush()
        client.alter_table(table.name, rename={"c0": "big"}, drop="gone")
        if is_transaction:
            with publisher.transaction():
                publisher.publish(row)
        else:
            publisher.publish(row)
            publisher.flush()
        with pytest.raises(newsreel.RecordError, match="'c0' any more: it was renamed to 'big'"):
            publisher.publish(row)
    before, after = (one.value for one in messages(client, table))
    assert after == before
    assert after["big"] == 2**63 - 1


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_new_column_can_be_used_at_once(client, create, framing):
    table = create(partitions=1, framing=framing)
    with unaware(client, table) as publisher:
        client.alter_table(table.name, add={"city": "string"})
        publisher.publish({"n": 0, "city": "oslo"})
        client.alter_table(table.name, add={"tip": "int"})
        publisher.publish_batch(pa.table({"n": [1], "tip": [7]}).to_reader())
        client.alter_table(table.name, rename={"note": "remark"}, add={"note": "string"})
        publisher.publish({"n": 2, "note": "new"})
    rows = [{k: v for k, v in m.value.items() if v is not None} for m in messages(client, table)]
    assert rows == [{"n": 0, "city": "oslo"}, {"n": 1, "tip": 7}, {"n": 2, "note": "new"}]


def test_rows_with_a_dropped_column_are_handed_back(client, create):
    table = create(key="who")
    publisher = unaware(client, table)
    client.alter_table(table.name, drop="note", partitions=3)
    unfit = [row | {"note": "x"} for row in ROWS[:5]]
    write_batch(publisher, [*unfit, *(row | {"note": None} for row in ROWS[5:])], None)
    with pytest.raises(TableChangedError, match=r"5 records were not.*'note' was dropped") as info:
        publisher.close()
    assert sorted(info.value.records, key=lambda row: row["n"]) == unfit
    check(client, table, ROWS[5:])


def test_rows_that_break_a_first_schema_are_handed_back(client, create):
    table = create(None, partitions=1)
    publisher = unaware(client, table)
    client.alter_table(table.name, add={"n": "int"})
    publisher.publish_batch(pa.table({"n": [1, 2**40, 3]}))
    with pytest.raises(TableChangedError, match=r"1 record was not.*'n' takes int") as info:
        publisher.close()
    assert info.value.records == [{"n": 2**40}]
    assert [one.value for one in messages(client, table)] == [{"n": 1}, {"n": 3}]


def test_a_remade_table_gets_no_rows_of_the_old_ones_publishers(client, create):
    table = create(key="who")
    plain, transactional, early = (unaware(client, table) for _ in range(3))
    client.delete_table(table.name)
    early.publish(ROWS[0])
    with pytest.raises(JournalNotFoundError):
        early.close()
    client.create_table(table.name, schema=SCHEMA, key="who", partitions=2)
    with pytest.raises(TableChangedError, match="another table"):
        plain.refresh()
    plain.publish(ROWS[0])
    with pytest.raises(TableChangedError, match="made again") as info:
        plain.close()
    assert info.value.records == [ROWS[0]]
    with transactional, pytest.raises(TableChangedError, match="another table"):
        write_transaction(transactional, ROWS, None)
    assert messages(client, table) == []


@pytest.mark.parametrize("is_told", [False, True])
@pytest.mark.parametrize("partitions", [1, 2])
def test_a_transaction_with_rows_on_both_sides_of_a_cut_is_made_again(
    client, create, is_told, partitions
):
    table = create(key="who", partitions=partitions)
    with unaware(client, table) as publisher, publisher.transaction():
        write_values(publisher, ROWS[:30], None)
        publisher.flush()
        client.alter_table(table.name, partitions=5)
        if is_told:
            publisher.refresh()
        write_values(publisher, ROWS[30:], None)
    check(client, table, ROWS)


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"partitions": 5}, "larger than"), ({"drop": "note"}, "'note' was dropped")],
)
def test_a_transaction_that_cannot_be_made_again_shows_nothing_and_can_be_retried(
    client, create, change, reason
):
    table = create(key="who")
    with unaware(client, table, buffer_bytes=100 if "partitions" in change else 10**6) as publisher:
        with pytest.raises(TableChangedError, match=reason), publisher.transaction():  # noqa: PT012
            write_values(publisher, ROWS[:30], None)
            publisher.flush()
            client.alter_table(table.name, **change)
            publisher.publish(ROWS[30] | {"note": "x"})
        publisher.flush()
        assert messages(client, table) == []
        write_transaction(publisher, ROWS, None)
    check(client, table, ROWS)


@pytest.mark.parametrize(
    ("key", "change"), [("who", {"rename": {"note": "remark"}}), (None, {"partitions": 5})]
)
def test_a_transaction_of_any_size_outlasts_a_change_that_moves_none_of_its_keys(
    client, create, key, change
):
    table = create(key=key)
    with unaware(client, table, buffer_bytes=100) as publisher, publisher.transaction():
        write_values(publisher, ROWS[:30], None)
        publisher.flush()
        client.alter_table(table.name, **change)
        write_values(publisher, ROWS[30:], None)
    assert sorted(one.value["n"] for one in messages(client, table)) == list(range(60))


@pytest.mark.parametrize("partitions", [1, 2])
def test_acks_that_cross_a_cut_are_followed_by_another(client, create, partitions):
    table = create(key="who", partitions=partitions)
    with unaware(client, table) as publisher:
        with publisher.transaction():
            write_values(publisher, ROWS[:30], None)
            publisher.flush()
            client.alter_table(table.name, partitions=5)
        _, second = find_table(client, table.name).record.cuts
        assert sum(second.offsets.values()) == heads(client, table)
        write_transaction(publisher, ROWS, None)
    assert len(find_table(client, table.name).record.cuts) == 2
    assert by_key(one.value for one in messages(client, table)) == by_key(ROWS[:30] + ROWS)


def test_a_rollback_that_is_refused_still_hides_its_rows_from_the_next_commit(client, create):
    table = create(key="who", partitions=1)
    with unaware(client, table) as publisher:
        with pytest.raises(ZeroDivisionError), publisher.transaction():  # noqa: PT012
            publisher.publish({"who": "a", "n": -1})
            publisher.flush()
            client.alter_table(table.name, rename={"note": "remark"})
            publisher.publish({"who": "a", "n": -2})
            raise ZeroDivisionError
        write_transaction(publisher, ROWS, None)
    check(client, table, ROWS)


async def test_the_asyncio_publisher_does_the_same(client, create):
    table = create(key="who")
    async with (
        newsreel.aio.connect(client.url) as own,
        own.publisher(table.selector, refresh_seconds=999) as publisher,
    ):
        await own.alter_table(table.name, partitions=3)
        for row in ROWS[:30]:
            await publisher.publish(row)
        await publisher.flush()
        async with publisher.transaction():
            await own.alter_table(table.name, partitions=5, add={"city": "string"})
            await publisher.publish(ROWS[30])
            await publisher.publish(ROWS[31] | {"city": "oslo"})
    assert by_key(one.value for one in messages(client, table)) == by_key(ROWS[:32])


def test_keys_are_dealt_over_all_partitions_whichever_take_appends(client, create):
    table = create(key="who", partitions=3)
    names, spec = table.journal_names, table.journals[2].spec
    client.apply(msgspec.structs.replace(spec, flags="O_RDONLY"))
    errors = {1: (newsreel.InvalidInputError, "does not match"), 2: (NotAllowedError, "read-only")}
    taken = []
    with client.publisher(f"{table.selector}, name!={names[1]}") as publisher:
        for row in ROWS[:20]:
            for write in (write_values, write_batch):
                if error := errors.get(partition_of(row["who"], names)):
                    with pytest.raises(error[0], match=error[1]):
                        write(publisher, [row], None)
                else:
                    write(publisher, [row], None)
                    taken.append(row)
    assert 0 < len(taken) < 40
    check(client, table, taken)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("racing"), 2) as cluster:
        yield cluster.url


@pytest.mark.parametrize("seed", range(4))
def test_publishers_race_growth_and_alterations(cluster, seed):
    generator, name, done = random.Random(seed), f"racing{seed}", threading.Event()
    column = None if seed % 2 else "who"
    sent, failures = [[], [], []], []

    def publish(writer, generator):
        mapping = "modulo" if column else generator.choice(["modulo", "rendezvous"])
        options = {"mapping": mapping, "refresh_seconds": generator.choice([0.001, 999])}
        try:
            with newsreel.connect(cluster) as own, own.publisher(f"table={name}", **options) as out:
                while not done.wait(0.002):
                    first = len(sent[writer])
                    keys = (f"{writer}/{generator.randrange(12)}" for _ in range(40))
                    rows = [{"who": who, "n": n} for n, who in enumerate(keys, first)]
                    write = generator.choice(
                        [write_values, write_batch, write_transaction, abandon]
                    )
                    write(out, rows, None if column else "who")
                    sent[writer] += [] if write is abandon else rows
        except BaseException as error:
            failures.append(error)

    def abandon(publisher, rows, key):
        with pytest.raises(ZeroDivisionError), publisher.transaction():  # noqa: PT012
            write_values(publisher, rows, key)
            raise ZeroDivisionError

    def wait_for_more():
        counts = list(map(len, sent))
        wait_until(lambda: failures or all(len(s) > n for s, n in zip(sent, counts, strict=True)))

    with newsreel.connect(cluster) as client:
        client.create_table(name, schema=SCHEMA, key=column, framing=FRAMINGS[seed % 4])
        table = find_table(client, name)
        threads = [
            threading.Thread(target=publish, args=(writer, random.Random(generator.random())))
            for writer in range(len(sent))
        ]
        for thread in threads:
            thread.start()
        try:
            partitions, spare = 1, "note"
            for step in range(8):
                wait_for_more()
                grown = partitions + generator.randint(1, 2)
                change = generator.choice(
                    [{"partitions": grown}] * 2
                    + [{"rename": {spare: f"c{step}"}}, {"drop": spare, "add": {f"c{step}": "int"}}]
                )
                client.alter_table(name, **change)
                partitions = change.get("partitions", partitions)
                spare = spare if "partitions" in change else f"c{step}"
            wait_for_more()
        finally:
            done.set()
            for thread in threads:
                thread.join()
        assert failures == []
        found = by_key(one.value for one in messages(client, table))
    assert found == by_key(row for rows in sent for row in rows)


@pytest.mark.parametrize("partitions", [1, 3])
@pytest.mark.parametrize("way", ["row", "batch", "transaction"])
def test_a_table_records_once_that_a_publisher_has_keys(client, create, way, partitions):
    table = create(partitions=partitions)

    def publish(publisher, key):
        if way == "batch":
            publisher.publish_batch(pa.Table.from_pylist(ROWS), key=key)
            return
        with publisher.transaction() if way == "transaction" else contextlib.nullcontext():
            for row in ROWS:
                publisher.publish(row, key=row.get(key))

    with unaware(client, table, mapping="random") as publisher:
        publish(publisher, "who")
    with unaware(client, table) as publisher:
        publish(publisher, None)
        publisher.flush()
        assert find_table(client, table.name).record == table.record
        for _ in range(2):
            publish(publisher, "who")
            publisher.flush()
            record = find_table(client, table.name).record
            assert (record.keyed_since, record.version, record.fence) == (2, 2, 1)
    assert len(messages(client, table)) == 4 * len(ROWS)


def test_keyed_rows_that_a_cut_refused_count_from_after_it(client, create):
    table = create()
    with unaware(client, table) as publisher:
        client.alter_table(table.name, partitions=3)
        for row in ROWS:
            publisher.publish(row, key=row["who"])
    record = find_table(client, table.name).record
    assert record.has_keys
    assert not record.had_keys_before_layout
    assert by_key(one.value for one in messages(client, table)) == by_key(ROWS)
