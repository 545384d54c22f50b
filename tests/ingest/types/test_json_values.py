"""Nothing in a JSON file is dropped or changed unasked."""

import itertools
import json
import random

import pytest

from newsreel.formats.json.repeats import repeated_key
from newsreel.messages.inference import schema_of
from newsreel.tables.making import ensure_table
from tests.support.journals import append_unchecked


def lines(*values):
    return "".join(f'{{"x": {value}}}\n' for value in values)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["NaN"], "double"),
        (["-Infinity", "Infinity"], "double"),
        (["NaN", "1"], "double"),
        (['"NaN"', "1.5"], "double"),
        (['"NaN"', "NaN"], "double"),
        (['"NaN"'], "string"),
        (["NaN", '"x"'], "json"),
        (["NaN", "9007199254740993"], "json"),
        (["[NaN]", "[2]"], "array<double>"),
        (['{"a": [Infinity]}'], "struct<a:array<double>>"),
        (['{"a": "NaN"}', '{"a": 1}'], "struct<a:double>"),
        (["1", '"x"'], "json"),
        (["true", "1"], "json"),
        (['"2024-01-31"', '"x"'], "string"),
    ],
    ids=str,
)
def test_a_type_is_the_same_in_any_order_of_files_and_with_no_schema(table, values, kind):
    for order in itertools.permutations(values):
        files = [table.write(lines(value), f"{n}.jsonl") for n, value in enumerate(order)]
        assert table.ingest(*files, dry_run=True).schema == {"x": kind}
    assert table.load(lines(*values), "all.jsonl").schema == {"x": kind}
    assert table.column("x") == [json.loads(value, parse_constant=str) for value in values]
    [stored] = table.client.journals(f"table={table.name}")
    assert b"\\u" not in b"".join(chunk.data for chunk in table.client.read(stored.name))
    plain = ensure_table(table.client, f"{table.name}_plain", None)
    append_unchecked(table.client, plain.journal_names[0], lines(*values).encode())
    assert schema_of(table.client, plain) == {"x": kind}


@pytest.mark.parametrize("framing", ["jsonl", "csv", "protobuf", "avro"])
def test_nan_then_numbers(table, framing):
    table.load('{"x": NaN, "in": {"y": -Infinity}}', "a.json", framing=framing)
    table.load('{"x": 9.5, "in": {"y": 1}}\n{"x": "NaN"}\n', "b.jsonl")
    with table.client.subscribe(f"table={table.name}", follow=False) as subscription:
        rows = [row for batch in subscription.arrow() for row in batch.to_pylist()]
    assert str([(row["x"], row["in"]) for row in rows]) == (
        "[(nan, {'y': -inf}), (9.5, {'y': 1.0}), (nan, None)]"
    )


@pytest.mark.parametrize("value", ["12", "NaN", "true", '{"a":1}'])
def test_only_a_flag_makes_text_of_other_values(table, value):
    table.load(lines('"a"'), "a.jsonl")
    error = table.refuse(lines('"b"', value), "b.jsonl")
    assert (error.line, error.column) == (2, "x")
    assert "--type x=string" in str(error)
    table.load(lines('"b"', value), "b.jsonl", types={"x": "string"})
    assert table.column("x") == ["a", "b", value]


def test_null_names_strings_and_numbers(table):
    text = '{"n": -999, "s": NaN, "d": "né"}\n{"n": "né", "s": "a", "d": "2024-01-31"}\n{"n": 1}\n'
    report = table.load(text, "a.jsonl", null=["-999", "NaN", "né"])
    assert report.schema == {"n": "bigint", "s": "string", "d": "date"}
    assert [list(row.values()) for row in table.rows()] == [
        [None, None, None],
        [None, "a", "2024-01-31"],
        [1, None, None],
    ]


@pytest.mark.parametrize(
    ("values", "flag", "options", "dates"),
    [
        (["2024.1.15"], "--type x=date", {"types": {"x": "date"}}, ["2024-01-15"]),
        (["31 Jan 2024"], "--type x=date", {"date_order": "dmy"}, ["2024-01-31"]),
        (["2024-01-31", ""], "--null ''", {"null": ""}, ["2024-01-31", None]),
    ],
)
def test_only_iso_8601_is_a_date_unasked(table, values, flag, options, dates):
    text = lines(*map(json.dumps, values))
    report = table.load(text, "a.jsonl", dry_run=True)
    assert report.schema == {"x": "string"}
    assert flag in report.files[0].warnings[0]
    table.load(text, "a.jsonl", **options)
    assert table.column("x") == dates
    assert "--null" in str(table.refuse(lines('"2020-01-01"', '""'), "b.jsonl"))


