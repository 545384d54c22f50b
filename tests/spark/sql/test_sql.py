"""`newsreel sql`, on the tests' shared Spark."""

import contextlib
import csv
import io
import itertools
import json
import sys

import pytest
from py4j.protocol import Py4JError
from pyspark.errors import ParseException

from newsreel.cli import main
from newsreel.cli.sql.text import first_table
from newsreel.spark.errors import SparkError
from newsreel.spark.jvm.catalyst import parse
from newsreel.spark.jvm.errors import explain, plain_errors
from tests.spark.support import lines, make_table
from tests.spark.test_format import EVERY_TYPE
from tests.support.journals import append_unchecked


def test_tables_are_found_by_name_and_only_when_needed(command, client, name):
    [journal] = make_table(client, f"{name}.x-y")
    client.append(journal, lines([1, 20]))
    [broken] = make_table(client, name)
    append_unchecked(client, broken, b"not JSON\n")
    done = command(
        "sql",
        f"WITH {name} AS (SELECT 'é\\t' AS text) SELECT id, text, int(null) nothing "
        f"FROM {name}, `{name.upper()}.x-y` ORDER BY id;",
    )
    assert done.out == "id  text  nothing\n 1  é\\t      NULL\n20  é\\t      NULL\n"
    assert f"{name}.x-y" in command("sql", "show tables").out
    assert "bigint" in command("sql", f"DESCRIBE {name}").out


def test_values_are_exact(command):
    assert command("sql", EVERY_TYPE, "-o", "jsonl").out == (
        '{"b":true,"i":1,"l":9007199254740993,"f":0.1,"nan":"NaN","zero":-0.0,'
        '"d":12345678901234567890.123456789,"s":"é\\n\\"","bytes":"AP8=","day":"0001-01-01",'
        '"t":"2013-01-01T05:00:00.000001Z","ntz":"2013-03-10T02:30:00","a":[1,null],'
        '"m":{"k":[1.5]},"r.s":{"x y":1,"z":null}}\n'
    )
    [row] = csv.DictReader(io.StringIO(command("sql", EVERY_TYPE, "-o", "csv").out))
    assert list(row.values()) == [
        *("true", "1", "9007199254740993", "0.1", "NaN", "-0.0", "12345678901234567890.123456789"),
        *('é\n"', "AP8=", "0001-01-01", "2013-01-01T05:00:00.000001Z", "2013-03-10T02:30:00"),
        *("[1,null]", '{"k":[1.5]}', '{"x y":1,"z":null}'),
    ]


def test_odd_results_print(command):
    query = """SELECT '' a, null a, INTERVAL 1 MONTH _uuid, parse_json('[1]') v, 1Y `x,y`,
               array(named_struct('k', 1)) A"""
    assert json.loads(command("sql", query, "-o", "jsonl").out) == {
        "a": "",
        "a_2": None,
        "_uuid": "INTERVAL '1' MONTH",
        "v": [1],
        "x,y": 1,
        "A_3": [{"k": 1}],
    }
    assert command("sql", query, "-o", "csv").out.startswith('a,a,_uuid,v,"x,y",A\n"",,INT')
    assert command("sql", "SELECT '${price}' a").out == "a\n${price}\n"
    assert command("sql", "SELECT 1 a WHERE false", "-o", "csv").out == "a\n"
    assert command("sql", "-", input="\ufeffSELECT 1 a\r\nWHERE false").out == "a\n"


def test_csv_loads_back_unchanged(command, name):
    query = """SELECT * FROM VALUES ('NA', '123', 1), ('', '', 2), (null, null, null),
               ('x', '2', 3), ('Total', '3', 6) t(label, code, `2024`)"""
    command("ingest", "-", "--table", name, input=command("sql", query, "-o", "csv").out)
    read = command("sql", f"SELECT * FROM {name}", "-o", "jsonl").out
    assert read == command("sql", query, "-o", "jsonl").out


def test_a_large_result_comes_whole_and_in_order(command):
    printed = command("sql", "SELECT id FROM range(150000) ORDER BY id DESC", "-o", "csv").out
    assert printed.split() == ["id", *map(str, reversed(range(150_000)))]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELEC 1", "[PARSE_SYNTAX_ERROR] Syntax error at or near 'SELEC'"),
        ("SELECT idd FROM {name}", "Did you mean one of the following? [`id`]"),
        ("SELECT * FROM {name} JOIN {name}s", "Did you mean '{name}'?"),
        ("SELECT 1 / id FROM range(1)", "[DIVIDE_BY_ZERO] Division by zero."),
        ("SELECT 1 / id FROM range(200000)", "[DIVIDE_BY_ZERO] Division by zero."),
        ("DROP TABLE {name}", "SQL cannot make, change or drop a table."),
        ("CREATE TABLE x AS SELECT 1", "SQL cannot make, change or drop a table."),
        ("INSERT INTO {name} SELECT 1", "SQL cannot make, change or drop a table."),
        ("SELECT string(X'ff') s", "column 's' takes string, and a value does not fit"),
        ("SELECT TIMESTAMP'+10000-01-01' t", "outside the years 1 to 9999"),
    ],
)
def test_wrong_sql_gets_a_sentence_and_no_trace(command, client, name, query, message):
    make_table(client, name)
    done = command("sql", query.format(name=name), fails=True)
    assert done.out == ""
    assert message.format(name=name) in done.err
    assert "org.apache" not in done.err
    assert len(done.err.splitlines()) <= 6


