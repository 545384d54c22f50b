"""What each dialect says, and when it refuses."""

import shutil

import pytest

from newsreel import FragmentSpec, JournalSpec
from newsreel.lake.ddl.definition import DIALECTS, define
from newsreel.lake.ddl.layout import MisreadError
from newsreel.lake.ddl.transactions import sample
from newsreel.model.errors import InvalidInputError
from newsreel.model.fragment import Fragment
from newsreel.tables.making import ensure_table

CLOUD = {"location": "gs://lake/news"}
BY_HOUR = 'hour={{ .Spool.FirstAppendTime.Format "15" }}'


@pytest.fixture
def make(local, name):
    def table(schema=None, row=None, *, partitions=1, content_type=None, **plan):
        plan = FragmentSpec(**{"compression_codec": "NONE"} | plan)
        options = {"partitions": partitions, "content_type": content_type, "fragment": plan}
        made = ensure_table(local, name, schema or {"id": "int"}, **options)
        with local.publisher(made.selector) as publisher:
            publisher.publish(row or {"id": 1})
        for journal in made.journal_names:
            local.flush(journal)
        return made

    return table


@pytest.fixture
def ddl(local, name):
    def text(dialect, **options):
        return ";\n".join(define(local, name, dialect, **CLOUD | options).statements)

    return text


EXPECTED = {
    "hive": """CREATE EXTERNAL TABLE `t` (
  `id` INT,
  `at` STRING,
  `tags` ARRAY<STRUCT<`k`: DECIMAL(5, 2)>>
)
PARTITIONED BY (`part` STRING, `hour` STRING)
ROW FORMAT SERDE 'org.apache.hive.hcatalog.data.JsonSerDe'
STORED AS TEXTFILE
LOCATION 'gs://lake/it\\'s/NAME/';
MSCK REPAIR TABLE `t`""",
    "trino": """CREATE TABLE "default"."t" (
  "id" INTEGER,
  "at" VARCHAR,
  "tags" ARRAY(ROW("k" DECIMAL(5, 2))),
  "part" VARCHAR,
  "hour" VARCHAR
)
WITH (
  format = 'JSON',
  external_location = 'gs://lake/it''s/NAME/',
  partitioned_by = ARRAY['part', 'hour']
);
CALL system.sync_partition_metadata('default', 't', 'ADD')""",
    "flink": """CREATE TABLE `t` (
  `id` INT,
  `at` TIMESTAMP_LTZ(6),
  `tags` ARRAY<ROW<`k` DECIMAL(5, 2)>>,
  `part` STRING,
  `hour` STRING
)
PARTITIONED BY (`part`, `hour`)
WITH (
  'connector' = 'filesystem',
  'path' = 'gs://lake/it''s/NAME/',
  'format' = 'json',
  'json.timestamp-format.standard' = 'ISO-8601'
)""",
    "bigquery": """CREATE EXTERNAL TABLE `t` (
  `id` INT64,
  `at` TIMESTAMP,
  `tags` ARRAY<STRUCT<`k` NUMERIC>>
)
WITH PARTITION COLUMNS (`part` STRING, `hour` STRING)
OPTIONS (
  uris = ['gs://lake/it\\'s/NAME/*.raw'],
  format = 'NEWLINE_DELIMITED_JSON',
  ignore_unknown_values = true,
  hive_partition_uri_prefix = 'gs://lake/it\\'s/NAME/'
)""",
    "snowflake": """CREATE STAGE "T_FILES"
URL = 'gs://lake/it\\'s/NAME/';
CREATE EXTERNAL TABLE "T" (
  "ID" INT AS (GET(VALUE, 'id')::INT),
  "AT" TIMESTAMP_TZ AS (GET(VALUE, 'at')::TIMESTAMP_TZ),
  "TAGS" ARRAY AS (GET(VALUE, 'tags')::ARRAY),
  "PART" VARCHAR AS (SPLIT_PART(SPLIT_PART(METADATA$FILENAME, '/', -3), '=', 2)),
  "HOUR" VARCHAR AS (SPLIT_PART(SPLIT_PART(METADATA$FILENAME, '/', -2), '=', 2))
)
PARTITION BY ("PART", "HOUR")
LOCATION = @"T_FILES"
AUTO_REFRESH = FALSE
PATTERN = '.*[0-9a-f]{40}[.](raw|gz|zst)'
FILE_FORMAT = (TYPE = JSON COMPRESSION = AUTO);
ALTER EXTERNAL TABLE "T" REFRESH""",
}
EXPECTED |= {"athena": EXPECTED["hive"], "presto": EXPECTED["trino"]}


def test_the_dialects_that_no_test_runs(make, ddl, name):
    schema = {"id": "int", "at": "timestamp", "tags": "array<struct<k:decimal(5,2)>>"}
    make(schema, path_postfix_template=BY_HOUR)
    for dialect, expected in EXPECTED.items():
        assert ddl(dialect, name="t", location="gs://lake/it's") == expected.replace(
            "/NAME", f"/{name}"
        )


