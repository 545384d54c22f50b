"""Any table that is written out as JSON lines or Parquet loads back equal."""

import decimal
import io
import json
import math
import os
import random
from datetime import UTC, datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from newsreel.cli.common.reading import print_records
from newsreel.cli.common.record_options import read_record_options
from newsreel.export import export
from newsreel.formats.arrow.codec import decode_batch, encode_batch
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.json.values import dumps
from newsreel.ingest import FileReport
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.content import scratch_file
from newsreel.ingest.read.scan import ScannedFile
from newsreel.ingest.types.columns import convert
from newsreel.ingest.types.plan import TargetTable, make_plans
from newsreel.model.schema import DataType
from tests.formats.test_framings import FRAMINGS, comparable, make, to_batch
from tests.ingest.read.test_fuzz import content_of, without_nulls

SEEDS = range(int(os.environ.get("ROUND_TRIP_SEEDS", "6")))
CARRIED_BY_JSON = ("boolean", "bigint", "double", "string", "date", "timestamp", "timestamp_ntz")
NOT_FINITE = [math.nan, math.inf, -math.inf]
MOMENTS = [datetime.min, datetime.max, datetime(2024, 1, 31), datetime(1969, 12, 31, 1, 2, 3, 400)]
TEXTS = ["", " ", "NA", "null", "007", "1e3", "true", "1.2.2024", '"\\\n\r\0', "é\u2028", "{}"]
EDGES = {
    "boolean": [True, False],
    "int": [0, -(2**31), 2**31 - 1],
    "bigint": [1, -(2**63), 2**63 - 1, 2**53 + 1],
    "float": [-0.0, 0.1, 3.4028234e38, 1e-45, 2.0**24, 2.0**40, 1 / 3, *NOT_FINITE],
    "double": [-0.0, 1.0, 5e-324, 1.7976931348623157e308, 2.0**53, 2.0**63, 1e15 / 7, *NOT_FINITE],
    "string": TEXTS,
    "binary": [b"", b"\xff\0", b"5\xa3"],
    "date": [moment.date() for moment in MOMENTS],
    "timestamp": [moment.replace(tzinfo=UTC) for moment in MOMENTS],
    "timestamp_ntz": MOMENTS,
    "json": [1, 1.5, 10**30, True, "12", "", [], {}, [1, "a"], {"a": {"A": 1, "a": [None]}}],
}
NAMES = ["a", "odd name", 'q"`', "é", "1", "a.b"]


def random_type(rng, depth=0):
    match rng.randrange(10 if depth < 2 else 7):
        case 0:
            return DataType("decimal", *rng.choice([(38, 0), (38, 38), (38, 10), (5, 2), (18, 9)]))
        case 7 | 8:
            return DataType(rng.choice(["array", "map"]), element=random_type(rng, depth + 1))
        case 9:
            fields = tuple((name, random_type(rng, depth + 1)) for name in rng.sample(NAMES, 2))
            return DataType("struct", fields=fields)
    return DataType(rng.choice(list(EDGES)))


def random_value(rng, kind):
    if rng.random() < 0.15:
        return None
    match kind.kind:
        case "struct":
            return {name: random_value(rng, field) for name, field in kind.fields}
        case "array":
            return [random_value(rng, kind.item) for _ in range(rng.randrange(3))]
        case "map":
            return {
                key: random_value(rng, kind.item) for key in rng.sample(TEXTS, rng.randrange(3))
            }
        case "decimal":
            top = 10 ** rng.randint(1, kind.precision) - 1
            return decimal.Decimal(f"{rng.choice([0, top, rng.randint(-top, top)])}e-{kind.scale}")
        case "double" if rng.random() < 0.4:
            return rng.uniform(-1, 1) * 10 ** rng.randrange(-8, 24)
    return rng.choice(EDGES[kind.kind])


