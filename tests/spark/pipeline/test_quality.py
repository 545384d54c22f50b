"""Expectations, dead letters, lost input and lag. In these pipelines, @ is the test's prefix."""

import json
import re

import pytest

from newsreel.spark.pipeline import dead_letters
from tests.spark.support import ids, lines, make_table, read_table
from tests.support.journals import append_unchecked


def status(command, table):
    listed = map(json.loads, command("tables", "list", "-o", "json").out.splitlines())
    return next(each["pipeline"] for each in listed if each["name"] == table)


def test_expectations_warn_drop_and_fail(run, client, name):
    tables = """
        "@out":
          sql: SELECT id FROM @
          expect:
            even: {check: id %% 2 = 0, otherwise: warn}
            small: {check: id < 5, otherwise: drop}
            known: %s
    """
    [journal] = make_table(client, name)
    client.append(journal, lines([1, 2, 3, 4, 5, 6]) + b'{"id":null}\n')
    refusal = run(tables % "id > 0", fails=True)
    assert "p.yaml:2: tables.@out: the row {\"id\":null} breaks the expectation 'known'" in refusal
    assert read_table(client, f"{name}out") == []

    assert run(tables % "id > 0 OR id IS NULL") == [
        "@out 7 4 3",
        "",
        "TABLE EXPECTATION OTHERWISE BROKEN BY",
        "@out even warn 4",
        "@out small drop 3",
        "@out known fail 0",
    ]
    assert ids(read_table(client, f"{name}out")) == [1, 2, 3, 4]
    letters = read_table(client, f"{name}out_dead_letters")
    assert [(each["reason"], each["record"]) for each in letters] == [
        ("it breaks the expectation 'small'", f'{{"id":{id}}}') for id in (5, 6, "null")
    ]


@pytest.mark.long
def test_dead_letters_are_written_once_with_their_batch(
    run, command, client, name, newsreel_broker
):
    query = (
        '"@out": {sql: "SELECT id, date_from_unix_date(int(id)) AS day FROM @ WHERE id > 0 '
        'UNION ALL SELECT id, NULL FROM @ WHERE id < 0"%s}\n'
    )
    tables = query % ', dead_letters: "@dead"' + '"@faults": {sql: SELECT count(*) id FROM @dead}'
    [journal] = make_table(client, name)
    append_unchecked(
        client, journal, lines([1]) + b'{"id": "two"}\n\xff\n' + lines([5_000_000, -3])
    )

    refusal = run(query % "", fails=True)
    assert "offset 9 of '@/part=000'" in refusal
    assert refusal.endswith("give the table `dead_letters: NAME`.\n")
    failed = status(command, f"{name}out")
    assert failed["lag_bytes"] == client.head(journal).offset
    assert "offset 9" in failed["error"]
    assert re.search(
        f"{name}out +failed +0 +- +- +5 records, [0-9ms]+, 50 B", command("tables", "list").out
    )

    def check():
        assert ids(read_table(client, f"{name}out")) == [-3, 1]
        assert ids(read_table(client, f"{name}faults")) == [3]
        letters = sorted(read_table(client, f"{name}dead"), key=lambda row: row["offset"] or 0)
        assert [row.pop("table_name") for row in letters] == [f"{name}out"] * 3
        reasons = [row.pop("reason") for row in letters]
        assert "outside the years 1 to 9999" in reasons[0]
        assert "'id'" in reasons[1]
        assert letters[0].pop("record").startswith('{"id":5000000,"day":')
        assert [tuple(filter(None, row.values())) for row in letters] == [
            (),
            (journal, 9, '{"id": "two"}\n'),
            (journal, 23, "\\xff\n", b"\xff\n"),
        ]

    assert run(tables, "--dry-run") == [
        "@",
        "└─ @out dead letters to @dead",
        "@dead dead letters",
        "└─ @faults one row",
    ]
    # The query scans its input twice.
    assert run(tables) == ["@out 10 2 3", "@faults 3 1 0"]
    check()
    # This is what a driver leaves if it dies between the sink's commit and its own.
    for file in (newsreel_broker.store / ".newsreel/checkpoints" / f"{name}out").glob(
        "*/commits/*"
    ):
        file.unlink()
    client.append(journal, lines([0]))
    run(tables)
    check()
    totals = {"batches": 2, "rows_in": 12, "rows_out": 2, "bad": 3}
    assert status(command, f"{name}out")["totals"].items() >= totals.items()
    assert run(tables, "--rebuild", "@out")[1] == "@faults 3 1 0"
    check()
    recovered = status(command, f"{name}out")
    assert (recovered["sources"], recovered["lag_bytes"], recovered["error"]) == ([name], 0, None)
    assert recovered["totals"].items() >= (totals | {"batches": 1}).items()
    assert recovered["state"] == "stopped"


