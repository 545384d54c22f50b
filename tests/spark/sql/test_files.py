"""Batch reads that give files to Spark's own reader, and skip columns and path partitions."""

import datetime
import gzip
import shutil

import pytest

import newsreel.spark
from newsreel.client.tables import find_table
from newsreel.formats.errors import BadRecordError
from newsreel.formats.uuids import ACK_TXN, CONTINUE_TXN
from newsreel.model.errors import DamagedDataError, InvalidInputError
from newsreel.model.fragment import Codec
from newsreel.model.spec import FragmentSpec, JournalSpec
from newsreel.spark import SparkError
from newsreel.spark.jvm.errors import plain_errors
from newsreel.spark.options import SourceOptions
from newsreel.spark.source import block_index
from newsreel.spark.sql import catalog, files
from newsreel.spark.sql.frames import batch_frame
from newsreel.store.fragments import write_fragment
from newsreel.tables.latest import latest_label
from tests.spark.support import Stream, ids, lines, make_table, read_table, stamped, store

# A file's first offset stands in for its day, which a test cannot choose.
BY_OFFSET = FragmentSpec(path_postfix_template="at={{ .Spool.Begin }}")


def read(spark, name, **options):
    """The ids, and the names of the files that Spark read itself."""
    with plain_errors():
        frame = newsreel.spark.table(spark, name, **options)
        return ids(frame.collect()), sorted(url.rpartition("/")[2] for url in frame.inputFiles())


def names(fragments):
    return sorted(fragment.path.rpartition("/")[2] for fragment in fragments)


def answer(spark, client, name, text):
    with plain_errors():
        return sorted(map(tuple, catalog.query(spark, client, text.replace("@", name)).collect()))


def overwrite(path, data):
    path.chmod(0o644)
    path.write_bytes(data)


def test_plain_files_go_to_spark_and_all_else_to_our_reader(spark, client, name, newsreel_broker):
    codecs = ["NONE", "GZIP", "ZSTANDARD", "SNAPPY", "GZIP"]
    journals = [f"{name}/part={place:03d}" for place in range(len(codecs))]
    stored = []
    for place, (journal, codec) in enumerate(zip(journals, codecs, strict=True)):
        plan = FragmentSpec(compression_codec=codec)
        client.apply(JournalSpec(journal, {"table": name}, schema={"id": "bigint"}, fragment=plan))
        stored += store(client, journal, lines([place]))
    transaction = stamped(1, 5, CONTINUE_TXN, 6) + stamped(2, 5, CONTINUE_TXN, 99)
    split = (b'{"id":7}\n{"id"', b":8}\n")
    _, pruned, *_, last = store(client, journals[-1], lines([98]), transaction, *split, lines([9]))
    client.prune(journals[-1], begin=pruned.begin, end=pruned.end)
    client.append(journals[-1], stamped(1, 6, ACK_TXN) + lines([10]))
    # A copy that overlaps, which a reader of whole folders would take too.
    write_fragment(str(newsreel_broker.store), journals[1], 0, 4, Codec.GZIP, "", lambda: [b'{"id'])

    expected = names([*stored[1:3], stored[-1], last])
    assert read(spark, name, skip_gaps=True) == ([0, 1, 2, 3, 4, 6, 7, 8, 9, 10], expected)


def test_a_bad_record_is_refused_as_our_reader_refuses_it(spark, client, name):
    [journal] = make_table(client, name)
    store(client, journal, lines([1]), b'{"other":2}\n')
    with pytest.raises(BadRecordError, match=f"offset 9 of '{journal}'.*no column 'other'"):
        read(spark, name)


def test_a_file_is_judged_again_when_it_or_the_schema_changes(spark, client, name, newsreel_broker):
    [journal] = make_table(client, name, {"id": "int", "day": "date"})
    dated, other = store(client, journal, b'{"id":1,"day":"2024-01-31"}\n', lines([2]))
    assert read(spark, name) == ([1, 2], names([dated, other]))

    make_table(client, name, {"id": "double", "day": "timestamp_ntz", "new": "string"})
    assert read(spark, name) == ([1, 2], names([other]))

    overwrite(newsreel_broker.store / other.path, gzip.compress(lines([3])))
    with pytest.raises(DamagedDataError, match=other.path):
        read(spark, name)


def test_no_setting_lets_spark_pass_over_a_file_that_went_missing(spark, client, name):
    [journal] = make_table(client, name)
    store(client, journal, lines([1]), lines([2]))
    spark.conf.set("spark.sql.files.ignoreMissingFiles", "true")
    try:
        frame = newsreel.spark.table(spark, name)
        client.prune(journal, end=9)
        with pytest.raises(SparkError, match="does not exist"), plain_errors():
            frame.collect()
    finally:
        spark.conf.unset("spark.sql.files.ignoreMissingFiles")


