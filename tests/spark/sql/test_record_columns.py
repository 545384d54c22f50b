"""Rows' partitions, numbers and times, in SQL, DataFrames and pipelines."""

import datetime

import pytest

import newsreel
import newsreel.spark
from newsreel.model.errors import InvalidInputError
from newsreel.model.units import unix_micros
from newsreel.spark.sql import catalog, frames
from tests.spark.source.test_records import ack, held, now, records
from tests.spark.support import ids, lines, make_table, read_table, store


@pytest.fixture
def rows(client, name):
    """Of a table with three files in one partition, and a row in another."""
    first, second = make_table(client, name, partitions=2)
    store(client, first, lines([1]) + held(1, 5, 2), lines([3]) + ack(1, 9), lines([4]))
    client.append(second, lines([5]))
    return {row["id"]: row for row in read_table(client, name, recordColumns=True)}


@pytest.fixture
def sql(spark, client, name, rows):
    return lambda text: catalog.query(spark, client, text.replace("@", name))


def test_they_are_those_of_a_subscription(spark, name, rows, sql, newsreel_broker):
    with newsreel.connect(newsreel_broker.url) as connected:
        messages = list(connected.subscribe(f"table={name}", follow=False))
    expected = sorted((m.value["id"], m.journal, m.number, m.time) for m in messages)
    assert (
        records(sql("SELECT *, _partition, _number, _time FROM @").toArrow().to_pylist())
        == expected
    )
    last = newsreel.spark.table(spark, name, start=newsreel.Last(2), record_columns=True)
    assert records(last.toArrow().to_pylist()) == expected[-2:]
    loaded = spark.read.format("newsreel").option("start", newsreel.Last(1))
    [row] = (
        loaded.schema("id long, _number long, _headers array<struct<key string, value binary>>")
        .load(name)
        .collect()
    )
    assert tuple(row) == (5, 0, [])


@pytest.mark.parametrize(
    ("query", "columns"),
    [
        ("SELECT * FROM @ WHERE _number > 0", "id"),
        ("SELECT /* 🚲 */ t.*, _TIME FROM @ t ORDER BY _number", "id _TIME"),
        ("SELECT * EXCEPT (id), _key FROM @", "_key"),
        ("WITH c AS (SELECT *, _time FROM @) SELECT * FROM c", "id _time"),
        ("WITH @ AS (SELECT id, _time FROM @) SELECT * FROM @", "id _time"),
        ("SELECT * FROM @ a JOIN @ b USING (id) WHERE a._number > b._number", "id"),
        ("SELECT * FROM @ WHERE id IN (SELECT * FROM @ WHERE _number = 1)", "id"),
        ("SELECT *, b.* FROM @ a JOIN @ b USING (_number)", "_number id id id"),
        ("FROM @ |> EXTEND _number + 1 AS n |> SELECT id, n", "id n"),
        ("SELECT id AS _time FROM @ GROUP BY _time", "_time"),
    ],
)
def test_no_star_stands_for_them(sql, query, columns):
    assert sql(query).columns == columns.split()


def test_nor_does_one_in_a_condition_or_a_count(sql):
    condition = """to_json(struct(*)) = '{"id":4}' AND _key IS NULL"""
    assert sql(f"SELECT count(*), count(*) OVER () FROM @ WHERE {condition}").collect() == [(1, 1)]


def test_a_subquery_has_the_outer_tables_own_column_of_such_a_name(sql, client, name):
    [journal] = make_table(client, f"{name}own", {"_number": "bigint"})
    client.append(journal, b'{"_number":5}\n{"_number":6}\n')
    found = sql("SELECT * FROM @own WHERE EXISTS (SELECT 1 FROM @ WHERE id = _number)")
    assert found.collect() == [(5,)]


def test_the_format_refuses_a_datetime_with_no_zone(spark, name, rows):
    reader = spark.read.format("newsreel").option("until", datetime.datetime(2024, 1, 31, 12))
    with pytest.raises(Exception, match="local time or UTC"):
        reader.load(name)


def test_a_natural_join_does_not_go_by_them(sql):
    with pytest.raises(InvalidInputError, match="NATURAL JOIN"):
        sql("SELECT a._time FROM @ a NATURAL JOIN @ b")


