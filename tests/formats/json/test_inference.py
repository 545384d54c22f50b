import math
import random
import struct

import msgspec
import pytest

from newsreel.formats.arrow.codec import decode_batch
from newsreel.formats.json.inference import MAX_COLUMNS, JsonInference, SchemaInference
from newsreel.formats.json.rows import JsonFraming
from newsreel.model.errors import InvalidInputError


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1", "null"], "bigint"),
        (["-9223372036854775808", "9223372036854775807"], "bigint"),
        (["9223372036854775808"], "json"),
        (["1", "1.5"], "double"),
        (["1", '"NaN"'], "double"),
        (["9007199254740993", "1.5"], "decimal(17,1)"),
        (["0.12345678901234567890123"], "decimal(23,23)"),
        # The nearest double prints as 0.12345678901234566.
        (["0.12345678901234567"], "decimal(17,17)"),
        (["1.23456789012345678901e5"], "json"),
        (["1e999"], "json"),
        (["1e-999"], "json"),
        (["0e999"], "double"),
        (["1" + "0" * 38], "json"),
        (["1", '"1"'], "json"),
        (["true", "1"], "json"),
        (["null"], "string"),
        (['"null"', '"2024-01-31"'], "string"),
        (["[]", "[[1]]"], "array<array<bigint>>"),
        (["[null]"], "array<json>"),
        (['{"a":1}', '{"b c":true}'], "struct<a:bigint,`b c`:boolean>"),
        (['{"a":1,"A":2}'], "json"),
        (["{}"], "json"),
    ],
)
def test_an_inferred_type_reads_every_value(texts, expected):
    inference = SchemaInference()
    for text in texts:
        inference.add([{"x": msgspec.Raw(text)}])
    assert inference.schema() == {"x": expected}
    data = "".join(f'{{"x":{text}}}\n' for text in texts).encode()
    rows = decode_batch(JsonFraming(inference.schema()), data, journal="j", offset=0)
    assert rows.take().num_rows == len(texts)


@pytest.mark.parametrize("form", ["%r", "%.17g", "%.18e", "%.6E"])
def test_doubles_stay_doubles_however_a_program_prints_them(form):
    rng = random.Random(1)
    numbers = [*struct.unpack("2000d", rng.randbytes(16000)), *(rng.random() for _ in range(2000))]
    # With 14 whole digits or more, a number that has no exponent may be an integer's.
    numbers = [n for n in numbers if math.isfinite(n) and not 1e13 <= abs(n) < 1e17]
    inference = JsonInference()
    inference.add("\n".join(form % number for number in numbers).encode())
    assert str(inference.type(None)) == "double"


def test_a_number_beyond_a_double_does_not_spoil_its_row():
    framing = JsonFraming({"id": "bigint", "x": "json"})
    rows = decode_batch(framing, b'{"id":1,"x":1e999}\n', journal="j", offset=0)
    assert rows.take()["id"].to_pylist() == [1]


def test_the_number_of_columns_is_limited():
    with pytest.raises(InvalidInputError, match="more than 4,096 different keys"):
        SchemaInference().add([{f"k{i}": msgspec.Raw(b"1")} for i in range(MAX_COLUMNS + 1)])
