"""Any number or time, through any door, comes back equal or is refused."""

import contextlib
import dataclasses
import datetime
import io
import json
import math
import random
import struct
import time
import uuid
import zoneinfo
from decimal import Decimal
from fractions import Fraction
from typing import Any

import fastavro
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import newsreel
from newsreel.formats.arrow.codec import decode_batch
from newsreel.formats.framing import framing_for
from newsreel.formats.json.rows import JsonFraming
from newsreel.ingest import ingest

SEED = 1
FRAMINGS = ["jsonl", "csv", "protobuf", "avro"]
NUMBER_TYPES = ["int", "bigint", "float", "double", "decimal(20,4)"]
TIME_TYPES = ["date", "timestamp", "timestamp_ntz"]
EPOCH = datetime.datetime(1970, 1, 1)
MICROSECOND = datetime.timedelta(microseconds=1)
ZONES = [
    datetime.UTC,
    datetime.timezone(datetime.timedelta(hours=-3, minutes=-30)),
    datetime.timezone(datetime.timedelta(seconds=1172)),
    datetime.timezone(datetime.timedelta(seconds=-52)),
    zoneinfo.ZoneInfo("Africa/Monrovia"),
]


@dataclasses.dataclass
class Row:
    id: int
    v: Any


@pytest.fixture(scope="module")
def client(newsreel_broker):
    with pytest.MonkeyPatch.context() as patch, newsreel.connect(newsreel_broker.url) as client:
        patch.setenv("TZ", "Asia/Kathmandu")
        time.tzset()
        yield client
    time.tzset()


def numbers(r):
    """Each with the exact value that must come back, if it is taken."""
    values = [0, -0.0, 0.1, 0.1 + 0.2, 1e-60, 5e-324, 1e300, 2**24 + 1, 2**53 + 1, 2**63, 2**64 - 1]
    values += [Decimal(text) for text in ("1e400", "1e-400", "1.00005", "9007199254740993.0")]
    for _ in range(6):
        values += [
            r.getrandbits(r.choice([20, 30, 54, 63, 70])) * r.choice([-1, 1]),
            round(r.uniform(-1000, 1000), r.randint(0, 7)),
            struct.unpack("f", struct.pack("f", r.random()))[0],
            Decimal(f"{r.getrandbits(r.choice([10, 40]))}e-{r.randint(1, 6)}"),
            Decimal(f"{r.getrandbits(90)}e-{r.randint(1, 28)}"),
        ]
    return [(value, Decimal(str(value))) for value in values]