@pytest.mark.parametrize(
    ("codec", "readers"),
    [
        ("NONE", set(DIALECTS)),
        ("GZIP", set(DIALECTS) - {"flink"}),
        ("ZSTANDARD", set(DIALECTS) - {"flink", "presto", "bigquery"}),
        ("SNAPPY", set()),
    ],
)
def test_codecs(make, ddl, codec, readers):
    make(compression_codec=codec)
    for dialect in readers:
        assert ddl(dialect).startswith("CREATE")
    for dialect in set(DIALECTS) - readers:
        with pytest.raises(MisreadError, match=r"would misread .* compression_codec to NONE"):
            ddl(dialect)


def test_gzip_without_an_extension(client, name):
    plan = FragmentSpec(compression_codec="GZIP_OFFLOAD_DECOMPRESSION")
    ensure_table(client, name, {"id": "int"}, fragment=plan)
    for dialect in DIALECTS:
        with pytest.raises(MisreadError, match="gzip files with no extension"):
            define(client, name, dialect)


def test_files_of_an_earlier_codec_count(make, ddl, local):
    [journal] = make(compression_codec="SNAPPY").journals
    local.apply(JournalSpec(journal.name, journal.spec.labels, schema=journal.spec.schema))
    with pytest.raises(MisreadError, match=r"misread \.sz files"):
        ddl("spark")


@pytest.mark.parametrize(
    ("framing", "readers"),
    [("csv", {"spark", "duckdb", "bigquery", "snowflake"}), ("avro", set()), ("protobuf", set())],
)
def test_framings(make, ddl, framing, readers):
    make(content_type=framing)
    for dialect in readers:
        assert "csv" in ddl(dialect).lower()
    for dialect in set(DIALECTS) - readers:
        with pytest.raises(MisreadError, match=r"cannot read .*newsreel tables export"):
            ddl(dialect)


@pytest.mark.parametrize("framing", ["jsonl", "csv"])
@pytest.mark.parametrize("stored", [True, False])
def test_one_transaction_among_plain_rows_is_found(make, ddl, local, framing, stored):
    table = make(content_type=framing)
    with local.publisher(table.selector) as publisher:
        with publisher.transaction():
            publisher.publish({"id": 2})
        publisher.publish({"id": 3})
    if stored:
        local.flush(table.journal_names[0])
    with pytest.raises(MisreadError, match=r"holds a transaction, at offset \d+ .* rolled-back"):
        ddl("duckdb")


def test_an_empty_table_is_refused_by_its_label(local, name, ddl):
    ensure_table(local, name, {"id": "int"}, labels={"transactional": ""})
    with pytest.raises(MisreadError, match="labelled transactional"):
        ddl("spark")


def test_a_sample_spans_every_journal():
    fragments = [Fragment(name, n * 10, n * 10 + 10) for name in "ab" for n in range(50)]
    chosen = sample(fragments, 100)
    assert {fragments[0], fragments[49], fragments[50], fragments[99]} < set(chosen)
    assert len(chosen) == 12
    assert sample(fragments, 1000) == fragments


def test_what_was_not_searched_or_stored_is_said(make, local, name):
    [journal] = make().journal_names
    for _ in range(3):
        local.flush(journal)
        local.append(journal, b'{"id":2}\n')
    notes = " ".join(define(local, name, "spark", scan_bytes=1).notes)
    assert "Only 18 B of 36 B was searched" in notes
    assert "The newest 9 B will show once it is stored" in notes


@pytest.mark.parametrize(
    ("dialect", "column", "type"),
    [
        ("athena", "two words", "int"),
        ("hive", "_col0", "int"),
        ("trino", "x", "json"),
        ("presto", "x", "struct<`a-b`:int>"),
        ("bigquery", "_FILE_NAME", "int"),
        ("spark", "${env:HOME}", "int"),
        ("duckdb", "right\u202eleft", "int"),
    ],
)
def test_a_column_that_would_be_misread_can_be_left_out(make, ddl, dialect, column, type):
    make({"id": "int", column: type})
    with pytest.raises(MisreadError, match="--without") as refused:
        ddl(dialect)
    assert repr(column) in str(refused.value)
    assert ddl(dialect, without=[column]).startswith("CREATE")