def test_which_files_spark_may_have(spark, client, name, tmp_path, monkeypatch):
    def planned(table=name):
        return len(newsreel.spark.table(spark, table).inputFiles())

    for folder, count in (("a b,é", 1), ("a[b]", 0)):
        table = f"{name}{count}"
        [journal] = make_table(
            client, table, fragment=FragmentSpec(stores=[(tmp_path / folder).as_uri()])
        )
        store(client, journal, lines([1]))
        assert planned(table) == count

    [journal] = make_table(client, f"{name}latest", labels=latest_label([]))
    store(client, journal, lines([1]), lines([2]))
    assert read(spark, f"{name}latest") == ([2], [])

    store(client, *make_table(client, name), lines([1]))
    try:
        for setting, count in (("none", 0), ("s3a://lake,file:///elsewhere", 0), ("file:///", 1)):
            spark.conf.set(files.SETTING, setting)
            assert planned() == count
        spark.conf.set(files.SETTING, "true")
        with pytest.raises(InvalidInputError, match="none, or URLs"):
            planned()
    finally:
        spark.conf.unset(files.SETTING)
    with monkeypatch.context() as patch:
        patch.setattr(files, "is_local", lambda _: False)
        assert planned() == 0
    monkeypatch.setattr(files, "LARGEST_COMPRESSED", 8)
    assert planned() == 0


def test_only_sql_of_few_columns_starts_a_job_to_judge_files(spark, client, name, monkeypatch):
    def planned(columns):
        return catalog.query(spark, client, f"SELECT {columns} FROM {name}")

    monkeypatch.setattr(block_index, "DRIVER_BYTES", 0)
    store(client, *make_table(client, name, {"id": "bigint", "other": "int"}), lines([1]))
    wide = planned("*")
    assert (ids(wide.collect()), wide.inputFiles()) == ([1], [])
    assert [len(planned(columns).inputFiles()) for columns in ("*", "id", "*")] == [0, 1, 1]


def test_a_bucket_is_read_by_our_reader(spark, lake, name):
    [journal] = make_table(lake, name)
    store(lake, journal, lines([1, 2]))
    table = find_table(lake, name)
    frame = batch_frame(spark, table, SourceOptions(lake.url, table.selector))
    assert (ids(frame.collect()), frame.inputFiles()) == ([1, 2], [])


def test_unstored_rows_have_the_path_of_their_file_to_be(client, name):
    template = 'date={{ .Spool.FirstAppendTime.Format "2006-01-02" }}/id=0/at={{ .Spool.Begin }}'
    [journal] = make_table(client, name, fragment=FragmentSpec(path_postfix_template=template))
    days = {str(datetime.datetime.now(datetime.UTC).date())}
    store(client, journal, lines([1]))
    client.append(journal, lines([2]))
    days.add(str(datetime.datetime.now(datetime.UTC).date()))
    before = read_table(client, name, pathColumns="true")
    assert before == Stream(client, name, pathColumns="true").drain()
    client.flush(journal)
    assert before == read_table(client, name, pathColumns="true")
    assert {row.pop("date") for row in before} <= days
    assert before == [{"id": 1, "part": "000", "at": "0"}, {"id": 2, "part": "000", "at": "9"}]


def test_a_filter_on_a_dataframe_opens_only_its_files(spark, client, name, newsreel_broker):
    first, second = make_table(client, name, partitions=2, fragment=BY_OFFSET)
    skipped, _ = store(client, first, lines([1]), lines([2]))
    store(client, second, lines([3]), lines([4]))
    frame = newsreel.spark.table(spark, name)
    assert frame.columns == ["id", "part", "at"]
    (newsreel_broker.store / skipped.path).unlink()
    shutil.rmtree(newsreel_broker.store / second)
    assert list(map(tuple, frame.where("part = 0 AND at > 0").collect())) == [(2, "000", "9")]


def test_journals_whose_names_are_no_partitions_have_path_columns_too(
    spark, client, name, monkeypatch
):
    """Spark's own discovery fails over part-000/at=0 and part-001/at=0."""
    for place in range(2):
        journal, schema = f"{name}/zone=z{place}/part-00{place}", {"id": "bigint"}
        client.apply(JournalSpec(journal, {"table": name}, schema=schema, fragment=BY_OFFSET))
        store(client, journal, lines([place]))
    frame = newsreel.spark.table(spark, name)
    assert sorted(map(tuple, frame.collect())) == [(0, "z0", "0"), (1, "z1", "0")]
    assert len(frame.inputFiles()) == 2
    monkeypatch.setattr(files, "MOST_SCANS", 1)
    assert read(spark, name) == ([0, 1], [])


