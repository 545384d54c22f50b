import gzip
import io
import json
import random
from decimal import Decimal

import pytest

from newsreel.gateway.http.tables import bodies
from newsreel.gateway.http.tables.bodies import Body, Row, RowScanner
from newsreel.model.errors import InvalidInputError, LimitExceededError


def scan(data, charset=None):
    found = RowScanner(Body(io.BytesIO(data)), charset).rows()
    return [one for one in found if isinstance(one, Row)]


@pytest.mark.parametrize("seed", range(40))
def test_rows_and_their_lines_are_found_wherever_pieces_end(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(bodies, "_PIECE_BYTES", chance.choice([4, 5, 7, 33]))
    values = [None, True, -12345678901234567890, 0.25, "Ø😀", '}]\\"\n', [], {"a": [{}]}]
    rows = [{"n": n, "v": chance.choice(values)} for n in range(chance.randint(1, 12))]
    style = {"indent": chance.choice([None, 2]), "ensure_ascii": chance.random() < 0.5}
    is_array = chance.random() < 0.5
    text, lines = "\n[ " * is_array, []
    for row in rows:
        text += "," * (is_array and bool(lines)) + chance.choice(["", "\n", "\r\n\r\n", " \t"])
        lines.append(text.count("\n") + 1)
        text += json.dumps(row, **style)
    data = (text + "\n]" * is_array).encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"]))
    if chance.random() < 0.3:
        data = gzip.compress(data[:9]) + gzip.compress(data[9:])
    assert scan(data) == [Row(row, n + 1, lines[n]) for n, row in enumerate(rows)]


def test_no_digit_is_lost():
    [row] = scan(b'{"a": 0.1234567890123456789012, "b": 9007199254740993}')
    assert row.value == {"a": Decimal("0.1234567890123456789012"), "b": 2**53 + 1}


@pytest.mark.parametrize(
    ("data", "row", "line", "said"),
    [
        (b'{"a": 1}\n{"a": 1,}\n{"a": 2}', 2, 2, "not valid JSON"),
        (b'[{"a": 1},\n{"a": 2}\n{"a": 3}]', 3, 3, "expecting ',' or ']'"),
        (b'[{"a": 1},\n{"a": 2}', 3, 2, "ends too soon"),
        (b'[{"a": 1},\n]', 2, 2, "a comma follows the last row"),
        (b'{"a": "cut', 1, 1, "unterminated string"),
        (b"a=1&b=2", 1, 1, "'a=1&b=2'"),
        (b'\n\n{"a": {"b": 1, "b": 2}}', 1, 3, "'b' twice"),
        (b'{"a": "\\ud83d"}', 1, 1, "surrogate"),
        (b'{"a": %s}' % (b"9" * 5000), 1, 1, "too many digits"),
        (b'{"a": 1e99999999999999999999999}', 1, 1, "exponent"),
        (b'{"a":' * 300 + b"1" + b"}" * 300, 1, 1, "256 levels"),
        (b'{"a":' * 100_000, 1, 1, "256 levels"),
        ('{"a": 1}'.encode("utf-16-le"), 1, 1, "not UTF-8"),
        ('{}\n{"a": "Ø"}'.encode("latin-1"), None, 2, "not UTF-8"),
        (b" \r\n", None, None, "empty"),
        (gzip.compress(b"{}")[:-3], None, None, "not whole gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_placed_and_explained(data, row, line, said):
    with pytest.raises(InvalidInputError, match=said) as caught:
        scan(data)
    assert (vars(caught.value).get("row"), vars(caught.value).get("line")) == (row, line)


def test_another_charset_is_never_read_as_utf_8():
    assert scan(b'{"a": "x"}', "ISO-8859-1")[0].value == {"a": "x"}
    with pytest.raises(InvalidInputError, match="ISO-8859-1"):
        scan('{"a": "Ã©"}'.encode("latin-1"), "ISO-8859-1")


def test_the_limit_counts_unpacked_bytes(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_BODY_BYTES", 1000)
    assert len(scan(gzip.compress(b"{}".ljust(1000)))) == 1
    with pytest.raises(LimitExceededError):
        scan(gzip.compress(b"{}".ljust(1001)))
