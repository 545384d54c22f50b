import random

import pytest

from newsreel.formats.arrow.codec import from_arrow_schema, to_arrow_schema
from newsreel.model.errors import InvalidInputError, InvalidSpecError
from newsreel.model.schema import (
    AVRO,
    PROTOBUF,
    check_evolution,
    check_schema,
    merge_schemas,
    parse_type,
)

NESTED = "struct<a:array<decimal(5,2)>,`b ``c`:map<string,json>>"


def test_types_have_one_spelling_that_survives_arrow():
    given = {"x": " STRUCT< a : Array<decimal( 5, 2 )>, `b ``c`: map<STRING, json> >", "y": "long"}
    assert check_schema(given) == {"x": NESTED, "y": "bigint"}
    assert from_arrow_schema(to_arrow_schema(given)) == check_schema(given)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({}, "one or more"),
        ({"a": "strng"}, "Did you mean 'string'"),
        ({"a": 5}, "as text"),
        ({"a": "decimal(39,0)"}, "1 to 38"),
        ({"a": "map<int,int>"}, "expected 'string'"),
        ({"a": "struct<>"}, "needs fields"),
        ({"a": "int int"}, "expected the end"),
        ({"a": "array<" * 5000}, "deeper than 64"),
        ({"a": "int", "A": "int"}, "apart"),
        ({"": "int"}, "cannot name"),
    ],
)
def test_a_bad_schema_is_refused(schema, reason):
    with pytest.raises(InvalidInputError, match=reason):
        check_schema(schema)


def test_mangled_type_text_is_refused_or_has_a_stable_spelling():
    generator, parsed = random.Random(1), 0
    for _ in range(2000):
        at = generator.randrange(len(NESTED))
        text = (
            NESTED[:at] + generator.choice("<>`,:( 9é²\0") + NESTED[at + generator.randrange(3) :]
        )
        try:
            kind = parse_type(text)
        except InvalidInputError:
            continue
        parsed += 1
        assert parse_type(str(kind)) == kind
    assert parsed > 50


@pytest.mark.parametrize(
    ("old", "new", "refused_by"),
    [
        ("int", "bigint", []),
        ("decimal(5,2)", "decimal(6,2)", []),
        ("decimal(5,2)", "decimal(6,3)", [AVRO]),
        ("array<int>", "array<double>", [AVRO]),
        ("struct<a:int>", "struct<a:int,b:int>", [AVRO]),
        ("float", "double", [AVRO, PROTOBUF]),
        ("bigint", "decimal(19,0)", [AVRO, PROTOBUF]),
        ("bigint", "int", ["", AVRO, PROTOBUF]),
        ("int", "string", ["", AVRO, PROTOBUF]),
        ("decimal(5,2)", "decimal(5,3)", ["", AVRO, PROTOBUF]),
        ("timestamp_ntz", "timestamp", ["", AVRO, PROTOBUF]),
    ],
)
def test_evolution(old, new, refused_by):
    for content_type in ("", AVRO, PROTOBUF):
        if content_type in refused_by:
            with pytest.raises(InvalidSpecError, match="'x'"):
                check_evolution({"x": old}, {"x": new}, content_type)
        else:
            check_evolution({"x": old}, {"x": new, "added": "int"}, content_type)


@pytest.mark.parametrize(
    ("new", "reason"),
    [(None, "removed"), ({"a": "int"}, "removed"), ({"b": "int", "a": "int"}, "cannot move")],
)
def test_columns_stay_where_they_are(new, reason):
    with pytest.raises(InvalidSpecError, match=reason):
        check_evolution({"a": "int", "b": "int"}, new)


def test_merging_gives_a_schema_that_both_may_become():
    old, new = {"a": "int", "b": "decimal(4,1)"}, {"c": "date", "b": "decimal(3,3)", "a": "float"}
    assert merge_schemas(old, new) == {"a": "double", "b": "decimal(6,3)", "c": "date"}
    check_evolution(old, merge_schemas(old, new))
