"""DuckDB and Spark, which know nothing of newsreel, run the printed definitions."""

import datetime
import decimal
import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import duckdb
import pytest

from newsreel import FragmentSpec, JournalSpec, RecordError
from newsreel.lake.ddl import definition
from newsreel.lake.ddl.layout import MisreadError
from newsreel.programs.tools import java_home
from newsreel.store.fragments import write_fragment
from newsreel.tables.making import ensure_table

BY_DATE = 'date={{ .Spool.FirstAppendTime.Format "2006-01-02" }}'


class EngineError(Exception):
    pass


class DuckDB:
    dialect, quote = "duckdb", '"'
    hex = "hex({})"
    micros = "epoch_us({})"
    json = "{}::VARCHAR"
    first = "{}[1]"

    def __init__(self):
        self.connection = duckdb.connect(config={"autoinstall_known_extensions": False})

    def __call__(self, sql):
        try:
            return json.loads(json.dumps(self.connection.execute(sql).fetchall(), default=str))
        except duckdb.Error as error:
            raise EngineError(str(error)) from None


class Spark:
    dialect, quote = "spark", "`"
    hex = "hex({})"
    micros = "unix_micros({})"
    json = "to_json({})"
    first = "{}[0]"

    def __init__(self, process):
        self.process = process

    def __call__(self, sql):
        print(json.dumps(sql), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        if "error" in answer:
            raise EngineError(answer["error"])
        return answer["rows"]


@pytest.fixture(scope="module", params=["duckdb", pytest.param("spark", marks=pytest.mark.long)])
def engine(request, tmp_path_factory):
    if request.param == "duckdb":
        yield DuckDB()
        return
    folder = tmp_path_factory.mktemp("spark")
    variables = {"JAVA_HOME": str(java_home()), "SPARK_LOCAL_IP": "127.0.0.1"}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("plain_spark.py")],
            cwd=folder,
            env=os.environ | variables | {"PYSPARK_PYTHON": sys.executable},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        yield Spark(process)


@pytest.fixture
def define(engine, command, local):
    def run(table):
        for journal in local.journals(f"table={table}"):
            local.flush(journal.name)
        printed = command(local.url, "tables", "ddl", table, "--dialect", engine.dialect)
        for statement in printed.out.split(";\n")[:-1]:
            engine(statement)
        return printed.err

    return run


def publish(client, table, *rows):
    with client.publisher(f"table={table}") as publisher:
        for row in rows:
            publisher.publish(row)


def test_ingested_files_join_as_they_should(engine, define, command, local, name, tmp_path):
    flights = [(n, ["AA", "UA", "DL"][n % 3], n % 97 - 10) for n in range(600)]
    (tmp_path / "f.csv").write_text(
        "id,carrier,delay\n" + "".join(f"{n},{code},{delay}\n" for n, code, delay in flights)
    )
    (tmp_path / "a.csv").write_text("carrier,name\nAA,American\nUA,United\nDL,Delta\n")
    options = ("--key", "carrier", "--partitions", 4)
    command(local.url, "ingest", tmp_path / "f.csv", "--table", name, *options)
    command(local.url, "ingest", tmp_path / "a.csv", "--table", f"{name}_a")
    define(name)
    define(f"{name}_a")
    names = {"American": "AA", "Delta": "DL", "United": "UA"}
    assert engine(
        f"SELECT name, sum(delay) FROM {name} JOIN {name}_a USING (carrier) "
        "WHERE delay > 60 GROUP BY name ORDER BY name"
    ) == [
        [airline, sum(delay for _, code, delay in flights if code == wanted and delay > 60)]
        for airline, wanted in names.items()
    ]


