"""Watermarks, windows, deduplication and joins of streams. @ is the test's prefix."""

import json

import pytest

from newsreel.spark.jvm.release import is_older_than
from tests.spark.support import make_table, read_table

EVENT = {"id": "bigint", "t": "timestamp"}


def publish(client, table, *events, zone="Z"):
    """Each event is an id, and the minute of its time."""
    rows = ({"id": id, "t": f"2024-01-01T00:{minute:02}:00{zone}"} for id, minute in events)
    client.append(f"{table}/part=000", "".join(json.dumps(row) + "\n" for row in rows).encode())


def rows(client, table):
    values = (row.values() for row in read_table(client, table))
    return sorted(tuple(getattr(value, "minute", value) for value in row) for row in values)


def test_windows_close_and_duplicates_and_late_rows_are_dropped(run, client, name, tmp_path):
    tables = """
        "@once": {sql: SELECT * FROM @, watermark: {t: 5m}, deduplicate: id}
        "@busy":
          python: steps.py:busy
          watermark: {"@once.t": 5m}
          emit: final
    """
    (tmp_path / "steps.py").write_text(
        "from pyspark.sql.functions import window\n"
        f"def busy({name}once):\n"
        f"    counts = {name}once.groupBy(window('t', '10 minutes')).count()\n"
        "    return counts.where('count > 1').select('window.start', 'count')\n"
    )
    make_table(client, name, {"id": "bigint", "t": "timestamp_ntz"})
    publish(client, name, (1, 1), (1, 1), (2, 2), (3, 12), zone="")
    assert run(tables) == ["@once 4 3", "@busy 3 0"]

    publish(client, name, (3, 13), (4, 3), (5, 9), (6, 30), zone="")
    assert run(tables) == ["@once 4 2 1", "@busy 2 1 0"]
    assert rows(client, f"{name}once") == [(1, 1), (2, 2), (3, 12), (5, 9), (6, 30)]
    assert rows(client, f"{name}busy") == [(0, 3)]
    assert "--rebuild @once" in run(tables.replace(": id}", ": t}"), "--keep", "@once", fails=True)


def test_streams_join_across_runs(run, client, name):
    tables = """
        "@paid":
          from: ["@orders", "@payments"]
          watermark: {t: 1m}
          sql: >
            SELECT o.id, p.t FROM @orders o LEFT JOIN @payments p
            ON o.id = p.id AND p.t BETWEEN o.t AND o.t + INTERVAL 10 MINUTES
    """
    orders, payments = f"{name}orders", f"{name}payments"
    for table in (orders, payments):
        make_table(client, table, EVENT)
    publish(client, orders, (1, 1), (2, 2), (3, 3))
    publish(client, payments, (1, 2), (4, 5))
    assert run(tables) == ["@paid 5 1"]

    publish(client, orders, (4, 4), (5, 40))
    publish(client, payments, (2, 6), (3, 40))
    assert run(tables) == ["@paid 4 3"]
    assert rows(client, f"{name}paid") == [(1, 2), (2, 6), (3, None), (4, 5)]


@pytest.mark.parametrize(
    ("sql", "more", "key"),
    [
        (
            "SELECT id, count(*) n FROM @ JOIN @b USING (id) GROUP BY id",
            "from: ['@', '@b']",
            "latest per id",
        ),
        (
            "SELECT id, session_window.end FROM @ GROUP BY id, session_window(t, '5 minutes')",
            "watermark: {t: 0}, emit: final",
            "",
        ),
        (
            "SELECT window.start FROM @ WATERMARK t DELAY OF INTERVAL 1 HOUR "
            "GROUP BY window(t, '1 hour', '10 minutes') HAVING count(*) > 1",
            "emit: final",
            "",
        ),
    ],
)
def test_what_streaming_can_run_is_accepted(run, client, name, sql, more, key):
    for table in (name, f"{name}b"):
        make_table(client, table, EVENT)
    tables = f'"@out": {{sql: "{sql}", {more}}}'
    if key and is_older_than("4.2"):  # It cannot update an aggregate of two joined streams.
        assert "Make the join one table" in run(tables, "--dry-run", fails=True)
        return
    graph = run(tables, "--dry-run")
    assert graph[1] == f"└─ @out {key}".strip()


BOTH = "from: ['@', '@b']"


@pytest.mark.parametrize(
    ("sql", "more", "message"),
    [
        ("* FROM @", "watermark: {tt: 1m}", "watermark.tt: this is not a column of @"),
        ("* FROM @", "watermark: {id: 1m}", "watermark.id: a watermark needs a timestamp"),
        ("* FROM @", "watermark: {t: 1m, '@.t': 2m}", "already has a watermark"),
        ("* FROM @", "deduplicate: idd", "deduplicate: the query has no column 'idd'"),
        ("count(*) n FROM @", "deduplicate: n", "followed by deduplication"),
        ("count(*) n FROM @", "emit: final", "`emit: final` needs a `watermark:`"),
        ("id FROM @ LEFT JOIN @b USING (id)", BOTH, "Give both tables a `watermark:`"),
        ("a.id FROM @ a JOIN @b b ON a.id < b.id", BOTH, "needs a key"),
        ("count(*) n FROM @ LEFT JOIN @b USING (id)", BOTH, "Make the join one table"),
        ("id FROM @ WHERE id IN (SELECT id FROM @b)", BOTH, "Write the subquery as a join"),
        ("id FROM @ RIGHT JOIN @b USING (id)", "from: '@'", "unmatched rows only of the table in"),
        ("count(DISTINCT id) n FROM @", "", "`deduplicate:` in a table before"),
        ("rank() OVER (ORDER BY id) n FROM @", "", "For the first row of each key"),
        ("id FROM @ GROUP BY id, session_window(t, '1 hour')", "", "For sessions, give the table"),
    ],
)
def test_what_streaming_cannot_run_is_refused_with_a_remedy(run, client, name, sql, more, message):
    journals = [make_table(client, table, EVENT)[0] for table in (name, f"{name}b")]
    refusal = run(f'"@out": {{sql: "SELECT {sql}", {more}}}', fails=True)
    assert refusal.startswith("error: p.yaml:2: tables.@out.")
    assert message in refusal
    assert len(refusal.splitlines()) == 1
    assert [each.name for each in client.journals() if name in each.name] == journals
