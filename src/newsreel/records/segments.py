"""The stretches that a journal is counted in: a stored file, a spool's file, or a gap."""

import contextlib
import dataclasses
import enum
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from newsreel.formats.framing import Framing, framing_for
from newsreel.model.epoch import Gap
from newsreel.model.errors import DamagedDataError, InvalidInputError, MissingExtraError
from newsreel.model.fragment import LAST_OFFSET, Codec, Fragment
from newsreel.model.spec import JournalSpec
from newsreel.model.times import Times
from newsreel.records.counter import Tally
from newsreel.records.index import Body, Header, Reached, TimesPage
from newsreel.store.base import Buffer, Pieces
from newsreel.store.fragments import read_fragment
from newsreel.store.listing import Listing
from newsreel.store.seekable import Blocks, read_blocks
from newsreel.store.urls import open_store

T = TypeVar("T")

# Blocks, and gives the bytes between two offsets.
Read = Callable[[int, int], Iterator[Buffer]]


class Held(NamedTuple):
    """The committed bytes of one of a broker's spool files."""

    begin: int
    end: int
    times: Times
    read: Read


class Job(enum.Enum):
    """A broker keeps these apart, so that neither a history nor a store holds up a spool."""

    SPOOL = enum.auto()
    LOOK = enum.auto()
    HISTORY = enum.auto()
    WRITE = enum.auto()


class Source(Protocol):
    """A journal, as a broker or a reader of its bucket has it."""

    name: str

    @property
    def listing(self) -> Listing: ...

    @property
    def stores(self) -> tuple[str, ...]: ...

    @property
    def spec(self) -> JournalSpec | None: ...

    @property
    def gaps(self) -> Sequence[Gap]: ...

    @property
    def may_write(self) -> bool:
        """If not, the indexes that its files lack are kept in memory."""

    def held(self, offset: int) -> Held | None: ...

    def first_unstored_time(self) -> int:
        """No stored byte is later than this."""

    def require_settled(self, offset: int) -> None:
        """Raise UnavailableError if a file with this offset may be yet to come."""

    async def run(self, job: Job, function: Callable[[], T]) -> T:
        """Make a blocking call."""


@dataclasses.dataclass
class Segment:
    """Counted bytes. It `is_gap` if they are gone, and then its one tally is at its end."""

    begin: int
    reached: Reached
    time_before: int
    tallies: list[Tally]
    times: Times | list[TimesPage]
    # Where its bytes are: a spool, or else the file that this header describes.
    place: Held | Header | None = None
    blocks: Blocks | None = None

    @classmethod
    def stored(cls, header: Header, body: Body) -> "Segment":
        assert header.reached is not None
        counts = header.reached, header.time_before, body.tallies
        return cls(header.begin, *counts, body.times, header if header.sha1 else None, body.blocks)

    @property
    def end(self) -> int:
        return self.reached.tally.end

    @property
    def is_gap(self) -> bool:
        return self.place is None

    @property
    def job(self) -> Job:
        """To read a part of it."""
        return Job.SPOOL if isinstance(self.place, Held) else Job.LOOK

    def time_at(self, offset: int) -> int:
        times = self.times
        return (times if isinstance(times, Times) else page_at(times, offset)[0]).at(offset)

    def offset_at(self, time: int) -> int:
        """Its first byte of this time or later, or its end."""
        times, limit = self.times, self.end
        if not isinstance(times, Times):
            place = max(1, bisect_right([page.time for page in times], time))
            limit = times[place].offset if place < len(times) else limit
            times = times[place - 1].times()
        found = times.first_from(time)
        return limit if found is None else max(self.begin, min(found, limit))


def page_at(pages: list[TimesPage], offset: int) -> tuple[Times, int]:
    """The times around an offset, and the offset up to which they hold."""
    place = max(1, bisect_right([page.offset for page in pages], offset))
    return pages[place - 1].times(), pages[place].offset if place < len(pages) else LAST_OFFSET


def counting_framing(spec: JournalSpec) -> Framing | None:
    """None if this process lacks it."""
    with contextlib.suppress(InvalidInputError, MissingExtraError):
        return framing_for(spec)
    return None


def reading_of(framing: Framing | None) -> str:
    """All that counting depends on besides the bytes."""
    return "" if framing is None else f"{framing.content_type} {framing.uuid_key}"


def blocks_of(file: Fragment, header: Header, blocks: Blocks | None) -> Blocks | None:
    """None if the file may have been compressed again since, or its store may unpack it."""
    is_same = (header.sha1, header.stored_size) == (file.sha1, file.stored_size)
    return blocks if is_same and file.codec != Codec.GZIP_OFFLOAD_DECOMPRESSION else None


def read_file(file: Fragment, blocks: Blocks | None, offset: int, end: int) -> Pieces:
    """As `read_fragment`, but with `blocks` it reads only those that hold the range."""
    if blocks is not None:
        store = open_store(file.store)
        pieces = read_blocks(file, blocks, lambda at: store.get(file.path, at), offset, end)
        # The file's own name says whether it or its index is at fault.
        with contextlib.suppress(DamagedDataError), contextlib.closing(pieces):
            for piece in pieces:
                offset += len(piece)
                yield piece
    if offset < end:
        yield from read_fragment(file, offset, end)