def test_a_partition_filter_opens_only_its_files(engine, define, local, name, tmp_path):
    store = tmp_path / "it's a=b lake"
    plan = FragmentSpec(stores=[store.as_uri()], path_postfix_template=BY_DATE)
    table = ensure_table(local, name, {"id": "int"}, partitions=2, fragment=plan, flags="O_RDONLY")
    for part, journal in enumerate(table.journal_names):
        for day, codec in enumerate(["GZIP", "ZSTANDARD", "NONE"]):
            row = b'{"id":%d%d}\n' % (part + 1, day)
            span = (day * len(row), (day + 1) * len(row))
            postfix = f"date=2024-01-0{day + 1}"
            write_fragment(str(store), journal, *span, codec, postfix, lambda row=row: [row])
    define(name)
    assert engine(f"SELECT * FROM {name} ORDER BY id") == [
        [10 * (part + 1) + day, f"00{part}", f"2024-01-0{day + 1}"]
        for part in range(2)
        for day in range(3)
    ]
    for file in (store / name).rglob("0000*"):
        if not file.match("part=001/date=2024-01-02/*"):
            file.write_bytes(b"{" * file.stat().st_size)
    assert engine(f"SELECT id FROM {name} WHERE part = '001' AND date = '2024-01-02'") == [[21]]
    with pytest.raises(EngineError):
        engine(f"SELECT id FROM {name} WHERE part = '001'")


@pytest.mark.parametrize("framing", ["jsonl", "csv"])
def test_values_and_odd_names_survive(engine, define, local, name, framing):
    odd = "a b'c\"d`e\\f); --é"
    schema = {"id": "int", odd: "string", "select": "bigint", "x": "double", "ok": "boolean"}
    schema |= {"price": "decimal(38,9)", "day": "date", "wall": "timestamp_ntz"}
    schema |= {"t": "timestamp", "raw": "binary"}
    ensure_table(local, name, {"id": "int"}, content_type=framing)
    publish(local, name, {"id": 0})
    ensure_table(local, name, schema)
    texts = ['two\nlines, "quoted" \\ é\r\n', "", " \\N ", "null"]
    price = "12345678901234567890.123456789"
    wall = datetime.datetime(2024, 2, 29, 1, 2, 3, 456789)
    moment = wall.replace(tzinfo=datetime.UTC)
    values = {"select": 2**63 - 1, "x": float("-inf"), "ok": True, "day": wall.date()}
    values |= {"price": decimal.Decimal(price), "wall": wall, "t": moment, "raw": b"\0\xff"}
    publish(local, name, *({"id": n, odd: text} | values for n, text in enumerate(texts, 1)))
    notes = define(name)

    def quoted(column):
        return engine.quote + column.replace(engine.quote, engine.quote * 2) + engine.quote

    assert engine(f"SELECT {quoted(odd)} FROM {name} ORDER BY id") == [[t] for t in [None, *texts]]
    raw = engine.hex.format("unbase64(raw)" if "unbase64" in notes else "raw")
    columns = f"{quoted('select')}, x, ok, price, day, wall, {engine.micros.format('t')}, {raw}"
    micros = int(moment.timestamp()) * 10**6 + wall.microsecond
    assert engine(f"SELECT {columns} FROM {name} WHERE id < 2 ORDER BY id") == [
        [None] * 8,
        [2**63 - 1, float("-inf"), True, price, "2024-02-29", str(wall), micros, "00FF"],
    ]


def test_nested_values_survive(engine, define, local, name):
    schema = {"a": "array<struct<`it's`:int>>", "m": "map<string,float>", "j": "json"}
    ensure_table(local, name, schema)
    rows = [{"a": [{"it's": 7}], "m": {"k": 0.5}, "j": value} for value in ("1", {"b": [1]})]
    publish(local, name, *rows)
    define(name)
    field = f"{engine.first.format('a')}.{engine.quote}it's{engine.quote}"
    found = engine(f"SELECT {field}, m['k'], {engine.json.format('j')} FROM {name}")
    assert sorted(found) == [[7, 0.5, '"1"'], [7, 0.5, '{"b":[1]}']]


@pytest.mark.parametrize(
    ("folder", "column"), [("part-00{}", "id"), ("part=00{}", "date")], ids=["plain", "clashing"]
)
def test_folders_that_are_no_partitions_lose_no_row(engine, define, local, name, folder, column):
    plan = FragmentSpec(path_postfix_template=BY_DATE)
    for part in range(2):
        journal = f"{name}/{folder.format(part)}"
        local.apply(JournalSpec(journal, {"table": name}, fragment=plan))
        local.append(journal, json.dumps({column: part}).encode() + b"\n")
    define(name)
    assert engine(f"SELECT {column} FROM {name} ORDER BY 1") == [[0], [1]]


