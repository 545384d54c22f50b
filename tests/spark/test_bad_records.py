"""One table of bad records, through every reader. It lies here to share this folder's JVM."""

import json
import logging
import re
import subprocess
import sys

import pyarrow.dataset
import pytest

import newsreel
import newsreel.spark
from newsreel.consumer import Application, JSONFile
from newsreel.export import export
from newsreel.ingest import RefusedFileError, ingest
from newsreel.spark.jvm.errors import plain_errors
from newsreel.testing import Runner, ShardFailedError, wait_until
from tests.spark.support import ids, make_table, read_table
from tests.support.journals import append_unchecked

SCHEMA = {"id": "bigint", "day": "date"}
LINES = [
    b'{"id":1,"day":"2024-01-31"}\n',
    b'{"id":2,\n',
    b'{"id":3}\n',
    b'{"id":"four"}\n',
    b'{"id":5,"day":"soon"}\n',  # Bad also for those who read only `id`.
    b'{"id":6,"day":"\xff"}\n',
    b"7\n",
    b'{"id":8,"day":null}\n',
]
GOOD, BAD = [1, 3, 8], [1, 3, 4, 5, 6]
OFFSETS = [len(b"".join(LINES[:index])) for index in BAD]


@pytest.fixture(scope="module")
def client(newsreel_broker):
    with newsreel.connect(newsreel_broker.url) as client:
        yield client


@pytest.fixture(autouse=True)
def journal(client, name):
    """Its first lines are in a stored file, and the rest only with the broker."""
    [journal] = make_table(client, name, SCHEMA)
    append_unchecked(client, journal, b"".join(LINES[:5]))
    client.flush(journal)
    append_unchecked(client, journal, b"".join(LINES[5:]))
    return journal


@pytest.fixture
def logged(caplog, journal):
    """The offsets that the log has named since the last call."""

    def offsets():
        found = re.findall(rf"skipped the record at offset (\d+) of '{journal}': \S", caplog.text)
        caplog.clear()
        return list(map(int, found))

    caplog.set_level(logging.WARNING)
    return offsets


def stops(journal):
    return pytest.raises(newsreel.BadRecordError, match=stop_message(journal))


def stop_message(journal):
    return f"offset {OFFSETS[0]} of '{journal}': .* --bad-records skip"


@pytest.mark.parametrize("arrow", [False, True], ids=["messages", "arrow"])
def test_subscribe(client, name, journal, logged, arrow):
    def read(**options):
        with client.subscribe(f"table={name}", follow=False, **options) as subscription:
            if not arrow:
                return [one.value["id"] for one in subscription], subscription.skipped
            rows = [row for batch in subscription.arrow(["id"]) for row in batch.to_pylist()]
            assert all(list(row) == ["id"] for row in rows)
            return ids(rows), subscription.skipped

    with stops(journal):
        read()
    assert (read(bad_records="skip"), logged()) == ((GOOD, 5), OFFSETS)
    taken = []
    assert (read(on_bad=taken.append), logged()) == ((GOOD, 5), [])
    assert [(bad.offset, bad.data) for bad in taken] == [
        (offset, LINES[index]) for offset, index in zip(OFFSETS, BAD, strict=True)
    ]


@pytest.mark.parametrize("flags", [["--bad-records", "skip"], ["--skip-bad"]])
def test_journals_read(newsreel_broker, journal, flags):
    def read(*flags):
        words = ["-m", "newsreel", "journals", "read", journal, "--broker", newsreel_broker.url]
        return subprocess.run([sys.executable, *words, *flags], capture_output=True, text=True)

    assert re.search(stop_message(journal), read("--bad-records", "stop").stderr)
    printed = read(*flags)
    assert ids(map(json.loads, printed.stdout.splitlines())) == GOOD
    assert list(map(int, re.findall(r"record at offset (\d+)", printed.stderr))) == OFFSETS
    assert printed.stderr.endswith("warning: skipped 5 bad records.\n")


def test_sql(command, name, journal, logged, caplog):
    refusal = command("sql", f"SELECT id FROM {name}", fails=True).err
    assert re.search(stop_message(journal), refusal)
    query = f"SELECT count(*), sum(id) FROM (SELECT id FROM {name} LIMIT 5)"
    assert command("sql", query, "-o", "csv", "--bad-records", "skip").out.endswith("\n3,12\n")
    assert f"skipped 5 bad records of '{name}'" in caplog.text
    assert logged() == OFFSETS