def test_a_mistyped_table_or_wrong_folder_is_refused_before_spark_starts(
    client, name, tmp_path, monkeypatch, capsys
):
    make_table(client, name)
    monkeypatch.setattr("newsreel.cli.sql.spark_session", lambda *_: pytest.fail("Spark started"))
    monkeypatch.delenv("NEWSREEL_BROKER", raising=False)
    for flags, hint in [
        (["--broker", client.url], f"Did you mean '{name}'?"),
        (["--data", str(tmp_path / "absent")], "There are no tables yet."),
    ]:
        monkeypatch.setattr(sys, "argv", ["newsreel", "sql", f"SELECT * FROM {name}s", *flags])
        with pytest.raises(SystemExit):
            main()
        assert f"there is no table '{name}s'. {hint}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("query", "table"),
    [
        ("select count(*) from Rides;", "Rides"),
        ("SELECT extract(year FROM t), 'from x' /* from y */ FROM `a.b-c` r WHERE true", "a.b-c"),
        ("SELECT 1", None),
        ("SELECT * FROM range(3)", None),
        ("SELECT * FROM parquet.`/a/b`", None),
        ("SELECT * FROM (SELECT 1) rides", None),
        ("SELECT * FROM `a``b`", None),
        ("SELECT * FROM VALUES true", None),
        ("WITH c AS (SELECT 1) SELECT * FROM c", None),
        ("SELECT (WITH c AS (SELECT 1) SELECT * FROM c)", None),
        ("SELECT 1 IS DISTINCT FROM current_date", None),
        ("SELECT from x FROM VALUES 1 t(from)", None),
        ("SELECT 1 from", None),
    ],
)
def test_only_a_table_beyond_doubt_is_found_without_spark(query, table):
    assert first_table(query) == table


@pytest.mark.long
@pytest.mark.timeout(600)
def test_spark_agrees_on_the_first_table_whichever_keyword_stands_there(spark):
    keywords = [row.keyword for row in spark.sql("SELECT keyword FROM sql_keywords()").collect()]
    endings = ("", "x", "true", "BY x", "SELECT 1", "x AS (ORDER BY 1)", "VIEW explode(a) t")
    agreed = 0
    for keyword, ending in itertools.product(keywords, endings):
        if (table := first_table(query := f"SELECT 1 FROM {keyword} {ending}")) is not None:
            with contextlib.suppress(ParseException):
                assert f"UnresolvedRelation [{table}]" in parse(spark, query).toString(), query
                agreed += 1
    assert agreed > len(keywords)


def test_an_error_whose_jvm_has_died_is_still_a_sentence():
    class UnreachableError(Py4JError):
        def __str__(self):
            raise ConnectionRefusedError

    with pytest.raises(SparkError, match="its process ended"), plain_errors():
        raise UnreachableError


@pytest.mark.parametrize(
    ("raised", "message"),
    [
        ("OSError: no space\n", "OSError: no space"),
        (
            "py4j.protocol.Py4JJavaError: An error occurred while calling o1.collect.\n"
            ": org.apache.spark.SparkException: Job aborted\n\tat a.B(B.scala:1)\n"
            "Caused by: java.lang.OutOfMemoryError: Java heap space\n",
            "Spark failed: OutOfMemoryError: Java heap space.",
        ),
    ],
)
def test_what_a_batchs_callback_raised_is_found_in_its_traceback(raised, message):
    text = (
        "[FOREACH_BATCH_USER_FUNCTION_ERROR] Return Message: Traceback (most recent call last):\n"
        f'  File "sink.py", line 1, in write\n    write()\n{raised}\n\tat py4j.A.b(A.java:1)'
    )
    assert str(explain(Py4JError(text))) == message


def test_a_gap_stops_a_query_or_is_reported(command, client, name, newsreel_broker, caplog):
    [journal] = make_table(client, name)
    for id in (1, 2):
        client.append(journal, lines([id]))
        client.flush(journal)
    (newsreel_broker.store / client.fragments(journal)[0].path).unlink()
    refusal = command("sql", f"SELECT * FROM {name}", fails=True).err
    assert f"offsets 0 to 9 of '{journal}' were lost" in refusal
    assert command("sql", f"SELECT * FROM {name}", "--skip-gaps").out == "id\n 2\n"
    assert f"skipped offsets 0 to 9 of '{journal}'" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sql", "SELECT 1", "--conf", "memory=4g"], "is not a setting"),
        (["run", "p.yaml", "--rebuild", "a", "--keep", "a"], "Choose one"),
        (["tables", "ddl", "a", "--dialect", "big query"], "no dialect"),
    ],
)
def test_a_wrong_command_line_exits_with_status_2(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["newsreel", *arguments])
    with pytest.raises(SystemExit) as exited:
        main()
    assert exited.value.code == 2
    assert message in capsys.readouterr().err
