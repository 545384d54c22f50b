"""Watermarks, windows, deduplication and joins of streams. @ is the test's prefix."""

import datetime
import json

import pytest

from newsreel.spark.jvm.release import is_older_than
from newsreel.testing import wait_until
from tests.spark.support import make_table, read_table
from tests.support.journals import append_unchecked

EVENT = {"id": "bigint", "t": "timestamp"}


def publish(client, table, *events, zone="Z"):
    """Each event is an id, and the minute of its time."""
    rows = ({"id": id, "t": f"2024-01-01T00:{minute:02}:00{zone}"} for id, minute in events)
    client.append(f"{table}/part=000", "".join(json.dumps(row) + "\n" for row in rows).encode())


def rows(client, table):
    values = (row.values() for row in read_table(client, table))
    return sorted(tuple(getattr(value, "minute", value) for value in row) for row in values)


def test_windows_close_and_duplicates_and_late_rows_are_left_out(run, client, name, tmp_path):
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
    assert run(tables) == ["@once 4 2 1 1", "@busy 2 1 0 0"]
    assert rows(client, f"{name}once") == [(1, 1), (2, 2), (3, 12), (5, 9), (6, 30)]
    assert rows(client, f"{name}busy") == [(0, 3)]
    [letter] = read_table(client, f"{name}once_dead_letters")
    assert (letter["record"], letter["reason"]) == (
        '{"id":4,"t":"2024-01-01T00:03:00"}',
        "too late: its time, 2024-01-01T00:03:00Z, is not after the watermark, "
        "2024-01-01T00:07:00Z",
    )
    assert client.journals(f"table={name}busy_dead_letters") == []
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


@pytest.mark.long
@pytest.mark.parametrize(("more", "report"), [("", "1 1"), (", max_ahead: 1d", "1 0 1 1")])
def test_a_watermark_passes_the_clock_only_where_times_are_rightly_ahead(
    run, client, name, more, report
):
    tables = f'"@out": {{sql: SELECT * FROM @, watermark: {{t: 1h}}, deduplicate: id{more}}}'
    [journal] = make_table(client, name, EVENT)
    for hours, wanted in ((9, "1 1"), (0, report)):
        time = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=hours)
        client.append(journal, json.dumps({"id": hours, "t": time.isoformat()}).encode() + b"\n")
        assert run(tables) == [f"@out {wanted}"]


@pytest.mark.long
def test_a_watermark_far_ahead_asks_for_a_rebuild_which_mends_it(run, client, name):
    tables = '"@out": {sql: SELECT * FROM @, watermark: {t: 5m}, deduplicate: id%s}'
    [journal] = make_table(client, name, EVENT)
    publish(client, name, (1, 1))
    client.append(journal, b'{"id":2,"t":"2099-01-01T00:05:00Z"}\n')
    assert run(tables % ", max_ahead: 36500d") == ["@out 2 2"]

    publish(client, name, (3, 2))
    refusal = run(tables % "", fails=True)
    assert "the watermark of '@out' is at 2099-01-01T00:00:00Z, far ahead" in refusal
    assert "`--rebuild @out`" in refusal
    for _ in range(2):
        assert run(tables % "", "--rebuild", "@out") == ["@out 3 2 1 1"]
        assert rows(client, f"{name}out") == [(1, 1), (3, 2)]
        [letter] = read_table(client, f"{name}out_dead_letters")
        assert letter["reason"].startswith("too far in the future: its time, 2099-01-01T00:05:00Z")

    append_unchecked(client, journal, b"bad\n")
    assert "give the table `dead_letters: NAME`" in run(tables % "", fails=True)


@pytest.mark.long
@pytest.mark.parametrize("state", ["", ", deduplicate: id"])
def test_a_rebuild_sets_the_same_rows_aside_after_their_time_has_come(run, client, name, state):
    tables = f'"@out": {{sql: SELECT * FROM @, watermark: {{t: 5m}}, max_ahead: 0{state}}}'
    [journal] = make_table(client, name, EVENT)
    publish(client, name, (1, 1))
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=2)
    client.append(journal, json.dumps({"id": 2, "t": soon.isoformat()}).encode() + b"\n")
    written = read_table(client, name, recordColumns="_time")[1]["_time"]
    for flags in ((), ("--rebuild", "@out")):
        assert run(tables, *flags) == ["@out 2 1 1 1"]
        [letter] = read_table(client, f"{name}out_dead_letters")
        assert datetime.datetime.fromisoformat(letter["reason"].rpartition(" ")[2]) == written
        wait_until(lambda: datetime.datetime.now(datetime.UTC) > soon)


