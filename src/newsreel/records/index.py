"""The index that each fragment has under `.newsreel/`: its format, and its place in a store.

It is named by the offset at which the fragment ends. Its header has the count there, and steps
back to earlier indexes, so a search needs no listing. Its body has the times, and a count and a
way into the file for about each MiB. Every call on a store blocks.
"""

import contextlib
import heapq
import itertools
import operator
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec

from newsreel.model.errors import ArchivedError, BlobNotFoundError, DamagedDataError
from newsreel.model.formats import INDEX
from newsreel.model.fragment import Codec
from newsreel.model.names import RESERVED_FOLDER
from newsreel.model.times import Times
from newsreel.records.counter import Tally
from newsreel.store.codecs import compress, decompress
from newsreel.store.parallel import in_parallel
from newsreel.store.seekable import Blocks
from newsreel.store.urls import open_store

T = TypeVar("T")

# The version, its complement, and the size of the header. Header and body are zstd of MessagePack.
_START = struct.Struct("<6sBBI")
_MAGIC = b"NINDEX"
# A header has up to so many steps of one file each, as many of this many files, and so on.
_FAN_OUT = 32
TIMES_PER_PAGE = 16384


class Step(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The end of the journal's file with this `ordinal`, and the number and time reached there."""

    ordinal: int
    end: int
    number: int
    time: int


class Reached(msgspec.Struct, frozen=True, array_like=True):
    """The state after a file, whose own step is the last. `reading` names the framing."""

    reading: str
    tally: Tally = Tally()
    steps: list[Step] = []

    @property
    def time(self) -> int:
        return self.steps[-1].time if self.steps else 0

    def then(self, tally: Tally, time: int) -> "Reached":
        ordinal = self.steps[-1].ordinal + 1 if self.steps else 1
        kept = [step for step in self.steps if ordinal - step.ordinal <= _reach(step.ordinal)]
        own = Step(ordinal, tally.end, tally.number, max(time, self.time))
        return Reached(self.reading, tally, [*kept, own])

    def grown(self, tally: Tally, time: int) -> "Reached":
        """The same file, counted further."""
        *earlier, own = self.steps
        own = Step(own.ordinal, tally.end, tally.number, max(time, own.time))
        return Reached(self.reading, tally, [*earlier, own])


def _reach(ordinal: int) -> int:
    """For how many files a step to this one is kept."""
    return _FAN_OUT * (1 if ordinal % _FAN_OUT else _reach(ordinal // _FAN_OUT))


class Header(msgspec.Struct, frozen=True, array_like=True):
    """It has not `reached` anything if the count before it was not at hand when it was written.

    `folder` is the file's, within its journal's. `time_before` is that of the byte before `begin`.
    """

    begin: int
    end: int
    folder: str
    sha1: str
    stored_size: int
    first_time: int
    time_before: int = 0
    reached: Reached | None = None


class TimesPage(msgspec.Struct, frozen=True, array_like=True):
    """`steps` is zlib of packed Times, each less the one before it. The first are zeros."""

    offset: int
    time: int
    steps: bytes

    def times(self) -> Times:
        steps = Times.unpack(zlib.decompress(self.steps))
        steps.offsets[0], steps.micros[0] = self.offset, self.time
        return Times(itertools.accumulate(steps.offsets), itertools.accumulate(steps.micros))


class Body(msgspec.Struct, frozen=True, array_like=True):
    """The first of `tallies` is at the file's start. Others' files may lack `blocks`."""

    times: list[TimesPage]
    blocks: Blocks | None
    tallies: list[Tally]


def times_pages(times: Times) -> list[TimesPage]:
    def steps(values: Sequence[int]) -> Iterable[int]:
        return itertools.chain([0], map(operator.sub, values[1:], values))

    pages = []
    for first in range(0, len(times), TIMES_PER_PAGE):
        offsets, micros = (
            one[first : first + TIMES_PER_PAGE] for one in (times.offsets, times.micros)
        )
        packed = zlib.compress(Times(steps(offsets), steps(micros)).pack(), 1)
        pages.append(TimesPage(offsets[0], micros[0], packed))
    return pages


def pack(header: Header, body: Body) -> bytes:
    packed = _pack(header)
    start = _START.pack(_MAGIC, INDEX.version, INDEX.version ^ 0xFF, len(packed))
    return start + packed + _pack(body)


def unpack(pieces: Iterable[bytes], what: str) -> tuple[Header, Body]:
    header, rest = _take_header(iter(pieces), what)
    return header, _unpack(rest, Body)


def write_index(store: str, journal: str, header: Header, body: Body) -> None:
    open_store(store).put(_path(journal, header.end), [pack(header, body)])


def read_header(stores: Iterable[str], journal: str, end: int) -> Header | None:
    """None if no store has it whole. It is then made again from its file, with one time for all."""
    return _read(stores, _path(journal, end), lambda pieces, what: _take_header(pieces, what)[0])


def read_index(stores: Iterable[str], journal: str, end: int) -> tuple[Header, Body] | None:
    return _read(stores, _path(journal, end), unpack)


def next_header(stores: Sequence[str], journal: str, offset: int) -> Header | None:
    """That of the first file beyond this offset that has an index."""
    ends = heapq.merge(*(_ends(store, journal, offset) for store in stores))
    return next(filter(None, (read_header(stores, journal, end) for end in ends)), None)


def left_behind(old: Iterable[str], new: Iterable[str], journal: str) -> str | None:
    """The folder of an old store that has indexes which the new ones lack."""
    had = {store: set(_ends(store, journal, 0)) for store in old}
    kept = {end for store in new if any(had.values()) for end in _ends(store, journal, 0)}
    lacking = (store for store, ends in had.items() if not ends <= kept)
    return next((f"{_folder(journal)} in {store}" for store in lacking), None)


def delete_indexes(store: str, journal: str, before: int) -> None:
    ends = list(itertools.takewhile(before.__gt__, _ends(store, journal, 0)))
    in_parallel(lambda end: open_store(store).delete(_path(journal, end)), ends, 8)


def _ends(store: str, journal: str, after: int) -> Iterator[int]:
    folder = _folder(journal)
    for blob in open_store(store).list(folder, _path(journal, after)):
        with contextlib.suppress(ValueError):
            yield int(blob.path.removeprefix(folder), 16)


def _read(stores: Iterable[str], path: str, take: Callable[[Iterator[bytes], str], T]) -> T | None:
    for store in stores:
        with (
            contextlib.suppress(BlobNotFoundError, ArchivedError, DamagedDataError),
            contextlib.closing(open_store(store).get(path)) as pieces,
        ):
            return take(pieces, f"{path} in {store}")
    return None


def _take_header(pieces: Iterator[bytes], what: str) -> tuple[Header, Iterator[bytes]]:
    """And the bytes that follow it."""
    data = _take(pieces, b"", _START.size)
    magic, version, complement, size = _START.unpack_from(data)
    if (magic, complement) != (_MAGIC, version ^ 0xFF):
        raise DamagedDataError(f"{what} is not an index")
    INDEX.check(version, what)
    data = _take(pieces, data[_START.size :], size)
    return _unpack([data[:size]], Header), itertools.chain([data[size:]], pieces)


def _take(pieces: Iterator[bytes], data: bytes, size: int) -> bytes:
    while len(data) < size:
        if not (piece := next(pieces, b"")):
            raise DamagedDataError("an index is cut short")
        data += piece
    return data


def _pack(value: Header | Body) -> bytes:
    return b"".join(compress(Codec.ZSTANDARD, [msgspec.msgpack.encode(value)]))


def _unpack(pieces: Iterable[bytes], type: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(b"".join(decompress(Codec.ZSTANDARD, pieces)), type=type)
    except msgspec.DecodeError as error:
        raise DamagedDataError(f"an index is malformed: {error}") from None


def _folder(journal: str) -> str:
    return f"{RESERVED_FOLDER}/index/{journal}/"


def _path(journal: str, end: int) -> str:
    return f"{_folder(journal)}{end:016x}"
