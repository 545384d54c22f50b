import dataclasses
import datetime
import decimal

import msgspec
import pyarrow as pa
import pytest

import newsreel
from newsreel.client.tables import find_table
from newsreel.formats.arrow.codec import identities
from newsreel.formats.arrow.keys import partitions_of
from newsreel.formats.arrow.types import to_arrow_schema
from newsreel.formats.keys.mapping import partition_of
from newsreel.ingest import RefusedFileError, ingest
from newsreel.tables.latest import latest_label

KEYS = [None, *(f"key {n}" for n in range(20))]


@dataclasses.dataclass
class Row:
    who: str | None


class Renamed(msgspec.Struct, rename={"person": "who"}):
    person: str | None


def misplaced(client, table, column="who"):
    """The keys of its rows that are not in their partition, and the number of rows."""
    names = find_table(client, table).journal_names
    found = [
        (message.value.get(column), message.journal)
        for message in client.subscribe(f"table={table}", follow=False)
    ]
    return [key for key, name in found if name != names[partition_of(key, names)]], len(found)


@pytest.mark.parametrize(
    "write",
    [
        lambda publisher: [publisher.publish({"who": key}) for key in KEYS],
        lambda publisher: [publisher.publish({"who": key} if key else {}) for key in KEYS],
        lambda publisher: [publisher.publish(Row(key)) for key in KEYS],
        lambda publisher: [publisher.publish(Renamed(key)) for key in KEYS],
        lambda publisher: publisher.publish_batch(pa.table({"who": KEYS})),
    ],
    ids=["dict", "absent", "dataclass", "renamed", "arrow"],
)
def test_a_publisher_that_names_no_key_uses_the_tables(client, make_table, write):
    table = make_table(partitions=5, key="who")
    with client.publisher(table.selector) as publisher:
        write(publisher)
    assert misplaced(client, table.name) == ([], len(KEYS))


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        ("decimal(6,2)", lambda n: decimal.Decimal(n) + decimal.Decimal("0.5"), "{}.50"),
        (
            "timestamp",
            lambda n: datetime.datetime(2024, 2, 1, 0, n, tzinfo=datetime.UTC),
            "2024-02-01T01:{:02}:00+01:00",
        ),
        ("timestamp_ntz", lambda n: datetime.date(2000 + n, 1, 1), "20{:02}-01-01 00:00"),
    ],
)
def test_a_typed_key_goes_to_one_partition_however_it_is_spelled(
    client, make_table, kind, value, text
):
    table, numbers = make_table({"who": kind, "n": "int"}, partitions=5, key="who"), range(20)
    with client.publisher(table.selector) as publisher:
        for n in numbers:
            publisher.publish({"who": value(n), "n": n})
            publisher.publish({"who": text.format(n), "n": n})
        publisher.publish_batch(pa.table({"who": [*map(value, numbers)], "n": numbers}))
    names = table.journal_names
    found = client.subscribe(table.selector, follow=False)
    assert sorted((one.value["n"], one.journal) for one in found) == sorted(
        [(n, names[partition_of(value(n), names)]) for n in numbers] * 3
    )


def test_a_journal_that_was_added_without_the_label_shares_the_key(client, make_table):
    table = make_table(partitions=2, key="who")
    client.apply(newsreel.JournalSpec(f"{table.name}/part=002", labels={"table": table.name}))
    with client.publisher(table.selector) as publisher:
        for key in KEYS:
            publisher.publish({"who": key})
    assert misplaced(client, table.name) == ([], len(KEYS))


def test_writers_that_would_split_a_key_are_refused(client, make_table):
    table = make_table(partitions=2, key="who")

    def publish(**options):
        with client.publisher(table.selector, **options) as publisher:
            publisher.publish({"who": "a", "n": 1})

    for mapping in ("rendezvous", "random"):
        with pytest.raises(newsreel.InvalidInputError, match=f"so {mapping} would"):
            publish(mapping=mapping)
    other = make_table(key="who")
    with pytest.raises(newsreel.InvalidInputError, match="Select one table"):
        client.publisher(f"table in ({table.name}, {other.name})")
    assert misplaced(client, table.name) == ([], 0)


@pytest.mark.parametrize("key", [None, "WHO"])
def test_ingest_spells_the_key_as_the_tables_other_writers_do(client, make_table, tmp_path, key):
    table, path = make_table(partitions=5, key="who"), tmp_path / "rows.csv"
    path.write_text("Who,n\n" + "".join(f"{one},1\n" for one in KEYS[1:]))
    report = ingest(client, path, table.name, key=key)
    assert "had no schema" in " ".join(report.warnings)
    with client.publisher(table.selector) as publisher:
        for one in KEYS[1:]:
            publisher.publish({"who": one})
    assert misplaced(client, table.name) == ([], 2 * len(KEYS[1:]))


