"""When a journal's bytes were sequenced, in Unix microseconds."""

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import Self

MICROS = 1_000_000

assert sys.byteorder == "little", "times are packed as they lie in memory"


class Times:
    """Each of `micros` holds from its offset up to the next. Both rise."""

    __slots__ = ("micros", "offsets")

    def __init__(self, offsets: Iterable[int] = (), micros: Iterable[int] = ()) -> None:
        self.offsets = array("q", offsets)
        self.micros = array("q", micros)

    def __len__(self) -> int:
        return len(self.micros)

    def add(self, offset: int, time: int) -> None:
        if not self.micros or time > self.micros[-1]:
            self.offsets.append(offset)
            self.micros.append(time)

    def extend(self, later: "Times") -> None:
        known = bisect_right(later.micros, self.micros[-1]) if self.micros else 0
        self.offsets += later.offsets[known:]
        self.micros += later.micros[known:]

    def at(self, offset: int) -> int:
        """An offset before the first has the first time."""
        return self.micros[max(0, bisect_right(self.offsets, offset) - 1)]

    def first_from(self, time: int) -> int | None:
        """The first offset of this time or a later one."""
        place = bisect_left(self.micros, time)
        return self.offsets[place] if place < len(self) else None

    def between(self, begin: int, end: int) -> "Times":
        """The times of these bytes, the first of them at `begin`."""
        first = max(0, bisect_right(self.offsets, begin) - 1)
        stop = max(first + 1, bisect_left(self.offsets, end))
        part = Times(self.offsets[first:stop], self.micros[first:stop])
        if part.offsets:
            part.offsets[0] = begin
        return part

    def pack(self) -> bytes:
        return self.offsets.tobytes() + self.micros.tobytes()

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls(packed[: len(packed) // 2], packed[len(packed) // 2 :])
