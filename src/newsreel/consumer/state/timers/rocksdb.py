"""Timers as a column family. Each has a key by its name, and one by its clock, time and name."""

import struct
from collections.abc import Callable

import rocksdict

from newsreel.consumer.state.timers.table import NAME, Changes, Timer, TimerTable, Turn

_BY_NAME, _IN_ORDER, _END = b"n", b"t", b"u"
# With the bias, times sort as their bytes do.
_TIMER = struct.Struct(">BQ")
_BIAS = 1 << 63


class RocksTimers(TimerTable):
    """`db` gives the database that is open now, and `options` those for the column family."""

    def __init__(
        self, db: Callable[[], rocksdict.Rdict], options: Callable[[], rocksdict.Options]
    ) -> None:
        self._db = db
        self._options = options

    def get(self, name: str) -> Timer | None:
        packed = self._family().get(_BY_NAME + name.encode())
        return None if packed is None else _unpack(packed)

    def page(self, clock: int, first: Turn, size: int) -> list[Turn]:
        options = rocksdict.ReadOptions()
        # The application's options may have a prefix extractor.
        options.set_total_order_seek(True)
        keys, turns = self._family().iter(options), list[Turn]()
        keys.seek(_IN_ORDER + _pack(clock, first[0]) + first[1].encode())
        while len(turns) < size and keys.valid():
            key = keys.key()
            its_clock, at = _unpack(key[1:])
            if its_clock != clock:
                break
            turns.append((at, key[1 + _TIMER.size :].decode()))
            keys.next()
        keys.status()
        return turns

    def clear(self) -> None:
        db = self._db()
        if NAME in db.list_cf(db.path()):
            self._family().delete_range(_BY_NAME, _END)
        else:
            db.create_column_family(NAME, self._options())

    def change(self, changes: Changes) -> int:
        family, gained = self._family(), 0
        for text, timer in changes.items():
            name = text.encode()
            if (old := family.get(_BY_NAME + name)) is not None:
                del family[_IN_ORDER + old + name]
                gained -= 1
            if timer is not None:
                packed = family[_BY_NAME + name] = _pack(*timer)
                family[_IN_ORDER + packed + name] = b""
                gained += 1
            elif old is not None:
                del family[_BY_NAME + name]
        return gained

    def _family(self) -> rocksdict.Rdict:
        return self._db().get_column_family(NAME)


def _pack(clock: int, at: int) -> bytes:
    return _TIMER.pack(clock, at + _BIAS)


def _unpack(data: bytes) -> Timer:
    clock, at = _TIMER.unpack_from(data)
    return clock, at - _BIAS