def test_ingest_says_that_a_table_does_not_keep_its_key(client, make_table, tmp_path):
    table, path = make_table(partitions=2), tmp_path / "rows.csv"
    path.write_text("who,n\na,1\n")
    assert "records no key" in " ".join(ingest(client, path, table.name, key="who").warnings)
    assert client.journals(table.selector)[0].table.has_keys


def test_what_has_no_such_key_is_refused(client, make_table):
    table = make_table(partitions=2, key="whom")
    with client.publisher(table.selector) as publisher:
        with pytest.raises(newsreel.RecordError, match="a Row has no such field"):
            publisher.publish(Row("a"))
        with pytest.raises(newsreel.RecordError, match="is an object"):
            publisher.publish({"whom": {}})
        with pytest.raises(newsreel.InvalidInputError, match="no key column 'whom'"):
            publisher.publish_batch(pa.table({"who": KEYS}))
        with pytest.raises(newsreel.InvalidInputError, match="partitioned by 'whom'"):
            publisher.publish_batch(pa.table({"who": KEYS, "whom": KEYS}), key="who")
    assert misplaced(client, table.name) == ([], 0)


@pytest.mark.parametrize("column", ["who", "Größe in %, ~ca."])
def test_ingest_keeps_the_key_of_the_first_run(client, tmp_path, column):
    table = tmp_path.name.replace("-", "_")

    def load(run, header=column, **options):
        path = tmp_path / f"run {run}.tsv"
        path.write_text(f"{header}\trun\n" + "".join(f"{key}\t{run}\n" for key in KEYS[1:]))
        return ingest(client, path, table, **options)

    load(1, key=column.replace("who", "WHO"), partitions=3)
    assert find_table(client, table).key == column
    load(2)
    with pytest.raises(newsreel.InvalidInputError, match="keyed by 'run'"):
        load(3, key="run")
    with pytest.raises(RefusedFileError, match="the table's own"):
        load(4, header="other")
    assert misplaced(client, table, column) == ([], 2 * len(KEYS[1:]))


@pytest.mark.parametrize("partitions", [1, 5])
def test_a_key_that_contradicts_the_row_is_refused(client, make_table, partitions):
    table = make_table({"who": "bigint"}, partitions=partitions, key="who")
    with client.publisher(table.selector) as publisher:
        for key in (7, "7", 7.0, None):
            publisher.publish({"who": 7}, key=key)
        for key in (8, "a", ""):
            with pytest.raises(newsreel.RecordError, match="which is 7 in this row"):
                publisher.publish({"who": 7}, key=key)
    assert misplaced(client, table.name) == ([], 4)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("bigint", lambda n: n - 5),
        ("boolean", lambda n: n % 2 == 0),
        ("string", lambda n: f'é"\\/{n}' + chr(n)),
        ("double", lambda n: n / 4),
        ("decimal(6,2)", decimal.Decimal),
        ("timestamp", lambda n: datetime.datetime(2024, 2, 1, 0, n, tzinfo=datetime.UTC)),
    ],
)
def test_latest_rows_go_where_sparks_sink_puts_their_key(client, make_table, kind, value):
    schema, columns = {"a": kind, "b": "int", "n": "int"}, ["a", "b"]
    table = make_table(schema, partitions=5, labels=latest_label(columns))
    rows = [{"a": value(n) if n else None, "b": n % 3, "n": n} for n in range(20)]
    batch = pa.Table.from_pylist(rows, to_arrow_schema(schema))
    with client.publisher(table.selector) as publisher:
        publisher.publish_batch(batch)
        for row in rows:
            publisher.publish(row, key=(row["a"], row["b"]))
        with pytest.raises(newsreel.RecordError, match="latest row for each"):
            publisher.publish(rows[0], key=rows[0]["b"])
        with pytest.raises(newsreel.InvalidInputError, match="latest row for each"):
            publisher.publish_batch(batch, key="b")
    chosen = partitions_of(identities(batch, columns), table.journal_names)
    found = client.subscribe(table.selector, follow=False)
    assert sorted((one.value["n"], one.journal) for one in found) == sorted(
        [(n, table.journal_names[at]) for n, at in enumerate(chosen)] * 2
    )


def test_a_table_of_one_latest_row_keeps_all_in_one_partition(client, make_table):
    table = make_table({"n": "int"}, partitions=5, labels=latest_label([]))
    with client.publisher(table.selector) as publisher:
        for n in range(10):
            publisher.publish({"n": n})
        publisher.publish_batch(pa.table({"n": range(10)}))
    assert len({one.journal for one in client.subscribe(table.selector, follow=False)}) == 1
