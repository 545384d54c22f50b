"""How a RocksDB shard stores the values that rocksdict would otherwise pickle.

Whoever can append to a recovery log chooses these bytes, so they can name only the types here and
those that the application lists. docs/reference/consumer-stores.md describes the format.
"""

import collections
import contextlib
import copyreg
import datetime as dt
import decimal
import enum
import fractions
import re
import uuid
import zoneinfo
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from newsreel.consumer.recovery.errors import StateError
from newsreel.consumer.state import pickles
from newsreel.model.errors import NewerFormatError
from newsreel.model.formats import ROCKSDB_VALUE

MAX_DEPTH = 100

_VERSION = bytes([ROCKSDB_VALUE.version])
_NATIVE = frozenset({type(None), bool, float, bytes})
_SURROGATE = re.compile("[\ud800-\udfff]")
_CLASS, _LISTED = 0, 1
_NEW = copyreg.__newobj__  # type: ignore[attr-defined]


class _Kind(NamedTuple):
    """`code` is stored, so it never changes. `make` takes the parts, and is by default the type."""

    code: int
    parts: Callable[[Any], Sequence[Any]]
    make: Callable[..., Any] | None = None


def _clock(time: dt.time | dt.datetime) -> list[Any]:
    return [time.fold, time.hour, time.minute, time.second, time.microsecond, time.tzinfo]


def _zone(zone: zoneinfo.ZoneInfo) -> list[str]:
    if zone.key is None:
        raise StateError("a time zone that was read from a file cannot be stored. Use its name.")
    return [zone.key]