@pytest.mark.parametrize("column", ["_p", "a-b", "7"])
def test_no_folder_replaces_a_column(engine, define, command, local, name, column):
    plan = FragmentSpec(path_postfix_template=f"{column}=5")
    ensure_table(local, name, {column: "int"}, fragment=plan)
    publish(local, name, {column: 1})
    if (engine.dialect, column) == ("spark", "_p"):
        printed = command(local.url, "tables", "ddl", name, "--dialect", "spark", fails=True)
        assert "would skip the folder" in printed.err
        return
    define(name)
    assert engine(f"SELECT {engine.quote}{column}{engine.quote} FROM {name}") == [[1]]


@pytest.mark.parametrize("framing", ["jsonl", "csv"])
def test_keys_and_headers_are_no_columns(engine, define, local, name, framing):
    ensure_table(local, name, {"id": "int", "note": "string"}, content_type=framing)
    with local.publisher(f"table={name}") as publisher:
        publisher.publish({"id": 1, "note": "a"})
        publisher.publish({"id": 2}, key="k", headers={"id": '"3",\n'})
    define(name)
    assert [row[:-1] for row in engine(f"SELECT * FROM {name} ORDER BY 1")] == [[1, "a"], [2, None]]


def test_no_writer_puts_a_key_in_the_place_of_a_column_that_is_there(local, name):
    ensure_table(local, name, {"id": "int"}, content_type="csv")
    with local.publisher(f"table={name}", refresh_seconds=3600) as publisher:
        local.alter_table(name, add={"note": "string"})
        publisher.publish({"id": 1}, key="k")
    journal = f"{name}/part=000"
    row = b"".join(chunk.data for chunk in local.read(journal))
    assert row.startswith(b"1,, _newsreel:")
    with pytest.raises(RecordError, match="Give all 2 fields"):
        local.append(journal, row.replace(b",,", b","))


def test_a_key_in_the_place_of_a_later_column_is_refused(local, name):
    ensure_table(local, name, {"id": "int"}, content_type="csv")
    publish(local, name, {"id": 0})
    for column, outcome in (
        ("a", nullcontext()),
        ("b", pytest.raises(MisreadError, match="later")),
    ):
        local.alter_table(name, add={column: "string"})
        with local.publisher(f"table={name}") as publisher:
            publisher.publish({"id": 1}, key="k")
        with outcome:
            definition.define(local, name, "spark")


@pytest.mark.parametrize("framing", ["jsonl", "csv"])
def test_old_rows_follow_their_columns(engine, define, local, name, framing):
    schema = {"id": "int", "city": "string", "a": "int", "b": "float", "day": "date", "z": "int"}
    ensure_table(local, name, schema, content_type=framing, partitions=2)
    publish(local, name, {"id": 1, "city": "Oslo", "a": 7, "b": 0.1, "day": "2024-01-02", "z": 9})
    widen = {"a": "decimal(12,1)", "b": "double", "day": "timestamp_ntz"}
    local.alter_table(
        name, rename={"a": "b", "b": "a", "id": "ID"}, drop=("city", "z"), widen=widen
    )
    publish(local, name, {"ID": 2, "b": 1.5, "a": 2.5})
    local.alter_table(name, add={"city": "int"}, rename={"day": "it's"})
    publish(local, name, {"ID": 3, "city": 30, "it's": "2024-01-03T04:00:00"})
    define(name)
    assert [row[:-1] for row in engine(f"SELECT * FROM {name} ORDER BY 1")] == [
        [1, "7.0", 0.1, "2024-01-02 00:00:00", None],
        [2, "1.5", 2.5, None, None],
        [3, None, None, "2024-01-03 04:00:00", 30],
    ]
    found = engine(f"SELECT id, a FROM {name} WHERE (b = 7 OR city = 30) AND part < '2' ORDER BY 1")
    assert found == [[1, 0.1], [3, None]]