@pytest.mark.parametrize("codec", ["GZIP", "SNAPPY"])
def test_a_filter_in_sql_opens_only_its_files(spark, client, name, newsreel_broker, codec):
    """Not even to plan: every other file is damaged before any query has seen it."""
    plan = FragmentSpec(compression_codec=codec, path_postfix_template="at={{ .Spool.Begin }}")
    for place, journal in enumerate(make_table(client, name, partitions=2, fragment=plan)):
        for file in store(client, journal, *(lines([3 * place + id]) for id in (1, 2, 3))):
            if (place, file.begin) != (0, 9):
                overwrite(newsreel_broker.store / file.path, b"damaged")
        client.append(journal, lines([7 + place]))
    query = "SELECT id, at FROM @ WHERE PART = 0 AND at IN (9, 27) AND id > 0"
    assert answer(spark, client, name, query) == [(2, "9"), (7, "27")]
    with pytest.raises(DamagedDataError):
        answer(spark, client, name, "SELECT id FROM @ WHERE at = 9")


@pytest.fixture(scope="module")
def mixed(client):
    """A transaction and a record that each lie across partitions, and a column that never fits."""
    name = "mixed_partitions"
    [journal] = make_table(client, name, {"id": "bigint", "wrong": "int"}, fragment=BY_OFFSET)
    appends = (
        stamped(1, 5, CONTINUE_TXN, 1) + stamped(2, 5, CONTINUE_TXN, 99),
        stamped(1, 6, ACK_TXN) + b'{"id":2,"wrong":"x"}\n',
        b'{"id":3}\n{"id"',
        b':4}\n{"id":5}\n',
    )
    return name, [file.begin for file in store(client, journal, *appends)]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT id FROM @ WHERE at = {0}", [1]),
        ("SELECT ID FROM @ WHERE At = {2}", [3, 4]),
        ("SELECT id FROM @ WHERE at = {3}", [5]),
        ("SELECT id FROM @ WHERE at = {0} OR id = 5", [1, 5]),
        ("SELECT count(*) FROM (SELECT * FROM @)", [5]),
        ("SELECT count(*) FROM @ WHERE at = -1", [0]),
        ("SELECT (SELECT sum(id) FROM @) + count(*) FROM @ WHERE at = {0}", [16]),
        ("SELECT id FROM (SELECT * FROM @ ORDER BY id LIMIT 3) WHERE at = {2}", [3]),
        ("SELECT b.id FROM @ a JOIN @ b ON a.id + 1 = b.id WHERE a.at = {0}", [2]),
        # In a subquery, the table's path column comes before the outer query's of that name.
        ("SELECT int(at) FROM VALUES '0', '1' AS v(at) WHERE at IN (SELECT at FROM @)", [0]),
        ("SELECT int(at) FROM VALUES '0', '1' AS v(at) WHERE at = (SELECT min(at) FROM @)", [0]),
        (
            "WITH w AS (SELECT * FROM VALUES '0', '1' AS v(at) "
            "WHERE NOT EXISTS (SELECT 1 FROM @ WHERE AT = v.at)) SELECT int(at) FROM w",
            [1],
        ),
    ],
)
def test_pruning_changes_no_answer(spark, client, mixed, query, expected):
    name, begins = mixed
    assert answer(spark, client, name, query.format(*begins)) == [(each,) for each in expected]


def test_a_column_that_was_not_read_is_never_null(spark, client, mixed):
    frame = catalog.query(spark, client, f"SELECT id FROM {mixed[0]}")
    with pytest.raises(SparkError, match="Select it there"), plain_errors():
        frame.where("wrong IS NULL").collect()
    with pytest.raises(BadRecordError, match="column 'wrong'"):
        answer(spark, client, mixed[0], "SELECT wrong FROM @")


def test_sql_shows_a_path_column_only_when_it_is_named(spark, client, mixed):
    def columns(text):
        return catalog.query(spark, client, text.replace("@", mixed[0])).columns

    assert columns("SELECT * FROM @") == ["id", "wrong"]
    assert columns("SELECT * FROM @ WHERE PART = 0") == ["id", "wrong", "part"]
    assert columns("SELECT a.id FROM @ a JOIN @ b USING (at)") == ["id"]
    described = answer(spark, client, mixed[0], "DESCRIBE @")
    assert [row[0] for row in described] == ["at", "id", "part", "wrong"]