_KINDS: dict[type, _Kind] = {
    int: _Kind(
        2,
        lambda v: [v.to_bytes(v.bit_length() // 8 + 1, signed=True)],
        lambda data: int.from_bytes(data, signed=True),
    ),
    str: _Kind(
        3,
        lambda v: [v.encode(errors="surrogatepass")],
        lambda data: bytes.decode(data, errors="surrogatepass"),
    ),
    tuple: _Kind(4, list, lambda *items: items),
    set: _Kind(5, list, lambda *items: set(items)),
    frozenset: _Kind(6, list, lambda *items: frozenset(items)),
    bytearray: _Kind(7, lambda v: [bytes(v)], lambda data: bytearray(data)),
    complex: _Kind(8, lambda v: [v.real, v.imag]),
    range: _Kind(9, lambda v: [v.start, v.stop, v.step]),
    decimal.Decimal: _Kind(10, lambda v: [str(v)]),
    fractions.Fraction: _Kind(11, lambda v: [v.numerator, v.denominator]),
    uuid.UUID: _Kind(12, lambda v: [v.bytes], lambda data: uuid.UUID(bytes=data)),
    dt.date: _Kind(13, lambda v: [v.year, v.month, v.day]),
    dt.time: _Kind(14, _clock, lambda fold, *clock: dt.time(*clock, fold=fold)),
    dt.datetime: _Kind(
        15,
        lambda v: [v.year, v.month, v.day, *_clock(v)],
        lambda y, m, d, fold, *clock: dt.datetime(y, m, d, *clock, fold=fold),
    ),
    dt.timedelta: _Kind(16, lambda v: [v.days, v.seconds, v.microseconds]),
    dt.timezone: _Kind(17, lambda v: v.__getinitargs__()),
    zoneinfo.ZoneInfo: _Kind(18, _zone),
    collections.deque: _Kind(19, lambda v: [list(v), v.maxlen]),
    collections.Counter: _Kind(20, lambda v: [dict(v)]),
    collections.OrderedDict: _Kind(21, lambda v: [dict(v)]),
    collections.defaultdict: _Kind(22, lambda v: [v.default_factory, dict(v)]),
    collections.ChainMap: _Kind(23, lambda v: v.maps),
    collections.UserDict: _Kind(24, lambda v: [v.data]),
    collections.UserList: _Kind(25, lambda v: [v.data]),
    collections.UserString: _Kind(26, lambda v: [v.data]),
    dict: _Kind(27, lambda v: [[*v], [*v.values()]], lambda *both: dict(zip(*both, strict=True))),
}
_MAKERS = {kind.code: kind.make or cls for cls, kind in _KINDS.items()}
_pack = msgspec.msgpack.Encoder().encode


class Values:
    """`types` are the application's own classes."""

    def __init__(self, types: Iterable[type] = ()) -> None:
        self._names = {
            cls: f"{cls.__module__}.{cls.__qualname__}"
            for cls in (bool, float, bytes, list, *_KINDS, *types)
        }
        self._classes = {name: cls for cls, name in self._names.items()}
        self._listed = frozenset(types)
        self._unpack = msgspec.msgpack.Decoder(ext_hook=self._raise).decode

    def dumps(self, value: Any) -> bytes:
        return _VERSION + _pack(self._lower(value, MAX_DEPTH))

    def loads(self, data: bytes) -> Any:
        try:
            if data.startswith(pickles.START):
                return pickles.read(data, self._class)
            ROCKSDB_VALUE.check(data[0], "a value in the shard's state")
            return self._unpack(data[1:])
        except (StateError, NewerFormatError):
            raise
        except Exception as error:
            raise StateError(
                f"a value in the shard's RocksDB cannot be read ({error!r:.200}), and is left as "
                "it is. If its class has changed, change that back. Otherwise replace its key."
            ) from error

    def check_pickle(self, data: bytes) -> None:
        """Refuse one that is being written, if it holds a type that could not be read."""

        def find(name: str) -> type:
            if name not in self._classes:
                raise _refusal(name)
            return self._classes[name]

        if pickles.NAMES_A_CLASS in data:
            # What is no pickle at all is a raw value that begins like one.
            with contextlib.suppress(ValueError):
                pickles.read(data, find)

    def _lower(self, value: Any, depth: int) -> Any:
        """The same in MessagePack's own types, of which msgspec would take a tuple for a list."""
        cls = type(value)
        if (
            cls in _NATIVE
            or (cls is str and (value.isascii() or not _SURROGATE.search(value)))
            or (cls is int and value.bit_length() < 64)
        ):
            return value
        if not depth:
            raise StateError(
                f"a value that contains itself, or is nested more than {MAX_DEPTH} deep, cannot "
                "be stored. Give its parts keys of their own."
            )
        lower, depth = self._lower, depth - 1
        if cls is list:
            return [lower(item, depth) for item in value]
        if cls is dict and all(type(key) is str and key.isascii() for key in value):
            return {key: lower(item, depth) for key, item in value.items()}
        if kind := _KINDS.get(cls):
            code, parts = kind.code, kind.parts(value)
        elif cls in self._listed:
            code, parts = _LISTED, self._parts(value)
        elif isinstance(value, type) and value in self._names:
            code, parts = _CLASS, [self._names[value]]
        else:
            named = value if isinstance(value, type) else cls
            raise _refusal(f"{named.__module__}.{named.__qualname__}")
        return msgspec.msgpack.Ext(code, _pack([lower(part, depth) for part in parts]))

    def _parts(self, value: Any) -> list[Any]:
        cls = type(value)
        if isinstance(value, enum.Enum):
            return [self._names[cls], False, [value.value], None]
        if isinstance(value, msgspec.Struct):
            return [self._names[cls], False, msgspec.structs.asdict(value), None]
        reduced: list[Any] = [*value.__reduce_ex__(4), None]
        make, arguments, state, *contents = reduced
        if make not in (cls, _NEW) or any(contents):
            raise StateError(
                f"a {self._names[cls]} is not made from arguments and attributes alone, so a "
                "shard's RocksDB cannot store it. Store its content as plain values."
            )
        is_bare = make is _NEW
        return [self._names[cls], is_bare, list(arguments[is_bare:]), state]

    def _raise(self, code: int, data: memoryview) -> Any:
        parts = self._unpack(data)
        if code == _CLASS:
            return self._class(*parts)
        if code != _LISTED:
            return _MAKERS[code](*parts)
        name, is_bare, arguments, state = parts
        return pickles.with_state(pickles.instance(self._class(name), arguments, is_bare), state)

    def _class(self, name: str) -> type:
        if name not in self._classes:
            raise StateError(
                f"a value in the shard's RocksDB needs {name!r:.200}, which is not among the "
                "store's types, so it is left as it is. If that is a class of yours, list it in "
                'RocksDB(types=[...]). For anything else, see "Values" in the manual\'s page on '
                "consumer stores."
            )
        return self._classes[name]


def _refusal(name: str) -> StateError:
    return StateError(
        f"a shard's RocksDB cannot store a {name}. If that is a class of yours, list it in "
        "RocksDB(types=[...]). Otherwise store plain values, such as dicts, lists, text, numbers "
        "and dates."
    )
