"""`newsreel run`, on the tests' shared Spark. In these pipelines, @ is a prefix of the test's."""

import fcntl
import itertools
import os
import shutil
import signal
import threading

import pytest

from newsreel.client.blocking import inner
from newsreel.client.tables import find_table
from newsreel.spark import SparkError
from newsreel.spark.pipeline.running import streams
from newsreel.spark.pipeline.running.output import QueryOutput
from newsreel.spark.sink.commit_log import CommitLog
from newsreel.tables.operations import delete_table
from newsreel.tables.pipeline_status import pipeline_statuses
from newsreel.testing import wait_until
from tests.spark.support import ids, lines, make_table, read_table
from tests.support.journals import append_unchecked


def test_each_run_handles_only_new_input(run, client, name, tmp_path):
    tables = """
        "@totals":
          partitions: 2
          sql: SELECT city, count(*) AS rides, sum(km) AS km FROM @long GROUP BY city
        "@long": {python: "steps.py:long", from: "@rides", key: city}
        "@rides": {files: "rides-*.csv", key: station, partitions: 2}
        "@stations": {selector: "table=@places"}
    """
    (tmp_path / "steps.py").write_text(
        "from pyspark.sql.functions import udf\n"
        "def shout(text): return text.upper()\n"
        f"def long({name}rides, {name}stations):\n"
        f"    joined = {name}rides.where('km > 1').join({name}stations, 'station')\n"
        "    return joined.select(udf(shout)('city').alias('city'), 'km')\n"
    )
    [places] = make_table(client, f"{name}places", {"station": "string", "city": "string"})
    client.append(places, b'{"station":"a","city":"Oslo"}\n{"station":"b","city":"Bergen"}\n')
    (tmp_path / "rides-1.csv").write_text("station,km\na,5\nb,7\na,1\n")
    assert run(tables) == ["@rides 3 3", "@long 3 2", "@totals 2 2"]
    assert run(tables) == ["@rides 0 0", "@long 0 0", "@totals 0 0"]

    (tmp_path / "rides-2.csv").write_text("station,km\na,10\n")
    assert run(tables) == ["@rides 1 1", "@long 1 1", "@totals 1 1"]
    assert sorted(tuple(row.values()) for row in read_table(client, f"{name}totals")) == [
        ("BERGEN", 1, 7),
        ("OSLO", 2, 15),
    ]
    keys = [find_table(client, name + table).key for table in ("rides", "long", "totals")]
    assert keys == ["station", "city", None]