def test_a_comma_in_a_quoted_number_is_not_guessed_at(table):
    table.load(lines("1.5", '"2.5"'), "a.jsonl", types={"x": "double"})
    assert table.column("x") == [1.5, 2.5]
    assert table.refuse(lines('"1,234"'), "b.jsonl").column == "x"


@pytest.mark.parametrize(
    "record",
    [
        '{"a": 1, "a": 2}',
        '{"a" : 1, "a": 2}',
        '{"a": 1, "\\u0061": "\\u003a"}',
        '{"b": [{"c": {"a": 1, "a": 1}}]}',
        '{"a": NaN, "a": 1e999}',
    ],
)
def test_a_repeated_key_is_a_bad_row(table, record):
    text = f'{{"z": "1:2"}}\n{record}\n'
    for name, content in [("a.jsonl", text), ("a.json", f"[{{}},\n{record}]")]:
        error = table.refuse(content, name)
        assert error.line == 2
        assert "'a' is repeated" in str(error)
    assert table.load(text, "a.jsonl", bad_records="skip").added == 1
    assert [row["record"] for row in table.rows(f"{table.name}_dead_letters")] == [record]


def test_a_repeated_key_in_a_cell_of_csv(table):
    text, types = 'n,m\n1,"{""a"":1,""a"":2}"\n', {"m": "map<string,int>"}
    assert "'a' is repeated" in str(table.refuse(text, types=types))
    table.load(text, types=types, repeated_keys="last")
    assert table.column("m") == [{"a": 2}]


def test_the_last_value_counts_if_asked(table):
    table.load('{"a": 1, "a": 2, "b": {"c": 1, "c": 3}}\n', "a.jsonl", repeated_keys="last")
    assert table.rows() == [{"a": 2, "b": {"c": 3}}]


def test_keys_that_differ_in_case_or_form_are_all_kept(table):
    inner = {"k": 1, "K": 2}, {"é": 3, "e\u0301": 4}
    table.load(json.dumps({"é": inner[0], "É": inner[1], "e\u0301": 5}), "a.json")
    assert list(table.rows()[0].values()) == [*inner, 5]


def test_repeats_are_found_however_they_are_spelt():
    keys = ['"a"', '"\\u0061"', '":"', '"\\u003A"', '"\\\\u003a"', '"b\\":"']

    def value(rng, depth):
        if depth == 3 or rng.random() < 0.3:
            return rng.choice([*keys, "1", "1e999", "NaN"]), False
        names = rng.choices(keys, k=rng.randrange(3))
        inner = [value(rng, depth + 1) for _ in names]
        text = ",".join(f"{name} :{one}" for name, (one, _) in zip(names, inner, strict=True))
        repeats = len(set(map(json.loads, names))) < len(names)
        return f"{{{text}}}", repeats or any(found for _, found in inner)

    for seed in range(2000):
        text, repeats = value(random.Random(seed), 0)
        assert (repeated_key(text.encode()) is not None) == repeats, text


def test_a_document_s_other_values_are_not_left_out_unasked(table):
    order = '{"order": 7, "items": [{"sku": "a"}]}'
    error = str(table.refuse(order, "a.json"))
    assert "--rows-at ." in error
    assert "--rows-at items" in error
    assert "is repeated" in str(table.refuse('{"r": [{"a": 1}], "r": [{"a": 2}]}', "a.json"))
    assert table.load(order, "a.json", rows_at=".", dry_run=True).schema.keys() == {
        "order",
        "items",
    }
    report = table.load('{"meta": {"x": NaN}, "next_page": 2, "items": [{"sku": "a"}]}', "b.json")
    assert "without 'meta', 'next_page'" in str(report.files[0].guesses[-1])
    assert table.rows() == [{"sku": "a"}]


@pytest.mark.parametrize(
    "beside",
    [
        '"total_count": 1, "incomplete_results": false',
        '"object": "list", "url": "/v1/customers", "has_more": false',
        '"expand": "names", "startAt": 0, "maxResults": 50',
        '"took": 1, "timed_out": false, "_shards": {"total": 1}',
        '"@odata.context": "x"',
        '"IsTruncated": false, "Owner": "me"',
        '"code": 0, "msg": "ok", "timestamp": 1',
    ],
)
def test_the_answer_of_an_api_needs_no_flag(table, beside):
    table.load(f'{{{beside}, "found": [{{"a": 1}}]}}', "a.json")
    assert table.rows() == [{"a": 1}]


@pytest.mark.parametrize("beside", ['"homepage": "x"', '"id": 7, "limit": 500'])
def test_a_record_is_not_taken_for_a_page_of_results(table, beside):
    assert "--rows-at ." in str(table.refuse(f'{{{beside}, "cards": [{{"a": 1}}]}}', "a.json"))