def random_table(seed):
    rng = random.Random(seed)
    kinds = {name: random_type(rng) for name in [*NAMES, *(f"c{n}" for n in range(14))]}
    schema = {name: str(kind) for name, kind in kinds.items()}
    rows = [
        {name: random_value(rng, kind) for name, kind in kinds.items()}
        for _ in range(rng.randrange(1, 5))
    ]
    return schema, to_batch(schema, rows)


def loaded(data, name, schema=None):
    """The schema and rows that a table has once ingest has stored the file in it."""
    options, target = IngestOptions(), TargetTable("t", schema or {}, "", "_uuid")
    with content_of(data, name) as content, scratch_file() as scratch:
        scan = ScannedFile(content, {}, scratch, options, FileReport(name), lambda *_: None)
        schema, [plan] = make_plans([scan], target, None, options, {scan: {}})
        converted = [convert(block, plan.columns) for _, block in scan.spill.blocks()]
    assert not [faults for _, faults in converted if faults]
    batch = pa.concat_batches([rows for rows, _ in converted])
    framing = JsonFraming(schema)
    return schema, decode_batch(framing, encode_batch(framing, batch), journal="j", offset=0).take()


def assert_loads_back(data, name, schema, batch, into):
    found, rows = loaded(data, name, into)
    assert found == schema
    assert comparable(found, rows) == comparable(schema, batch)


def as_json(schema, batch):
    """JSON cannot tell a map from a struct, whose absent keys are null."""
    lines = encode_batch(JsonFraming(schema), batch).splitlines()
    return without_nulls([json.loads(line, parse_float=decimal.Decimal) for line in lines])


@pytest.mark.parametrize("seed", SEEDS)
def test_json_lines(seed):
    schema, batch = random_table(seed)
    as_sql_writes = encode_batch(JsonFraming(schema), batch)
    as_journals_read = {
        b"".join(dumps(value) + b"\n" for value in framing._decode_all(stored).values)
        for framing in (make(name, schema) for name in FRAMINGS)
        for stored in [encode_batch(framing, batch)]
    }
    for data in {as_sql_writes, *as_journals_read}:
        assert_loads_back(data, "a.jsonl", schema, batch, into=schema)
    new_schema, rows = loaded(as_sql_writes, "a.jsonl")
    assert as_json(new_schema, rows) == as_json(schema, batch)
    for name, kind in schema.items():
        words = {"NaN", "Infinity", "-Infinity", None}
        has_values = any(
            str(row.get(name)) not in map(str, words) for row in as_json(schema, batch)
        )
        if has_values and kind in CARRIED_BY_JSON:
            assert new_schema[name] == kind, as_sql_writes


@pytest.mark.parametrize("seed", SEEDS)
def test_parquet(seed):
    schema, batch = random_table(seed)
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(batch), buffer)
    for into in (None, schema):
        assert_loads_back(buffer.getvalue(), "a.parquet", schema, batch, into)
    # pandas forgets which strings are JSON.
    by_pandas = pd.read_parquet(buffer, dtype_backend="pyarrow").to_parquet()
    assert_loads_back(by_pandas, "a.parquet", schema, batch, into=schema)


def test_what_a_real_table_s_readers_write(table, capfdbinary):
    schema, batch = random_table(1)
    client, first = table.client, table.name
    client.create_table(first, schema=schema)
    with client.publisher(f"table={first}") as publisher:
        publisher.publish_batch(batch)
    print_records(client, f"table={first}", read_record_options())
    lines = capfdbinary.readouterr().out
    export(client, first, str(table.folder / "export"))
    table.name = f"{first}_exported"
    assert table.ingest(table.folder / "export").schema == schema
    table.name = f"{first}_read"
    client.create_table(table.name, schema=schema)
    assert table.load(lines, "a.jsonl").schema == schema
    for name in (f"{first}_exported", table.name):
        with client.subscribe(f"table={name}", follow=False) as subscription:
            rows = pa.Table.from_batches(subscription.arrow())
        assert comparable(schema, rows) == comparable(schema, batch)
