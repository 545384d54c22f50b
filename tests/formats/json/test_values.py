"""Values that the quick JSON encoders must notice, and hand to the careful one."""

import collections
import dataclasses
import datetime
import json
import math
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
import pytest

from newsreel.formats import uuids
from newsreel.formats.errors import RecordError
from newsreel.formats.json.rows import JsonFraming
from newsreel.formats.json.stamping import drafts_for
from newsreel.formats.json.values import dumps, encode_finite

FRAMING = JsonFraming()


class Box(msgspec.Struct):
    v: Any


@dataclasses.dataclass
class Plain:
    v: Any


class Own(msgspec.Struct, rename={"own": "_uuid"}):
    own: Any
    v: int = 1


def drafted(value):
    drafts = drafts_for(FRAMING, uuids.Producer())
    drafts.add(value)
    return drafts.take()


def encoded_in_a_transaction(value):
    return FRAMING.encode(value, uuids.Producer().next(uuids.CONTINUE_TXN))


@pytest.fixture(params=[FRAMING.encode, encoded_in_a_transaction, drafted])
def written(request):
    """The members of a value's line, after any UUID of ours."""

    def written(value):
        frame = request.param(value)
        assert frame.count(b"\n") == 1
        if request.param != FRAMING.encode:
            assert FRAMING.uuid_of(frame)
            frame = b"{" + frame.partition(b",")[2]
        return json.loads(frame, parse_constant=pytest.fail)

    return written


def test_msgspec_refuses_decimals_that_are_not_finite():
    for word in ("NaN", "-NaN", "sNaN", "Infinity", "-Infinity"):
        with pytest.raises(ValueError, match="finite"):
            encode_finite({"v": [Decimal(word)]})


def test_numbers_that_are_not_finite_are_spelled_as_text(written):
    for word in ("NaN", "Infinity", "-Infinity"):
        for number in (float(word), Decimal(word), np.float32(word), np.float64(word)):
            assert dumps(number) == b'"%s"' % word.encode()
            for holder in (dict, collections.OrderedDict, Box, Plain):
                assert written(holder(v=number)) == {"v": word}
                assert written(holder(v=(None, {"w": number}))) == {"v": [None, {"w": word}]}
            assert written({"a": None, "v": number, "z": None}) == {"a": None, "v": word, "z": None}


def test_nulls_and_words_that_only_look_alike_are_left_alone(written):
    value = {"null": None, "a": "null", "b": [None, "NaN", "Infinity"], "c": 1.5}
    assert written(value) == value
    assert written({"v": msgspec.Raw(b"[1,\n2]")}) == {"v": [1, 2]}
    assert dumps({"a": None, "v": Decimal("1.10")}) == b'{"a":null,"v":1.10}'


@pytest.mark.parametrize(("given", "spelled"), [(1, 1), (None, None), (math.inf, "Infinity")])
def test_a_struct_keeps_its_tag_and_shape_whatever_it_holds(written, given, spelled):
    class Tagged(msgspec.Struct, tag="ride", frozen=True):
        v: Any

    class Listed(msgspec.Struct, array_like=True):
        v: Any

    value = Tagged(given)
    assert written(value) == {"type": "ride", "v": spelled}
    assert written({"inner": Listed(given)}) == {"inner": [spelled]}
    assert value.v is given


@pytest.mark.parametrize(
    "holder",
    [lambda own: {"v": 1, "_uuid": own}, lambda own: collections.OrderedDict(_uuid=own, v=1), Own],
    ids=["dict", "subclass", "struct"],
)
def test_a_records_own_uuid_key_is_refused_or_dropped_if_empty(written, holder):
    with pytest.raises(RecordError, match="belongs to transactions"):
        written(holder("mine"))
    assert written(holder("")) == written(holder(None)) == {"v": 1}
    for outer in (dict, Box):
        assert written(outer(v=holder("mine"))) == {"v": {"_uuid": "mine", "v": 1}}
        assert written(outer(v="_uuid")) == {"v": "_uuid"}


@pytest.mark.parametrize("value", [{1: "a", "1": "b"}, {"k": [{"-1.5": 1, -1.5: 2}]}])
def test_keys_that_json_spells_alike_are_refused(written, value):
    with pytest.raises(RecordError, match="two keys"):
        written(value)
    assert written({1: "a", "2": {1: "b"}}) == {"1": "a", "2": {"1": "b"}}


def test_an_offset_of_a_few_seconds_is_not_dropped():
    zone = datetime.timezone(datetime.timedelta(seconds=20))
    assert dumps([datetime.datetime(2024, 1, 1, tzinfo=zone)]) == b'["2023-12-31T23:59:40Z"]'