def test_files_that_would_be_read_twice_or_wrongly(make, ddl, local, name, newsreel_broker):
    table = make(partitions=2)
    folder = newsreel_broker.store / name
    [file] = folder.rglob("*.raw")
    (folder / ".DS_Store").touch()
    assert ddl("spark")
    for place, complaint in [
        (file.parent / "copy" / file.name, "overlap"),
        (folder / "part=007" / file.name, "part=007/.* without being part of it"),
        (file.with_name("notes.txt"), r"notes\.txt lies in its folder"),
    ]:
        place.parent.mkdir(exist_ok=True)
        shutil.copy(file, place)
        with pytest.raises(MisreadError, match=complaint):
            ddl("spark")
        place.unlink()
    local.apply(JournalSpec(f"{table.name}/other"))
    with pytest.raises(MisreadError, match="other/ lies in its folder"):
        ddl("spark")


def test_a_lone_journal_is_set_apart_from_its_neighbours(make, ddl, local, name):
    make()
    local.apply(JournalSpec(f"{name}/part=001"))
    assert ddl("spark").endswith(f"/{name}/part=000/'")


def test_files_in_a_second_store(make, ddl, local, tmp_path):
    old, new = (tmp_path / "old").as_uri(), (tmp_path / "new").as_uri()
    [journal] = make(stores=[old]).journals
    moved = FragmentSpec(stores=[new, old], compression_codec="NONE")
    spec = journal.spec
    local.apply(JournalSpec(spec.name, spec.labels, fragment=moved, schema=spec.schema))
    with pytest.raises(MisreadError, match="only in file://"):
        ddl("spark")
    shutil.copytree(tmp_path / "old", tmp_path / "new", dirs_exist_ok=True)
    assert f"{tmp_path}/new/" in ddl("spark", location=None)


def test_folders_and_stores_beyond_an_engine(make, ddl):
    make(path_postfix_template='{{ .Spool.FirstAppendTime.Format "2006" }}')
    for dialect in ("hive", "trino"):
        with pytest.raises(MisreadError, match="named key=value"):
            ddl(dialect)
    for dialect in ("athena", "bigquery", "snowflake"):
        with pytest.raises(MisreadError, match=r"cannot reach .* --location"):
            ddl(dialect, location=None)
    with pytest.raises(MisreadError, match="Add --connection"):
        ddl("bigquery", location="s3://lake/")
    assert "WITH CONNECTION `aws.c`" in ddl("bigquery", location="s3://lake/", connection="aws.c")
    with pytest.raises(MisreadError, match="cannot name a connection"):
        ddl("snowflake", connection="x; DROP TABLE y")
    with pytest.raises(MisreadError, match="--name"):
        ddl("spark", name="a-b")
    with pytest.raises(InvalidInputError, match="Did you mean 'bigquery'"):
        ddl("big query")


def test_a_bucket_is_spelt_as_each_engine_wants(client, name, s3, s3_broker, command):
    [journal] = ensure_table(client, name, {"id": "int"}).journal_names
    client.append(journal, b'{"id":1}\n')
    client.flush(journal)
    folder = s3_broker.bucket.partition("?")[0].removeprefix("s3://") + name
    for dialect, scheme in [("spark", "s3a"), ("trino", "s3"), ("duckdb", "s3")]:
        printed = command(client.url, "tables", "ddl", name, "--dialect", dialect)
        assert f"'{scheme}://{folder}/" in printed.out
        assert s3.endpoint in printed.err
    printed = command(client.url, "tables", "ddl", name, "--dialect", "athena", fails=True)
    assert not printed.out
    assert "cannot reach" in printed.err


def test_a_renamed_column_is_made_of_its_stored_names(make, ddl, local, name):
    make({"id": "int", "a b": "int", "old": "int"})
    local.alter_table(name, drop=("old",), rename={"a b": "c"})
    with pytest.raises(MisreadError, match=r"name 'a b', in the column 'c'.*tables export"):
        ddl("hive")
    assert "VIEW" not in ddl("hive", without=["c"])
    local.alter_table(name, drop=("c",), rename={"id": "n"}, add={"old": "string"})
    view = (
        "CREATE VIEW `t` AS\nSELECT\n  COALESCE(`n`, `id`) AS `n`,\n  `old__4` AS `old`,\n"
        "  `part`\nFROM `t_stored`"
    )
    quoted = view.replace("`", '"')
    in_schema = quoted.replace(' "t', ' "default"."t')
    views = {"hive": view, "flink": view, "athena": quoted, "trino": in_schema, "presto": in_schema}
    for dialect, expected in views.items():
        table, found, *rest = ddl(dialect, name="t").split(";\n")
        assert found == expected
        assert all("t_stored" in one for one in (table, *rest))
    assert view.replace("`t", "`d.t") in ddl("bigquery", name="d.t")
    with pytest.raises(MisreadError, match=r"--name DATASET\.TABLE"):
        ddl("bigquery")
    assert (
        """"N" INT AS (COALESCE(GET(VALUE, 'n')::INT, GET(VALUE, 'id')::INT)),\n"""
        """  "OLD" VARCHAR AS (GET(VALUE, 'old__4')::VARCHAR),"""
    ) in ddl("snowflake")