def times(r):
    """Each with its nanoseconds since 1970, and whether it has a zone."""
    for _ in range(12):
        step = r.choice([1, 100, 1000, 10**9, 86400 * 10**9])
        ticks = r.randint(-(2**61), 2**61) // step * step
        text = str(np.datetime64(ticks, "ns"))
        for value in (text, np.datetime64(ticks, "ns"), pd.Timestamp(ticks)):
            yield value, (ticks, False)
        for value in (text + "Z", pd.Timestamp(ticks, tz="Europe/Oslo").tz_convert("UTC")):
            yield value, (ticks, True)
        moment = EPOCH + ticks // 1000 * MICROSECOND
        zoned = moment.replace(tzinfo=datetime.UTC).astimezone(r.choice(ZONES))
        yield moment, (ticks // 1000 * 1000, False)
        yield zoned, (ticks // 1000 * 1000, True)
        yield zoned.isoformat(), (ticks // 1000 * 1000, True)
        yield moment.date(), (ticks - ticks % (86400 * 10**9), False)


def offers(kind):
    r = random.Random(f"{SEED} {kind}")
    return numbers(r) if kind in NUMBER_TYPES else list(times(r))


def framing_of(client, name):
    return framing_for(client.journal(f"{name}/part=000").spec)


def read_back(client, name):
    data = b"".join(chunk.data for chunk in client.read(f"{name}/part=000"))
    return decode_batch(framing_of(client, name), data, journal=name, offset=0).take()


def is_equal(kind, read, exact):
    if kind in TIME_TYPES:
        moment = datetime.datetime.fromisoformat(str(read))
        is_zoned = moment.tzinfo is not None
        since = moment - EPOCH.replace(tzinfo=datetime.UTC if is_zoned else None)
        return (since // MICROSECOND * 1000, is_zoned) == exact
    if isinstance(read, float):
        shortest = str(np.float32(read)) if kind == "float" else repr(read)
        same_sign = math.copysign(1, read) == math.copysign(1, exact)
        return same_sign and exact in (Decimal(shortest), Decimal(repr(read)), Decimal(read))
    return read == exact


def spelled(value):
    is_time = isinstance(value, str | datetime.date | np.datetime64)
    return json.dumps(str(value).replace(" ", "T")) if is_time else str(value)


def publish_rows(client, name, values, nest, folder):
    with client.publisher(f"table={name}") as publisher:
        for at, value in enumerate(values):
            with contextlib.suppress(newsreel.RecordError):
                publisher.publish(Row(at, nest(value)) if at % 3 else {"id": at, "v": nest(value)})


def publish_frames(client, name, values, nest, folder):
    with client.publisher(f"table={name}") as publisher:
        for at, value in enumerate(values):
            column = pd.Series([nest(value)], dtype=object if at % 2 else None)
            with contextlib.suppress(newsreel.InvalidInputError):
                publisher.publish_batch(pd.DataFrame({"id": [at], "v": column}))


def json_line(at, value, nest):
    return json.dumps({"id": at, "v": nest("?")}).replace('"?"', spelled(value)) + "\n"


def append_lines(client, name, values, nest, folder):
    is_json = isinstance(framing_of(client, name), JsonFraming)
    for at, value in enumerate(values):
        line = json_line(at, value, nest) if is_json else f"{at},{spelled(value)}\n"
        with contextlib.suppress(newsreel.RecordError):
            client.append(f"{name}/part=000", line.encode())


def ingest_files(client, name, contents, folder):
    for at, content in enumerate(contents):
        (folder / f"{name}-{at}").write_bytes(content)
    types = {"v": client.table(name).schema["v"]}
    ingest(client, folder / f"{name}-*", name, types=types, bad_records="skip")


def ingest_csv(client, name, values, nest, folder):
    lines = [f"{at},{spelled(value).strip(chr(34))}\n" for at, value in enumerate(values)]
    ingest_files(client, name, ["".join(["id,v\n", *lines]).encode()], folder)


def ingest_json(client, name, values, nest, folder):
    lines = [json_line(at, value, nest) for at, value in enumerate(values)]
    ingest_files(client, name, ["".join(lines).encode()], folder)


def by_arrow_type(values):
    """Those that Arrow holds exactly."""
    groups = {}
    for at, value in enumerate(values):
        if isinstance(value, np.datetime64 | pd.Timestamp):
            value = pd.Timestamp(value)
            kind = pa.timestamp("ns", value.tz)
        elif isinstance(value, Decimal):
            kind = pa.decimal128(38, 28 if value < 10**10 else 10)
        else:
            kind = {int: pa.int64(), float: pa.float64(), datetime.date: pa.date32()}.get(
                type(value)
            )
        with contextlib.suppress(ValueError, OverflowError):
            if kind is not None:
                cell = pa.scalar(value, kind)
                groups.setdefault(kind, {})[at] = cell
    return groups


def ingest_parquet(client, name, values, nest, folder):
    contents = []
    for cells in by_arrow_type(values).values():
        column = pa.array(cells.values())
        if nest(0):
            column = pa.ListArray.from_arrays(range(len(column) + 1), column)
        pyarrow.parquet.write_table(pa.table({"id": list(cells), "v": column}), out := io.BytesIO())
        contents.append(out.getvalue())
    ingest_files(client, name, contents, folder)


def ingest_avro(client, name, values, nest, folder):
    kinds = {
        pa.int64(): "long",
        pa.float64(): "double",
        pa.date32(): {"type": "int", "logicalType": "date"},
        pa.timestamp("ns"): {"type": "long", "logicalType": "local-timestamp-nanos"},
        pa.timestamp("ns", "UTC"): {"type": "long", "logicalType": "timestamp-nanos"},
    }
    contents = []
    for arrow, cells in by_arrow_type(values).items():
        kind = kinds.get(arrow) or {
            "type": "bytes",
            "logicalType": "decimal",
            "precision": arrow.precision,
            "scale": arrow.scale,
        }
        kind = {"type": "array", "items": kind} if nest(0) else kind
        fields = [{"name": "id", "type": "long"}, {"name": "v", "type": kind}]
        rows = [
            {"id": at, "v": nest(cell.value if pa.types.is_temporal(arrow) else cell.as_py())}
            for at, cell in cells.items()
        ]
        fastavro.writer(
            out := io.BytesIO(), {"type": "record", "name": "R", "fields": fields}, rows
        )
        contents.append(out.getvalue())
    ingest_files(client, name, contents, folder)


DOORS = [
    *((door, framing, False) for door in (publish_rows, publish_frames) for framing in FRAMINGS),
    *((door, "jsonl", True) for door in (publish_rows, publish_frames)),
    (append_lines, "csv", False),
    (ingest_csv, "protobuf", False),
    *(
        (door, "jsonl", is_nested)
        for door in (append_lines, ingest_json, ingest_parquet, ingest_avro)
        for is_nested in (False, True)
    ),
]


@pytest.mark.parametrize(("door", "framing", "is_nested"), DOORS)
def test_a_value_comes_back_equal_or_is_refused(client, tmp_path, door, framing, is_nested):
    nest = (lambda value: [value]) if is_nested else (lambda value: value)
    for kind in NUMBER_TYPES + TIME_TYPES:
        name, offered = f"t{uuid.uuid4().hex[:12]}", offers(kind)
        schema = {"id": "bigint", "v": f"array<{kind}>" if is_nested else kind}
        client.create_table(name, schema=schema, framing=framing)
        door(client, name, [value for value, _ in offered], nest, tmp_path)
        rows = read_back(client, name).to_pylist()
        assert 0 < len(rows) < len(offered), kind
        for row in rows:
            value, exact = offered[row["id"]]
            assert is_equal(kind, row["v"][0] if is_nested else row["v"], exact), (kind, value, row)


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_table_with_no_schema_keeps_every_value(client, in_transaction):
    offered = offers("double") + offers("timestamp")
    name = f"t{uuid.uuid4().hex[:12]}"
    client.create_table(name)
    with (
        client.publisher(f"table={name}") as publisher,
        publisher.transaction() if in_transaction else contextlib.nullcontext(publisher) as to,
    ):
        for at, (value, _) in enumerate(offered):
            to.publish({"v": [value]} if at % 2 else {"v": value})
    lines = b"".join(chunk.data for chunk in client.read(f"{name}/part=000")).splitlines()
    for line, (value, exact) in zip(lines[: len(offered)], offered, strict=True):
        read = json.loads(line, parse_float=Decimal)["v"]
        read = read[0] if isinstance(read, list) else read
        if isinstance(value, str):
            assert read == value
        elif isinstance(exact, tuple):
            assert (pd.Timestamp(read).value, pd.Timestamp(read).tz is not None) == exact, value
        else:
            assert read == exact


@pytest.mark.parametrize("framing", FRAMINGS)
def test_what_a_publisher_takes_and_what_its_refusals_say(client, framing):
    name = f"t{uuid.uuid4().hex[:12]}"
    schema = {"f": "float", "d": "double", "t": "timestamp_ntz"}
    client.create_table(name, schema=schema, framing=framing)
    fine = pd.Timestamp("2024-01-01T10:00:00.123456789")
    refused = [
        ("f", 0.1 + 0.2, "would round 0.30000000000000004.*double.*numpy.float32"),
        ("d", Decimal("0.12345678901234567891"), "would round.*decimal"),
        ("d", Fraction(1, 3), "would round"),
        ("d", np.datetime64(5, "ns"), "takes double"),
        ("t", fine, "has nanoseconds.*isoformat.*bigint.*floor"),
        ("t", "2024-01-01T10:30.5", "takes timestamp_ntz"),
        ("t", "2024-01-01+02:00", "takes timestamp_ntz"),
        ("t", "2016-12-31T23:59:60", "leap second"),
    ]
    with client.publisher(f"table={name}") as publisher:
        for column, value, words in refused:
            with pytest.raises(newsreel.RecordError, match=words):
                publisher.publish({column: value})
        with pytest.raises(newsreel.RecordError, match=r"has nanoseconds.*floor_temporal"):
            publisher.publish_batch(pd.DataFrame({"t": [fine]}))
        publisher.publish({"f": 0.1, "d": Decimal("0.10000000000000001"), "t": fine.floor("us")})
        publisher.publish({"f": np.float32(0.1 + 0.2), "d": -0.0, "t": pd.NaT})
    assert repr(read_back(client, name).to_pydict()) == repr(
        {
            "f": np.float32([0.1, 0.3]).tolist(),
            "d": [0.1, -0.0],
            "t": [datetime.datetime(2024, 1, 1, 10, 0, 0, 123456), None],
        }
    )
