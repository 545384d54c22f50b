"""Our parsers against the standard library's, and against damage."""

import contextlib
import csv
import datetime
import io
import json
import random

import fastavro
import pyarrow as pa
import pyarrow.parquet
import pytest

from newsreel.formats.arrow.codec import encode_batch
from newsreel.formats.json.rows import JsonFraming
from newsreel.ingest import FileReport, RefusedFileError
from newsreel.ingest.options import IngestOptions
from newsreel.ingest.read.content import Content, scratch_file, write_scratch
from newsreel.ingest.read.csv_layout import CsvDialect, CsvLayout
from newsreel.ingest.read.csv_reader import CsvReader
from newsreel.ingest.read.json_reader import JsonReader
from newsreel.ingest.read.scan import ScannedFile
from newsreel.ingest.types.columns import convert
from newsreel.ingest.types.plan import TargetTable, make_plans
from newsreel.ingest.types.spellings import SPELLINGS

ROUNDS = 100


@contextlib.contextmanager
def content_of(data, name="fuzz"):
    with scratch_file() as file:
        write_scratch(file, data)
        yield Content(name, name, file)


def random_text(rng):
    return "".join(rng.choices('ab1 ,;"\\\n\r[]{}é\0\ufeff', k=rng.randrange(6)))


def random_json(rng, depth=0):
    match rng.randrange(7 if depth < 3 else 5):
        case 5:
            return [random_json(rng, depth + 1) for _ in range(rng.randrange(3))]
        case 6:
            return {random_text(rng): random_json(rng, depth + 1) for _ in range(rng.randrange(3))}
        case kind:
            return [None, True, rng.randrange(-9, 9), rng.random(), random_text(rng)][kind]


def read_csv(data, width, block_bytes):
    """Each row's line, text, cells or fault, and quoted columns."""
    layout = CsvLayout(CsvDialect(",", '"'), ["c"] * width, 0, len(data), 1)
    with content_of(data) as content:
        return [
            (
                block.lines[row].as_py(),
                block.texts[row].as_py(),
                block.faults.get(row) or [c[row].as_py() for c in block.columns.values()],
                [key for key, mask in block.quoted.items() if mask[row].as_py()],
            )
            for block in CsvReader(content, layout, block_bytes)
            for row in range(len(block))
        ]


def test_csv_round_trips_however_it_is_cut():
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        rows = [["x" + random_text(rng), random_text(rng)] for _ in range(rng.randrange(1, 9))]
        out, lines = io.StringIO(newline=""), []
        for row in rows:
            lines.append(len(io.StringIO(out.getvalue(), newline="").readlines()) + 1)
            csv.writer(out).writerow(row)
        read = read_csv(out.getvalue().encode(), 2, rng.randrange(1, 80))
        assert [(line, cells) for line, _, cells, _ in read] == list(
            zip(lines, rows, strict=True)
        ), seed


def test_the_fast_and_the_careful_csv_path_agree_on_any_bytes(monkeypatch):
    for seed in range(ROUNDS * 2):
        rng = random.Random(seed)
        parts = [b"a", b",", b'"', b"\n", b"\r\n", b"\r", b" ", b"\xff", b"a,b\n", b'"a","b"\n']
        data = b"".join(rng.choices(parts, k=rng.randrange(1, 14)))
        width = rng.randrange(1, 3)
        read = read_csv(data, width, rng.randrange(1, 30))
        with monkeypatch.context() as patch:
            patch.setattr(CsvReader, "_parse_well_formed", lambda *_: None)
            assert read == read_csv(data, width, 1000), (seed, data)


def test_json_documents_round_trip_however_they_are_cut():
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        rows = [{"v": random_json(rng)} for _ in range(rng.randrange(5))]
        document = {"before": random_json(rng), "in": {"rows": rows}, "after": random_json(rng)}
        text = json.dumps(document, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        with content_of(text.encode()) as content:
            reader = JsonReader(content, piece_bytes=rng.randrange(5, 60))
            blocks = reader.document("in.rows", FileReport("fuzz"))
            values = [text for block in blocks for text in block.columns["v"].to_pylist()]
        assert [{"v": json.loads(text or "null")} for text in values] == rows, seed


def test_times_agree_with_datetime():
    rng = random.Random(0)
    fields = [
        [rng.randrange(1, 10_000), *(rng.randrange(top) for top in (14, 33, 26, 62))]
        for _ in range(2000)
    ]

    def expected(parts):
        with contextlib.suppress(ValueError):
            return datetime.datetime(*parts)

    texts = pa.array([f"{d}/{m}/{y:04} {h}:{i:02}" for y, m, d, h, i in fields])
    assert SPELLINGS["timestamp_ntz dmy"].read(texts).to_pylist() == list(map(expected, fields))


def ingested(data, name, **options):
    """The rows that ingest would append. A file that it accepts must not fail later."""
    options = IngestOptions(**options)
    with content_of(data, name) as content, scratch_file() as scratch:
        scan = ScannedFile(content, {}, scratch, options, FileReport(name), lambda *_: None)
        schema, [plan] = make_plans(
            [scan], TargetTable("t", {}, "", "_uuid"), None, options, {scan: {}}
        )
        rows = []
        for _, block in scan.spill.blocks():
            batch, faults = convert(block, plan.columns)
            assert (
                not convert(block, [c for c in plan.columns if c.proven])[1].keys() - block.faults
            )
            if not faults and batch.num_columns:
                rows += map(json.loads, encode_batch(JsonFraming(schema), batch).splitlines())
        return rows


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(field) for key, field in value.items() if field is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def test_any_json_value_keeps_its_value():
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        rows = [{"v": random_json(rng)} for _ in range(rng.randrange(1, 3))]
        read = ingested(json.dumps(rows).encode(), "a.json")
        assert without_nulls(read) == without_nulls(rows), seed


def parquet_sample():
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pa.table({"a": [1, 2], "b": [["x"], None]}), buffer)
    return buffer.getvalue()


def avro_sample():
    types = {"a": ["null", "long"], "b": {"type": "array", "items": "string"}}
    fields = [{"name": name, "type": kind} for name, kind in types.items()]
    buffer = io.BytesIO()
    schema = {"type": "record", "name": "R", "fields": fields}
    fastavro.writer(buffer, schema, [{"a": 1, "b": ["x"]}] * 9, sync_marker=b"0123456789abcdef")
    return buffer.getvalue()


SAMPLES = {
    "a.csv": 'Title\n\nid;day;"p q"\n007;13.02.2024 10:00;1,5\n8;NA;"2e3"\n9;;é\n'.encode(),
    "a.jsonl": b'{"a": 1.5e3, "b": {"c": ["\\u00e9"]}}\n{"a": NaN, "t": "2024-01-31T10:00:00Z"}\n',
    "a.json": b'{"ok": [1], "rows": [{"a": "x\\"", "b": [1, {"c": null}]},\n {"a": "2024-01-31"}]}',
    "a.parquet": parquet_sample(),
    "a.avro": avro_sample(),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_file_is_read_or_refused(name):
    refused = 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        data = bytearray(SAMPLES[name])
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(3)] = rng.choices(b'",;\n\r\\[]{}:09e-. \0\xff', k=1)
        try:
            ingested(bytes(data), name, dead_letters=rng.choice([None, "bad"]))
        except RefusedFileError:
            refused += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}: {bytes(data)!r}") from error
    assert 0 < refused < ROUNDS