def test_spark(spark, client, name, journal, logged):
    with stops(journal), plain_errors():
        newsreel.spark.table(spark, name).collect()
    frame = newsreel.spark.table(spark, name, bad_records="skip")
    assert (ids(frame.collect()), logged()) == (GOOD, OFFSETS)
    assert (ids(read_table(client, name, badRecords="skip")), logged()) == (GOOD, OFFSETS)
    kept = read_table(client, name, badRecords="keep")
    assert [row["_offset"] for row in kept if row["_reason"]] == OFFSETS


def test_export(command, client, name, journal, logged, tmp_path):
    def exported(folder):
        return ids(pyarrow.dataset.dataset(tmp_path / folder).to_table().to_pylist())

    with stops(journal):
        export(client, name, tmp_path / "a")
    assert export(client, name, tmp_path / "a", bad_records="skip").skipped == 5
    assert (exported("a"), logged()) == (GOOD, OFFSETS)
    for folder, flags in {"b": ["--bad-records", "skip"], "c": ["--skip-bad"]}.items():
        assert "skipped 5 bad" in command("tables", "export", name, tmp_path / folder, *flags).err
        assert (exported(folder), logged()) == (GOOD, OFFSETS)


@pytest.mark.parametrize(
    "flags", ["--bad-records=skip", "--dead-letters=@_dead_letters", "--bad-rows=@_dead_letters"]
)
def test_ingest(command, client, name, tmp_path, flags):
    (path := tmp_path / "in.jsonl").write_bytes(b"".join(LINES))
    make_table(client, copy := f"{name}copy", SCHEMA)
    with pytest.raises(RefusedFileError, match=r"line 2, .* --bad-records skip"):
        ingest(client, path, copy, encoding="utf-8")
    printed = command("ingest", path, "--table", copy, "--encoding=utf-8", flags.replace("@", copy))
    assert f"5 bad records set aside in {copy}_dead_letters" in printed.out
    assert ids(read_table(client, copy)) == GOOD
    assert [row["line"] - 1 for row in read_table(client, f"{copy}_dead_letters")] == BAD


class Messages(Application):
    store = JSONFile()

    def consume(self, shard, messages):
        shard.db.setdefault("ids", []).extend(one.value["id"] for one in messages)


class Batches(Application):
    store, columns = JSONFile(), ("id",)

    def consume_arrow(self, shard, batch):
        shard.db.setdefault("ids", []).extend(batch["id"].to_pylist())


@pytest.mark.parametrize("base", [Messages, Batches])
def test_consumers(client, name, logged, base):
    def consume(suffix, **settings):
        settings |= {"name": name + suffix, "sources": f"table={name}"}
        with Runner(type("App", (base,), settings), client.url) as runner:
            runner.catch_up()
            [shard] = runner._consumer.host.local_shards.values()
            wait_until(lambda: shard.counters.bad_records == 5, what="the count")
            return list(runner.read(lambda shard: shard.db["ids"]).values())

    with pytest.raises(ShardFailedError, match=f'offset {OFFSETS[0]}: .* `bad_records = "skip"`'):
        consume("a")
    assert (consume("b", bad_records="skip"), logged()) == ([GOOD], OFFSETS)
    assert consume("c", dead_letters=f"table={name}dead") == [GOOD]
    assert [row["offset"] for row in read_table(client, f"{name}dead")] == OFFSETS


def test_a_wrong_or_contradicted_value_is_refused(client, name, tmp_path):
    def consume(**settings):
        Runner(type("App", (Messages,), {"sources": f"table={name}", **settings}), client.url)

    readers = [
        (lambda **given: client.subscribe(f"table={name}", **given), {"on_bad": print}),
        (lambda **given: export(client, name, tmp_path / "x", **given), {"on_bad": print}),
        (lambda **given: ingest(client, "in.csv", name, **given), {"dead_letters": "dead"}),
        (consume, {"dead_letters": "table=dead"}),
    ]
    for read, taker in readers:
        with pytest.raises(newsreel.InvalidInputError, match="stop or skip, not 'drop'"):
            read(bad_records="drop")
        with pytest.raises(newsreel.InvalidInputError, match="would get none"):
            read(bad_records="stop", **taker)