def test_a_filter_narrows_what_is_read(sql, rows, monkeypatch):
    plans, plan = [], frames.plan_batch
    monkeypatch.setattr(frames, "plan_batch", lambda *a: plans.append(plan(*a)) or plans[-1])

    def blocks(condition):
        sql(f"SELECT id FROM @ WHERE {condition}")
        return sum(len(task.steps) for task in plans[-1].tasks)

    time, partition = f"'{rows[2]['_time'].isoformat()}'", f"'{rows[2]['_partition']}'"
    assert blocks("_number + 0 >= 0") == 4
    assert blocks(f"_time >= '{rows[4]['_time'].isoformat()}'") == 2
    assert blocks(f"{time} >= _time") == 2
    assert blocks(f"_number = 3 AND _partition = {partition}") == 1
    assert blocks("_time >= now() + INTERVAL 1 HOUR") == 0
    # The clock moves on before the query runs, which could let these rows through.
    assert blocks("_time <= now() - INTERVAL 1 HOUR") == 4
    assert blocks("_time >= timestamp_seconds(9000000000 - unix_seconds(now()))") == 4
    assert ids(sql(f"SELECT id FROM @ WHERE _time = {time}").collect()) == [2, 3]


def test_the_command_takes_a_start_and_an_end(command, name, rows):
    bounds = ("--start", rows[3]["_time"].isoformat(), "--until", rows[5]["_time"].isoformat())
    assert command(
        "sql", *bounds, "-o", "csv", f"SELECT id FROM {name} ORDER BY 1"
    ).out.split() == [*("id", "2", "3", "4")]
    assert "--start is beginning" in command("sql", "--start", "last", "SELECT 1", fails=True).err


def test_a_query_has_all_of_a_transaction_across_tables(sql, client, name, monkeypatch):
    [one], [other] = make_table(client, f"{name}a"), make_table(client, f"{name}b")
    for journal in (one, other):
        client.append(journal, held(7, 5, 1))
    plan, waiting = frames.plan_batch, [one, other]

    def commit_between_tables(*arguments):
        planned = plan(*arguments)
        while waiting:
            client.append(waiting.pop(), ack(7, 9))
        return planned

    monkeypatch.setattr(frames, "plan_batch", commit_between_tables)
    assert sql("SELECT * FROM @a UNION ALL SELECT * FROM @b").count() == 0


def test_tables_start_and_end_on_the_same_side_of_a_transaction(spark, client, name):
    [one], [other] = make_table(client, f"{name}a"), make_table(client, f"{name}b")
    client.append(other, held(7, 5, 2))
    client.append(one, held(7, 6, 1) + ack(7, 9))
    between = now()
    client.append(other, ack(7, 9) + lines([3]))
    text = f"SELECT * FROM {name}a UNION ALL SELECT * FROM {name}b"
    ending = catalog.Bounds(until=unix_micros("until", between))
    for bounds, expected in ((ending, [1, 2]), (catalog.Bounds(between), [3])):
        assert ids(catalog.query(spark, client, text, bounds=bounds).collect()) == expected


def test_a_filter_does_not_move_an_end(spark, client, name):
    first, second = make_table(client, name, partitions=2)
    store(client, second, held(7, 5, 2))
    store(client, first, held(7, 6, 1) + ack(7, 9))
    bounds = catalog.Bounds(until=unix_micros("until", now()))
    client.append(second, ack(7, 9))
    text = f"SELECT id FROM {name} WHERE _partition = '{second}'"
    assert ids(catalog.query(spark, client, text, bounds=bounds).collect()) == [2]


@pytest.mark.long
def test_a_pipeline_has_a_start_and_the_columns_that_it_names(run, client, name, rows, tmp_path):
    (tmp_path / "steps.py").write_text(f"def step({name}):\n    return {name}\n")
    tables = f"""
    "@some": {{sql: SELECT * FROM @ WHERE _number > 0, start: "{rows[4]["_time"].isoformat()}"}}
    "@timed": {{sql: "SELECT id, _time AS t FROM @", watermark: {{_time: 1h}}, deduplicate: id}}
    "@last": {{python: "steps.py:step", record_columns: [_number], start: last 1}}
    "@own":
      sql: SELECT id, _time FROM @mine JOIN @ USING (id)
      from: "@mine"
      watermark: {{_time: 1h}}
      start: 2024-01-31 12:00:00
    """
    [journal] = make_table(client, f"{name}mine", {"id": "bigint", "_time": "timestamp"})
    client.append(journal, b'{"id":1,"_time":"2020-01-01T00:00:00Z"}\n')
    run(tables)
    assert [row["_time"].year for row in read_table(client, f"{name}own")] == [2020]
    assert read_table(client, f"{name}some") == [{"id": 4}]
    assert read_table(client, f"{name}last") == [{"id": 5, "_number": 0}]
    timed = {row["id"]: row["t"] for row in read_table(client, f"{name}timed")}
    assert timed == {id: row["_time"] for id, row in rows.items()}