def test_dead_letters_of_the_first_release_keep_their_columns(run, client, name, monkeypatch):
    columns = ["table_name", "journal", "offset", "reason", "record", "record_bytes"]
    tables = '"@out": {sql: SELECT id FROM @, dead_letters: "@dead"}'
    [journal] = make_table(client, name)
    with monkeypatch.context() as patch:
        patch.setattr(dead_letters, "SCHEMA", {n: dead_letters.SCHEMA[n] for n in columns})
        append_unchecked(client, journal, b"one\n")
        run(tables)
    append_unchecked(client, journal, b"two\n")
    run(tables)
    letters = read_table(client, f"{name}dead")
    assert [(list(row), row["record"]) for row in letters] == [
        (columns, "one\n"),
        (columns, "two\n"),
    ]


def test_a_bad_record_of_a_table_read_whole_stops_the_run(run, client, name):
    [journal], [static] = make_table(client, name), make_table(client, f"{name}all")
    client.append(journal, lines([1]))
    append_unchecked(client, static, lines([1]) + b'{"id": "two"}\n')
    tables = '"@out": {from: "@", sql: SELECT id FROM @ JOIN @all USING (id), dead_letters: "@d"}'
    refusal = run(tables, fails=True)
    assert "offset 9 of '@all/part=000'" in refusal
    assert refusal.endswith("Read a copy of '@all' that has `dead_letters: NAME`.\n")


def test_bad_rows_of_files_are_dead_letters_too(run, client, name, tmp_path):
    (tmp_path / "in.csv").write_text("id,city\n1,Oslo\n2,Bergen,Norway\n3,Bodø\n4,Mo\n")
    assert run('"@": {files: in.csv, dead_letters: "@dead"}') == ["@ 4 3 1"]
    assert [row["line"] for row in read_table(client, f"{name}dead")] == [3]


def test_a_checkpoint_behind_retention_is_refused_before_any_output(run, client, name, tmp_path):
    tables = '"@in": {files: "*.csv"}\n"@out": {sql: SELECT * FROM @%s}'
    [journal] = make_table(client, name)
    (tmp_path / "1.csv").write_text("id\n1\n")
    client.append(journal, lines([1]))
    client.flush(journal)
    run(tables % "")

    (tmp_path / "2.csv").write_text("id\n2\n")
    for id in (2, 3):
        client.append(journal, lines([id]))
        client.flush(journal)
    client.prune(journal, end=18)
    refusal = run(tables % "", fails=True)
    assert "p.yaml:3: tables.@out: offsets 9 to 18 of '@/part=000' were pruned" in refusal
    assert ids(read_table(client, f"{name}in")) == [1]

    assert run(tables % ", skip_gaps: true") == ["@in 1 1", "@out 1 1"]
    assert ids(read_table(client, f"{name}out")) == [1, 3]
    make_table(client, name, partitions=2)
    client.delete(journal)
    assert "offset 27 of '@/part=000', but those bytes were deleted" in run(tables % "", fails=True)


@pytest.mark.parametrize(
    ("sql", "more", "message"),
    [
        ("id", "expect: {a: idd > 0}", "4: tables.@out.expect.a: [UNRESOLVED_COLUMN"),
        ("id", "expect: {a: id >}", "4: tables.@out.expect.a: [PARSE_SYNTAX_ERROR]"),
        ("id", "expect: {a: id + 1}", "this is not a condition"),
        ("id", "expect: {a: max(id) > 1}", "4: tables.@out.expect.a: [INVALID_WHERE_CONDITION]"),
        ("count(*) n", "expect: {a: {check: n > 1, otherwise: drop}}", "earlier row standing"),
        ("id", "dead_letters: '@'", "4: tables.@out.dead_letters: the table '@' holds something"),
        ("id", "dead_letters: '@d'", "'@' has a column '_reason'"),
        (
            "id",
            "expect: {a: {check: id > 1, otherwise: drop}}\n"
            "'@out_dead_letters': {selector: table=@}",
            "cannot go to '@out_dead_letters'",
        ),
    ],
)
def test_a_wrong_rule_writes_nothing(run, client, name, sql, more, message):
    [journal] = make_table(client, name, {"id": "bigint", "_reason": "string"})
    assert message in run(f"'@out':\n  sql: SELECT {sql} FROM @\n  {more}", fails=True)
    assert [each.name for each in client.journals() if name in each.name] == [journal]
