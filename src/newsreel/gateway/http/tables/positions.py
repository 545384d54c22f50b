"""Where a reader has got to in a table, as text that is short enough for a header.

    1.TABLE_ID_STEM.FIRST.NUMBER.NUMBER..._STEM.FIRST.NUMBER...

The version comes first, and all numbers are hexadecimal. Each run, after a `_`, has the next number
of partitions whose names differ only by a rising count at their end, from FIRST up. STEM is a hash
of the rest of the name. So a table's partitions are mostly one run, and any may come or go.
"""

import datetime
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Self, TypeAlias

from newsreel.model.errors import InvalidInputError
from newsreel.model.formats import HTTP_POSITION
from newsreel.model.units import as_datetime

# Follows the id of a stream's last event, to say that asking again is of no use.
FINAL = "~final"

_NUMBER = "[0-9a-f]{1,16}"
_POSITION = re.compile(
    rf"1\.(?P<table>[0-9a-f]{{0,64}})(?:-(?P<since>{_NUMBER}))?"
    rf"(?P<runs>(?:_{_NUMBER}(?:\.{_NUMBER}){{2,}}+)*+)"
)
_LAST_MICROS = 253_402_214_400_000_000  # The last day that a datetime can hold.
_COUNTED = re.compile(r"(.*?)([0-9]{0,9})", re.DOTALL)

_Key: TypeAlias = tuple[int, int]


class TablePosition:
    """A partition that it does not name is at its beginning.

    What a start at `since`, in microseconds, leaves out stays out. It is 0 unless the reader began
    at a time that numbers cannot stand for: one yet to come, or one amid a transaction's ACKs.
    """

    def __init__(self, table_id: str, since: int = 0) -> None:
        self.table_id = table_id
        self.since = since
        self._numbers: dict[_Key, int] = {}
        self._keys: dict[str, _Key] = {}
        # Its text in parts, since each row has a position and changes only one of them.
        self._parts: list[bytes] = []
        self._places: dict[_Key, int] = {}

    @classmethod
    def parse(cls, text: str) -> Self:
        if version := re.match(r"([0-9]{1,4})\.[0-9a-f]{24}", text):
            HTTP_POSITION.check(int(version[1]))
        if (found := _POSITION.fullmatch(text.removesuffix(FINAL))) is None:
            raise InvalidInputError(
                f"{text!r:.80} is not a position. Give an event's id, or the `position` of a row "
                "that was read with metadata=true."
            )
        position = cls(found["table"], int(found["since"] or "0", 16))
        for run in found["runs"].split("_")[1:]:
            stem, first, *numbers = (int(one, 16) for one in run.split("."))
            for count, number in enumerate(numbers, first):
                position._numbers[stem, count] = min(number, (1 << 63) - 1)
        return position

    def numbers(self, journals: Iterable[str]) -> dict[str, int]:
        keys = ((journal, self._key(journal)) for journal in journals)
        return {journal: self._numbers[key] for journal, key in keys if key in self._numbers}

    def move(self, journal: str, number: int) -> None:
        """`number` is that of the journal's next row."""
        key = self._key(journal)
        if self._numbers.get(key) != number:
            self._numbers[key] = number
            if key in self._places:
                self._parts[self._places[key]] = b".%x" % number
            else:
                self._parts, self._places = [], {}

    def move_all(self, numbers: Mapping[str, int]) -> None:
        for journal, number in numbers.items():
            self.move(journal, number)

    def __bytes__(self) -> bytes:
        if not self._parts:
            since = f"-{self.since:x}" if self.since else ""
            self._parts = parts = [f"{HTTP_POSITION.version}.{self.table_id}{since}".encode()]
            for (stem, count), number in sorted(self._numbers.items()):
                if (stem, count - 1) not in self._numbers:
                    parts.append(b"_%x.%x" % (stem, count))
                self._places[stem, count] = len(parts)
                parts.append(b".%x" % number)
        return b"".join(self._parts)

    def _key(self, journal: str) -> _Key:
        if (key := self._keys.get(journal)) is None:
            stem, count = _COUNTED.fullmatch(journal).groups()  # type: ignore[union-attr]
            # With the count's width, so that part=1 is not part=01.
            digest = zlib.crc32(f"{stem} {len(count)}".encode())
            key = self._keys[journal] = digest, int(count or 0)
        return key


def as_time(micros: int) -> datetime.datetime:
    return as_datetime(min(max(micros, 0), _LAST_MICROS))
