"""The values of a RocksDB store, in its own encoding and as the pickles of release 0.1.0."""

import collections
import dataclasses
import datetime as dt
import enum
import pickle
import random
import sys
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import pytest

from newsreel.consumer.state import RocksDB, StateError
from newsreel.model.errors import NewerFormatError


@dataclasses.dataclass
class Session:
    pages: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    id: int


class Point(NamedTuple):
    x: int
    y: int


class Color(enum.Enum):
    RED = (1, 0, 0)


class Right(enum.IntFlag):
    READ = 1
    WRITE = 2


class Trip(msgspec.Struct):
    km: float


class Named(msgspec.Struct, kw_only=True):
    name: str


class Tally(dict):
    pass


class Calls:
    """Python's own unpickling of it calls the function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


KEYS = [
    *(None, True, 0, -1, 2**63 - 1, 2**63, -(2**63), 2**64, -(10**400), 1.5, -0.0, 1e400, 1 + 2j),
    *(
        "",
        "a",
        "é😀",
        "\ud800",
        b"",
        b"\x80\x04",
        (),
        (1, (2, "x")),
        frozenset([1]),
        range(1, 9, 2),
    ),
    *(Decimal("1.10"), Decimal("-1E+400"), Fraction(10**30, 7), uuid.UUID(int=2**127)),
    *(dt.date.min, dt.time(1, 2, 3, 4), dt.time(1, tzinfo=dt.UTC, fold=1), dt.datetime.max),
    dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo")),
    dt.datetime(2026, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=-3, seconds=1), "odd")),
    dt.timedelta(-1, 2, 3),
]
USUAL = [
    *KEYS,
    *(float("nan"), bytearray(b"a"), {1}, {"b": 1, "a": [2]}, dict.fromkeys(KEYS)),
    *(collections.Counter(a=2, b=-1), collections.OrderedDict(b=1, a=2)),
    *(collections.defaultdict(list, a=[1]), collections.defaultdict(collections.Counter)),
    *(collections.defaultdict(None, a=1), collections.deque([1, 2], 5), collections.deque()),
    *(collections.ChainMap({"a": 1}, {"a": 2}), collections.UserDict(a=1)),
    *(collections.UserList([1]), collections.UserString("a")),
]
OWN = [Session({Point(1, 2)}), Frozen(1), Color.RED, Right(3), Trip(1.5), Named(name="a")]
STORE = RocksDB(types=[Point, Tally, *map(type, OWN)])
WRITERS = {
    "ours": STORE.dumps,
    "pickle 4": lambda value: pickle.dumps(value, 4),
    "pickle 5": lambda value: pickle.dumps(value, 5),
}


def same(found, wanted):
    """`==` alone would take 1.0 for 1, and a Counter for a dict."""
    return type(found) is type(wanted) and repr(found) == repr(wanted)


def nested(rng, depth):
    if not depth:
        return rng.choice([*USUAL, *OWN])
    items = [nested(rng, rng.randrange(depth)) for _ in range(rng.randrange(5))]
    pairs = list(zip(rng.sample(KEYS, len(items)), items, strict=True))
    if rng.random() < 0.5:
        return rng.choice([list, tuple, collections.deque, Session])(items)
    return rng.choice([dict, collections.OrderedDict])(pairs)


@pytest.mark.parametrize("writer", WRITERS)
def test_values_come_back_with_their_types(writer):
    rng = random.Random(0)
    for value in [*USUAL, *OWN, list(range(2500)), *(nested(rng, 4) for _ in range(200))]:
        assert same(STORE.loads(WRITERS[writer](value)), value)


def test_the_bytes_are_as_documented():
    assert STORE.dumps({"a": [(1, None)]}) == b"\x01\x81\xa1a\x91\xc7\x03\x04\x92\x01\xc0"
    with pytest.raises(NewerFormatError, match="version 2"):
        STORE.loads(b"\x02\xc0")


@pytest.mark.parametrize(
    ("value", "why"),
    [
        ([Calls(print)], r"test_values\.Calls.*types="),
        ({"a": collections.defaultdict(lambda: 0)}, "builtins.function"),
        ([Calls], r"test_values\.Calls"),
        (memoryview(b""), "builtins.memoryview"),
        (Tally(a=1), "content as plain values"),
    ],
)
def test_other_values_are_refused_as_they_are_written(value, why):
    with pytest.raises(StateError, match=why):
        STORE.dumps(value)


def test_whatever_depth_can_be_written_can_be_read():
    value = ()
    for _ in range(99):
        value = (value,)
    assert STORE.loads(STORE.dumps(value)) == value
    with pytest.raises(StateError, match="more than 100 deep"):
        STORE.dumps([value])


def test_a_pickle_that_contains_itself_is_read_but_not_written_again():
    ring = ([],)
    ring[0].append(ring)
    found = STORE.loads(pickle.dumps(ring))
    assert found[0][0] is found
    with pytest.raises(StateError, match="contains itself"):
        STORE.dumps(found)


def with_state(value, state):
    """A pickle that sets attributes of a class or a constant."""
    target, attributes = (pickle.dumps(one, 4)[11:-1] for one in (value, state))
    return b"\x80\x04" + target + attributes + b"b."


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(Calls(eval, "1")),
        pickle.dumps(Calls(eval, "1"), 2),
        pickle.dumps(Calls(getattr, Session, "__init__")),
        pickle.dumps(Calls(getattr, Color, "__class__")),
        pickle.dumps(Calls(str, b"a", "rot13")),
        pickle.dumps(Calls(ZoneInfo, "../../../dev/null")),
        with_state(Session, (None, {"planted": 1})),
        with_state(Color.RED, {"planted": 1}),
        b"\x80\x04\x8c\x04this\x8c\x01s\x93.",
        b"\x01" + msgspec.msgpack.encode(msgspec.msgpack.Ext(0, b"\x91\xa6this.s")),
        b"",
    ],
    ids=lambda data: "",
)
def test_stored_bytes_reach_nothing_but_the_stores_types(data):
    with pytest.raises(StateError, match="left as it is"):
        STORE.loads(data)
    assert not {"this", "encodings.rot_13"} & sys.modules.keys()
    assert not hasattr(Session, "planted")
    assert not hasattr(Color.RED, "planted")


@pytest.mark.parametrize("writer", WRITERS)
def test_a_cut_value_is_refused_with_our_own_error(writer):
    data = WRITERS[writer](USUAL)
    for size in range(0, len(data), 7):
        with pytest.raises(StateError):
            STORE.loads(data[:size])
