"""Pipelines whose input or output the user alters, grows or makes again."""

import os
import signal
import threading

import pytest

from newsreel.client.tables import find_table
from newsreel.spark.pipeline.running import streams
from newsreel.testing import wait_until
from tests.spark.support import alter_table, ids, make_table, publish, read_table, remake

COLUMNS = {"id": "int", "city": "string"}


def by_id(client, table):
    return sorted(read_table(client, table), key=lambda row: row["id"])


def test_only_a_change_to_a_column_in_use_needs_the_users_word(run, client, name):
    tables, out = '"@out": {sql: "SELECT id, city FROM @", skip_gaps: true}', f"{name}out"
    make_table(client, name, COLUMNS | {"other": "int"})
    publish(client, name, [{"id": 1, "city": "Oslo"}])
    run(tables)
    alter_table(client, name, rename={"other": "unused"}, add={"other": "string"})
    assert run(tables) == ["@out 0 0"]

    alter_table(client, name, rename={"city": "town"}, add={"city": "string"})
    publish(client, name, [{"id": 2, "town": "Rome", "city": "Lazio"}])
    refusal = run(tables, "--dry-run", fails=True)
    assert "'city' of '@' was renamed to 'town', and another column has its name now" in refusal
    assert run(tables, "--keep", "@out") == ["@out 1 1"]
    assert [row["city"] for row in by_id(client, out)] == ["Oslo", "Lazio"]

    alter_table(client, out, rename={"city": "place"})
    assert "'city' of '@out' was renamed to 'place', and the query writes" in run(
        tables, fails=True
    )
    alter_table(client, out, rename={"place": "city"})
    assert run(tables) == ["@out 0 0"]

    remake(client, name, COLUMNS)
    publish(client, name, [{"id": 3}])
    assert "'@' was deleted and made again" in run(tables, "--keep", "@out", fails=True)
    assert ids(read_table(client, out)) == [1, 2]


@pytest.mark.long
def test_an_aggregate_stays_right_when_its_table_and_its_input_grow(run, client, name):
    tables, out = '"@out": {sql: "SELECT id, count(*) AS n FROM @ GROUP BY id"}', f"{name}out"
    make_table(client, name, COLUMNS, key="city")
    for partitions in (2, 3, 3):
        publish(client, name, ({"id": id, "city": str(id)} for id in range(10)))
        run(tables)
        alter_table(client, name, partitions)
        alter_table(client, out, partitions)
    assert by_id(client, out) == [{"id": id, "n": 3} for id in range(10)]

    alter_table(client, name, widen={"id": "bigint"})
    publish(client, name, [{"id": 1}])
    assert "meant something else than the query needs" in run(tables, fails=True)
    assert run(tables, "--rebuild", "@out") == ["@out 31 30"]  # A batch ends at each cut.
    assert [row["n"] for row in by_id(client, out)] == [3, 4, *[3] * 8]


@pytest.mark.long
def test_keeping_rows_adds_and_widens_columns_of_a_table_that_the_user_made(run, client, name):
    out = f"{name}out"
    make_table(client, name, COLUMNS)
    made = make_table(client, out, {"id": "int"}, partitions=2, content_type="csv")
    publish(client, name, [{"id": 1, "city": "Oslo"}])
    run('"@out": {sql: SELECT id FROM @}')
    publish(client, name, [{"id": 2, "city": "Rome"}])
    run('"@out": {sql: "SELECT CAST(id AS bigint) AS id, city FROM @"}', "--keep", "@out")
    table = find_table(client, out)
    assert (table.journal_names, table.content_type) == (made, "text/csv")
    assert table.schema == {"id": "bigint", "city": "string"}
    assert by_id(client, out) == [{"id": 1, "city": None}, {"id": 2, "city": "Rome"}]


def test_following_takes_up_a_new_column_and_stops_at_a_renamed_one(run, client, name, monkeypatch):
    out, starts, start = f"{name}out", [], streams.QueryStream._start
    make_table(client, name, {"id": "int"})
    monkeypatch.setattr(
        streams.QueryStream, "_start", lambda s, **how: start(s, **how) or starts.append(how)
    )

    def feed():
        try:
            wait_until(lambda: {"follow": True} in starts, 180)
            publish(client, name, [{"id": 1}])
            wait_until(lambda: read_table(client, out), 180)
            alter_table(client, out, 2)
            alter_table(client, name, add={"city": "string"})
            publish(client, name, [{"id": 2, "city": "Rome"}])
            wait_until(lambda: len(read_table(client, out)) == 2, 180)
            alter_table(client, name, rename={"city": "town"})
        except BaseException:
            os.kill(os.getpid(), signal.SIGINT)
            raise

    feeder = threading.Thread(target=feed)
    feeder.start()
    refusal = run('"@out": {sql: SELECT * FROM @}', "--follow", fails=True)
    feeder.join()
    assert "'city' of '@' was renamed to 'town'" in refusal
    assert "--keep @out" in refusal
    assert by_id(client, out) == [{"id": 1, "city": None}, {"id": 2, "city": "Rome"}]