@pytest.mark.long
def test_each_time_that_a_query_makes_of_a_record_is_judged_alone(run, client, name, tmp_path):
    (tmp_path / "steps.py").write_text(
        f"def parts({name}):\n"
        f"    each = {name}.selectExpr('id', 'explode(times) t').withWatermark('t', '1 minute')\n"
        "    return each.dropDuplicates(['id', 't'])\n"
    )
    [journal] = make_table(client, name, {"id": "bigint", "times": "array<timestamp>"})
    times = [f"{year}-01-01T00:07:00Z" for year in (1960, 1960, 2024)]
    client.append(journal, json.dumps({"id": 1, "times": times}).encode() + b"\n")
    assert run('"@out": {python: "steps.py:parts"}') == ["@out 1 1 2 2"]
    letters = read_table(client, f"{name}out_dead_letters")
    assert [(each["journal"], each["offset"], each["record"]) for each in letters] == [
        (journal, 0, '{"id":1,"t":"1960-01-01T00:07:00Z"}')
    ] * 2


@pytest.mark.long
def test_a_late_row_that_python_made_is_kept_beside_a_bad_record(run, client, name, tmp_path):
    (tmp_path / "steps.py").write_text(
        f"def made({name}):\n"
        f"    rows = {name}.mapInArrow(lambda batches: batches, 'id bigint, t timestamp')\n"
        "    return rows.withWatermark('t', '1 minute')\n"
    )
    [journal] = make_table(client, name, EVENT)
    publish(client, name, (1, 1))
    append_unchecked(client, journal, b'{"id":2,"t":"1960-01-01T00:07:00Z"}\n' * 2 + b"bad\n")
    tables = '"@out": {python: "steps.py:made", deduplicate: id, dead_letters: "@dead"}'
    assert run(tables) == ["@out 4 1 3 2"]
    letters = [(each["record"], each["journal"]) for each in read_table(client, f"{name}dead")]
    assert sorted(letters) == [
        ("bad\n", journal),
        *[('{"id":2,"t":"1960-01-01T00:07:00Z"}', None)] * 2,
    ]


@pytest.mark.long
def test_a_query_reads_the_default_dead_letters_before_there_are_any(run, client, name):
    tables = """
        "@faults": {sql: SELECT count(*) id FROM @out_dead_letters}
        "@out": {sql: SELECT * FROM @, watermark: {t: 5m}}
    """
    [journal] = make_table(client, name, EVENT)
    assert run(tables) == ["@out 0 0", "@faults 0 1"]
    client.append(journal, b'{"id":2,"t":"2099-01-01T00:05:00Z"}\n')
    for flags in ([], ["--rebuild", "@out"]):
        assert run(tables, *flags) == ["@out 1 0 1 1", "@faults 1 1 0 0"]
        assert rows(client, f"{name}faults") == [(1,)]


BOTH = "from: ['@', '@b']"
MARK = "WATERMARK t DELAY OF INTERVAL 1 HOUR"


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
        ("* FROM @", "max_ahead: 2d", "max_ahead: this has no meaning without a watermark"),
        (f"* FROM (SELECT * FROM @ JOIN @b USING (id, t)) {MARK}", BOTH, "Put the watermark first"),
        (f"a.* FROM @ {MARK} a JOIN @ b USING (id)", "", "Give both the same watermark"),
        (
            "a.* FROM @ a JOIN @b b USING (id)",
            BOTH + ", watermark: {t: 1m}, deduplicate: id",
            "bound the join's times",
        ),
    ],
)
def test_what_streaming_cannot_run_is_refused_with_a_remedy(run, client, name, sql, more, message):
    journals = [make_table(client, table, EVENT)[0] for table in (name, f"{name}b")]
    refusal = run(f'"@out": {{sql: "SELECT {sql}", {more}}}', fails=True)
    assert refusal.startswith("error: p.yaml:2: tables.@out.")
    assert message in refusal
    assert len(refusal.splitlines()) == 1
    assert [each.name for each in client.journals() if name in each.name] == journals