def test_a_changed_query_or_lost_checkpoint_is_the_users_choice(run, client, name, newsreel_broker):
    def tables(factor, more=""):
        return f'"@out": {{sql: "SELECT {factor} * id AS id FROM @"{more}}}'

    [journal] = make_table(client, name)
    client.append(journal, lines([1]))
    assert run(tables(1)) == ["@out 1 1"]
    client.append(journal, lines([2]))

    refusal = run(tables(10), fails=True)
    assert "p.yaml:2: tables.@out: the query of '@out' changed" in refusal
    assert "--rebuild @out" in refusal
    assert "partitions" in run(tables(1, ", partitions: 2"), "--keep", "@out", fails=True)
    assert run(tables(10), "--keep", "@out") == ["@out 1 1"]
    assert run(tables(" 10 /* times */ ")) == ["@out 0 0"]

    checkpoints = newsreel_broker.store / ".newsreel/checkpoints" / f"{name}out"
    with (checkpoints / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another run is computing '@out'" in run(tables(10), fails=True)
    (checkpoints / "build=1/offsets/1").unlink()
    assert "checkpoint of '@out' is missing" in run(tables(10), fails=True)
    shutil.rmtree(checkpoints)
    assert "checkpoint of '@out' is missing" in run(tables(10), fails=True)
    assert ids(read_table(client, f"{name}out")) == [1, 20]

    assert run(tables(10), "--rebuild", "@out", "--dry-run") == ["@", "└─ @out to be rebuilt"]
    assert run(tables(10, ", partitions: 2"), "--rebuild", "@out") == ["@out 2 2"]
    assert ids(read_table(client, f"{name}out")) == [10, 20]


@pytest.mark.parametrize("register", ["checkpoint-version", "log-version"])
def test_a_later_releases_table_is_neither_continued_nor_rebuilt(run, client, name, register):
    make_table(client, name)
    log = CommitLog(client, f"pipelines/{name}out")
    log.set_registers({})
    end = client.append(log.journal, b"{}\n", set_registers={register: "2"}).end
    for flags in ([], ["--rebuild", "@out"]):
        assert "Upgrade newsreel" in run('"@out": {sql: SELECT * FROM @}', *flags, fails=True)
    assert client.head(log.journal).offset == end


def test_a_table_is_not_continued_over_another_of_its_name(run, client, name):
    def delete(table):
        inner(client).call(delete_table, table)

    tables, out = '"@out": {sql: SELECT * FROM @ WHERE id > 1}', f"{name}out"
    [journal] = make_table(client, name)
    client.append(journal, lines([1]))
    run(tables)
    delete(name)
    [journal] = make_table(client, name)
    client.append(journal, lines([1]))
    assert "deleted" in run(tables, fails=True)

    delete(out)
    [journal] = make_table(client, out)
    client.append(journal, lines([7]))
    assert out not in [one.table for one in inner(client).call(pipeline_statuses)]
    assert "rows that no pipeline wrote" in run(tables, "--rebuild", "@out", fails=True)
    assert ids(read_table(client, out)) == [7]


@pytest.mark.long
def test_a_deleted_table_is_computed_again_with_those_that_read_it(run, client, name):
    tables = """
        "@copy": {sql: SELECT * FROM @}
        "@total": {sql: SELECT sum(id) AS id FROM @copy}
    """
    [journal] = make_table(client, name)
    client.append(journal, lines([1, 2]))
    run(tables)
    client.delete(f"{name}copy/part=000")
    assert run(tables) == ["@copy 2 2", "@total 2 1"]
    assert ids(read_table(client, f"{name}copy")) == [1, 2]
    assert ids(read_table(client, f"{name}total")) == [3]


def test_follow_handles_new_rows_and_changed_static_tables(run, client, name, monkeypatch):
    [journal], [wanted] = make_table(client, name), make_table(client, f"{name}wanted")
    client.append(wanted, lines([1, 2]))
    client.append(journal, lines([1]))
    starts, start = [], streams.QueryStream._start
    monkeypatch.setattr(
        streams.QueryStream, "_start", lambda s, **how: start(s, **how) or starts.append(s)
    )

    def feed():
        try:
            wait_until(lambda: len(starts) == 2, 120)
            client.append(wanted, lines([3]))
            client.append(journal, lines([2, 3, 4]))
            wait_until(lambda: starts[-1].tally.rows_in >= 4, 120)
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    feeder = threading.Thread(target=feed)
    feeder.start()
    report = run('"@out": {from: "@", sql: SELECT id FROM @ JOIN @wanted USING (id)}', "--follow")
    feeder.join()
    assert report == ["@out 4 3"]
    assert ids(read_table(client, f"{name}out")) == [1, 2, 3]


def test_a_bad_record_stops_a_run_and_is_named(run, client, name):
    [journal] = make_table(client, name)
    append_unchecked(client, journal, lines([1]) + b'{"id": "two"}\n')
    refusal = run('"@out": {sql: SELECT * FROM @}', fails=True)
    assert refusal.startswith("error: p.yaml:2: tables.@out: cannot read the record at offset 9 of")
    assert read_table(client, f"{name}out") == []


@pytest.mark.long
def test_odd_column_names_are_written_and_a_failed_batch_gets_a_sentence(run, client, name):
    tables = '"@out": {sql: "SELECT 6 div id AS `x.y`, id AS `a``b`, -id FROM @"}'
    [journal] = make_table(client, name)
    client.append(journal, lines([2]))
    assert run(tables) == ["@out 1 1"]
    assert read_table(client, f"{name}out") == [{"x.y": 3, "a`b": 2, "(- id)": -2}]

    client.append(journal, lines([0]))
    refusal = run(tables, fails=True)
    assert refusal.startswith("error: p.yaml:2: tables.@out: [DIVIDE_BY_ZERO] Division by zero.")
    assert len(refusal.splitlines()) <= 6


@pytest.mark.parametrize(
    ("sql", "key"),
    [
        ("SELECT id FROM @ WHERE id > (SELECT max(id) FROM range(3))", ""),
        ("SELECT count(*) n FROM @", "one row"),
        ("SELECT count(*) n, id % 2 AS odd, t FROM @ GROUP BY t, odd", "latest per odd, t"),
        (
            "WITH c AS (SELECT id, count(*) n FROM @ GROUP BY ALL) SELECT n + 1 m, id k FROM c",
            "latest per k",
        ),
        ("SELECT window.start, count(*) n FROM @ GROUP BY window(t, '1 hour')", "latest per start"),
        ("SELECT DISTINCT id FROM @", "latest per id"),
    ],
)
def test_an_aggregates_key_is_what_it_groups_by(run, client, name, sql, key):
    make_table(client, name, {"id": "bigint", "t": "timestamp"})
    assert run(f'"@out": {{sql: "{sql}"}}', "--dry-run") == ["@", f"└─ @out {key}".strip()]
    assert client.journals(f"table={name}out") == []


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("sql: SELECT * FROM @inn", "4: tables.@out.sql: there is no table '@inn'. Did you mean"),
        ("sql: SELECT 1\n  from: '@inn'", "5: tables.@out.from: there is no table '@inn'"),
        ("sql: SELECT idd FROM @in", "4: tables.@out.sql: [UNRESOLVED_COLUMN"),
        ("sql: SELEC 1", "4: tables.@out.sql: [PARSE_SYNTAX_ERROR]"),
        ("sql: INSERT INTO @in SELECT 1", "this is not a query"),
        (
            "sql: SELECT * FROM @b\n'@b': {sql: SELECT * FROM @out}",
            "5: tables.@b.sql: these tables form a cycle: @out reads @b reads @out.",
        ),
        ("sql: SELECT * FROM @in JOIN @ USING (id)", "reads @in and @. Add `from:`"),
        ("sql: SELECT * FROM @in\n  from: '@'", "5: tables.@out.from: the query does not read '@'"),
        ("sql: SELECT * FROM @in\n  key: idd", "5: tables.@out.key: the query has no column"),
        ("sql: SELECT id, id FROM @in", "two columns are named 'id'"),
        ("sql: SELECT INTERVAL 1 DAY AS d FROM @in", "which a table cannot hold"),
        ("sql: SELECT * FROM @in ORDER BY id", "cannot run incrementally: Sorting is not"),
        ("sql: SELECT id FROM @in GROUP BY id HAVING count(*) < 2", "followed by HAVING"),
        ("sql: SELECT count(*) n FROM @in GROUP BY id", "something that it does not select"),
        ("sql: SELECT id, count(*) n FROM @in GROUP BY id\n  key: n", "a column that it groups by"),
        (
            "sql: SELECT count(*) n FROM @in\n'@b': {sql: SELECT * FROM @out}",
            "'@out' is an aggregate",
        ),
        ("sql: SELECT * FROM @in\n'@': {sql: SELECT * FROM @in}", "rows that no pipeline wrote"),
        ("files: absent.csv", "4: tables.@out.files: "),
        ("python: steps.py:fail", "steps.py:2: KeyError: 'oops'"),
        ("python: steps.py:forget", "forget returned None"),
    ],
)
def test_a_wrong_pipeline_writes_nothing(run, client, name, tmp_path, table, message):
    [journal] = make_table(client, name)
    client.append(journal, lines([1]))
    (tmp_path / "in.csv").write_text("id\n1\n")
    (tmp_path / "steps.py").write_text(
        f"def fail({name}):\n  {{}}['oops']\ndef forget({name}): ..."
    )
    assert message in run(f"'@in': {{files: in.csv}}\n'@out':\n  {table}", fails=True)
    assert [each.name for each in client.journals() if name in each.name] == [journal]


def test_a_stream_whose_worker_was_too_slow_to_start_is_started_again(
    run, client, name, monkeypatch
):
    def write(*arguments, write=QueryOutput.write):
        if next(attempts) == 0:
            raise SparkError("Python worker failed to connect back.")
        write(*arguments)

    attempts = itertools.count()
    monkeypatch.setattr(QueryOutput, "write", write)
    [journal] = make_table(client, name)
    client.append(journal, lines([1]))
    assert run('"@out": {sql: SELECT * FROM @}') == ["@out 1 1"]
    assert next(attempts) == 2
