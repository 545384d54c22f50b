"""Any table that `newsreel sql -o csv` writes loads back equal."""

import datetime
import random

import pyarrow as pa
from hypothesis import HealthCheck, given, settings

from newsreel.formats.arrow.codec import to_arrow_schema
from newsreel.formats.csv import document
from newsreel.ingest import FileReport
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.content import scratch_file
from newsreel.ingest.read.scan import ScannedFile
from newsreel.ingest.types.columns import convert
from newsreel.ingest.types.plan import TargetTable, make_plans
from newsreel.model.schema import parse_type
from tests.formats.test_framings import comparable, tables, to_batch
from tests.ingest.read.test_fuzz import content_of

ROUNDS = 100
TEXTS = [
    *("007", "123", "1.5", "1,5", "1,234.5", "1e5", "-", "+4", "true", "2024-01-31", "13/02/2024"),
    *("Feb 13, 2024", "Feb 13 2024", "NA", "null", "\\N", "NaN", "", " ", " x ", "x\u00a0", "x"),
    *("Total", "kg", "a;b", "a|b", "a\tb", ",", '"', "a\nb;c\nd;e", "\r", "x\nTotal", "# x", "```"),
    *("\ufeff", "[1]", '{"a":1}', "Dvořák", "\0", "id", "NULL"),
]
NAMES = ["a", "b", "kg", "1", "2.5", "2024", "2024-01-31", "x,y", "x;y", "[]", "NA", "Total", 'q"']
VALUES = {
    "bigint": [0, -1, 2024, 2**63 - 1, -(2**63)],
    "double": [1.234, 1.1, 2.0, -0.0, 1e16, 1e-7, 1e300, 5e-324, float("nan"), float("-inf")],
    "boolean": [True, False],
    "date": [datetime.date.min, datetime.date(2024, 2, 1), datetime.date.max],
    "timestamp_ntz": [datetime.datetime(2024, 1, 31), datetime.datetime.max],
    "timestamp": [datetime.datetime(1, 1, 1, 0, 0, 0, 1, datetime.UTC)],
}


def written(schema, batch):
    kinds = list(map(parse_type, schema.values()))
    parts = [list(map(document.spelled, part.columns, kinds)) for part in (batch[:1], batch[1:])]
    return b"".join(document.csv_document(list(schema), kinds, parts))


def loaded(data, schema, **options):
    """The schema and rows that a table which had `schema` would get."""
    options, target = (
        IngestOptions(**options),
        TargetTable("t", schema, "application/x-ndjson", "_uuid"),
    )
    with content_of(data, "t.csv") as content, scratch_file() as scratch:
        scan = ScannedFile(content, {}, scratch, options, FileReport("t.csv"), lambda *_: None)
        schema, [plan] = make_plans([scan], target, None, options, {scan: {}})
        [(batch, faults)] = [convert(block, plan.columns) for _, block in scan.spill.blocks()]
    assert not faults
    return schema, comparable(schema, batch)


def test_into_a_new_table():
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        count, columns, schema = rng.randrange(1, 7), {}, {}
        names = ["id", *rng.sample(NAMES, rng.randrange(3))]
        for name in rng.sample(names, len(names)):
            kind = rng.choice(["string"] * 6 + list(VALUES))
            pool = VALUES.get(kind) or rng.sample(TEXTS, rng.randrange(1, 4))
            nulls = rng.choice([0, 0, 0.5])
            columns[name] = [
                None if rng.random() < nulls else rng.choice(pool) for _ in range(count)
            ]
            schema[name] = kind if set(columns[name]) != {None} else "string"
        batch = pa.record_batch(columns, to_arrow_schema(schema))
        data = written(schema, batch)
        try:
            assert loaded(data, {}) == (schema, comparable(schema, batch))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {data!r}") from error


@settings(
    max_examples=ROUNDS, derandomize=True, deadline=None, suppress_health_check=[*HealthCheck]
)
@given(tables())
def test_into_a_table_of_the_same_schema(table):
    schema, rows = table
    batch = to_batch(schema, rows)
    # Above quoted numbers alone, a quoted number may be one of them, so ingest asks.
    header = True if "1" in schema else None
    assert loaded(written(schema, batch), schema, header=header) == (
        schema,
        comparable(schema, batch),
    )


def test_a_row_of_nulls_that_the_header_came_before_is_asked_about(table, monkeypatch):
    monkeypatch.setattr(document, "_LOOK_AHEAD_BYTES", 1)
    schema, batch = {"n": "bigint"}, pa.record_batch({"n": [1, None]})
    assert loaded(written(schema, batch), {}) == (schema, comparable(schema, batch))
    data = written(schema | {"m": "bigint"}, batch.append_column("m", batch["n"]))
    assert "--empty-rows keep" in str(table.refuse(data))
    table.load(data, empty_rows="keep")
    assert table.column("n") == [1, None]


def test_a_row_that_equals_the_header_is_a_row():
    for names in (["a"], ["a", "b"], ["NA"], ["NA", "b"]):
        for nulls in ([], [None]):
            schema = dict.fromkeys(names, "string")
            pairs = zip(names, reversed(names), strict=True)
            batch = pa.record_batch({name: [name, other, *nulls] for name, other in pairs})
            assert loaded(written(schema, batch), {}) == (schema, comparable(schema, batch))
